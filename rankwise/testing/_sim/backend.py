"""The device's backend. gloo carries the bytes, but like NCCL it serves its own device only.

It sits where a vendor's does, below the dispatcher, so the logger meets its calls as it would meet NCCL's.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves

from rankwise.testing._sim.kernels import operator, operators_of
from rankwise.testing._sim.memory import HostViews

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def make_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _on_host(boxed_group: Any) -> Any:
    """The same connections, as a group that takes CPU tensors."""
    group = dist.ProcessGroup.unbox(boxed_group)
    on_host = dist.ProcessGroup(group.rank(), group.size())  # type: ignore[call-arg]
    backend = group._get_backend(torch.device("sim"))
    on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return on_host.boxed()


def _when_done(work: Any, results: list[torch.Tensor]) -> Any:
    """A Work that always has a future, whose value is the device's tensors, as NCCL's is."""
    try:
        ended = work.get_future()
    except RuntimeError:  # gloo has none for send, recv and some others
        ended = torch.futures.Future()

        def watch() -> None:
            try:
                work.wait()
            except RuntimeError as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)

        threading.Thread(target=watch, name="rankwise-sim", daemon=True).start()

    def finish(future: Any) -> list[torch.Tensor]:
        future.value()  # passes a failure on
        return results

    return _create_work_from_future(ended.then(finish))


def run_collective(name: str, /, *args: Any) -> Any:
    op, views = operator(name), HostViews()
    with torch._C.DisableTorchFunction():
        host_args = views.to_host(args)
        if views.off_device:
            raise RuntimeError(f"Tensors must be on the sim device, but {op} was given one on the CPU.")
        place = [argument.name for argument in op._schema.arguments].index("process_group")
        host_args[place] = _on_host(args[place])
        result = op.redispatch(_CPU_KERNEL, *host_args)
        if name == "c10d::recv_any_source_":
            return result  # only gloo's own Work can tell who the sender was
        work = dist.Work.unbox(result[1] if isinstance(result, tuple) else result)
        boxed = _when_done(work, tree_leaves(args[0])).boxed()
    return (args[0], boxed) if isinstance(result, tuple) else boxed


def route(collectives: torch.library.Library, kernel: Callable[..., Any]) -> None:
    """Send every collective on the device's tensors to `kernel(name, *args)`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own kernels, which these replace, expect a C++ backend
        for name in list(operators_of("PrivateUse1", "c10d")):
            collectives.impl(name, functools.partial(kernel, name), "PrivateUse1", allow_override=True)


def register(collectives: torch.library.Library) -> None:
    dist.Backend.register_backend("sim", make_backend, devices=["sim"])
    route(collectives, run_collective)
