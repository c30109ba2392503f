"""Times calls on an asynchronous device with events, which are read only once they have fired."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from rankwise.accelerator import Accelerator
from rankwise.comm._observer import Observer
from rankwise.logging._records import GROUP, START, Call, Timing

_MAX_PENDING = 8192
_SIDE_STREAMS = 4


class Mark(NamedTuple):
    clock: "DeviceClock"
    event: Any
    """None while a graph is being captured."""


class DeviceClock:
    """The events of one device."""

    def __init__(self, accelerator: Accelerator, index: int | None, observer: Observer) -> None:
        self.trusts_handles = accelerator._futures_follow_device
        self._accelerator, self._index, self._observer = accelerator, index, observer
        self._pending: deque[tuple[Call, Any, Any]] = deque()
        self._streams: dict[int, Any] = {}
        self._anchor: tuple[Any, int, int] | None = None
        self._reading = threading.Lock()
        self._background_allowed = functools.cache(lambda _thread: accelerator._allow_background_queries())

    def start(self) -> Mark:
        if self._accelerator.is_current_stream_capturing():
            return Mark(self, None)
        self._read(misses=2)
        return Mark(self, self._record())

    def stop(self, call: Call, mark: Mark) -> None:
        """The call has ended when the current stream gets here."""
        self._stop(call, mark, self._record)

    def stop_behind(self, call: Call, mark: Mark, future: Any) -> None:
        """The call is queued, and `future`, though complete, can make a stream wait for its end.

        A callback would do that too, but each takes the next stream of torch's pool, and so in turn those
        on which the library and the program work.
        """

        def make_event() -> Any:
            lane = call[GROUP] % _SIDE_STREAMS
            if lane not in self._streams:
                self._streams[lane] = self._accelerator.Stream(self._index)
            with self._accelerator.stream(self._streams[lane]):
                future.wait()
                return self._record()

        self._stop(call, mark, make_event)

    def stop_after(self, call: Call, mark: Mark, tensors: list[Any]) -> None:
        """The call has ended when `tensors` can be read: for a library whose handles tell nothing."""
        self._stop(call, mark, lambda: self._accelerator._event_after(tensors, call[GROUP]))

    def _stop(self, call: Call, mark: Mark, make_event: Callable[[], Any]) -> None:
        timing = Timing.UNTIMED
        try:
            if mark.event is not None and len(self._pending) < _MAX_PENDING:
                if (event := make_event()) is not None:
                    self._pending.append((call, mark.event, event))
                    return
                timing = Timing.HOST  # with no data to follow, the library has done its work on the host
        except Exception as error:
            self._observer.trouble("some calls on the device are not timed", error)
        self._observer.finish(call, timing)

    def settle(self, *, background: bool) -> None:
        if not self._pending:
            return
        if background:
            if not self._background_allowed(threading.current_thread()):
                return
        elif self._accelerator.is_current_stream_capturing():
            return
        self._read(misses=len(self._pending))

    def _record(self) -> Any:
        event = self._accelerator.Event(enable_timing=True)
        event.record(self._accelerator.current_stream(self._index))
        return event

    def _read(self, misses: int) -> None:
        """Finish the calls whose events have fired, until `misses` have been found that have not."""
        if not self._reading.acquire(blocking=False):
            return
        try:
            while misses and self._pending:
                call, begin, end = entry = self._pending.popleft()
                try:
                    if end.query() and begin.query():
                        latency = max(round(begin.elapsed_time(end) * 1e6), 1)
                        call[START] = self._reached(begin, call[START])
                        self._observer.finish(call, Timing.DEVICE, call[START] + latency)
                    else:
                        self._pending.append(entry)  # at the back, so that one long call hides no others
                        misses -= 1
                except Exception as error:
                    self._observer.trouble("some calls on the device are not timed", error)
                    self._observer.finish(call, Timing.UNTIMED)
        finally:
            self._reading.release()

    def _reached(self, event: Any, queued: int) -> int:
        """When the device reached an event, on the host's clock.

        It was no earlier than the host queued it, and its distance from an earlier event is known. Whenever
        the device has caught up with the host, the two agree.
        """
        reached = queued
        if self._anchor is not None:
            anchor, anchor_queued, anchor_reached = self._anchor
            estimate = anchor_reached + round(anchor.elapsed_time(event) * 1e6)
            if queued < estimate <= time.perf_counter_ns():
                reached = estimate
            if queued < anchor_queued:
                return reached
        self._anchor = event, queued, reached
        return reached
