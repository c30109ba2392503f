"""Knows where a quiet rank is, and whether it makes progress."""

import threading
from collections import deque
from collections.abc import Collection
from time import perf_counter_ns
from typing import Any

from rankwise._capture.probe import Probe
from rankwise._capture.stalls.progress import Helpers, MainThread, ThreadProgress
from rankwise._common import process, stacks
from rankwise.logging._model.frames import line_of, of_user
from rankwise.logging._model.records import Work
from rankwise.logging._recording.recorder import Recorder

_PERIOD_NS = 500_000_000
_PAUSE_NS = 2_000_000_000  # a longer gap between two looks means that this thread did not run
_MAX_THREADS = _MAX_PAUSES = 4
_WARMUP_LOOKS = 4  # the pauses before the first calls and steps are for loading and compiling


class Watcher(Probe):
    """`callers` are the ids of the threads that have made calls."""

    loss = "stalls are not seen"

    def __init__(self, recorder: Recorder, callers: Collection[int]) -> None:
        self._recorder, self._callers = recorder, callers
        self.after_fork()

    def after_fork(self) -> None:
        self._main: MainThread | None = None
        self.begin_job()

    def begin_job(self) -> None:
        """On the thread that has joined the group, or that trains."""
        self._owner, self._pauses = threading.current_thread(), deque[tuple[int, int]](maxlen=_MAX_PAUSES)
        self._ran_at = self._polled_at = self._moved_at = self._advanced_at = perf_counter_ns()
        self._advances = self._activity = self._habit_ns = self._busy_looks = 0
        self._worked: tuple[int, Work] = 0, ""
        self._threads: dict[threading.Thread, ThreadProgress] = {}
        self._helpers: Helpers | None = None

    def poll(self) -> float:
        """Threads are looked at only while the rank makes no call, takes no step and fetches no batch."""
        recorder, now = self._recorder, self._now()
        counts = (
            own.collectives + sum(own.sent.values()) + sum(own.received.values()) for own in recorder.groups
        )
        advances, activity = recorder.step + sum(counts), recorder.activity
        work: Work = (
            "calls" if advances != self._advances else "batches" if activity != self._activity else ""
        )
        if work == "calls":
            self._habit_ns = max(self._habit_ns, now - self._advanced_at) * (
                self._busy_looks >= _WARMUP_LOOKS
            )
            self._advanced_at, self._busy_looks = now, self._busy_looks + 1
        if work := work or self._work_of_threads(now):
            self._worked, self._moved_at, self._helpers = (self._polled_at, work), now, None
            self._threads = {} if work in ("calls", "batches") else self._threads
        elif helpers := self._helpers:
            if work := helpers.sample():
                self._worked = now, work
            self._moved_at = now if work or helpers.move else self._moved_at
        elif now - self._worked[0] > 3 * _PERIOD_NS:
            self._helpers = Helpers()
        self._advances, self._activity, self._polled_at = advances, activity, now
        return _PERIOD_NS / 1e9

    def locate(self, is_quiet: bool) -> dict[str, Any]:
        """The fields of a `RankLog` that say where it is. Whole stacks are read only while it is quiet."""
        self._now()
        fields = {"worked_at": self._worked[0], "work": self._worked[1], "pauses": tuple(self._pauses)}
        fields["habit_ns"], lead = self._habit_ns, self._lead()
        if not is_quiet:
            stack = stacks.stacks_of([lead])[lead] if stacks.may_sample() else ()
            inner = [own for own in stack if stacks.is_users(own.code.co_filename)][-1:]
            return fields | {"sampled": line_of(process.lines_of(inner))}
        others = [own for own in threading.enumerate() if own.ident in self._callers or not own.daemon]
        lines = {thread: process.lines_of(own) for thread, own in stacks.stacks_of([lead, *others]).items()}
        first = lines.pop(lead)
        rest = (own for thread, own in lines.items() if thread.ident in self._callers or of_user(own))
        helpers = None if process.is_interactive() else self._helpers
        return fields | {
            "stack": first,
            "threads": tuple(dict.fromkeys(rest))[:_MAX_THREADS],
            "still_ns": max(helpers.seen_at - self._moved_at, 0) if helpers else 0,
        }

    def _now(self) -> int:
        """The clock runs on while the process is suspended, and that time is no evidence of a hang."""
        before, self._ran_at = self._ran_at, (now := perf_counter_ns())
        if now - before > _PAUSE_NS:
            self._pauses.append((before, now))
            self._moved_at += now - before
            self._advanced_at += now - before
        return now

    def _lead(self) -> threading.Thread:
        """The main thread, unless the job runs on another, as under Ray."""
        main = threading.main_thread()
        callers = [own for own in (main, self._owner, *threading.enumerate()) if own.ident in self._callers]
        return next((own for own in (*callers, self._owner) if own.is_alive() or own is main), main)

    def _work_of_threads(self, now: int) -> Work:
        """Another thread's work counts if it is busy, and the process or the leading thread waits for it."""
        main, lead = self._main or MainThread(), self._lead()
        listed = [own for own in threading.enumerate() if not own.name.startswith("rankwise")]
        found, works = stacks.stacks_of([lead, *listed]), list[Work]()
        joins = any(own.code.co_filename == threading.__file__ for own in found[lead][-1:])
        self._main, self._threads = main, {
            own: self._threads.get(own) or ThreadProgress(own, main)
            for own in found
            if own is lead or joins or not own.daemon
        }  # fmt: skip
        for thread, progress in self._threads.items():
            work = progress.sample(found[thread])
            works += [work] * bool(work and (thread is lead or progress.is_busy))
            if (work or progress.moves) and (thread is lead or not thread.daemon):
                self._moved_at = now
        return works[0] if works else ""
