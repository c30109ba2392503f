"""gloo as a transport, for a shm group that spans hosts and for what oneCCL's C interface cannot carry."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from rankwise._capture._torch import source_rank
from rankwise.comm.backends import _torch
from rankwise.comm.backends._interface.rendezvous import Rendezvous
from rankwise.comm.backends._interface.staging import Part, host_empty
from rankwise.comm.backends._interface.transport import PRESENCE_TAG, PeerLostError, Transfer, Transport

_SLICE = timedelta(milliseconds=50)
_MOST_PROBES = 16  # in a larger group, ranks that notice a dead peer exit, and others notice them


def require() -> None:
    """gloo comes with torch."""


class GlooTransport(Transport):
    """Everything over gloo. A subclass replaces the primitives that its own backend has."""

    name = "gloo"
    transfers_poll = False

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous)
        self._waiting: set[object] = set()
        store, loopback = rendezvous.store, rendezvous.on_loopback
        self._gloo: Any = _torch.new_gloo(store, self.rank, self.size, self.timeout, loopback=loopback)

    def library_sum(self, data: Tensor) -> None:
        self._await(self._gloo.allreduce([data], self._options("Allreduce")))

    def broadcast(self, data: Tensor, root: int) -> None:
        options = self._options("Broadcast")
        options.rootRank = root
        self._await(self._gloo.broadcast([data], options))

    def all_gather(self, data: Tensor) -> None:
        if len(data):
            parts = list(data.chunk(self.size))
            self._await(self._gloo.allgather([parts], [parts[self.rank]], self._options("Allgather")))

    def exchange(self, incoming: Sequence[Part], outgoing: Sequence[Part]) -> None:
        out_sizes, sizes = ([part.nbytes for part in parts] for parts in (incoming, outgoing))
        out, data = host_empty(sum(out_sizes)), torch.cat([part.tensor() for part in outgoing])
        self._await(self._gloo.alltoall_base(out, data, out_sizes, sizes, self._options("AllToAll")))
        for part, received in zip(incoming, out.split(out_sizes), strict=True):
            part.tensor().copy_(received)

    def send(self, data: Part, peer: int, tag: int, dtype: torch.dtype) -> Transfer:
        return self._transfer(peer, self._gloo.send, [data.tensor()], peer, tag)

    def recv(self, data: Part, peer: int | None, tag: int, dtype: torch.dtype) -> Transfer:
        if peer is None:
            return self._transfer(peer, self._gloo.recv_anysource, [data.tensor()], tag)
        return self._transfer(peer, self._gloo.recv, [data.tensor()], peer, tag)

    def close(self, *, clean: bool) -> None:
        gloo, self._gloo = self._gloo, None
        if gloo is not None and (self._waiting or not clean):
            # Only a time-out makes gloo close its connections, which wakes our threads and tells the peers.
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    gloo.recv([host_empty(1)], peer, PRESENCE_TAG).wait(timedelta(milliseconds=1))

    def disconnected(self) -> list[int]:
        """The peers whose connection has closed: gloo refuses to post a receive from those."""
        gloo, closed = self._gloo, []
        for step in range(1, min(self.size, _MOST_PROBES + 1) if gloo is not None else 0):
            peer = (self.rank + step) % self.size
            try:
                gloo.recv([host_empty(1)], peer, PRESENCE_TAG)
            except RuntimeError:
                closed.append(peer)
        return sorted(closed)

    def _gloo_timeout(self) -> timedelta:
        """A little longer than the group's time-out, so that the error is ours and names the peer."""
        return timedelta(seconds=max(self.timeout, self.timeout_for()) + 2)

    def _options(self, op: str) -> Any:
        options = getattr(_torch.options, f"{op}Options")()
        options.timeout = self._gloo_timeout()
        return options

    def _await(self, work: Any) -> None:
        waited = 0.0
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # the slice is over; a real error is raised again below
                work.wait(_SLICE)
                return
            waited += _SLICE.total_seconds()
            self.check(waited)
        try:
            work.wait()
        except RuntimeError as error:
            gone = self.exited_peers(collective=True) or self.disconnected()
            raise DistBackendError(self.lost(gone) if gone else str(error)) from error

    def _transfer(self, peer: int | None, post: Any, *args: object) -> Transfer:
        def explain(error: RuntimeError) -> DistBackendError:
            if peer is None:
                return DistBackendError(str(error))
            return PeerLostError(f"{self.lost([peer])} ({error})")

        try:
            work = post(*args)
        except RuntimeError as error:
            raise explain(error) from error

        def finish() -> int:
            self._waiting.add(work)
            try:
                work.wait(self._gloo_timeout())
            except RuntimeError as error:
                raise explain(error) from error
            finally:
                self._waiting.discard(work)
            return source_rank(work) if peer is None else peer

        return finish


connect = GlooTransport
