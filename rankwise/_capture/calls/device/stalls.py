"""Tracks when a device's computing stream was stalled. A call that ends during such a stall was exposed."""

import bisect
from collections import deque
from dataclasses import dataclass
from typing import Any

from rankwise._capture.calls.device.clock import DeviceClock, Timestamp
from rankwise.accelerator import Accelerator

BLOCKED_NS = 20_000  # two events with nothing between them fire a few microseconds apart
_MAX_KEPT = 4096


@dataclass(eq=False, slots=True)
class StreamWait:
    """Timestamps just before and after something that a stream may have to wait for."""

    stream: Any
    before: Timestamp
    after: Timestamp | None = None

    @property
    def began(self) -> int | None:
        return self.before.at

    @property
    def ended(self) -> int | None:
        return None if self.after is None else self.after.at

    @property
    def blocked(self) -> bool:
        began, ended = self.began, self.ended
        return began is not None and ended is not None and ended - began > BLOCKED_NS


class Stalls:
    """The computing stream is the one that `backward()` was last called on, and the default one until then.

    Another stream is a side stream once the program has been seen to join it to the computing stream. Until
    then it may be where all the computing is, so that waits on it count too.
    """

    def __init__(self, accelerator: Accelerator, index: int | None, clock: DeviceClock, current: Any) -> None:
        self.open: deque[StreamWait] = deque(maxlen=_MAX_KEPT)
        """The waits, on any stream, that have yet to be seen to end."""
        default = accelerator.default_stream(index)
        self.computing = current if current == default else default
        self._default, self._clock = default, clock
        self._side: set[int] = set()
        self._counts: dict[int, bool] = {}
        self._ended: list[tuple[int, int]] = []

    def note_join(self, computing: Any) -> None:
        """`computing` has joined the other streams."""
        if computing is not self.computing or len(self._side) != len(self._clock.unread):
            self.computing, self._side, self._counts = computing, set(self._clock.unread), {}

    def counts(self, stream: Any) -> bool:
        """Whether a wait on this stream holds up computing."""
        if (known := self._counts.get(key := id(stream))) is None:
            known = self._counts[key] = key not in self._side or stream in (self.computing, self._default)
        return known

    def update(self) -> None:
        """Call this after the clock has been read."""
        for _ in range(len(self.open)):
            wait = self.open.popleft()
            began, ended = wait.before.at, wait.ended
            if began is None or ended is None:
                self.open.append(wait)
            elif ended - began > BLOCKED_NS and self.counts(wait.stream):
                bisect.insort(self._ended, (ended, began))
        del self._ended[:-_MAX_KEPT]

    def began_before(self, moment: int) -> int | None:
        """The beginning of the stall that was under way at this moment, if one was."""
        index = bisect.bisect_left(self._ended, (moment,))
        if index < len(self._ended):
            return began if (began := self._ended[index][1]) < moment else None
        for wait in self.open.copy():
            if wait.began is not None and wait.began < moment and self.counts(wait.stream):
                return wait.began
        return None
