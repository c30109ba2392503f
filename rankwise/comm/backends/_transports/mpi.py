"""The mpi backend, on mpi4py. Every call is a nonblocking one that we poll, since MPI has no time-outs."""

import threading
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rankwise.comm._reduction import NATIVE_SUM_DTYPES
from rankwise.comm.backends._interface.rendezvous import Rendezvous
from rankwise.comm.backends._interface.staging import Part, host_empty, part_of, split
from rankwise.comm.backends._interface.transport import (
    EXCHANGE_TAG,
    PIECE_BYTES,
    PRESENCE_TAG,
    Transfer,
    Transport,
)
from rankwise.comm.backends._transports import mpi_library

# Before MPI 4 a count is a C int. A longer message is described as one element of a type made for it.
_BLOCK_BYTES = 1 << 30
# How often to poll before yielding the core. A larger sum polls more, for about the time of its transfer.
_SPINS, _BYTES_PER_SPIN = 100, 256
# From here up to one piece, two ranks sum faster by swapping halves than by MPICH's own all-reduce.
_PAIR_BYTES = 1 << 20


class MpiTransport(Transport):
    name = "mpi"
    longest_sleep = 0.0002  # MPI moves data only while it is polled

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous)
        self._library, self._comm = mpi_library.communicator(rendezvous)
        mpi = self._mpi = self._library.mpi
        self.max_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        datatypes = mpi.FLOAT, mpi.DOUBLE, mpi.INT32_T, mpi.INT64_T
        self._types = dict(zip(NATIVE_SUM_DTYPES, datatypes, strict=True))
        self._memory = mpi.buffer.fromaddress
        self._transfers: dict[int, tuple[Any, Part, bool]] = {}
        self._begun = 0
        # A rank that leaves tells the next one how many collectives it took part in. If the group is then
        # stuck in a later one, that rank's error ends the job, long before the time-out would.
        self._previous = (self.rank - 1) % self.size
        self._previous_count = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._exit_notice = self._comm.Irecv(
            self._message(part_of(self._previous_count)), self._previous, PRESENCE_TAG
        )
        self._listening = threading.Lock()

    def library_sum(self, data: Tensor) -> None:
        address, nbytes, datatype = data.data_ptr(), data.nbytes, self._types[data.dtype]
        if self.size == 2 and _PAIR_BYTES <= nbytes <= PIECE_BYTES:
            self._sum_in_pair(data)
        else:
            for start in range(0, nbytes, PIECE_BYTES):
                piece = self._memory(address + start, min(PIECE_BYTES, nbytes - start))
                request = self._comm.Iallreduce(self._mpi.IN_PLACE, (piece, datatype))
                self._collective(request.Test, data, spins=_SPINS + len(piece) // _BYTES_PER_SPIN)

    def total(self, number: int) -> int:
        numbers = array("q", (number,))
        request = self._comm.Iallreduce(self._mpi.IN_PLACE, (numbers, self._mpi.INT64_T))
        self._collective(request.Test, numbers)
        return numbers[0]

    def broadcast(self, data: Tensor, root: int) -> None:
        self._collective(self._comm.Ibcast(self._message(part_of(data)), root).Test, data)

    def all_gather(self, data: Tensor) -> None:
        if (whole := part_of(data)).nbytes <= _BLOCK_BYTES:
            self._collective(self._comm.Iallgather(self._mpi.IN_PLACE, self._message(whole)).Test, data)
        else:  # MPI libraries overflow when they add up the counts
            parts = split(whole, [whole.nbytes // self.size] * self.size)
            self.exchange(parts, [parts[self.rank]] * self.size)

    def exchange(self, incoming: Sequence[Part], outgoing: Sequence[Part], spins: int = _SPINS) -> None:
        peers, requests = [(self.rank + step) % self.size for step in range(1, self.size)], list[Any]()
        for post, parts in (self._comm.Irecv, incoming), (self._comm.Isend, outgoing):
            requests += [post(self._message(parts[at]), at, EXCHANGE_TAG) for at in peers if parts[at].nbytes]
        self._collective(lambda: self._mpi.Request.Testall(requests), incoming, outgoing, spins=spins)

    def send(self, data: Part, peer: int, tag: int, dtype: torch.dtype) -> Transfer:
        return self._transfer(self._comm.Isend(self._message(data), peer, tag), data, peer, receiving=False)

    def recv(self, data: Part, peer: int | None, tag: int, dtype: torch.dtype) -> Transfer:
        request = self._comm.Irecv(self._message(data), self._mpi.ANY_SOURCE if peer is None else peer, tag)
        return self._transfer(request, data, peer, receiving=True)

    def exited_peers(self, *, collective: bool) -> list[int]:
        with self._listening:
            if self.failure is not None or not self._exit_notice.Test():
                return []
        return [] if collective and int(self._previous_count) >= self._begun else [self._previous]

    def exited_before_call(self) -> list[int]:
        return self.exited_peers(collective=True)

    def close(self, *, clean: bool) -> None:
        if self._mpi.Is_finalized():
            return
        count = torch.tensor([self._begun if clean else -1], device="cpu")
        with self._listening:
            notice = self._comm.Isend(
                self._message(part_of(count)), (self.rank + 1) % self.size, PRESENCE_TAG
            )
            requests = [self._exit_notice, notice]
        for request, _, receiving in self._transfers.values() if clean else ():
            if receiving and request:
                request.Cancel()
                requests.append(request)
        self._library.retire(
            self._comm, requests, (count, self._previous_count, self._transfers), clean=clean
        )

    def _sum_in_pair(self, data: Tensor) -> None:
        """Each of two ranks adds up one half, with fewer copies and calls than `Transport.all_reduce`."""
        halves = data.view(-1).tensor_split(2)
        own, spins = halves[self.rank], data.nbytes // _BYTES_PER_SPIN
        theirs = host_empty(own.numel(), own.dtype)
        parts = [part_of(half) for half in halves]
        self.exchange([part_of(theirs)] * 2, parts, spins)
        own.add_(theirs)
        self.exchange(parts, [parts[self.rank]] * 2, spins)

    def _collective(self, test: Any, *buffers: object, spins: int = _SPINS) -> None:
        self._begun += 1
        try:
            for _ in range(spins):
                if test():
                    return
            self.wait_until(test)
        except BaseException:
            self._library.abandoned.append(buffers)
            raise

    def _transfer(self, request: Any, data: Part, peer: int | None, *, receiving: bool) -> Transfer:
        self._transfers[id(request)] = request, data, receiving

        def finish() -> int:
            status = self._mpi.Status()
            self.wait_until(lambda: request.Test(status), [] if peer is None else [peer])
            del self._transfers[id(request)]
            return int(status.source) if peer is None else peer

        return finish

    def _message(self, data: Part) -> tuple[Any, ...]:
        memory, byte = self._memory(data.address, data.nbytes), self._mpi.BYTE
        if data.nbytes <= _BLOCK_BYTES:
            return memory, byte
        return memory, 1, self._library.long_type(data.nbytes, _BLOCK_BYTES)


require, connect = mpi_library.library, MpiTransport
