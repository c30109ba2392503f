"""Sends and receives through shared memory.

Each ordered pair of ranks has a ring of cells. The sender cuts a message into cells and counts those that it
has filled, and the receiver counts those that it has emptied. A thread that waits moves the cells itself.
While none does, a background thread moves them, so that a transfer overlaps the program's computing.
"""

import ctypes
import itertools
import math
import threading
import time
from collections import Counter, deque
from ctypes import memmove
from dataclasses import dataclass

import torch
from torch.distributed import DistBackendError

from rankwise._common.background import Background
from rankwise.comm.backends._interface.staging import Part, host_empty, part_of
from rankwise.comm.backends._interface.transport import PeerLostError, Transfer, Transport, signature
from rankwise.comm.backends._transports.shm_mapping import Mapping

_CELLS = 4
_HEADER_BYTES = 64  # each cell begins with its message's tag, size and dtype
_LEAST_CELL, _MOST_CELL, _ALL_RINGS = 16 << 10, 256 << 10, 32 << 20
_SPINS = range(100)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.01


def counter_bytes(size: int) -> int:
    """Each rank has a row of its own, with two counts for every peer."""
    return size * _row_words(size) * 8


def ring_bytes(size: int) -> int:
    """Of all rings. Only the pages that come to be used are reserved."""
    return size * size * _CELLS * _cell_bytes(size)


