"""Timestamps on a device's streams. Each is an event, which is read only once it has fired."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns as now
from typing import Any

ANCHOR_NS = 10**9  # `elapsed_time` has single precision, so it is exact only between events this close


@dataclass(eq=False, slots=True)
class Timestamp:
    event: Any
    not_before: int
    """On the host's clock: when it was queued, or last seen not to have fired."""
    at: int | None = None
    """When the stream got there, in nanoseconds on the device's clock; None until that has been read."""


class DeviceClock:
    """Its events are reused and never destroyed: destroying one can hang while NCCL is stuck."""

    def __init__(self, make_event: Callable[[], Any]) -> None:
        self.offset = 0
        """What turns the device's clock into the host's."""
        self.unread: defaultdict[int, deque[Timestamp]] = defaultdict(deque)
        """By the id of their stream, in the order in which they will fire."""
        self._make_event = make_event
        self._spare: list[Any] = []
        self._anchor: Timestamp | None = None

    def stamp(self, stream: Any) -> Timestamp:
        """The moment at which `stream` will have done all that is queued on it now."""
        try:
            event = self._spare.pop()
        except IndexError:
            event = self._make_event()
        stamp = Timestamp(event, now())
        event.record(stream)
        self.unread[id(stream)].append(stamp)
        return stamp

    def has_unread(self) -> bool:
        return any(self.unread.copy().values())

    def read(self, last: Any) -> None:
        """Give a time to each timestamp that has fired. The stream `last` is read after the others."""
        queues = self.unread.copy()
        if self._anchor is not None and id(last) in queues:
            queues[id(last)] = queues.pop(id(last))
        for stamps in queues.values():
            asked = now()
            while stamps and stamps[0].event.query():
                self._place(stamps.popleft())
            if stamps and stamps[0].not_before < asked and not stamps[0].event.query():
                stamps[0].not_before = asked

    def _place(self, stamp: Timestamp) -> None:
        anchor = self._anchor
        if anchor is None or anchor.at is None:
            self._anchor, stamp.at, self.offset = stamp, 0, stamp.not_before
            return
        if self._measure(stamp, anchor) > ANCHOR_NS:
            self._anchor, stamp = stamp, anchor
        self._spare.append(stamp.event)

    def _measure(self, stamp: Timestamp, anchor: Timestamp) -> int:
        """Give it its time, and return how long after the anchor that is."""
        elapsed: int = round(anchor.event.elapsed_time(stamp.event) * 1e6)
        stamp.at = at = (anchor.at or 0) + elapsed
        # It fired between `not_before` and now. Over many events these bounds close in, and follow any drift.
        if stamp.not_before - at > self.offset:
            self.offset = stamp.not_before - at
        elif at + self.offset > (latest := now()):
            self.offset = latest - at
        return elapsed
