"""Every private name of torch that capture relies on, and every difference between its versions."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work
from torch.distributed import distributed_c10d as c10d

from rankwise._common.process import wait_until_asleep
from rankwise._common.stacks import is_ours

Kernel = Callable[..., Any]
_CALL_WRAPPERS = "distributed_c10d.py", "c10d_logger.py"

Future = torch._C.Future
START_BATCH, END_BATCH = "_start_coalescing", "_end_coalescing"
"""The methods of a group that open and close a batch of calls."""
BROADCAST_BUFFERS = "_broadcast_coalesced"
"""The function of `torch.distributed` with which DDP broadcasts its buffers before each forward pass."""

backward_pass: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: -1)
"""A number for the backward pass that this thread is running; -1 outside one."""


def after_backward(callback: Callable[[], None]) -> None:
    """Run it when the backward pass that this thread is in has computed every gradient."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def device_synchronizers(device_type: str) -> list[tuple[Any, str]]:
    """Where to find the functions behind `torch.cuda.synchronize()` and its like."""
    names = f"_{device_type}_synchronize", "_accelerator_synchronizeDevice"
    return [(torch._C, name) for name in names if hasattr(torch._C, name)]


def _backend(group: ProcessGroup, device: torch.device) -> Any:
    try:
        backend = group._get_backend(device)
    except RuntimeError:  # the call itself will say so, if it matters
        return group
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL adds a wrapper


def backend_name(group: ProcessGroup, device: torch.device) -> str:
    """What carries this device's tensors, such as `gloo`, `nccl`, `nccl2` or `xccl`."""
    return str(_backend(group, device).name())


def has_failed(group: ProcessGroup, device: torch.device) -> bool:
    """Whether the backend's watchdog has met a timeout or an error. XCCL has no watchdog to ask."""
    get_error = getattr(_backend(group, device), "get_error", None)
    try:
        return get_error is not None and int(get_error()) != 0
    except RuntimeError:
        return False


def timeout_of(group: Any) -> float:
    """The shortest of its backends', in seconds; 0 if none tells. Our own groups keep it in a transport."""
    options = (getattr(_backend(group, device), "options", None) for device in group._device_types)
    seconds = [
        own._timeout.total_seconds() for own in options if own is not None and hasattr(own, "_timeout")
    ]
    return float(max(min(seconds, default=getattr(getattr(group, "transport", None), "timeout", 0)), 0))


def is_transport_error(error: BaseException) -> bool:
    """gloo has no class for these. Its messages begin with the source file that raised them."""
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


FUTURES_BLOCK_STREAM = torch.__version__.startswith("2.15.")
"""There, `get_future()` of an NCCL call makes the current stream wait for it. DDP's reducer calls it."""


def is_called_by_reducer() -> bool:
    """Whether this is a backward pass, with no Python code between autograd's engine and ours."""
    return backward_pass() >= 0 and all(
        is_ours(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe())
    )


def checks_calls() -> bool:
    """Whether `TORCH_DISTRIBUTED_DEBUG=DETAIL` has every call compared between the ranks first."""
    native = torch._C._distributed_c10d
    return native.get_debug_level() == native.DebugLevel.DETAIL


def is_reducing() -> bool:
    """In a backward pass: whether DDP's reducer is the caller, itself or through a hook of torch's."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_ours(name := frame.f_code.co_filename) and not name.endswith(_CALL_WRAPPERS):
            return frame.f_code.co_name == "_engine_run_backward" or "ddp_comm_hooks" in name
    return True


def future_probe(work: Work) -> Callable[[], bool] | None:
    """For gloo alone. On XCCL some futures are null pointers, and on NCCL taking one can block the stream."""
    try:
        return work.get_future().done
    except RuntimeError:
        return None


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it has no data, as while a program is being traced."""
    return tensor.is_meta or (
        type(tensor) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(tensor)
    )


def store(purpose: str) -> Any:
    """Our own corner of the key-value store through which the job's ranks first met."""
    return torch._C._distributed_c10d.PrefixStore(f"rankwise/{purpose}", c10d._get_default_store())


def group_description(group: ProcessGroup) -> str:
    """The name of its dimension in a device mesh, or the `group_desc` that it was made with, if any."""
    text = str(group.group_desc)
    return "" if text in ("undefined", "default_pg") else text.removeprefix("mesh_")[:200]


def group_named(name: Any) -> Any:
    """Functional collectives take a group or its name."""
    return c10d._resolve_process_group(name) if isinstance(name, str) else name  # type: ignore


def symmetric_memory_class() -> Any:
    """The handle to memory that a group's ranks share. None in a build without it."""
    return getattr(torch._C._distributed_c10d, "_SymmetricMemory", None)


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


def hide_from_compiler(function: Kernel, recursively: bool = True) -> None:
    """Keep `function` out of its callers' compiled graphs. Unlike `disable`, this costs nothing."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    never_compile(function, recursively)


def never_compile(function: Kernel, recursively: bool) -> None:
    """Keep torch.compile from making a graph of `function` itself and, if `recursively`, of what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if recursively else default)
    frames.set_code_exec_strategy(function.__code__, strategy)


def let_gloo_release_calls() -> None:
    """Call this once a group has been destroyed, so that freeing a DDP model on it cannot deadlock.

    gloo's threads need the GIL to free a finished call. In older releases DDP's reducer holds the GIL while
    it frees the group, and that joins those threads.
    """
    if torch.__version__ < "2.14.1":
        wait_until_asleep("pt_gloo_runloop", seconds=5)


SET_WORLD = c10d, "_update_default_pg"
SET_TIMEOUT = [(owner, "set_timeout") for owner in (dist, c10d) if hasattr(owner, "set_timeout")] or [
    (c10d, "_set_pg_timeout")
]
CREATE_FETCHER = torch.utils.data.dataloader._DatasetKind, "create_fetcher"
RUN_SPAWNED = "_wrap"
"""The function of `torch.multiprocessing.spawn` that runs the user's in each new process."""
LOADER_FETCH = os.path.join("utils", "data", "_utils", "fetch.py")
"""A worker is in this file from its first sample of a batch until the batch is collated."""