def _row_words(size: int) -> int:
    return -(-2 * size // 16) * 16


def _cell_bytes(size: int) -> int:
    return max(_LEAST_CELL, min(_MOST_CELL, _ALL_RINGS // (_CELLS * size * size) & -4096))


@dataclass(eq=False, slots=True)
class _Message:
    """A posted send or receive, or a message that has come before its receive was posted."""

    data: Part
    peer: int | None
    tag: int
    dtype: torch.dtype | int
    """Of a message that has come early, only its signature is known."""
    order: int
    nbytes: int = 0
    """What the sender has sent, which may be less than the receiver's tensor holds."""
    moved: int = 0
    done: bool = False
    error: str = ""


class Messages:
    """`counters` and `rings` are offsets into the mapping."""

    def __init__(self, transport: Transport, mapping: Mapping, counters: int, rings: int) -> None:
        self._transport, self._mapping, self._rank, size = transport, mapping, transport.rank, transport.size
        self._size, self._row, self._cell = size, _row_words(size), _cell_bytes(size)
        self._words, self._counters, self._rings = memoryview(mapping.memory).cast("q"), counters // 8, rings
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(mapping.memory))
        self._peers = [peer for peer in range(size) if peer != self._rank]
        self._reserved: dict[int, int] = {}
        """How much of each cell, by its offset."""
        self._sending: dict[int, deque[_Message]] = {}
        self._posted: dict[tuple[int | None, int], deque[_Message]] = {}
        self._early: dict[tuple[int | None, int], deque[_Message]] = {}
        self._arriving: dict[int, _Message] = {}
        self._wanted = Counter[int | None]()
        """How many unfinished receives name each peer."""
        self._order, self._lock, self._background = itertools.count(), threading.Lock(), Background()
        self._moved_at = self._polled_at = 0.0

    def send(self, data: Part, peer: int, tag: int, dtype: torch.dtype) -> Transfer:
        message = _Message(data, peer, tag, dtype, 0, data.nbytes)
        with self._lock:
            self._sending.setdefault(peer, deque()).append(message)
            self._push(peer)
        return self._transfer(message)

    def recv(self, data: Part, peer: int | None, tag: int, dtype: torch.dtype) -> Transfer:
        message = _Message(data, peer, tag, dtype, next(self._order))
        with self._lock:
            self._wanted[peer] += 1
            sources = (self._peers if peer is None else [peer]) if self._early else []
            if (early := _take_oldest(self._early, [(source, tag) for source in sources])) is not None:
                self._take_over(message, early)
            else:
                self._posted.setdefault((peer, tag), deque()).append(message)
        return self._transfer(message)

    def close(self) -> None:
        self._background.stop()

    def _transfer(self, message: _Message) -> Transfer:
        peers = self._peers if message.peer is None else [message.peer]

        def is_done() -> bool:
            if not message.done:
                self._polled_at = time.monotonic()
                self._move()
            return message.done

        def finish() -> int:
            try:
                if not any(is_done() for _ in _SPINS):
                    self._transport.wait_until(is_done, peers)
            except PeerLostError:
                if not is_done():  # it may have sent the message just before it left
                    self._withdraw(message)
                    raise
            if message.error:
                raise DistBackendError(message.error)
            return -1 if message.peer is None else message.peer

        if not message.done:
            self._moved_at = time.monotonic()
            self._background.schedule(self._move_unawaited, _FIRST_PAUSE)
        return finish

    def _move_unawaited(self) -> float:
        try:
            while self._transport.failure is None and (self._sending or self._wanted):
                if time.monotonic() - self._polled_at < _FIRST_PAUSE:
                    return _FIRST_PAUSE
                if not self._move():
                    return min((time.monotonic() - self._moved_at) / 8, _LONGEST_PAUSE)
                self._moved_at = time.monotonic()
        except DistBackendError:
            pass  # the thread that waits for the message meets it again
        return math.inf

    def _move(self) -> int:
        """Fill and empty the cells that are ready, and return how many they were."""
        with self._lock:
            count = sum(map(self._push, list(self._sending))) if self._sending else 0
            for peer in self._peers if None in self._wanted else list(self._wanted):
                count += self._pull(peer)  # type: ignore[arg-type]
        return count

    def _push(self, peer: int) -> int:
        words, queue, room = self._words, self._sending[peer], self._cell - _HEADER_BYTES
        own = self._counters + self._rank * self._row + peer
        emptied = self._counters + peer * self._row + self._size + self._rank
        first = filled = words[own]
        while queue and filled - words[emptied] < _CELLS:
            message, cell = queue[0], self._cell_at(self._rank, peer, filled)
            nbytes = min(room, message.nbytes - message.moved)
            if self._reserved.get(cell, 0) < _HEADER_BYTES + nbytes:
                self._mapping.reserve(cell, _HEADER_BYTES + nbytes)
                self._reserved[cell] = _HEADER_BYTES + nbytes
            at = cell // 8
            words[at], words[at + 1], words[at + 2] = message.tag, message.nbytes, signature(message.dtype)
            memmove(self._address + cell + _HEADER_BYTES, message.data.address + message.moved, nbytes)
            message.moved += nbytes
            words[own] = filled = filled + 1
            if message.moved == message.nbytes:
                queue.popleft().done = True
        if not queue:
            del self._sending[peer]
        return filled - first

    def _pull(self, peer: int) -> int:
        """Cells that no receive could want stay where they are, which holds their sender back."""
        words, wanted = self._words, self._wanted
        own = self._counters + self._rank * self._row + self._size + peer
        filled = self._counters + peer * self._row + self._rank
        first = emptied = words[own]
        while emptied < words[filled] and (peer in wanted or None in wanted):
            cell = self._cell_at(peer, self._rank, emptied)
            message = self._arriving.get(peer) or self._begin(peer, *words[cell // 8 : cell // 8 + 3])
            nbytes = min(self._cell - _HEADER_BYTES, message.nbytes - message.moved)
            if not message.error:
                memmove(message.data.address + message.moved, self._address + cell + _HEADER_BYTES, nbytes)
            message.moved += nbytes
            words[own] = emptied = emptied + 1
            if message.moved == message.nbytes:
                del self._arriving[peer]
                self._end(message)
        return emptied - first

    def _begin(self, peer: int, tag: int, nbytes: int, dtype: int) -> _Message:
        """The receive for a message whose first cell has come. Without one, it gets memory of its own."""
        message = _take_oldest(self._posted, [(peer, tag), (None, tag)])
        if message is None:
            message = _Message(part_of(host_empty(nbytes)), peer, tag, dtype, next(self._order), nbytes)
            self._early.setdefault((peer, tag), deque()).append(message)
            self._wanted[peer] += 1  # until it is whole
        else:
            self._match(message, peer, nbytes, dtype)
        self._arriving[peer] = message
        return message

    def _take_over(self, message: _Message, early: _Message) -> None:
        assert early.peer is not None
        self._match(message, early.peer, early.nbytes, early.dtype)
        if not message.error:
            memmove(message.data.address, early.data.address, early.moved)
        message.moved = early.moved
        if early.done:
            self._end(message)
        else:
            self._end(early)
            self._arriving[early.peer] = message

    def _match(self, message: _Message, peer: int, nbytes: int, dtype: object) -> None:
        if message.peer is None:
            self._unwant(None)
            self._wanted[peer] += 1
        message.peer, message.nbytes = peer, nbytes
        if dtype != signature(message.dtype):
            message.error = f"{self._transport.name_peers([peer])} sent another dtype than {message.dtype}"
        elif nbytes > message.data.nbytes:
            sender = self._transport.name_peers([peer])
            message.error = f"{sender} sent {nbytes:,} bytes, but the tensor holds {message.data.nbytes:,}"

    def _end(self, message: _Message) -> None:
        self._unwant(message.peer)
        message.done = True

    def _unwant(self, peer: int | None) -> None:
        self._wanted[peer] -= 1
        if not self._wanted[peer]:
            del self._wanted[peer]

    def _withdraw(self, message: _Message) -> None:
        with self._lock:
            if message in self._posted.get(key := (message.peer, message.tag), ()):
                self._posted[key].remove(message)
                self._unwant(message.peer)

    def _cell_at(self, sender: int, receiver: int, count: int) -> int:
        return self._rings + ((sender * self._size + receiver) * _CELLS + count % _CELLS) * self._cell


def _take_oldest(
    queues: dict[tuple[int | None, int], deque[_Message]], keys: list[tuple[int | None, int]]
) -> _Message | None:
    found = [key for key in keys if queues.get(key)]
    if not found:
        return None
    key = found[0] if len(found) == 1 else min(found, key=lambda own: queues[own][0].order)
    message = queues[key].popleft()
    if not queues[key]:
        del queues[key]
    return message
