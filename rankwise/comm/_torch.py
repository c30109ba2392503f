"""Every private name of torch that the comm layer relies on, and every difference between its versions."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from rankwise._capture._torch import let_gloo_release_calls as let_gloo_release_calls
from rankwise._capture._torch import source_rank as source_rank
from rankwise._capture._torch import store as store

# The older names warn from torch 2.13 on.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def device_types(group: Any) -> set[str]:
    """The kinds of device that a group has a library for. A group written in Python lists none."""
    return {device.type for device in group._device_types}


def is_coalescing(group: Any) -> bool:
    """Whether torch is collecting the group's calls, to make them when its coalescing manager exits."""
    return group in c10d._world.pg_coalesce_state


@contextlib.contextmanager
def coalescing(group: ProcessGroup | None, async_op: bool) -> Iterator[Any]:
    """Calls made inside become one. What is yielded has `works`, filled on leaving if `async_op`."""
    with c10d._coalescing_manager(group, async_ops=async_op) as manager:
        yield manager
