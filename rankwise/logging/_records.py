"""The data that everything else passes around: one record per call, and one log per rank."""

import enum
import struct
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._operations import RECV, SEND

Table = NDArray[Any]
"""A structured array: of `RECORD`, or of `CELL`."""

RECORD = np.dtype(
    [
        ("end", "<i8"),  # nanoseconds on the host's monotonic clock; 0 while unfinished
        ("start", "<i8"),
        ("number", "<i8"),  # within the group; for send and recv, within the direction and peer
        ("bytes", "<i8"),
        ("group", "<u4"),
        ("peer", "<i4"),  # the root or peer as a global rank; -1 for none
        ("tag", "<i4"),
        ("step", "<u4"),
        ("gc_us", "<u4"),  # garbage collection since this rank's previous call
        ("lead_us", "<u4"),  # from the start until the caller began to wait
        ("name", "<u2"),
        ("dtype", "<u2"),
        ("op", "u1"),
        ("timing", "u1"),
        ("uneven", "u1"),  # 1 when ranks may pass different sizes
        ("overtakes", "u1"),  # 1 when the caller went on from its previous call to this without waiting
    ]
)
RECORD_STRUCT = struct.Struct("<qqqqIiiIIIHHBBBB")

# A call is a plain list until it is packed into a record, because nothing in Python is cheaper to make.
# END is set last, so a thread that sees it set has the final value of everything else.
Call = list[int]
END, START, NUMBER, BYTES, GROUP, PEER, TAG, STEP, GC_US, LEAD_US, NAME, DTYPE, OP, TIMING = range(14)

NEVER = 2**32 - 1
"""The `lead_us` of a call that its caller did not wait for."""

PAUSED = 2**60
"""The `resumed_at` of a log whose logging is off."""

CELL = np.dtype(
    [
        ("name", "<i8"),
        ("size", "<i8"),  # the row's key in the summary
        ("bucket", "<i8"),  # of latency; -1 for calls without one
        ("count", "<i8"),
        ("bytes", "<f8"),  # this field and the next three are sums
        ("latency", "<f8"),
        ("tput", "<f8"),
        ("busbw", "<f8"),
        ("smallest", "<i8"),
        ("largest", "<i8"),
    ]
)


class Timing(enum.IntEnum):
    """How a call's end was found. The first four give a latency."""

    HOST = 0  # the call returned
    FUTURE = 1  # its future completed
    WAIT = 2  # the caller's wait() returned
    DEVICE = 3  # events on the device
    UNTIMED = 4
    FAILED = 5
    UNFINISHED = 6


def timed(calls: Table) -> NDArray[np.bool_]:
    has_latency: NDArray[np.bool_] = calls["timing"] <= Timing.DEVICE
    return has_latency


@dataclass(slots=True)
class Group:
    """A process group, and how many calls this rank has made in it, logged or not."""

    name: str
    ranks: tuple[int, ...]
    collectives: int = 0
    sent: dict[int, int] = field(default_factory=dict)
    received: dict[int, int] = field(default_factory=dict)
    shared: bool = True
    """False when other ranks cannot be asked about it: torch does not know it, or its job has ended."""

    def issued(self, op: int, peer: int) -> int:
        """How many calls share their numbering with one of this operation and peer."""
        if op in (SEND, RECV):
            return (self.sent if op == SEND else self.received).get(peer, 0)
        return self.collectives

    def set_issued(self, op: int, peer: int, count: int) -> None:
        if op in (SEND, RECV):
            (self.sent if op == SEND else self.received)[peer] = count
        else:
            self.collectives = count

    def copy(self) -> "Group":
        return Group(
            self.name, self.ranks, self.collectives, self.sent.copy(), self.received.copy(), self.shared
        )


@dataclass(frozen=True)
class Identity:
    """Which process a log belongs to."""

    rank: int = 0
    world_size: int = 1
    host: str = ""
    accelerator: str | None = None
    backend: str | None = None


Status = Literal["running", "exited", "died", "frozen"]


@dataclass(frozen=True)
class RankLog:
    """One rank's log at one moment. Records name their label, dtype and group by position in its tables."""

    identity: Identity
    calls: Table
    """The window of recent calls and the unfinished ones, by start time."""
    cells: Table
    """Totals of all finished calls, those that have left the window too."""
    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    groups: tuple[Group, ...]
    taken_at: int
    """On the records' clock."""
    clock_origin: int
    """What turns the records' clock into nanoseconds since 1970."""
    resumed_at: int = 0
    """When logging was last switched on. Calls made while it was off are not counted."""
    steps: int = 0
    """How many were marked, after the `first_step` that came before this log began."""
    first_step: int = 0
    status: Status = "running"
    stack: tuple[str, ...] = ()
    """Where a quiet rank was, or where an exception ended it; innermost last."""
    error: str = ""
    """The exception that ended the process."""
