"""The calls that are under way on a device, and the channels in which they queue."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.distributed import ProcessGroup, Work

from rankwise._capture import _torch
from rankwise._capture.calls.device.backend_stream import BackendStream
from rankwise._capture.calls.device.budget import Sample
from rankwise._capture.calls.device.clock import DeviceClock, Timestamp
from rankwise._capture.calls.device.stalls import Stalls, StreamWait
from rankwise._capture.calls.observer import timing_after
from rankwise._capture.calls.pending import storages_of
from rankwise.logging._model.records import Call, Timing

_LONG_AGO = -(2**62)


@dataclass(eq=False, slots=True)
class Channel:
    """A group's collectives, or its messages to and from one peer: calls that a backend runs in order."""

    group: "weakref.ref[ProcessGroup]"
    backend: str
    in_order: bool
    """False for gloo, which works on the host's threads."""
    pending: deque["DeviceCall"] = field(default_factory=deque)
    stream: BackendStream | None = None
    overlaps: bool = False
    """Whether it has had calls that run beside the computing stream."""
    free_from: int = _LONG_AGO
    free_by: int = _LONG_AGO
    """The last finished call ended between these two."""
    samples: defaultdict[tuple[int, bool], Sample] = field(default_factory=lambda: defaultdict(Sample))
    """By operation, and whether it blocks."""
    counted: deque[tuple[Call, Sample]] = field(default_factory=deque)
    """The calls that are not timed. Each gets its estimate once the timed call before it has ended."""
    estimates: int = 0
    estimated_until: int = 0
    """How many have got one since the last timed call, and when on the host's clock the last is to end."""
    has_unmarked: bool = False
    """Whether the backend's stream has such calls with no event behind them."""


class Timer(Protocol):
    """What a call needs of its device's timer."""

    stalls: Stalls
    trusts_handles: bool

    @property
    def clock(self) -> DeviceClock: ...

    def follow(self, pending: "DeviceCall", work: Work | None, outputs: Any) -> float: ...

    def begin_wait(self, pending: "DeviceCall", alone: bool) -> None: ...


@dataclass(eq=False, slots=True)
class DeviceCall:
    timer: Timer
    channel: Channel
    calls: list[Call]
    stream: Any
    ready: Timestamp
    """When the work queued ahead of the call was done."""
    blocking: bool
    work: Work | None = None
    outputs: Any = None
    """These two are held only until the call is waited for or ends, which is as long as the backend does."""
    is_complete: Callable[[], bool] | None = None
    wait: StreamWait | None = None
    host_wait: StreamWait | None = None
    """Where the host itself waits, the computing stream runs dry whichever stream the call is on."""
    waited_alone: bool = True
    done: Timestamp | None = None
    backend_stream: Any = None
    previous: Timestamp | None = None
    """The end of the call before it on the backend's stream, which may be another channel's."""
    may_be_queued: bool = False
    """Whether it may have waited behind a call whose end is not known."""
    completed_by: int | None = None
    """When it was first seen to be complete, on the host's clock."""
    outcome: Timing | None = None
    """Set when it has ended in a way that gives no time."""
    sample: Sample | None = None
    """Set if it continues a run of small calls."""

    @property
    def future_blocks(self) -> bool:
        """Whether taking its future is a wait that can be timed."""
        return (
            _torch.FUTURES_BLOCK_STREAM
            and self.backend_stream is not None
            and self.channel.backend == "nccl2"
        )

    def begin_wait(self, alone: bool = True) -> None:
        self.timer.begin_wait(self, alone)

    def end_wait(self, error: BaseException | None = None) -> None:
        # A wait that times out says nothing of the end of a call on a stream.
        if error is not None and (self.done is None or not self.channel.in_order):
            self.outcome = timing_after(error)
        for wait in (self.wait, self.host_wait):
            if wait is not None and wait.after is None:
                wait.after = self.timer.clock.stamp(wait.stream)

    def writes(self, storages: set[int]) -> bool:
        return not storages.isdisjoint(storages_of(self.outputs))
