"""Chooses between torch's own function and a fallback, so that every backend gives the same result.

This runs on every call, so the answer is cached.
"""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup, ReduceOp

from rankwise._capture.calls.scopes import Scope
from rankwise._common.errors import InputError
from rankwise.accelerator import get_accelerator
from rankwise.accelerator._common.backends import GLOO, Limits
from rankwise.accelerator._selection import accelerator_for
from rankwise.accelerator._torch import GLOO_SCATTERS_SUMS_ONLY, constant_when_compiled
from rankwise.comm._bootstrap.groups import get_world_group
from rankwise.comm._ops import fallbacks
from rankwise.comm._ops.fallbacks import dtype_name, op_name
from rankwise.comm._reduction import BY_NAME
from rankwise.comm._session.logger import observer

Function = Callable[..., Any]

_SUM = ReduceOp.SUM
_REDUCED_BY_ALL = frozenset({torch.float32, torch.bfloat16, torch.float16})
_MOVED_BY_ALL = _REDUCED_BY_ALL | {torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}
_OPS = tuple((name, getattr(ReduceOp, name)) for name in ReduceOp.RedOpType.__members__)
_CONSTANT_OPS = {id(kind) for _, kind in _OPS} | {id(None)}
_TORCH_OPS = (ReduceOp.RedOpType, ReduceOp)
_WORLD = dist.group
_ENCODED = ("AVG", "MIN", "MAX")  # of floats; see `_needs_encoding`

_native: set[tuple[int, int, object, object]] = set()
"""(group, operation, dtype, on the CPU) of the calls that are known to need no fallback."""

_on_gloo: dict[tuple[int, object], bool] = {}
"""By (group, on the CPU)."""


def whole_group(group: ProcessGroup | None) -> Any:
    return _WORLD.WORLD if group is None else group


def is_gloo(group: ProcessGroup | None, tensors: Any) -> bool:
    """Whether torch's gloo carries the group's calls on a tensor, or on a list of them."""
    whole = _WORLD.WORLD if group is None else group
    tensor = tensors[0] if type(tensors) in (list, tuple) and tensors else tensors
    key = id(whole), getattr(tensor, "is_cpu", None)
    if (known := _on_gloo.get(key)) is not None:
        return known
    if not (isinstance(whole, ProcessGroup) and isinstance(tensor, torch.Tensor)):
        return False
    found = _on_gloo[key] = backend_limits(whole, tensor.device.type) == GLOO
    weakref.finalize(whole, _on_gloo.pop, key, None)  # the next group may get its id
    return found


def reducing(
    function: Function, tensor: Any, op: Any, group: ProcessGroup | None, traced: Function | None = None
) -> Function:
    """`function`, one of torch's reductions, or what must be called with its arguments instead.

    AVG, MIN and MAX of floats may need a fallback, but are too common to break a compiled graph. `traced`
    is the form of that fallback which the compiler can follow, if the call has one.
    """
    dtype = getattr(tensor, "dtype", None)
    if dtype in _REDUCED_BY_ALL and op is _SUM:
        return function
    if not is_dynamo_compiling():
        whole = _WORLD.WORLD if group is None else group
        if (id(whole), id(op), dtype, getattr(tensor, "is_cpu", None)) in _native:
            return function
    elif traced is not None and isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
        names = [name for name, kind in _OPS if op is kind and name in _ENCODED]
        if names and _needs_encoding_in_the_job(tensor.device.type, names[0]):
            return functools.partial(traced, GLOO, names[0])
    return _choose(function, tensor, op, group, 0)


def scattering(
    function: Function, tensor: Any, op: Any, group: ProcessGroup | None, traced: Function | None = None
) -> Function:
    """The same for a reduce-scatter."""
    if op is _SUM or not GLOO_SCATTERS_SUMS_ONLY:
        return reducing(function, tensor, op, group, traced)
    return _choose(function, tensor, op, group, 0, True)


def torch_op(op: Any) -> Any:
    """torch's `ReduceOp` for a member of another package's enum of that name, such as DeepSpeed's."""
    if op is _SUM or isinstance(op, _TORCH_OPS):
        return op
    if isinstance(op, enum.Enum) and op.name in BY_NAME.keys() | {"AVG"}:
        return getattr(ReduceOp, op.name)
    raise InputError(f"op={op!r} is not a reduction: pass a member of ReduceOp, such as ReduceOp.SUM.")


def _needs_encoding(limits: Limits, name: str) -> bool:
    """For floats. gloo's sum overflows before it is divided, and libraries drop a NaN from a maximum.

    A library that cannot compare integers instead keeps its own maximum.
    """
    return limits == GLOO if name == "AVG" else name in _ENCODED and "int32" in limits.reduces


@constant_when_compiled
def _needs_encoding_in_the_job(device_type: str, name: str) -> bool:
    limits = None if _WORLD.WORLD is None else backend_limits(_WORLD.WORLD, device_type)
    return limits is not None and _needs_encoding(limits, name)


def moving(function: Function, tensor: Any, group: ProcessGroup | None, writes: int | None = 0) -> Function:
    """The same for a call that only moves data. `writes` is the place of the argument that it fills."""
    if getattr(tensor, "dtype", None) in _MOVED_BY_ALL:
        return function
    return _choose(function, tensor, None, group, writes)


def exchanging(inputs: list[torch.Tensor], group: ProcessGroup | None) -> Function:
    """The same for `all_to_all` of lists. No rank knows whether the others' parts are equal too."""
    if is_dynamo_compiling():
        return outside_the_graph(exchanging, inputs, group)
    first = inputs[0] if inputs else None
    if not _lacks_uneven_all_to_all(first, group):
        return moving(dist.all_to_all, first, group)
    exchange = moving(dist.all_to_all_single, first, group)
    return functools.partial(observer.scopes.run, Scope("all_to_all"), fallbacks.all_to_all, exchange)


