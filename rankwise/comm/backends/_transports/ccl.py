"""The ccl backend on host memory: every collective through oneCCL, and send and receive through gloo.

oneCCL's own send and receive have no tags, and crash on a host without a GPU.
"""

import ctypes
import logging
import os
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from rankwise._common.errors import SetupError
from rankwise._common.process import pid_space
from rankwise.comm.backends._installed import SHM_FOLDER, ccl_folder, shm_free
from rankwise.comm.backends._interface.rendezvous import Rendezvous
from rankwise.comm.backends._interface.staging import Part, as_bytes, host_empty, part_of, split
from rankwise.comm.backends._interface.transport import FIRST_USER_TAG, PIECE_BYTES, Transfer, Transport
from rankwise.comm.backends._transports import ccl_library
from rankwise.comm.backends._transports.gloo import GlooTransport

_DTYPES = {torch.int32: 2, torch.int64: 4, torch.float32: 7, torch.float64: 8}
_BYTE, _SUM, _MAX = 1, 0, 2
_PADDED_BYTES = 256 << 10  # parts up to this size are not worth a call to learn who sends them


require = ccl_folder


def connect(rendezvous: Rendezvous) -> Transport:
    host = pid_space()
    members = rendezvous.exchange([host, sorted(os.sched_getaffinity(0)), shm_free()])
    local = [(cores, free) for where, cores, free in members if where == host]
    if not ccl_library.library.cache_info().currsize:  # oneCCL reads its variables once
        _configure(rendezvous, local)
    if os.environ.get("CCL_ATL_TRANSPORT") == "mpi" and "PMI_RANK" not in os.environ and rendezvous.size > 1:
        raise SetupError(
            "CCL_ATL_TRANSPORT=mpi aborts unless Intel's mpiexec starts the job. Unset it, or use that."
        )
    return CclTransport(rendezvous)


def _configure(rendezvous: Rendezvous, local: list[tuple[list[int], int]]) -> None:
    """`local` has the cores and the free shared memory that each rank of this host sees."""
    one_host = rendezvous.whole_job and len(local) == rendezvous.size
    free, needed = min(free for _, free in local), ccl_library.shm_needed(len(local))
    is_ours_to_choose = "FI_PROVIDER" not in os.environ and os.environ.get("CCL_ATL_SHM") != "0"
    if one_host and is_ours_to_choose and free < needed and rendezvous.rank == 0 and rendezvous.size > 1:
        logging.getLogger("rankwise").warning(
            "rankwise: oneCCL runs over the network stack, which is slower, since its shared memory needs "
            "%d MiB of %s and %d MiB is free. Enlarge it (in Docker, with --shm-size), or choose shm.",
            *(needed >> 20, SHM_FOLDER, free >> 20),
        )
    cores = sorted({core for cores, _ in local for core in cores})
    facts = {"loopback": rendezvous.on_loopback, "one_host": one_host}
    os.environ.update(
        ccl_library.settings(os.environ, **facts, local_ranks=len(local), cores=cores, shm_free=free)
    )


@cache
def _warn_about_gloo() -> None:
    logging.getLogger("rankwise").warning(
        "rankwise: the ccl backend carries send and recv over gloo, since oneCCL's own crash without a GPU."
    )


