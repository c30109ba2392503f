"""The data that everything else passes around: one record per call, and one log per rank."""

import enum
import itertools
import operator
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.members import compact
from rankwise.logging._model.memory import MemoryLog
from rankwise.logging._model.operations import RECV, SEND
from rankwise.logging._model.profile import Profile

Table = NDArray[Any]
"""A structured array: of `RECORD`, or of `BIN`."""


class Timing(enum.IntEnum):
    """How a call's end was found. The first four, and an estimate, give a latency."""

    HOST = 0  # the call returned
    FUTURE = 1  # it was seen to be complete
    WAIT = 2  # the caller's wait() returned
    DEVICE = 3  # events on the device
    BOUNDED = 4  # it ran on the device at some time between its start and its end
    UNTIMED = 5
    FAILED = 6
    UNFINISHED = 7
    ESTIMATED = 8  # a small call on a device, with the times of a sample; it was not seen to end


NEVER = 2**32 - 1
"""The `lead_us` of a call that held nothing up."""


@dataclass(slots=True, eq=False)
class Call:
    """The record of one call, from its beginning until it is packed into a table.

    The fields, with their `struct` codes, are also the stored layout. Times are nanoseconds on the host's
    monotonic clock. Once made, a call is changed only through its methods.
    """

    issued: Annotated[int, "q"]
    """When the host made the call."""
    start: Annotated[int, "q"]
    """When it began to run: on a device, after the work that was queued ahead of it."""
    number: Annotated[int, "q"]
    """The sequence number within the group; for send and recv, within the direction and peer."""
    bytes: Annotated[int, "q"]
    group: Annotated[int, "I"]
    peer: Annotated[int, "i"]
    """The root or peer as a global rank; -1 for none."""
    tag: Annotated[int, "i"]
    step: Annotated[int, "I"]
    gc_us: Annotated[int, "I"]
    """Garbage collection since this rank's previous call."""
    lead_us: Annotated[int, "I"]
    """From the start until its caller, or the computing stream, began to wait. The rest is exposed time."""
    name: Annotated[int, "H"]
    dtype: Annotated[int, "B"]
    site: Annotated[int, "B"] = field(default=0, kw_only=True)
    """Where in the program it was made: a position in its own rank's `sites`, or 0 if that is not known."""
    op: Annotated[int, "B"]
    uneven: Annotated[int, "B"]
    """1 when ranks may pass different sizes."""
    timing: Annotated[int, "B"] = int(Timing.UNFINISHED)
    queued: Annotated[int, "B"] = 0
    """1 when the device was last seen not to have begun the call."""
    end: Annotated[int, "q"] = 0
    """0 while unfinished. It is set last, so a thread that sees it has the final value of every field."""

    @property
    def is_awaited(self) -> bool:
        return self.lead_us != NEVER

    def renumber(self, number: int, peer: int) -> None:
        self.number, self.peer = number, peer

    def mark_queued(self) -> None:
        self.queued = 1

    def mark_started(self, start: int) -> None:
        self.start, self.queued = max(start, self.issued), 0

    def mark_wait(self, since: int | None) -> None:
        """Something has been waiting for the call since then; with None, nothing is."""
        if not self.end:
            self.lead_us = NEVER if since is None else min(max(since - self.start, 0) // 1000, NEVER - 1)

    def finish(self, timing: int, end: int) -> None:
        self.timing = timing
        self.end = end


_LAYOUT = {name: kind.__metadata__[0] for name, kind in Call.__annotations__.items()}
_STRUCT = struct.Struct("<" + "".join(_LAYOUT.values()))
_values = operator.attrgetter(*_LAYOUT)
RECORD = np.dtype([(name, f"<{code}") for name, code in _LAYOUT.items()])


def encode_call(call: Call) -> bytes:
    return _STRUCT.pack(*_values(call))


def pack(calls: Iterable[Call]) -> Table:
    return np.frombuffer(bytearray().join(itertools.starmap(_STRUCT.pack, map(_values, calls))), RECORD)


PAUSED = 2**60
"""The `resumed_at` of a log whose logging is off."""

BIN = np.dtype(
    [
        ("name", "<i8"),
        ("size", "<i8"),  # the row's key in the summary
        ("bucket", "<i8"),  # of latency, or one of the two below
        ("count", "<i8"),
        ("bytes", "<f8"),  # this field and the next three are sums
        ("latency", "<f8"),
        ("tput", "<f8"),
        ("busbw", "<f8"),
        ("smallest", "<i8"),
        ("largest", "<i8"),
    ]
)
UNTIMED_BUCKET, ESTIMATED_BUCKET = -1, -2


def estimated(calls: Table) -> NDArray[np.bool_]:
    is_estimate: NDArray[np.bool_] = calls["timing"] == Timing.ESTIMATED.value
    return is_estimate


def timed(calls: Table) -> NDArray[np.bool_]:
    has_latency: NDArray[np.bool_] = (calls["timing"] <= Timing.DEVICE.value) | estimated(calls)
    return has_latency


def ended(calls: Table) -> NDArray[np.bool_]:
    """Which calls are known to have run between their start and their end."""
    has_span: NDArray[np.bool_] = calls["timing"] <= Timing.BOUNDED.value
    return has_span


def placed(calls: Table) -> NDArray[np.bool_]:
    """Those, and the ones whose span is an estimate."""
    return ended(calls) | estimated(calls)


def open_or_failed(calls: Table) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = (calls["timing"] >= Timing.FAILED.value) & ~estimated(calls)
    return found


def unconfirmed(calls: Table) -> NDArray[np.bool_]:
    """The calls that nothing watched, and after which no call has been seen to end. One could be stuck."""
    unwatched = (estimated(calls) | (calls["timing"] == Timing.UNTIMED.value)) & (calls["number"] >= 0)
    if unwatched.any():
        unwatched &= calls["issued"] > calls["issued"][ended(calls)].max(initial=0)
    found: NDArray[np.bool_] = unwatched
    return found


def exposed_from(calls: Table) -> NDArray[np.int64]:
    """When each call began to hold up its caller or the computing stream; its end if it never did."""
    known = placed(calls) & (calls["lead_us"] != NEVER)
    waited_from = calls["start"] + calls["lead_us"].astype(np.int64) * 1000
    return np.where(known, np.minimum(waited_from, calls["end"]), calls["end"])


@dataclass(slots=True)
class Group:
    """A process group, and how many calls this rank has made in it, logged or not."""

    name: str
    ranks: Sequence[int]
    collectives: int = 0
    sent: dict[int, int] = field(default_factory=dict)
    received: dict[int, int] = field(default_factory=dict)
    shared: bool = True
    """False when other ranks cannot be asked about it: torch does not know it, or its job has ended."""
    description: str = ""
    """Its dimension in a device mesh, or torch's `group_desc`."""
    since: int = 0
    """When it took over the code of a destroyed group, if it did."""
    timeout: float = 0.0
    """The seconds after which its backend gives a call up; 0 if that is not known."""

    def __post_init__(self) -> None:
        self.ranks = compact(self.ranks)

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
        return replace(self, sent=self.sent.copy(), received=self.received.copy())


def without_forgotten(calls: Table, groups: Sequence[Group]) -> Table:
    """The calls, with no number on those of a destroyed group whose code another has taken over."""
    if any(group.since for group in groups):
        calls = calls.copy()
        calls["number"][calls["issued"] < np.array([group.since for group in groups])[calls["group"]]] = -1
    return calls


@dataclass(frozen=True)
class Identity:
    """Which process a log belongs to."""

    rank: int = 0
    world_size: int = 1
    host: str = ""
    accelerator: str | None = None
    backend: str | None = None


Status = Literal["running", "exited", "died", "frozen", "suspended", "unheard", "dumped"]
"""`frozen` is alive but silent, and `suspended` silent because a signal has stopped it. `unheard` is seen to
run, though its log is not being written. `dumped` is known only from torch's flight recorder."""

Work = Literal["", "calls", "batches", "files", "python", "native", "children"]
"""What showed that a rank was making progress."""

Stage = Literal["starting", "job", "ended", "shutdown"]
"""A rank is in `init_process_group`, in its job, past `destroy_process_group`, or past its exit handlers."""

Frames = tuple[str, ...]
"""A stack, innermost last. A frame is `file:line in function`, and then `: source` if that is known."""

MAX_SITES = 256


@dataclass(frozen=True)
class RankLog:
    """One rank's log at one moment. Records name their label, dtype and group by position in its tables."""

    identity: Identity
    calls: Table
    """The window of recent calls and the unfinished ones, by start time."""
    bins: Table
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
    stage: Stage = "job"
    stack: Frames = ()
    """Where a quiet rank was, or where an exception ended it."""
    threads: tuple[Frames, ...] = ()
    """Its other threads that were in a call or in the user's code."""
    workers: tuple[Frames, ...] = ()
    """Its data loader's workers that were stuck."""
    still_ns: int = 0
    """For how long it had been blocked at one place, or in `init_process_group`."""
    worked_at: int = 0
    work: Work = ""
    """When it last made progress, and how."""
    habit_ns: int = 0
    """Its longest earlier pause between calls or steps."""
    pauses: tuple[tuple[int, int], ...] = ()
    """The last few spans in which its logger did not run, as while it was suspended."""
    sampled: str = ""
    """The line that it was on when its stack was last sampled."""
    holds_gil: bool = False
    """Whether `stack` was read from outside, and is that of a thread that held the GIL."""
    sites: tuple[Frames, ...] = ((),)
    error: str = ""
    """The exception that ended the process."""
    signal: str = ""
    """`SIGTERM` if the process was told to stop, or the signal with which it crashed. SIGKILL leaves none."""
    profile: Profile | None = None
    memory: MemoryLog | None = None
    version: int = 3
    """The format that it was read from. Format 1 has no issue times, and exposed times for few calls."""

    @property
    def is_alive(self) -> bool:
        return self.status not in ("exited", "died", "dumped")

    @property
    def last_step(self) -> int:
        """The step that was under way. A killed rank's last call may be newer than its count."""
        counted = self.first_step + self.steps
        return max(counted, int(self.calls["step"].max(initial=0)))

    def ran_since(self, moment: int) -> int:
        """The nanoseconds from then until the log was taken, without its pauses."""
        paused = sum(max(min(end, self.taken_at) - max(start, moment), 0) for start, end in self.pauses)
        return self.taken_at - moment - paused
