"""How the ranks of a new group find each other, through torch's store and within the time-out."""

import json
import socket
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from rankwise._common import words
from rankwise._common.addresses import is_loopback
from rankwise.comm._store import Store, fresh_prefix, poll
from rankwise.comm.backends import _torch


class Rendezvous:
    """The members of one new group. `ranks` are their ranks in the job, and `rank` indexes that list."""

    def __init__(self, store: Store, rank: int, ranks: Sequence[int], timeout: float) -> None:
        self.rank, self.ranks, self.size, self.timeout = rank, list(ranks), len(ranks), timeout
        self.whole_job = not dist.is_initialized() or self.size == dist.get_world_size()
        self._round = 0
        self.store = fresh_prefix(store, rank, self.size, timeout, self._missing)

    @property
    def on_loopback(self) -> bool:
        """Whether the job's master has a loopback address, so that no other interface should be opened."""
        if self.whole_job and self.size == 1:
            return True
        try:
            return is_loopback(str(socket.getaddrinfo(_torch.store_host(self.store), None)[0][4][0]))
        except (OSError, ValueError):
            return False

    def exchange(self, value: Any) -> list[Any]:
        """Every member's `value`, in rank order."""
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        self._await(keys)
        values = [json.loads(raw) for raw in self.store.multi_get(keys)]
        # The store may live in rank 0, which must not exit on an error while the others still read it.
        self.store.set(f"read/{keys[self.rank]}", "")
        if self.rank == 0:
            self._await([f"read/{key}" for key in keys])
        return values

    def _await(self, keys: list[str]) -> None:
        """Wait for one key from each rank."""
        unchecked = [] if poll(lambda: self.store.check(keys), self.timeout) else keys
        if absent := [rank for rank, key in enumerate(unchecked) if not self.store.check([key])]:
            raise self._missing(absent)

    def _missing(self, absent: list[int]) -> Exception:
        names = words.ranks(self.ranks[rank] for rank in absent)
        return dist.DistBackendError(f"{names} did not join the group within {self.timeout:g} s.")
