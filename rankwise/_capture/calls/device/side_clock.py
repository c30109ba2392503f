"""Timestamps on side streams of our own, for a device whose own streams give no usable times (Gaudi).

There, an event on the default stream is really four events, on hardware streams that run apart, and
`elapsed_time` gives the largest of the four differences. An event on any other stream has one time.
`elapsed_time` is also unsigned, so each event is measured from an origin that is known to come before it.
"""

from collections.abc import Sequence
from time import perf_counter_ns as now
from typing import Any

from torch import Tensor

from rankwise._capture.calls.device.clock import ANCHOR_NS, DeviceClock, Timestamp
from rankwise.accelerator import Accelerator

_MAX_STREAMS = 4  # of each kind. The device has 32, and beyond those ours would be shared with the program's.


class SideClock(DeviceClock):
    def __init__(self, accelerator: Accelerator) -> None:
        super().__init__(lambda: accelerator.Event(enable_timing=True))
        self._accelerator = accelerator
        self._origin = Timestamp(self._make_event(), 0)
        self._streams: list[Any] = []
        self._shadows: dict[int, Any] = {}
        """For each of the program's streams, by its id: a stream that does nothing but wait for it."""
        self._readers: dict[int, Any] = {}
        """For each channel, by its id: the stream that reads the results of its calls."""

    def renew_origin(self) -> None:
        """Call this between reads, before taking timestamps. It acts only while our streams are idle."""
        origin = self._origin
        if origin.at is None or (now() - origin.not_before > ANCHOR_NS and not self.has_unread()):
            origin.event.record(self._streams[0] if self._streams else self._new_stream())
            origin.not_before = now()
            origin.at = origin.not_before - self.offset
            for stream in self._streams[1:]:
                stream.wait_event(origin.event)

    def stamp(self, stream: Any) -> Timestamp:
        shadow = self._shadow_of(stream)
        shadow.wait_stream(stream)
        return self._record(shadow, id(stream))

    def reserve_reader(self, channel: object) -> bool:
        """False if other channels' calls occupy them all. Behind those, an event would fire too late."""
        readers = self._readers
        if id(channel) not in readers:
            if len(readers) < _MAX_STREAMS:
                readers[id(channel)] = self._new_stream()
            elif idle := [key for key in readers if not self.unread[key]]:
                readers[id(channel)] = readers.pop(idle[0])
        return id(channel) in readers

    def stamp_after(self, tensors: Sequence[Tensor], channel: object, current: Any) -> Timestamp:
        """The end of the call that was just issued on these tensors. The device makes a read wait for it.

        `work.wait()` would do as well, but it works only once, and that once is the caller's.
        """
        enter, reader = self._accelerator.stream, self._readers[id(channel)]
        # A stream that is entered from the default one waits for all of its computing. The reader must not.
        with enter(self._shadow_of(current)), enter(reader):
            copies = [tensor.detach().as_strided((1,), (1,)).clone() for tensor in tensors]
            stamp = self._record(reader, id(channel))
        del copies  # only now: lazy mode drops an operation whose result nobody holds
        return stamp

    def _shadow_of(self, stream: Any) -> Any:
        shadows = self._shadows
        if id(stream) not in shadows:
            has_room = len(shadows) < _MAX_STREAMS
            shadows[id(stream)] = self._new_stream() if has_room else [*shadows.values()][-1]
        return shadows[id(stream)]

    def _new_stream(self) -> Any:
        self._streams.append(stream := self._accelerator.Stream())
        if self._origin.at is not None:
            stream.wait_event(self._origin.event)
        return stream

    def _place(self, stamp: Timestamp) -> None:
        self._measure(stamp, self._origin)
        self._spare.append(stamp.event)
