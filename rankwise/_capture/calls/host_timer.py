"""Times asynchronous calls on the CPU, and notes for how long their callers are blocked on them.

A call with a future ends when that is first seen to be done. gloo's send, receive and reduce-scatter have
none, and end when their caller's wait returns.
"""

import math
import threading
import weakref
from dataclasses import dataclass
from time import perf_counter_ns as now
from typing import Any

from torch.distributed import Work

from rankwise._capture import _torch
from rankwise._capture.calls.observer import Observer, timing_after
from rankwise._capture.calls.pending import Unwaited, storages_of
from rankwise.logging._model.operations import RECV, SEND
from rankwise.logging._model.records import Call, Timing

MIN_POLL_SECONDS = 0.001
_MAX_POLL_SECONDS = 0.05
_POLLS_PER_AGE = 8


def poll_interval(issued: int) -> float:
    """Grows with the call's age, so that the error stays a small share of the call's latency."""
    return min(max((now() - issued) / 1e9 / _POLLS_PER_AGE, MIN_POLL_SECONDS), _MAX_POLL_SECONDS)


@dataclass(eq=False, slots=True)
class HostCall:
    timer: "HostTimer"
    calls: list[Call]
    handle: Any = None
    """The `Work` if it has a future, and otherwise a weak reference to it. None on our own backends."""
    future: Any = None
    outputs: Any = None
    """The tensors. Without a future only their storages' ids, and only once the handle has been dropped."""

    def begin_wait(self, alone: bool = True) -> None:
        for call in self.calls:
            call.mark_wait(now())

    def end_wait(self, error: BaseException | None = None) -> None:
        if self.future is not None:
            self.timer.check(self)
        elif self.handle is not None:
            self.timer.release_handle()
            self.timer.finish(self, Timing.WAIT if error is None else timing_after(error))

    def writes(self, storages: set[int]) -> bool:
        own = self.outputs if isinstance(self.outputs, set) else storages_of(self.outputs)
        return not storages.isdisjoint(own)


class HostTimer:
    def __init__(self, observer: Observer, unwaited: Unwaited) -> None:
        self.running: dict[Call, HostCall] = {}
        """Those that end whether or not anyone waits for them."""
        self._observer, self._unwaited = observer, unwaited
        self._futureless: set[tuple[int, int]] = set()
        self._newest = threading.local()

    def follow(self, calls: list[Call], work: Work, outputs: Any, *, is_batch: bool = False) -> HostCall:
        """Begin to track what torch has just queued."""
        kind = calls[0].group, calls[0].op
        if not is_batch and kind not in self._futureless:
            try:
                pending = HostCall(self, calls, work, work.get_future(), outputs)
            except RuntimeError:
                self._futureless.add(kind)
            else:
                self._unwaited[id(work)] = self.running[calls[0]] = pending
                return pending
        # Dropping such a handle cancels its call, so it is not held. While it lives, torch returns this very
        # object to the caller, and `_newest` keeps it alive until then.
        key, storages = id(work), storages_of(outputs)
        self._newest.handle = work
        pending = HostCall(self, calls, weakref.ref(work, lambda _: self._on_dropped(key, storages)))
        self._unwaited[key] = pending
        return pending

    def follow_own(self, call: Call) -> HostCall:
        """Track a call on one of our own backends, which reports the end itself."""
        pending = HostCall(self, [call])
        if call.op not in (SEND, RECV):
            self.running[call] = pending
        return pending

    def release_handle(self) -> None:
        self._newest.handle = None

    def _on_dropped(self, key: int, storages: set[int]) -> None:
        """A functional collective's handle lives on in C++, and is waited for through its output."""
        if isinstance(pending := self._unwaited.pop(key, None), HostCall):
            pending.outputs = storages
            kept = storages and _torch.functional_calls_in_flight()
            if not kept or self._unwaited.setdefault(frozenset(storages), pending) is not pending:
                self.finish(pending, Timing.UNTIMED)

    def check(self, pending: HostCall) -> bool:
        """Finish the call if its future is done, and say whether it is."""
        if not pending.future.done():
            return False
        if self.running.pop(pending.calls[0], None) is not None:
            self._unwaited.pop(id(pending.handle), None)
            try:
                pending.future.value()
            except RuntimeError:
                self.finish(pending, Timing.FAILED)
            else:
                self.finish(pending, Timing.FUTURE)
        return True

    def finish(self, pending: HostCall, timing: int) -> None:
        for call in pending.calls:
            self._observer.finish(call, timing)

    def poll(self) -> float:
        """Finish the calls that are done. Returns the seconds until the next poll."""
        left = [own for own in self.running.copy().values() if own.future is not None and not self.check(own)]
        return poll_interval(left[-1].calls[0].issued) if left else math.inf

    def begin_stall(self) -> list[Call]:
        """The caller is about to block, for calls unknown. Those that end meanwhile count as awaited."""
        calls, since = [call for call in self.running.copy() if not call.is_awaited], now()
        for call in calls:
            call.mark_wait(since)
        return calls

    def end_stall(self, calls: list[Call]) -> None:
        self.poll()
        for call in calls:
            call.mark_wait(None)

    def give_up_waits(self) -> None:
        """Waits are no longer seen, so the calls that end only with one get no time."""
        for key, pending in self._unwaited.copy().items():
            if isinstance(pending, HostCall) and pending.future is None:
                self._unwaited.pop(key, None)
                self.finish(pending, Timing.UNTIMED)
        self.release_handle()
