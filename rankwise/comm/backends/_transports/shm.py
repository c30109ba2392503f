"""The shm backend: collectives through memory that the ranks of one host share.

Ranks advance in steps. In each, a rank fills its own slot, publishes the step's number, waits until every
peer has published it too, and reads their slots. No rank can be two steps ahead of another, so two sets of
slots, used in turn, are enough.

There are no memory fences. This relies on x86-64, which does not reorder a store with a store or a load with
a load, and on memmove fencing any non-temporal stores that it uses. See `require_shm`.
"""

import logging
from collections.abc import Sequence
from ctypes import memmove
from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from rankwise._common.process import pid_space
from rankwise.comm._reduction import Reduction
from rankwise.comm.backends._installed import require_shm
from rankwise.comm.backends._interface.rendezvous import Rendezvous
from rankwise.comm.backends._interface.staging import Part
from rankwise.comm.backends._interface.transport import PeerLostError, Transfer, Transport, pieces
from rankwise.comm.backends._transports.gloo import GlooTransport
from rankwise.comm.backends._transports.shm_mapping import Mapping
from rankwise.comm.backends._transports.shm_messages import Messages, counter_bytes, ring_bytes

# Each rank has two cache lines to itself. They hold its step, then its call, its balance and its longest
# part, each for an even and for an odd step.
_WORDS = 16
_SLOT_BYTES = 1 << 20
_GROUP_BYTES = 8 << 20
# With more than two ranks, above this size each rank reduces only its share, and gathers the rest.
_ONE_STEP_BYTES = 32 << 10
_SPINS = range(200)


require = require_shm


def connect(rendezvous: Rendezvous) -> Transport:
    if len(set(rendezvous.exchange(pid_space()))) == 1:
        return ShmTransport(rendezvous)
    if rendezvous.rank == 0:
        logging.getLogger("rankwise").warning(
            "rankwise: a shm group of %d ranks spans hosts, so gloo carries it.", rendezvous.size
        )
    return GlooTransport(rendezvous)


