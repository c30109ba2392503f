"""The mpi, ccl and shm backends: process groups written in Python, for the stock torch wheel."""

import importlib
import weakref
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm._names import OUR_NAMES
from rankwise.comm._store import Store
from rankwise.comm.backends._torch import exempt_from_flight_recorder

__all__: list[str] = []

gloo_checks: dict[int, Any] = {}
"""The `GlooCheck` of a job that has one, by the id of its group of all ranks."""


def register() -> None:
    """Register the backends with `torch.distributed`. Nothing is loaded until a group is made."""
    for torch_name, name in OUR_NAMES.items():
        # Listing a device would make the backend torch's default for it. Its tensors are staged all the same.
        dist.Backend.register_backend(torch_name, partial(_create, name), extended_api=True, devices=["cpu"])
        exempt_from_flight_recorder(torch_name)


def require(torch_name: str) -> None:
    """Raise SetupError, with the remedy, if this is one of our backends and its library is missing."""
    if torch_name in OUR_NAMES:
        _module(f"_transports.{OUR_NAMES[torch_name]}").require()


def check_gloo_calls(store: Store, timeout: float) -> None:
    """Begin to compare the ranks' arguments on gloo. Every rank of a job on one host calls this."""
    if (check := _module("_process_group.gloo_check").connect(store, timeout)) is not None:
        gloo_checks[key := id(dist.group.WORLD)] = check
        weakref.finalize(dist.group.WORLD, gloo_checks.pop, key)  # the next group may get its id


def fast_all_reduce(tensor: Tensor, op: object, group: dist.ProcessGroup | None) -> bool:
    """All-reduce through shared memory if the tensor and the group allow it. Returns whether it did."""
    if torch.compiler.is_compiling():
        return False
    group = dist.group.WORLD if group is None else group
    fast_path = _module("_process_group.fast_path") if isinstance(group, dist.ProcessGroup) else None
    return fast_path is not None and fast_path.all_reduce(tensor, op, group)


def _create(name: str, options: Any, _backend_options: object) -> Any:
    return _module("_process_group.host_group").create(name, _module(f"_transports.{name}"), options)


@cache
def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")
