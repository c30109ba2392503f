"""The mpi, ccl and shm backends: process groups written in Python, for the stock torch wheel."""

import importlib
from functools import partial
from typing import Any

import torch.distributed as dist

__all__: list[str] = []

# Our name for each backend, and torch's: it keeps `mpi` for its own build, and Intel's bindings take `ccl`.
TORCH_NAMES = {"mpi": "rankwise_mpi", "ccl": "rankwise_ccl", "shm": "rankwise_shm"}


def register() -> None:
    """Teach `torch.distributed` the backends' names. No library is loaded until a group is made."""
    for name, torch_name in TORCH_NAMES.items():
        # Listing a device would make the backend torch's default for it. Its tensors are staged all the same.
        dist.Backend.register_backend(torch_name, partial(_create, name), extended_api=True, devices=["cpu"])


def _create(name: str, options: Any, _backend_options: object) -> dist.ProcessGroup:
    group: dist.ProcessGroup = importlib.import_module(f"{__name__}._group").create(name, options)
    return group
