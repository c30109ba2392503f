"""Keeps one rank's log files under a second behind, from the background thread.

The files are written, not mapped: a full disk or a truncated file under a mapping would kill the process.
"""

import contextlib
import dataclasses
import logging
import math
import os
import shutil
import struct
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankwise._common import process, words
from rankwise._common.background import Background, start_thread
from rankwise.logging._model.profile import Profile
from rankwise.logging._model.records import Call, Frames, Identity, RankLog, Stage, Table, encode_call
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._storage.format import (
    HEADER,
    MAGIC,
    RING_AT,
    SLOT_SIZE,
    VERSION,
    encode_latest,
    encode_slots,
    seed_of,
    state_of,
    table_text,
    with_checksum,
)
from rankwise.logging._storage.live import LiveFile, write_all
from rankwise.logging._storage.stack_file import StackFile

PERIOD_SECONDS = 0.7
_MAX_UNTALLIED = 512  # storing this many records costs less than adding a few to the totals
_LEAST_PAUSE_SECONDS = 0.02
_MANY_RUNS = 50
_QUIET_NS = 1_000_000_000
_LINGER_NS = 2_000_000_000
TIMEOUT_SECONDS = 3.0  # with a disk that does not answer: once as the job starts, and once as it ends
_BRIEF_NS = 20_000  # no call of gloo's between two processes is as quick

Locate = Callable[[bool], dict[str, Any]]
"""Told whether the rank is quiet, it gives the fields of a `RankLog` that say where the rank is."""


@dataclasses.dataclass
class _Ending:
    stage: Stage
    is_last: bool
    stack: tuple[str, ...]
    error: str
    written: threading.Event = dataclasses.field(default_factory=threading.Event)


