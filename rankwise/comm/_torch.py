"""Every private name of torch that the comm layer relies on, and every difference between its versions."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work
from torch.distributed import distributed_c10d as c10d

Kernel = Callable[..., Any]

# The older names warn from torch 2.13 on.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

BATCH_METHODS = ("_start_coalescing", "_end_coalescing")
"""Those of a group that open and close a batch of calls."""

backward_pass: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: -1)
"""A number for the backward pass that this thread is running; -1 outside one."""


def store(purpose: str) -> Any:
    """Our own corner of the key-value store through which the job's ranks first met."""
    return torch._C._distributed_c10d.PrefixStore(f"rankwise/{purpose}", c10d._get_default_store())


def device_types(group: Any) -> set[str]:
    """The kinds of device that a group has a library for. A group written in Python lists none."""
    return {device.type for device in group._device_types}


def source_rank(work: Work) -> int:
    return int(work._source_rank())


def functional_calls_in_flight() -> bool:
    """Whether a functional collective (DTensor's, or compiled code's) has yet to be waited for."""
    return bool(torch._C._distributed_c10d._get_work_registry_size())


def storage_id(tensor: torch.Tensor) -> int:
    """What a tensor shares with its views. Functional collectives find their work by the same."""
    return int(tensor.untyped_storage()._cdata)


def sparse_bytes(tensor: torch.Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes


@contextlib.contextmanager
def coalescing(group: ProcessGroup | None, async_op: bool) -> Iterator[Any]:
    """Calls made inside become one. What is yielded has `works`, filled on leaving if `async_op`."""
    with c10d._coalescing_manager(group, async_ops=async_op) as manager:
        yield manager


def operator_names(namespace: str) -> set[str]:
    prefix = f"{namespace}::"
    names = torch._C._dispatch_get_all_op_names()
    return {name.removeprefix(prefix).partition(".")[0] for name in names if name.startswith(prefix)}


class Operator:
    """One dispatcher operator, and the means to stand in front of it."""

    def __init__(self, namespace: str, name: str) -> None:
        overload = getattr(getattr(torch.ops, namespace), name).default
        self.namespace, self.name = namespace, name
        self.arguments: list[str] = [argument.name for argument in overload._schema.arguments]
        self.types: list[str] = [str(argument.type) for argument in overload._schema.arguments]
        self.results = len(overload._schema.returns)
        self.redispatch: Kernel = getattr(overload._handle, "redispatch_boxed", overload.redispatch)
        """Called with `keyset & self.below` and the arguments, it runs the real operator."""
        self.below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def intercept(self, kernel: Kernel) -> Callable[[], None]:
        """Run `kernel(keyset, *arguments)` ahead of every backend, until the returned function is called."""
        hide_from_compiler(kernel)
        library = torch.library.Library(self.namespace, "IMPL")
        library.impl(self.name, kernel, "BackendSelect", with_keyset=True)
        return library._destroy


def hide_from_compiler(function: Kernel) -> None:
    """Keep torch.compile from tracing `function` and what it calls. Unlike `disable`, this costs nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def on_world_change(listener: Callable[[], None]) -> None:
    """From now on, call `listener` whenever torch has started or ended its default group."""
    original = c10d._update_default_pg

    def update(pg: ProcessGroup | None) -> None:
        original(pg)
        listener()

    c10d._update_default_pg = update
