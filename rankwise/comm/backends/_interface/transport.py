"""What a backend supplies: a few primitives on contiguous host memory. The rest is composed from them."""

import ctypes
import hashlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from rankwise._common import words
from rankwise.comm._reduction import SUM, Reduction, finish_mean, mean_scale
from rankwise.comm.backends._interface.rendezvous import Rendezvous
from rankwise.comm.backends._interface.staging import Part, as_bytes, host_empty, part_of, split

# Waits for a posted send or receive to end, and returns the peer.
Transfer = Callable[[], int]

# Tags of our own messages. A user's tag is sent as FIRST_USER_TAG + tag.
PRESENCE_TAG, MONITOR_TAG, EXCHANGE_TAG, FIRST_USER_TAG = range(4)

# Large reductions go in pieces of this size, which bounds scratch memory and keeps it in the cache.
PIECE_BYTES = 4 << 20
_ONE_STEP_BYTES = 64 << 10

# Before Python 3.12, os.sched_yield holds the GIL.
_yield_core: Callable[[], object] = (
    ctypes.CDLL(None).sched_yield if os.name == "posix" else lambda: time.sleep(0)
)
_EAGER_SECONDS = 0.002
_CHECK_SECONDS = 0.02


class PeerLostError(DistBackendError):
    """A transfer cannot end, because its peer has died or left the group."""


@lru_cache(maxsize=1024)
def signature(*call: object) -> int:
    """A number that is equal on ranks which make the same call. Millions of them add up within an int64."""
    return int.from_bytes(hashlib.blake2b(repr(call).encode(), digest_size=5).digest(), "little")


def pieces(data: Tensor, nbytes: int) -> Iterator[Tensor]:
    """Flat views of a contiguous tensor, of at most `nbytes` each."""
    flat, step = data.view(-1), nbytes // data.element_size()
    return (flat[start : start + step] for start in range(0, len(flat), step))