class ShmTransport(Transport):
    name = "shm"

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous)
        size = rendezvous.size
        self._slot = max(1 << 16, min(_SLOT_BYTES, _GROUP_BYTES // (2 * size) & -4096))
        header = -(-(size * _WORDS * 8 + counter_bytes(size)) // 4096) * 4096
        end = header + 2 * size * self._slot
        self._mapping = Mapping(rendezvous, end, ring_bytes(size))
        self._words = memoryview(self._mapping.memory)[:header].cast("q")
        self._messages = Messages(self, self._mapping, size * _WORDS * 8, end)
        with torch.inference_mode(False):  # a tensor made in that mode can be written only in it
            slots = torch.frombuffer(self._mapping.memory, dtype=torch.uint8)[header:end]
            self._slots = slots.view(2, size, -1)
        self._addresses: list[list[int]] = [[slot.data_ptr() for slot in slots] for slots in self._slots]
        self._views: dict[tuple[object, ...], list[list[Tensor]]] = {}
        self._peers = [peer for peer in range(size) if peer != self.rank]
        self._own_word, self._peer_words = self.rank * _WORDS, [peer * _WORDS for peer in self._peers]
        self._step = self._call = self._balance = 0

    def agree(self, call: int, balance: int = 0) -> None:
        """It needs no step of its own, since every step compares the ranks' calls."""
        self._call, self._balance = call, balance

    def barrier(self) -> None:
        super().barrier()
        self._sync()

    def all_reduce(self, data: Tensor, reduction: Reduction) -> None:
        nbytes = data.nbytes
        reduce = self._reduce_whole if self.size <= 2 or nbytes <= _ONE_STEP_BYTES else self._reduce_shares
        if nbytes <= self._slot:
            reduce(data, reduction)
        else:
            for piece in pieces(data, self._slot):
                reduce(piece, reduction)

    def broadcast(self, data: Tensor, root: int) -> None:
        address = data.data_ptr()
        for start, length in _spans(len(data), self._slot):
            if self.rank == root:
                memmove(self._next_slot(), address + start, length)
            side = self._sync()
            if self.rank != root:
                memmove(address + start, self._addresses[side][root], length)

    def all_gather(self, data: Tensor) -> None:
        address, share = data.data_ptr(), len(data) // self.size
        for start, length in _spans(share, self._slot):
            memmove(self._next_slot(), address + self.rank * share + start, length)
            slots = self._addresses[self._sync()]
            for peer in self._peers:
                memmove(address + peer * share + start, slots[peer], length)

    def reduce_scatter(self, out: Tensor, data: Tensor, counts: Sequence[int], reduction: Reduction) -> None:
        item, firsts = data.element_size(), [0, *accumulate(counts)]
        room = self._slot // self.size // 64 * 64 // item  # a slot has a compartment for each rank
        own = data[firsts[self.rank] : firsts[self.rank + 1]]
        for start, _ in _spans(max(counts), room):
            slot = self._next_slot()
            for peer in self._peers:
                if (count := min(room, counts[peer] - start)) > 0:
                    source = data.data_ptr() + (firsts[peer] + start) * item
                    memmove(slot + peer * room * item, source, count * item)
            side = self._sync()
            if len(result := out[start : start + room]):
                parts = self._parts(data.dtype, result.shape, self.rank * room * item)[side].copy()
                parts[self.rank] = own[start : start + room]
                reduction.combine(parts, result)

    def exchange(self, incoming: Sequence[Part], outgoing: Sequence[Part]) -> None:
        """The first step also tells every rank the balances, and how many steps there will be."""
        rank, words, room = self.rank, self._words, self._slot // max(self.size - 1, 1) // 64 * 64
        place, start, longest = 3 + (~self._step & 1), 0, 1
        words[self._own_word + place] = self._balance
        words[self._own_word + place + 2] = max([outgoing[peer].nbytes for peer in self._peers], default=0)
        while start < longest:
            slot = self._next_slot()  # it has a compartment for each peer
            for peer in self._peers:
                address, nbytes, _ = outgoing[peer]
                if nbytes > start:
                    memmove(slot + (peer - (peer > rank)) * room, address + start, min(room, nbytes - start))
            slots = self._addresses[self._sync()]
            if not start:
                if sum(words[place : self.size * _WORDS : _WORDS]):
                    raise DistBackendError(self.disagreed("a peer"))
                longest = max(words[place + 2 : self.size * _WORDS : _WORDS])
            for peer in self._peers:
                address, nbytes, _ = incoming[peer]
                if nbytes > start:
                    source = slots[peer] + (rank - (rank > peer)) * room
                    memmove(address + start, source, min(room, nbytes - start))
            start += room

    def send(self, data: Part, peer: int, tag: int, dtype: torch.dtype) -> Transfer:
        return self._messages.send(data, peer, tag, dtype)

    def recv(self, data: Part, peer: int | None, tag: int, dtype: torch.dtype) -> Transfer:
        return self._messages.recv(data, peer, tag, dtype)

    def check(self, waited: float, peers: list[int] | None = None) -> None:
        super().check(waited, peers)
        if peers and not any(map(self._mapping.holds, peers)):
            raise PeerLostError(self.lost(peers))

    def absent(self) -> list[int]:
        return [peer for peer in self._peers if self._words[peer * _WORDS] < self._step]

    def exited_peers(self, *, collective: bool) -> list[int]:
        return [peer for peer in self._peers if not self._mapping.holds(peer)]

    def exited_before_call(self) -> list[int]:
        # Check `absent` again afterwards: a peer may have published its step just before it exited.
        gone = {peer for peer in self.absent() if not self._mapping.holds(peer)}
        return sorted(gone.intersection(self.absent()))

    def close(self, *, clean: bool) -> None:
        self._messages.close()
        self._mapping.close()

    def _reduce_whole(self, data: Tensor, reduction: Reduction) -> None:
        """One step: every rank reduces all of `data`."""
        memmove(self._next_slot(), data.data_ptr(), data.nbytes)
        parts = self._parts(data.dtype, data.shape, 0)[self._sync()]
        if self.size == 2:
            parts = [parts[0], data] if self.rank else [data, parts[1]]  # one buffer fewer to read
        reduction.combine(parts, data)

    def _reduce_shares(self, data: Tensor, reduction: Reduction) -> None:
        """Two steps: every rank reduces its share of `data`, then collects the other shares."""
        address, nbytes = data.data_ptr(), data.nbytes
        share = -(-nbytes // (64 * self.size)) * 64
        edges = [min(rank * share, nbytes) for rank in range(self.size + 1)]
        start, end = edges[self.rank : self.rank + 2]
        memmove(self._next_slot(), address, nbytes)
        side = self._sync()
        parts = self._parts(data.dtype, ((end - start) // data.element_size(),), start)
        reduction.combine(parts[side], parts[1 - side][self.rank])
        for rank, slot in enumerate(self._addresses[self._sync()]):
            memmove(address + edges[rank], slot + edges[rank], edges[rank + 1] - edges[rank])

    def _next_slot(self) -> int:
        return self._addresses[~self._step & 1][self.rank]

    def _parts(self, dtype: torch.dtype, shape: tuple[int, ...], offset: int) -> list[list[Tensor]]:
        """A tensor at `offset` in each slot, by side and rank. Making one is slow, so they are kept."""
        parts = self._views.get((dtype, shape, offset))
        if parts is None:
            if len(self._views) * self.size > 4096:
                self._views.clear()
            with torch.inference_mode(False):
                region = self._slots[:, :, offset:].view(dtype)[:, :, : torch.Size(shape).numel()]
                parts = [[slot.view(shape) for slot in side] for side in region]
            self._views[dtype, shape, offset] = parts
        return parts

    def _sync(self) -> int:
        """Publish the next step, wait for every peer to, and return which set of slots to read."""
        words, call = self._words, self._call
        step = self._step = self._step + 1
        side = step & 1
        words[self._own_word + 1 + side] = call
        words[self._own_word] = step
        for word in self._peer_words:
            for _ in _SPINS:
                if words[word] >= step:
                    break
            else:
                self._await_word(word, step)
            if words[word + 1 + side] != call:
                raise DistBackendError(self.disagreed(self.name_peers([word // _WORDS])))
        return side

    def _await_word(self, word: int, step: int) -> None:
        self.wait_until(lambda: self._words[word] >= step)


def _spans(total: int, most: int) -> list[tuple[int, int]]:
    """(start, length) of each step's part. An empty call takes a step too, so that a mismatch shows."""
    return [(start, min(most, total - start)) for start in range(0, max(total, 1), most)]
