"""The store through which a job's ranks meet, made so that the job can be destroyed and started again."""

import errno
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from itertools import count

from torch.distributed.rendezvous import rendezvous

from rankwise._common import words
from rankwise._common.addresses import is_loopback
from rankwise._common.errors import SetupError
from rankwise.comm._bootstrap.discovery import Placement
from rankwise.comm._store import PrefixStore, Store, TCPStore, fresh_prefix

# Kept for the life of the process. If rank 0 closed its store between two starts, a quicker rank could join
# the old one just before it closed.
_STORES: dict[tuple[str, int, int, int], tuple[Store, Iterator[int]]] = {}
_LOOPBACK_SERVERS: list[Store] = []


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
        if rank == 0 and not hosted_by_torchrun and _is_launched_on_one_host(address):
            _serve_on_loopback(address, port, timeout)
        if wait or hosted_by_torchrun:
            store, _, _ = next(rendezvous("env://", rank, size, timeout=timeout))
        else:
            store = TCPStore(
                address, port, None, rank == 0, timeout, wait_for_workers=False, multi_tenant=True
            )
        if hosted_by_torchrun:
            store = fresh_prefix(store, rank, size, timeout.total_seconds(), missing)
        _STORES[key] = store, count()
    store, starts = _STORES[key]
    store.set_timeout(timeout)
    return PrefixStore(f"start-{next(starts)}", store)


def _is_launched_on_one_host(address: str) -> bool:
    """Under another launcher, a rank cannot be sure that no other host needs the store."""
    return "RANKWISE_JOB_ID" in os.environ and os.environ.get("CROSS_SIZE") == "1" and is_loopback(address)


def _serve_on_loopback(address: str, port: int, timeout: timedelta) -> None:
    """Torch listens on every interface unless it is handed a socket. Later stores share this one's server."""
    family, _, _, _, place = min(socket.getaddrinfo(address, port, type=socket.SOCK_STREAM))
    try:
        listener = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return  # torch shares a store that the program has there already, and reports any other owner
        raise SetupError(f"The store cannot listen on {address}:{port}: {error.strerror}.") from None
    _LOOPBACK_SERVERS.append(
        TCPStore(
            address,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
        )
    )
