"""Fakes of vendors' backends: sim's own, with their refusals and rounding."""

import contextlib

import torch
import torch.distributed as dist

from rankwise.accelerator import get_accelerator
from rankwise.accelerator._common import backends
from rankwise.comm._ops import routing

_BOTH = {
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
}
_BOTH |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_ARITHMETIC = {"SUM", "PRODUCT", "MIN", "MAX"}


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _reduction(args):
    boxed = [value for value in args if isinstance(value, torch.ScriptObject)]
    return dist.ReduceOp.RedOpType(boxed[1].op()).name if len(boxed) > 1 else None


def _refuse(vendor, args, ops):
    for tensor in _tensors(args):
        if tensor.dtype not in _BOTH:
            raise TypeError(f"{vendor} has no mapping for {tensor.dtype}")
    if _reduction(args) not in (None, *ops):
        raise RuntimeError(f"{vendor} has no ReduceOp.{_reduction(args)}")


def _run(name, args):
    from rankwise.testing._sim.backend import run_collective

    return run_collective(name, *args)


def nccl(name, *args):
    _refuse("NCCL", args, {*_ARITHMETIC, "AVG", "PREMUL_SUM"})
    return _run(name, args)


def xccl(name, *args):
    _refuse("oneCCL", args, _ARITHMETIC)
    return _run(name, args)


def hccl(name, *args):
    """It reduces only float32 and bfloat16 as they are, and its futures are complete from the start."""
    _refuse("hccl", args, _ARITHMETIC)
    if name in ("c10d::send", "c10d::recv_"):
        return _run(name, args)
    if name == "c10d::alltoall_base_" and not (args[0].numel() and args[1].numel()):
        raise RuntimeError(
            "hccl skips a call with an empty input, and asserts that the output has an address"
        )
    if name == "c10d::alltoall_":  # every part gets the first one's shape
        outputs = [torch.empty_like(args[0][0]) for _ in args[0]]
        inputs = [torch.empty_like(args[1][0]).copy_(part) for part in args[1]]
        _, work = _run(name, [outputs, inputs, *args[2:]])
        dist.Work.unbox(work).get_future().wait()
        for output, part in zip(args[0], outputs, strict=True):
            output.copy_(part)
        return args[0], work
    exact = {torch.float32, torch.bfloat16} | ({torch.int32, torch.int64} if not _reduction(args) else set())
    rounds = _reduction(args) or name == "c10d::alltoall_base_"

    def cast(value):
        if isinstance(value, list):
            return [cast(item) for item in value]
        return (
            value.float()
            if rounds and isinstance(value, torch.Tensor) and value.dtype not in exact
            else value
        )

    carried = cast(list(args))
    result = _run(name, carried)
    work = result[1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).get_future().wait()
    for tensor, carrier in zip(_tensors(args[0]), _tensors(carried[0]), strict=True):
        tensor.copy_(carrier)
    return (args[0], work) if isinstance(result, tuple) else work


def route(kernel):
    from rankwise.testing._sim import backend

    library = torch.library.Library("c10d", "IMPL")
    backend.route(library, kernel)
    return library


@contextlib.contextmanager
def behaving_like(name):
    """In a job on the simulated device, have its backend behave like a vendor's, and be known to."""
    if name == "gloo":
        yield
        return
    kernel, limits = {
        "nccl": (nccl, backends.NCCL),
        "xccl": (xccl, backends.ONECCL),
        "hccl": (hccl, backends.HCCL),
    }[name]
    library = route(kernel)
    get_accelerator()._limits = limits
    routing._native.clear()
    routing._on_gloo.clear()
    try:
        yield
    finally:
        del get_accelerator()._limits
        routing._native.clear()
        routing._on_gloo.clear()
        library._destroy()
