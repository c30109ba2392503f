"""Timestamps for a device whose events cannot be compared freely, and whose streams share queues (Gaudi).

There, an event on the default stream is really four events, on hardware queues that run apart, and
`elapsed_time` gives the largest of the four differences, unsigned. So each event is measured from an origin
that has one time, because it is on a side stream, and that had fired before the event was recorded.

Side streams take turns on a few sets of hardware queues, and one that waits holds up the others in its set.
So the stream that waits for asynchronous calls is used only while the program runs nothing in its set.
"""

import contextlib
from collections.abc import Iterator, Sequence
from time import perf_counter_ns as now
from typing import Any

from torch import Tensor

from rankwise._capture.calls.device.clock import ANCHOR_NS, DeviceClock, Timestamp
from rankwise._capture.calls.observer import belongs_to_program
from rankwise.accelerator import Accelerator

_ORIGIN_NS = 500_000  # an event on an idle queue fires well within this


@contextlib.contextmanager
def joining() -> Iterator[None]:
    """Around a call that waits for the bridge's pipeline, and so may raise for an operation of the program's.

    The bridge raises such an error only once, so it has to reach the program.
    """
    try:
        yield
    except RuntimeError as error:
        belongs_to_program(error)
        raise


class SideClock(DeviceClock):
    def __init__(self, accelerator: Accelerator) -> None:
        super().__init__(lambda: accelerator.Event(enable_timing=True))
        self._accelerator = accelerator
        self._origin, self._next_origin = (Timestamp(self._make_event(), 0) for _ in range(2))
        # With exactly two, the program's later streams keep their turns on the card's two spare sets.
        self._reader, self._idle = accelerator.Stream(), accelerator.Stream()
        self._harmless = {own.stream_id for own in (self._reader, self._idle, accelerator.default_stream())}
        self._may_read = accelerator._has_queues_apart(self._reader)
        self._reads_for: object = None

    def note_stream(self, stream: Any) -> None:
        """The program runs work on this stream."""
        if stream.stream_id not in self._harmless:
            self._may_read = False

    @property
    def has_origin(self) -> bool:
        return self._origin.at is not None

    def renew_origin(self) -> None:
        """Call this between reads. The old origin stays if the new one is held up, or stamps are unread."""
        if self.has_origin and (now() - self._origin.not_before <= ANCHOR_NS or self.has_unread()):
            return
        origin = self._next_origin
        with joining():
            origin.event.record(self._idle)
        origin.not_before = now()
        while now() - origin.not_before < _ORIGIN_NS and not origin.event.query():
            pass
        if origin.event.query():
            origin.at = origin.not_before - self.offset
            self._origin, self._next_origin = origin, self._origin

    def stamp(self, stream: Any) -> Timestamp:
        with joining():
            return super().stamp(stream)

    def reserve_reader(self, channel: object) -> bool:
        """False if it could hold the program up, or if another channel's calls would make it late."""
        if not self.unread.get(id(self._reader)):
            self._reads_for = channel
        return self._may_read and self._reads_for is channel

    def stamp_after(self, tensors: Sequence[Tensor]) -> Timestamp:
        """The end of the call that was just issued on these tensors. The device makes a read wait for it.

        `work.wait()` would do as well, but it works only once, and that once is the caller's.
        """
        enter = self._accelerator.stream
        # A stream that is entered from the default one waits for all of its computing. The reader must not.
        with contextlib.ExitStack() as streams:
            with joining():
                streams.enter_context(enter(self._idle))
            streams.enter_context(enter(self._reader))
            copies = [tensor.detach().as_strided((1,), (1,)).clone() for tensor in tensors]
            stamp = super().stamp(self._reader)
        del copies  # only now: lazy mode drops an operation whose result nobody holds
        return stamp

    def _place(self, stamp: Timestamp) -> None:
        self._measure(stamp, self._origin)
        self._spare.append(stamp.event)