class LogWriter:
    """`helper_of` is the run that started this process.

    `mark_signals` is given the descriptor to which signals' handlers are to write, and whether they may do
    so for signals that the process survives.
    """

    def __init__(
        self,
        log_dir: Path,
        run: str,
        recorder: Recorder,
        identity: Identity,
        capacity: int,
        background: Background | None = None,
        locate: Locate = lambda _: {},
        helper_of: str = "",
        mark_signals: Callable[..., None] = lambda *_, **__: None,
    ) -> None:
        self.log_dir, self._mark_signals, self._marks_handled = log_dir, mark_signals, False
        self._ring, self._state, self.stacks_path = (
            log_dir / run / f"rank{identity.rank}.{suffix}" for suffix in ("calls", "json", "stacks")
        )
        self._recorder, self._identity, self._capacity = recorder, identity, capacity
        self._accumulator, self._taken = recorder.open_accumulator(), recorder.finished
        self._written, self._announced, self._steps = 0, -1, 0
        self._seed = seed_of(run, identity.rank)
        self._descriptor: int | None = None
        self._stacks: StackFile | None = None
        self._live: LiveFile | None = None
        self._has_state = False
        self._profile: Profile | None = None
        self._about: dict[str, object] = {"run": run, "helper_of": helper_of, "opened_at": time.time_ns()}
        self._on_local_disk = self._warned = False
        self._notes_starts = False
        self._noted_sites = {0}
        self._previous: Call | None = None
        self._last_start = time.perf_counter_ns()
        self._ending: _Ending | None = None
        self._final: RankLog | None = None
        self._background, self._locate = background or Background(), locate
        self._background.sign_of_life = self._touch
        self._flushed_at, self._first_flush = 0.0, threading.Event()
        self._apart = Background()
        self.flush_now()
        if not self._first_flush.wait(TIMEOUT_SECONDS):
            self.flush_now()  # which has a new thread take over the other tasks

    def note_start(self, call: Call) -> None:
        """Write a call's start at once. gloo answers a size mismatch by aborting, with no time for a flush.

        A group that is too quick to be gloo's is spared the cost, and a network's disk is never waited for.
        """
        previous, self._previous = self._previous, call
        if previous and 0 < previous.end < previous.start + _BRIEF_NS and previous.group == call.group:
            return
        if self._notes_starts and self._descriptor is not None:
            try:
                if call.site not in self._noted_sites and self._stacks is not None:
                    self._noted_sites.add(call.site)
                    with contextlib.suppress(OSError):
                        self._stacks.add_site(call.site, self._recorder.sites.table[call.site])
                os.pwrite(self._descriptor, encode_latest(encode_call(call), self._seed), HEADER.size)
            except (OSError, struct.error):
                self._notes_starts = False

    def note_error(self, stack: Frames, error: str) -> None:
        """At once, since the process may be aborted or stopped before it has closed its log."""
        if (file := self._stacks) is None or self._ending is not None:
            return
        line, written = (self._recorder.step - self._accumulator.first_step, error, stack), threading.Event()

        def write() -> None:
            file.add_error(*line)
            written.set()

        write() if self._on_local_disk else start_thread(write)
        written.wait(TIMEOUT_SECONDS / 3)

    def flush_now(self) -> None:
        self._background.schedule(self._poll, self._flushed_at + _LEAST_PAUSE_SECONDS - time.monotonic())

    def end(self, error: BaseException | None = None) -> None:
        """The job is over. If the process lives on for some seconds, the log goes on to say where it is."""
        self._end("ended", process.is_interactive(), error)

    def close(self, *, at_exit: bool = False) -> None:
        self._end("shutdown" if at_exit else "job", True, None)

    def _end(self, stage: Stage, is_last: bool, error: BaseException | None) -> None:
        earlier = self._ending
        if earlier is not None and earlier.is_last:
            return
        ending = _Ending(stage, is_last, *process.fatal_exception(error))
        if earlier is not None and not ending.error:
            ending.stack, ending.error = earlier.stack, earlier.error
        self._ending = ending
        self._background.schedule(self._poll)
        if (earlier is None or earlier.written.is_set()) and not ending.written.wait(TIMEOUT_SECONDS / 2):
            self._background.schedule(self._poll)  # a new thread takes over if another task is stuck
            ending.written.wait(TIMEOUT_SECONDS / 2)
        if earlier is None:
            self._recorder.close_accumulator(self._accumulator)
        if self._is_done():
            self._apart.stop()

    def _is_done(self) -> bool:
        return (ending := self._ending) is not None and ending.is_last and ending.written.is_set()

    def _poll(self) -> float:
        """A network's disk gets a thread of its own. The shared one must stay free to release tensors."""
        if self._is_done():
            return math.inf
        if self._descriptor is None or self._on_local_disk:
            self._write()
        else:
            self._apart.schedule(self._write)
        return PERIOD_SECONDS

    def _write(self) -> float:
        ending = self._ending
        if self._is_done():
            return math.inf
        try:
            self._flush() if ending is None else self._flush_end(ending)
            if self._marks_handled and self._stacks is not None and not self._stacks.has_room():
                self._mark_only_last_signal()
        except Exception as error:
            self._mark_only_last_signal()  # Python would print an error for each that it could not write
            if self._final is None:  # the folder of a job that is over may well be gone
                self._warn_once(error)
            with contextlib.suppress(Exception):  # a rank that is stuck outside a call falls silent
                idle_ns = time.perf_counter_ns() - self._locate(False).get("worked_at", 0)
                if ending is not None or idle_ns < _LINGER_NS or len(self._recorder.unfinished()):
                    self._touch()
        self._flushed_at = time.monotonic()
        self._first_flush.set()
        if ending is not None:
            ending.written.set()
        return math.inf

    def _mark_only_last_signal(self) -> None:
        if self._marks_handled and self._stacks is not None and self._ending is None:
            self._marks_handled = False
            self._mark_signals(self._stacks.descriptor)

    def _touch(self) -> float:
        live, ending = self._live, self._ending
        if live is not None:
            live.touch(has_exited=ending is not None and not ending.error)
        return math.inf

    def _warn_once(self, error: Exception) -> None:
        """Once. Writing is tried again each period, since a disk that is full now may not stay so."""
        if not self._warned:
            self._warned = True
            logging.getLogger("rankwise").warning(
                "rankwise: rank %d cannot write its log in %s (%s). Training goes on without it.",
                self._identity.rank,
                self.log_dir,
                getattr(error, "strerror", None) or repr(error),
            )

    def _flush(self) -> None:
        written = self._written
        log, untallied = self._take(_MAX_UNTALLIED)
        if log.steps != self._steps:
            self._steps, self._last_start = log.steps, log.taken_at
        if log.steps or written != self._written:  # slices of time in which nothing happens can wait
            self._profile = log.profile
        log = dataclasses.replace(log, profile=self._profile)
        self._store(self._located(log, _QUIET_NS), untallied)
        self._notes_starts = self._on_local_disk

    def _flush_end(self, ending: _Ending) -> None:
        self._notes_starts, now = False, time.perf_counter_ns()
        log = self._final or self._take(0)[0]
        log = dataclasses.replace(
            log, taken_at=now, stage=ending.stage, error=ending.error, stack=ending.stack
        )
        if not ending.written.is_set():
            log = dataclasses.replace(log, signal=self._stacks.signal() if self._stacks else "")
            self._last_start = now
            self._store(dataclasses.replace(log, status="exited"), log.calls[:0], is_final=True)
            self._final = log
        elif not ending.error and (located := self._located(log, _LINGER_NS)).stack:
            self._store(located, log.calls[:0])

    def _take(self, spare: int) -> tuple[RankLog, Table]:
        """Write the calls that have finished. Returns the rest of the log, and those that its totals lack."""
        descriptor, recorder = self._open() if self._descriptor is None else self._descriptor, self._recorder
        with recorder.lock:
            log = recorder.snapshot(self._accumulator, self._identity, window=False, spare=spare)
            finished, untallied = recorder.finished, recorder.untallied()
            records = recorder.latest(min(finished - self._taken, self._capacity))
        self._append(descriptor, self._own(records))
        self._taken = finished
        for calls in (records, log.calls):
            self._last_start = int(calls["issued"].max(initial=self._last_start))
        return log, self._own(untallied)

    def _located(self, log: RankLog, quiet_ns: int) -> RankLog:
        """With the rank's stacks, if it has been quiet for that long."""
        return dataclasses.replace(log, **self._locate(log.taken_at - self._last_start >= quiet_ns))

    def _own(self, records: Table) -> Table:
        """Those that began in this run."""
        return records.compress(records["issued"] >= self._accumulator.since)

    def _open(self) -> int:
        self._ring.parent.mkdir(parents=True, exist_ok=True)
        # Ranks that train before they join their group each have a run of their own.
        if self._identity.rank == 0 and os.environ.get("RANK", "0") == "0" and self._stacks is None:
            _warn_of_many_runs(self.log_dir)
        self._about |= {"process": process.describe(), "script": process.script()}
        self._about["restarts"] = process.restart_count()
        self._stacks = self._stacks or StackFile(self.stacks_path)
        self._on_local_disk = process.is_local(self._ring.parent)
        if self._ending is None:
            self._marks_handled = self._on_local_disk and not self._warned
            self._mark_signals(self._stacks.descriptor, handled_too=self._marks_handled)
        descriptor = os.open(self._ring, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        # Closed with this object and no sooner, so that a late `note_start` cannot hit a reused descriptor.
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._descriptor = descriptor
        return descriptor

    def _append(self, descriptor: int, records: Table) -> None:
        """The header announces the slots first, so that a reader knows which ones it may have seen torn."""
        total = self._written + len(records)
        if total == self._announced:
            return
        header = HEADER.pack(MAGIC, VERSION, self._identity.rank, self._capacity, total)
        write_all(descriptor, header.ljust(RING_AT if self._announced < 0 else 0, b"\0"), 0)
        first = self._written % self._capacity
        slots, room = encode_slots(records, self._written, self._seed), (self._capacity - first) * SLOT_SIZE
        write_all(descriptor, slots[:room], RING_AT + first * SLOT_SIZE)
        write_all(descriptor, slots[room:], RING_AT)
        self._written = self._announced = total
        if not self._on_local_disk:
            os.close(os.dup(descriptor))  # NFS shows writes to other hosts only once a descriptor is closed

    def _store(self, log: RankLog, untallied: Table, *, is_final: bool = False) -> None:
        """Only the first state and the last replace a file, since that is costly on a shared file system."""
        state = state_of(log, **self._about, written=self._written, untallied=table_text(untallied))
        live_path = self._state.with_suffix(".live")
        if not is_final:
            self._live = self._live or LiveFile(
                live_path, _history_seconds(self._identity.world_size), self._on_local_disk
            )
            self._live.write(state, self._written + log.steps)
        if is_final or not self._has_state:
            replace_file(self._state, with_checksum({**state, "has_live": not is_final}))
            self._has_state = True
        if is_final:
            self._live = None
            live_path.unlink(missing_ok=True)


def _warn_of_many_runs(log_dir: Path) -> None:
    """A job that keeps restarting leaves a run each time, and nothing is deleted unasked."""
    runs = sum(1 for _ in log_dir.glob("run-*"))
    if runs >= _MANY_RUNS:
        logging.getLogger("rankwise").warning(
            "rankwise: %s holds %d runs, and its disk has %s free. Delete the runs that you no longer need.",
            log_dir, runs, words.size(shutil.disk_usage(log_dir).free),
        )  # fmt: skip


def _history_seconds(world_size: int) -> float:
    """The history is most of a state, so a large job writes it less often."""
    text = os.environ.get("RANKWISE_HISTORY_SECONDS", "").strip()
    with contextlib.suppress(ValueError):
        if (seconds := float(text or world_size / 256)) >= 0:
            return seconds
    logging.getLogger("rankwise").warning(
        "rankwise: RANKWISE_HISTORY_SECONDS=%r is ignored; expected a number of seconds.", text
    )
    return world_size / 256


def replace_file(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".draft")
    try:
        draft.write_bytes(data)
        os.replace(draft, path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
