"""How the ranks of a new group find each other, through torch's store and within the time-out."""

import json
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from rankwise import _words
from rankwise._addresses import is_loopback
from rankwise.comm.backends import _torch
from rankwise.comm.backends._torch import PrefixStore, Store


class Meeting:
    """The members of one new group. `ranks` are their ranks in the job, and `rank` indexes that list."""

    def __init__(self, store: Store, rank: int, ranks: Sequence[int], timeout: float) -> None:
        self.rank, self.ranks, self.size, self.timeout = rank, list(ranks), len(ranks), timeout
        self.whole_job = not dist.is_initialized() or self.size == dist.get_world_size()
        self.store = store
        self._round = 0
        # A store outlives a restart, and torch reuses group names. A fresh prefix hides what is left in it.
        self.store = PrefixStore(self._lead() if rank == 0 else self._follow(), store)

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
        # The store may live in rank 0, which must not act on bad news and exit while others still read it.
        self.store.set(f"read/{keys[self.rank]}", "")
        if self.rank == 0:
            self._await([f"read/{key}" for key in keys])
        return values

    def _lead(self) -> str:
        prefix = uuid.uuid4().hex
        self.store.set(f"{prefix}/joined/0", "")

        def answer(rank: int) -> None:
            if self.store.check([f"hello/{rank}"]):
                self.store.set(f"answer/{self.store.get(f'hello/{rank}').decode()}", prefix)

        self._await([f"{prefix}/joined/{rank}" for rank in range(self.size)], answer)
        return prefix

    def _follow(self) -> str:
        token = uuid.uuid4().hex
        self.store.set(f"hello/{self.rank}", token)
        self._await([f"answer/{token}"])
        prefix = self.store.get(f"answer/{token}").decode()
        self.store.set(f"{prefix}/joined/{self.rank}", "")
        return prefix

    def _await(self, keys: list[str], prompt: Callable[[int], None] | None = None) -> None:
        """Wait for the key of each rank in turn. It polls, since the store's own wait is deaf to Ctrl-C."""
        start = time.monotonic()
        while not self.store.check(keys):
            waited = time.monotonic() - start
            if prompt or waited > self.timeout:
                absent = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
                if absent and waited > self.timeout:
                    names = _words.ranks(self.ranks[rank] for rank in absent)
                    raise dist.DistBackendError(f"{names} did not join the group within {self.timeout:g} s.")
                for rank in absent if prompt else ():
                    prompt(rank)  # type: ignore[misc]
            time.sleep(min(0.0005 + waited / 8, 0.1))
