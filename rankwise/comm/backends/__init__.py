"""The mpi, ccl and shm backends: process groups written in Python, for the stock torch wheel."""

import importlib
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm._names import OUR_NAMES
from rankwise.comm.backends._torch import exempt_from_flight_recorder

__all__: list[str] = []


def register() -> None:
    """Teach `torch.distributed` the backends' names. No library is loaded until a group is made."""
    for torch_name, name in OUR_NAMES.items():
        # Listing a device would make the backend torch's default for it. Its tensors are staged all the same.
        dist.Backend.register_backend(torch_name, partial(_create, name), extended_api=True, devices=["cpu"])
        exempt_from_flight_recorder(torch_name)


def require(torch_name: str) -> None:
    """Raise SetupError, with the remedy, if this is one of our backends and its library is missing."""
    if torch_name in OUR_NAMES:
        _module(f"_{OUR_NAMES[torch_name]}").require()


def shortcut(tensor: Tensor, op: object, group: dist.ProcessGroup | None) -> bool:
    """All-reduce through shared memory if the tensor and the group allow it. Say whether it was done."""
    if torch.compiler.is_compiling():
        return False
    group = dist.group.WORLD if group is None else group
    return isinstance(group, dist.ProcessGroup) and _module("_shortcut").all_reduce(tensor, op, group)


def _create(name: str, options: Any, _backend_options: object) -> dist.ProcessGroup:
    group: dist.ProcessGroup = _module("_group").create(name, options)
    return group


@cache
def _module(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")
