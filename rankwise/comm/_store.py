"""Waiting on the job's key-value store, and hiding what an earlier attempt left in it."""

import time
from collections.abc import Callable

from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore


def poll(ready: Callable[[], object], seconds: float) -> bool:
    """Whether `ready()` became true within `seconds`. The store's own wait would ignore Ctrl-C."""
    start = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.0003 + waited / 8, 0.05))
    return True


def fresh_prefix(
    store: Store, rank: int, size: int, seconds: float, missing: Callable[[list[int]], Exception]
) -> Store:
    """A part of `store` that no earlier attempt has written to. Raises `missing(ranks)` after `seconds`.

    A store outlives a restart, and torch reuses group names. TORCHELASTIC_RESTART_COUNT cannot number the
    attempt, since each host counts only its own failures, so every rank asks rank 0 for the number.
    """
    shared = PrefixStore("rankwise-attempts", store)

    def answer_requests() -> bool:
        # This also answers requests from a previous attempt. Those ranks are dead, so nothing reads them.
        for request in range(shared.add("answered", 0) + 1, shared.add("requests", 0) + 1):
            shared.set(f"answer/{request}", str(attempt))
            shared.add("answered", 1)
        return shared.add(f"{attempt}/joined", 0) == size - 1

    if rank == 0:
        attempt = shared.add("attempts", 1)
        peers = () if poll(answer_requests, seconds) else range(1, size)
        if absent := [peer for peer in peers if not shared.check([f"{attempt}/rank/{peer}"])]:
            raise missing(absent)
    else:
        answer = f"answer/{shared.add('requests', 1)}"
        if not poll(lambda: shared.check([answer]), seconds):
            raise missing([0])
        attempt = int(shared.get(answer))
        shared.set(f"{attempt}/rank/{rank}", "")
        shared.add(f"{attempt}/joined", 1)
    return PrefixStore(f"attempt-{attempt}", store)