class Transport(ABC):
    """One group's connection to a backend. Collectives block, and are called one at a time.

    Ranks are relative to the group. Tensors are flat and hold bytes, except in reductions.
    """

    name: str
    # Whether waits poll, and so notice the time-out and Ctrl-C. Other waits stay off the caller's thread.
    collectives_poll = True
    transfers_poll = True
    max_tag = 2**31 - 1
    longest_sleep = 0.001
    # A peer may finish a call and exit before we finish it, so its exit is an error only after this long.
    grace_seconds = 2.0

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rank, self.size, self.ranks = rendezvous.rank, rendezvous.size, rendezvous.ranks
        self.timeout = rendezvous.timeout
        self.own_timeout: float | None = None  # that of the running collective, if it was given one
        self.failure: str | None = None

    @abstractmethod
    def broadcast(self, data: Tensor, root: int) -> None: ...

    @abstractmethod
    def all_gather(self, data: Tensor) -> None:
        """`data` has an equal part for each rank, and this rank's is filled. Fill the others."""

    @abstractmethod
    def exchange(self, incoming: Sequence[Part], outgoing: Sequence[Part]) -> None:
        """Send `outgoing[r]` to each peer r, and fill `incoming[r]` from it. This rank's own are not used."""

    @abstractmethod
    def send(self, data: Part, peer: int, tag: int, dtype: torch.dtype) -> Transfer:
        """Post a message, without waiting. A transport may compare the two ends' dtypes."""

    @abstractmethod
    def recv(self, data: Part, peer: int | None, tag: int, dtype: torch.dtype) -> Transfer:
        """Post a receive, without waiting. None is any peer."""

    @abstractmethod
    def close(self, *, clean: bool) -> None:
        """Release the backend's resources. `clean` is false if a call failed or was cut short."""

    def connect(self) -> None:  # noqa: B027
        """The part of setting up that cannot poll. It runs as the group's first collective."""

    def disconnect(self) -> None:  # noqa: B027
        """Undoes `connect`, as the last collective of a group in which no call has failed."""

    def exited_peers(self, *, collective: bool) -> list[int]:
        """Peers known to have exited or closed the group."""
        return []

    def absent(self) -> list[int]:
        """Peers known not to have reached the running collective."""
        return []

    def exited_before_call(self) -> list[int]:
        """Peers known to have exited without reaching the running collective."""
        return []

    def agree(self, call: int, balance: int = 0) -> None:
        """Begin a collective. It fails unless all ranks pass one signature, and balances that add up to 0."""
        if self.total(call + balance) != call * self.size:
            raise DistBackendError(self.disagreed("a peer"))

    def total(self, number: int) -> int:
        """The sum of every rank's `number`."""
        numbers = host_empty(self.size, torch.int64).fill_(number)
        self.all_gather(as_bytes(numbers))
        return int(numbers.sum())

    def barrier(self) -> None:
        self.agree(signature("barrier"))

    def all_to_all(self, incoming: Sequence[Part], outgoing: Sequence[Part]) -> None:
        self.exchange(incoming, outgoing)
        target, source = incoming[self.rank], outgoing[self.rank]
        if source.nbytes and target.address != source.address:
            ctypes.memmove(target.address, source.address, source.nbytes)

    def reduce(self, data: Tensor, reduction: Reduction, root: int) -> None:
        """Only the root's `data` is changed."""
        for piece in pieces(data, PIECE_BYTES) if len(data) else [data]:
            own = piece if self.rank == root else piece.clone()
            self.all_reduce(own if reduction.factor is None else own.copy_(reduction.scaled(own)), reduction)

    def agree_and_reduce(self, data: Tensor, reduction: Reduction) -> None:
        """A whole all-reduce of a tensor that needs no staging."""
        self.agree(signature("all_reduce", data.numel(), data.dtype, reduction.name))
        self.all_reduce(data, reduction)

    def all_reduce(self, data: Tensor, reduction: Reduction) -> None:
        """Reduce `data`, which is contiguous and of any shape, in place."""
        if not reduction.is_library_sum(data.dtype):
            self._reduce_with_torch(data, reduction)
        elif reduction.average:
            self.library_sum(data.mul_(mean_scale(self.size)))
            finish_mean(data, self.size)
        else:
            self.library_sum(data)

    def library_sum(self, data: Tensor) -> None:
        """Add up `data`, of one of `NATIVE_SUM_DTYPES`, in place."""
        self._reduce_with_torch(data, SUM)

    def _reduce_with_torch(self, data: Tensor, reduction: Reduction) -> None:
        for piece in pieces(data, PIECE_BYTES):
            share = len(piece) // self.size if piece.nbytes * self.size > _ONE_STEP_BYTES else 0
            even, rest = piece[: share * self.size], piece[share * self.size :]
            if share:
                own = even[self.rank * share :][:share]
                Transport.reduce_scatter(self, own, even, [share] * self.size, reduction)
                self.all_gather(as_bytes(even))
            if len(rest):
                parts = host_empty(self.size * len(rest), data.dtype).view(self.size, -1)
                parts[self.rank] = rest
                self.all_gather(as_bytes(parts.view(-1)))
                reduction.combine(parts.unbind(), rest)

    def reduce_scatter(self, out: Tensor, data: Tensor, counts: Sequence[int], reduction: Reduction) -> None:
        """`data` holds `counts[r]` elements for rank r. Reduce those meant for this rank into `out`."""
        parts = host_empty(self.size * len(out), data.dtype)
        sizes = [count * data.element_size() for count in counts]
        self.all_to_all(split(part_of(parts), [out.nbytes] * self.size), split(part_of(data), sizes))
        reduction.combine(parts.view(self.size, len(out)).unbind(), out)

    def timeout_for(self, peers: list[int] | None = None) -> float:
        """The time-out of the running collective, or of a transfer with `peers`."""
        return self.timeout if peers is not None else self.own_timeout or self.timeout

    def wait_until(self, ready: Callable[[], object], peers: list[int] | None = None) -> None:
        """Poll until `ready()`, yielding the core at first, then sleeping for longer and longer."""
        start = active = checked = time.monotonic()
        while True:
            before = time.monotonic()
            if ready():
                return
            now = time.monotonic()
            if now - before > 30e-6:
                active = now  # a slow poll means that data is moving, which sleeping would throttle
            if now - checked > _CHECK_SECONDS:
                checked = now
                self.check(now - start, peers)
            if now - active < _EAGER_SECONDS:
                _yield_core()
            else:
                time.sleep(min((now - active) / 32, self.longest_sleep))

    def check(self, waited: float, peers: list[int] | None = None) -> None:
        """Raise if the group has failed, a peer has exited or time is up. A transfer passes its `peers`."""
        if self.failure is not None:
            raise DistBackendError(self.failure)
        if peers is None and (gone := self.exited_before_call()):
            raise DistBackendError(self.lost(gone))
        if waited > self.timeout_for(peers):
            raise DistBackendError(self.timed_out(peers))

    def timed_out(self, peers: list[int] | None) -> str:
        awaited = self.absent() if peers is None else peers
        whom = self.name_peers(awaited) if awaited else "a peer, which has died, hangs or made another call"
        return f"timed out after {self.timeout_for(peers):g} s waiting for {whom}"

    def disagreed(self, who: str) -> str:
        return f"{who} made another call, or passed another size, dtype, root or reduction"

    def lost(self, peers: Sequence[int]) -> str:
        return f"{self.name_peers(peers)} died or left the group"

    def name_peers(self, peers: Sequence[int]) -> str:
        return words.ranks(self.ranks[peer] for peer in peers)