class CclTransport(GlooTransport):
    name = "ccl"
    collectives_poll = False
    grace_seconds = 5.0

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._library = ccl_library.library()
        super().__init__(rendezvous)
        self._rendezvous = rendezvous
        self._comm = ctypes.c_void_p()

    def connect(self) -> None:
        identity = ccl_library.UniqueId()
        if self.rank == 0:
            self._library.start("GetUniqueId", identity)
        shared = bytes.fromhex(self._rendezvous.exchange(bytes(identity).hex() if self.rank == 0 else "")[0])
        identity = ccl_library.UniqueId.from_buffer_copy(shared)
        self._library.start("CommInitRank", ctypes.byref(self._comm), self.size, identity, self.rank)
        if self._rendezvous.whole_job:
            # Once every pair has connected, the shared memory can be unlinked, so a killed job leaves none.
            data, out = host_empty(self.size), host_empty(self.size)
            self._collective("AllToAll", data.data_ptr(), out.data_ptr(), 1, _BYTE)
            self.barrier()
            self._library.unlink_regions()

    def disconnect(self) -> None:
        self._library.call("CommDestroy", self._comm)

    def library_sum(self, data: Tensor) -> None:
        address, nbytes, item = data.data_ptr(), data.nbytes, data.element_size()
        for start in range(0, nbytes, PIECE_BYTES):
            count = min(PIECE_BYTES, nbytes - start) // item
            self._collective("AllReduce", address + start, address + start, count, _DTYPES[data.dtype], _SUM)

    def total(self, number: int) -> int:
        return self._reduced(_SUM, number)[0]

    def broadcast(self, data: Tensor, root: int) -> None:
        for piece in data.split(4 * PIECE_BYTES) if len(data) else ():
            address = piece.data_ptr()
            self._collective("Broadcast", address, address, len(piece), _BYTE, root)

    def all_gather(self, data: Tensor) -> None:
        if share := len(data) // self.size:
            own = data.data_ptr() + self.rank * share
            self._collective("AllGather", own, data.data_ptr(), share, _BYTE)

    def exchange(self, incoming: Sequence[Part], outgoing: Sequence[Part]) -> None:
        """The C interface exchanges only equal parts of one buffer. A few parts are quicker as broadcasts."""
        sizes = [part.nbytes * (peer != self.rank) for peer, part in enumerate(outgoing)]
        longest, table = self._reduced(_MAX, max(sizes))[0], None
        if longest > _PADDED_BYTES:
            table = host_empty(self.size**2, torch.int64).view(self.size, self.size)
            table[self.rank] = torch.tensor(sizes, device="cpu")
            self.all_gather(as_bytes(table.view(-1)))
        if table is None or table.count_nonzero() > self.size:
            self._exchange_padded(incoming, outgoing, longest)
            return
        for source, target in table.nonzero().tolist():
            nbytes, own = int(table[source, target]), {source: outgoing[target], target: incoming[source]}
            part = own.get(self.rank) or part_of(host_empty(min(nbytes, PIECE_BYTES)))
            for start in range(0, nbytes, PIECE_BYTES):
                address = part.address + start * (self.rank in own)
                self._collective(
                    "Broadcast", address, address, min(PIECE_BYTES, nbytes - start), _BYTE, source
                )

    def _exchange_padded(self, incoming: Sequence[Part], outgoing: Sequence[Part], longest: int) -> None:
        room, peers = min(max(longest, 1), PIECE_BYTES // self.size), set(range(self.size)) - {self.rank}
        rows = split(part_of(host_empty(2 * self.size * room).zero_()), [room] * 2 * self.size)
        sent, received = rows[: self.size], rows[self.size :]
        for start in range(0, longest, room):
            for peer in peers:
                address, nbytes, _ = outgoing[peer]
                ctypes.memmove(sent[peer].address, address + start, min(room, max(nbytes - start, 0)))
            self._collective("AllToAll", sent[0].address, received[0].address, room, _BYTE)
            for peer in peers:
                address, nbytes, _ = incoming[peer]
                ctypes.memmove(address + start, received[peer].address, min(room, max(nbytes - start, 0)))

    def send(self, data: Part, peer: int, tag: int, dtype: torch.dtype) -> Transfer:
        if tag >= FIRST_USER_TAG:
            _warn_about_gloo()
        return super().send(data, peer, tag, dtype)

    def exited_peers(self, *, collective: bool) -> list[int]:
        return self.disconnected()

    def close(self, *, clean: bool) -> None:
        self._library.broken |= not clean
        super().close(clean=clean)

    def _collective(self, name: str, *args: object) -> None:
        self._library.call(name, *args, self._comm, None)

    def _reduced(self, op: int, *values: int) -> list[int]:
        """Each value's sum or maximum over the ranks."""
        found = (ctypes.c_int64 * len(values))(*values)
        self._collective("AllReduce", found, found, len(values), _DTYPES[torch.int64], op)
        return list(found)
