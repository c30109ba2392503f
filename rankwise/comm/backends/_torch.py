"""The private torch names that the backends use, and what differs between torch's versions."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from rankwise.comm._store import PrefixStore, Store

options: Any = c10d  # AllreduceOptions and its siblings, not all of which torch.distributed exports


def exempt_from_flight_recorder(backend: str) -> None:
    """From 2.15 torch attaches its flight recorder to each new group, which fails without a C++ backend."""
    exempt: set[str] = getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    exempt.add(backend)


def store_host(store: Any) -> str:
    """The address of the job's master. A store in a file has none."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return str(getattr(store, "host", os.environ.get("MASTER_ADDR", "")))


def group_store(group: dist.ProcessGroup) -> Store:
    return dist.distributed_c10d._get_process_group_store(group)


def new_gloo(store: Store, rank: int, size: int, timeout: float, *, loopback: bool) -> Any:
    """A bare gloo backend. Its methods skip the dispatcher, so the logger does not see them a second time."""
    gloo = options.ProcessGroupGloo
    if not loopback or os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo(store, rank, size, timedelta(seconds=timeout))
    settings = gloo._Options()
    settings._timeout = timedelta(seconds=timeout)
    settings._devices = [gloo.create_device(hostname="127.0.0.1")]
    return gloo(store, rank, size, settings)


def host_backend(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("cpu"))


def calls_made(group: dist.ProcessGroup) -> int | None:
    """How many calls the group's gloo has been given, by any caller. None if it has no gloo."""
    try:
        return int(host_backend(group)._get_sequence_number_for_group())
    except RuntimeError:
        return None


def gloo_timeout(group: dist.ProcessGroup) -> float | None:
    """The time-out of the gloo backend that carries this group's CPU tensors, or None if there is none."""
    try:
        backend = host_backend(group)
    except RuntimeError:
        return None
    backend = getattr(backend, "wrapped_pg", backend)
    return backend.options._timeout.total_seconds() if isinstance(backend, options.ProcessGroupGloo) else None


class GroupBase(dist.ProcessGroup):
    """The group's name, store and capabilities. torch gets these from a C++ backend, which ours lack."""

    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def __init__(self, backend: str, store: Store, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._backend, self._store = backend, store
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return self._backend

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupName(self, name: str) -> None:
        self._name = name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    get_backend = _get_backend
    name = _get_backend_name = getBackendName
    _set_group_name, _set_group_desc = setGroupName, setGroupDesc  # type: ignore[assignment]
    group_name, group_desc = property(getGroupName), property(getGroupDesc)
    _device_types = property(lambda self: [torch.device("cpu")])