def exchanging_single(output: Any, tensor: Any, group: ProcessGroup | None) -> Function:
    """The same for `all_to_all_single`."""
    exchange = moving(dist.all_to_all_single, tensor, group)
    if is_dynamo_compiling() or not (isinstance(output, torch.Tensor) and isinstance(tensor, torch.Tensor)):
        return exchange
    if (output.numel() and tensor.numel()) or not _lacks_uneven_all_to_all(tensor, group):
        return exchange
    return functools.partial(fallbacks.all_to_all_single, exchange)


def _lacks_uneven_all_to_all(tensor: Any, group: ProcessGroup | None) -> bool:
    whole = _WORLD.WORLD if group is None else group
    if not (isinstance(tensor, torch.Tensor) and isinstance(whole, ProcessGroup)):
        return False
    limits = backend_limits(whole, tensor.device.type)
    return limits is not None and not limits.uneven_all_to_all


def flattened(output: Any, tensor: Any) -> tuple[Any, Any]:
    """Both as vectors if their numbers of dimensions differ, which NCCL accepts and gloo does not."""
    try:
        if output.ndim == tensor.ndim or not (output.is_contiguous() and tensor.is_contiguous()):
            return output, tensor
        return output.view(-1), tensor.view(-1)
    except AttributeError:
        return output, tensor  # not tensors: torch will raise a clear error


def for_batch(tensor: torch.Tensor, group: ProcessGroup | None) -> torch.Tensor:
    """The tensor, or a view of its bytes, for `batch_isend_irecv`, in which nothing can be copied back."""
    if is_dynamo_compiling() or moving(dist.isend, tensor, group) is dist.isend:
        return tensor
    limits = backend_limits(group or get_world_group(), tensor.device.type)
    if limits is None or dtype_name(tensor.dtype) in limits.host_only:
        return tensor  # the backend sends these unchanged; only its collectives round them
    return fallbacks.as_bytes(limits, tensor)


def _choose(
    function: Function, tensor: Any, op: Any, group: Any, writes: int | None, gloo_only_sums: bool = False
) -> Function:
    if not isinstance(tensor, torch.Tensor):
        return function  # torch will raise a clear error
    if is_dynamo_compiling():
        names = [name for name, kind in _OPS if op is kind] + [None]  # the compiler hands on plain values
        if _is_native_in_the_job(tensor.device.type, tensor.dtype, names[0], gloo_only_sums):
            return function
        return outside_the_graph(_choose, function, tensor, op, group, writes, gloo_only_sums)
    if group is None:
        group = _WORLD.WORLD
    key = id(group), id(op), tensor.dtype, tensor.is_cpu
    known = key in _native and not gloo_only_sums
    if known or not isinstance(group, ProcessGroup) or tensor.is_sparse or tensor.is_meta:
        return function
    limits = backend_limits(group, tensor.device.type, gloo_only_sums)
    if limits is None or _is_native(limits, tensor.dtype, op_name(op)):
        if id(op) in _CONSTANT_OPS and key not in _native:
            _native.add(key)
            weakref.finalize(group, _native.discard, key)  # the next group may get its id
        return function
    if op is None:
        return functools.partial(fallbacks.move, limits, function, writes)
    return functools.partial(_reduce_as, function.__name__.replace("_single", "_tensor"), limits)


def _reduce_as(name: str, limits: Limits, *args: Any) -> Any:
    """It is logged as `name`, whichever collective the fallback makes."""
    fallbacks.refuse_if_coalescing(args[-2])
    return observer.scopes.run(Scope(name), fallbacks.REDUCTIONS[name], limits, *args)


def outside_the_graph(choose: Function, *arguments: Any) -> Function:
    """A fallback cannot be traced, so the compiled graph is broken around it."""
    function: Function = torch.compiler.disable(lambda *args: choose(*arguments)(*args))
    return function


def _is_native(limits: Limits, dtype: torch.dtype, name: str | None) -> bool:
    if name is None:
        return dtype_name(dtype) in limits.moves
    if (name == "AVG" and not dtype.is_floating_point) or (name.startswith("B") and dtype.is_floating_point):
        return False
    if dtype.is_floating_point and _needs_encoding(limits, name):
        return False
    return name in limits.ops and dtype_name(dtype) in limits.reduces


@constant_when_compiled
def _is_native_in_the_job(
    device_type: str, dtype: torch.dtype, name: str | None, gloo_only_sums: bool
) -> bool:
    """The compiler cannot look into a group, so this checks the default group's backend."""
    limits = None if _WORLD.WORLD is None else backend_limits(_WORLD.WORLD, device_type, gloo_only_sums)
    return limits is None or _is_native(limits, dtype, name)


def backend_limits(group: ProcessGroup, device_type: str, gloo_only_sums: bool = False) -> Limits | None:
    """None for a backend that lacks nothing, such as ours, and for one that nobody has described."""
    if (backend := _backend_of(group, device_type)) is None:
        return None
    if gloo_only_sums and backend == "gloo":
        return GLOO._replace(ops={"SUM"})
    return get_accelerator().backend_limits(backend) or accelerator_for(device_type).backend_limits(backend)


def _backend_of(group: ProcessGroup, device_type: str) -> str | None:
    try:
        config = dist.get_backend_config(group)
    except (ValueError, RuntimeError, KeyError):
        return None  # a group that torch did not make
    backends = {device: backend for device, _, backend in (p.partition(":") for p in config.split(","))}
    return backends.get(device_type) or str(dist.get_backend(group))
