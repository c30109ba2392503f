"""The store through which a job's ranks meet, made so that the job can be destroyed and started again."""

import os
from collections.abc import Iterator
from datetime import timedelta
from itertools import count

from torch.distributed.rendezvous import rendezvous

from rankwise.comm._bootstrap.attempt import store_of_this_attempt
from rankwise.comm._bootstrap.discovery import Placement
from rankwise.comm.backends._torch import PrefixStore, Store, TCPStore

# Kept for the life of the process. If rank 0 closed its store between two starts, a quicker rank could join
# the old one just before it went.
_STORES: dict[tuple[str, int, int, int], tuple[Store, Iterator[int]]] = {}


def job_store(address: str, port: int, placement: Placement, timeout: timedelta, *, wait: bool) -> Store:
    """An empty store for one start. With `wait`, rank 0 waits here for every rank to connect, as in torch.

    Our own backends do that waiting themselves, so that they can heed Ctrl-C and name who is absent.
    """
    key = address, port, placement.rank, os.getpid()
    if key not in _STORES:
        hosted_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store: Store
        if wait or hosted_by_torchrun:
            store, _, _ = next(rendezvous("env://", placement.rank, placement.world_size, timeout=timeout))
        else:
            store = TCPStore(
                address, port, None, placement.rank == 0, timeout, wait_for_workers=False, multi_tenant=True
            )
        if hosted_by_torchrun:
            store = store_of_this_attempt(store, placement.rank, placement.world_size, timeout)
        _STORES[key] = store, count()
    store, starts = _STORES[key]
    store.set_timeout(timeout)
    return PrefixStore(f"start-{next(starts)}", store)
