"""The store through which a job's ranks meet, made so that the job can be destroyed and started again."""

import os
from collections.abc import Iterator
from datetime import timedelta
from itertools import count

from torch.distributed.rendezvous import rendezvous

from rankwise._common import words
from rankwise._common.errors import SetupError
from rankwise._common.loopback import confine_torchs_store, store_socket
from rankwise.comm._bootstrap.discovery import Placement
from rankwise.comm._store import PrefixStore, Store, TCPStore, fresh_prefix

# Kept for the life of the process. If rank 0 closed its store between two starts, a quicker rank could join
# the old one just before it closed.
_STORES: dict[tuple[str, int, int, int], tuple[Store, Iterator[int]]] = {}


def job_store(address: str, port: int, placement: Placement, timeout: timedelta, *, wait: bool) -> Store:
    """An empty store for one start. With `wait`, rank 0 waits here for every rank to connect, as in torch.

    Our own backends do that waiting themselves, so that they can respond to Ctrl-C and name the absent ranks.
    """

    def missing(ranks: list[int]) -> SetupError:
        return SetupError(f"{words.ranks(ranks).capitalize()} did not join in {timeout}: see their output.")

    rank, size = placement.rank, placement.world_size
    key = address, port, rank, os.getpid()
    if key not in _STORES:
        hosted_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store: Store
        if wait or hosted_by_torchrun:
            confine_torchs_store()  # `import torch` has done it, unless its entry points are turned off
            store, _, _ = next(rendezvous("env://", rank, size, timeout=timeout))
        else:
            fd = store_socket(address, port) if rank == 0 else None
            store = TCPStore(
                address,
                port,
                None,
                rank == 0,
                timeout,
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=fd,
            )
        if hosted_by_torchrun:
            store = fresh_prefix(store, rank, size, timeout.total_seconds(), missing)
        _STORES[key] = store, count()
    store, starts = _STORES[key]
    store.set_timeout(timeout)
    return PrefixStore(f"start-{next(starts)}", store)
