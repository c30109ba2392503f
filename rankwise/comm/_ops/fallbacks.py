"""Fallbacks for what a backend lacks: moving data as bytes, reducing in a wider type, or by an all-gather.

Each takes the backend's limits, then the arguments of the torch function that it replaces.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from rankwise._common.errors import InputError
from rankwise.accelerator._common.backends import Limits
from rankwise.comm import _torch
from rankwise.comm._ops.handle import Handle, conclude, writable
from rankwise.comm._reduction import BY_NAME, finish_mean, join_mean, mean_scale, split_for_mean

Group = ProcessGroup | None

GATHERED_BYTES = 256 << 20
"""The most that is gathered at once in order to be reduced. A larger tensor goes in several calls."""

_ON_BOOLS = {"SUM": "MAX", "BOR": "MAX", "PRODUCT": "MIN", "BAND": "MIN"}  # "any" and "all", as NCCL has it


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def op_name(op: Any) -> str | None:
    kind = op if isinstance(op, ReduceOp.RedOpType) else getattr(op, "op", None)
    return getattr(kind, "name", None)


def refuse_if_coalescing(group: Group) -> None:
    if _torch.is_coalescing(group or dist.group.WORLD):
        raise InputError(
            "This call must copy its result back, for its dtype, reduction or strides, and so cannot be made "
            "inside torch's coalescing manager. Make it outside, or call torch.distributed's function."
        )


def as_bytes(limits: Limits, tensor: Tensor) -> Tensor:
    """The tensor as uint8, with one more dimension. It is a view, unless the dtype is `host_only`."""
    source = tensor.cpu() if dtype_name(tensor.dtype) in limits.host_only else tensor
    return source.detach().unsqueeze(-1).view(torch.uint8).to(tensor.device)


def _from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.cpu().view(dtype).squeeze(-1)


def _require_one_dtype(dtypes: set[torch.dtype]) -> None:
    if len(dtypes) > 1:
        names = sorted(map(dtype_name, dtypes))
        raise InputError(f"The tensors of one call must have one dtype, not {names}.")


def move(limits: Limits, function: Callable[..., Any], writes: int | None, *args: Any) -> Any:
    """Call `function` with the bytes of every tensor among its arguments."""
    copies: list[tuple[Tensor, Tensor]] = []
    dtypes: set[torch.dtype] = set()

    def convert(value: Any, written: bool) -> Any:
        if isinstance(value, list | tuple):
            return [convert(item, written) for item in value]
        if not isinstance(value, Tensor):
            return value
        dtypes.add(value.dtype)
        data = as_bytes(limits, value)
        if written and dtype_name(value.dtype) in limits.host_only:
            copies.append((value, data))
        return data

    def finish() -> None:
        for tensor, data in copies:
            writable(tensor).copy_(_from_bytes(data, tensor.dtype))

    converted = [convert(value, place == writes) for place, value in enumerate(args)]
    _require_one_dtype(dtypes)  # as bytes, the backend could no longer tell
    if function is _torch.all_gather_single:
        converted[:2] = [data.view(-1) for data in converted[:2]]
    result = function(*converted)
    if isinstance(result, dist.Work) and copies:
        return Handle([result], finish, [tensor for tensor, _ in copies])
    finish()
    return result


def all_to_all(
    exchange: Callable[..., Any],
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    group: Group,
    async_op: bool,
) -> Handle | None:
    """As one `all_to_all_single`, for which `exchange` is the function."""
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    if len(inputs) != size or len(outputs) != size:
        raise InputError(
            f"all_to_all() needs an input and an output for each of {size} ranks, "
            f"but got {len(inputs)} and {len(outputs)}."
        )
    _require_one_dtype({tensor.dtype for tensor in (*inputs, *outputs)})
    parts = [tensor.detach().reshape(-1) for tensor in inputs]
    sent_sizes, sizes = ([tensor.numel() for tensor in tensors] for tensors in (inputs, outputs))
    if not (any(sent_sizes) and any(sizes)):  # the backend would skip the call, so this rank sends to itself
        parts[rank], sent_sizes[rank], sizes[rank] = parts[rank].new_zeros(1), 1, 1
    received = parts[0].new_empty(sum(sizes))
    work = exchange(received, torch.cat(parts), sizes, sent_sizes, group, async_op)

    def finish() -> None:
        for output, part in zip(outputs, received.split(sizes), strict=True):
            if output.numel():
                writable(output).copy_(part.view(output.shape))

    return conclude([work], finish, list(outputs), async_op)


def all_to_all_single(
    exchange: Callable[..., Any], output: Tensor, tensor: Tensor, *rest: Any
) -> Handle | None:
    """For an empty input or output."""
    output_sizes, input_sizes, group, async_op = rest
    size = dist.get_world_size(group)
    outputs, inputs = (
        whole.split(list(sizes)) if sizes else whole.tensor_split(size)
        for whole, sizes in ((output.detach(), output_sizes), (tensor, input_sizes))
    )
    return all_to_all(exchange, outputs, inputs, group, async_op)


def _refusal(name: str, dtype: torch.dtype, limits: Limits) -> str:
    if name not in BY_NAME or name == "PREMUL_SUM":
        if name in limits.ops:
            return "the library has it for floating-point types only"
        return "this group's library lacks it. Multiply the tensor, then use SUM"
    if name.startswith("B") and (dtype.is_floating_point or dtype.is_complex):
        return "it is for integers and bools"
    if dtype.is_complex and not BY_NAME[name].sums:
        return "libraries reduce the real and imaginary parts separately, which is right only for SUM and AVG"
    if name == "AVG" and dtype == torch.bool:
        return "an average is not a bool. Convert the tensor to float32 first"
    if dtype == torch.uint64 and name in ("MIN", "MAX", "AVG"):
        return "no library has that type, and no wider one can hold it. Use int64"
    return ""


def _flipped(bits: Tensor) -> Tensor:
    """Turns the bits of floats into integers that have the same order, and back."""
    signs = bits >> (8 * bits.element_size() - 1)  # -1 or 0
    return signs.mul_(-torch.iinfo(bits.dtype).max).bitwise_xor_(bits)


class Encoding:
    """Converts the input to values that the backend reduces rightly, and the result back to the caller's."""

    def __init__(self, limits: Limits, source: Tensor, name: str, group: Group) -> None:
        dtype = source.dtype
        if reason := _refusal(name, dtype, limits):
            raise InputError(f"ReduceOp.{name} cannot be used on a {dtype_name(dtype)} tensor: {reason}.")
        self._limits, self._group, self._size = limits, group, dist.get_world_size(group)
        self._average = name == "AVG"
        self._name = _ON_BOOLS.get(name, name) if dtype == torch.bool else "SUM" if name == "AVG" else name
        source = torch.view_as_real(source) if dtype.is_complex else source
        self._dtype, self._working = source.dtype, self._working_dtype(source.dtype)
        # A library's maximum of floats may drop a NaN, so it compares integers, of which a NaN is the last.
        self._as_integers = dtype.is_floating_point and name in ("MIN", "MAX")
        self.data = self._encode(source.detach().to(self._working).reshape(-1))
        self.op = getattr(ReduceOp, self._name)
        self.is_native = self._name in limits.ops and dtype_name(self.data.dtype) in limits.reduces

    def _encode(self, values: Tensor) -> Tensor:
        if self._as_integers:
            bits = values.view(torch.int64 if values.dtype == torch.float64 else torch.int32)
            ends = torch.iinfo(bits.dtype)
            return _flipped(bits).masked_fill_(values.isnan(), ends.max if self._name == "MAX" else ends.min)
        if self._average and values.is_floating_point():
            return values * mean_scale(self._size)
        if self._average and self._dtype == torch.int64:
            return split_for_mean(values, self._size).view(-1)
        return values

    def decode(self, reduced: Tensor) -> Tensor:
        if self._as_integers:
            return _flipped(reduced).view(self._working)
        if not self._average:
            return reduced
        if reduced.is_floating_point():
            return finish_mean(reduced, self._size)
        if self._dtype == torch.int64:
            return join_mean(reduced.view(-1, 2), self._size)
        return reduced.div(self._size, rounding_mode="trunc")

    def _working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """A dtype that holds every value, and for an average their sum. Integers wrap when narrowed."""
        if dtype.is_floating_point:
            keeps = dtype == torch.float64 or (dtype == torch.bfloat16 and self._name not in ("MIN", "MAX"))
            return dtype if keeps else torch.float32
        if dtype == torch.bool and self._name in self._limits.ops and "uint8" in self._limits.reduces:
            return torch.uint8
        needs_64_bits = self._average or dtype.itemsize == 8 or dtype == torch.uint32
        return torch.int64 if needs_64_bits else torch.int32

    def gather(self, async_op: bool) -> tuple[list[Any], Callable[[], Tensor]]:
        """Start an all-gather, which is exact on every backend. Each rank then reduces in rank order."""
        step = max(1, GATHERED_BYTES // (self._size * self.data.itemsize))
        *earlier, last = self.data.split(step)
        done = [self._gather(part, False)[1]() for part in earlier]
        work, combine = self._gather(last, async_op)
        return [work], lambda: torch.cat([*done, combine()])

    def _gather(self, part: Tensor, async_op: bool) -> tuple[Any, Callable[[], Tensor]]:
        opaque = dtype_name(part.dtype) in self._limits.host_only
        sent = (as_bytes(self._limits, part) if opaque else part).contiguous()
        rows = sent.new_empty((self._size, *sent.shape))
        work = _torch.all_gather_single(rows.view(-1), sent.view(-1), self._group, async_op)

        def combine() -> Tensor:
            values = _from_bytes(rows, part.dtype) if opaque else rows
            return functools.reduce(BY_NAME[self._name].binary_op, values.unbind())

        return work, combine

    def deliver(self, reduced: Tensor, target: Tensor) -> None:
        target = torch.view_as_real(writable(target)) if target.is_complex() else writable(target)
        if (result := self.decode(reduced)).data_ptr() != target.data_ptr():  # or it was reduced in place
            target.copy_(result.view(target.shape))


def traced_all_reduce(limits: Limits, name: str, tensor: Tensor, _op: Any, group: Group, _: bool) -> None:
    """A blocking all-reduce of floats, in a form that the compiler can trace."""
    reduction = Encoding(limits, tensor, name, group)
    dist.all_reduce(reduction.data, reduction.op, group)
    tensor.copy_(reduction.decode(reduction.data).view(tensor.shape))


def traced_reduce_scatter(
    limits: Limits, name: str, output: Tensor, tensor: Tensor, _op: Any, group: Group, _: bool
) -> None:
    reduction = Encoding(limits, tensor, name, group)
    _torch.reduce_scatter_single(
        part := reduction.data.new_empty(output.numel()), reduction.data, reduction.op, group
    )
    output.copy_(reduction.decode(part).view(output.shape))


def _reduce(limits: Limits, tensor: Tensor, dst: int | None, op: Any, group: Group, async_op: bool) -> Any:
    reduction = Encoding(limits, tensor, str(op_name(op)), group)
    if not reduction.is_native:
        works, reduced = reduction.gather(async_op)
    elif dst is None:
        data = reduction.data.contiguous()
        works, reduced = [dist.all_reduce(data, reduction.op, group, async_op)], lambda: data
    else:
        data = reduction.data.clone()
        works, reduced = [dist.reduce(data, dst, reduction.op, group, async_op)], lambda: data
    if dst is not None and dst != dist.get_rank():
        return conclude(works, lambda: None, [tensor], async_op)
    return conclude(works, lambda: reduction.deliver(reduced(), tensor), [tensor], async_op)


def _all_reduce(limits: Limits, tensor: Tensor, op: Any, group: Group, async_op: bool) -> Any:
    return _reduce(limits, tensor, None, op, group, async_op)


def _reduce_scatter_single(
    limits: Limits, output: Tensor, tensor: Tensor, op: Any, group: Group, async_op: bool
) -> Any:
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    if (tensor.numel(), tensor.dtype) != (output.numel() * size, output.dtype):
        raise InputError(
            f"A reduce-scatter over {size} ranks into {output.numel()} elements of {output.dtype} needs "
            f"{output.numel() * size} of that dtype as its input, not {tensor.numel()} of {tensor.dtype}."
        )
    reduction = Encoding(limits, tensor, str(op_name(op)), group)
    length = reduction.data.numel() // size
    if reduction.is_native:
        part = reduction.data.new_empty(length)
        work = _torch.reduce_scatter_single(part, reduction.data.contiguous(), reduction.op, group, async_op)
        return conclude([work], lambda: reduction.deliver(part, output), [output], async_op)
    works, reduced = reduction.gather(async_op)
    own = slice(rank * length, (rank + 1) * length)
    return conclude(works, lambda: reduction.deliver(reduced()[own], output), [output], async_op)


def _reduce_scatter(
    limits: Limits, output: Tensor, inputs: Sequence[Tensor], op: Any, group: Group, async_op: bool
) -> Any:
    if len(inputs) != dist.get_world_size(group):
        raise InputError(
            f"reduce_scatter() needs an input for each of {dist.get_world_size(group)} ranks, "
            f"but got {len(inputs)}."
        )
    if len({tensor.numel() for tensor in inputs}) == 1:
        whole = torch.cat([tensor.reshape(-1) for tensor in inputs])
        return _reduce_scatter_single(limits, output, whole, op, group, async_op)
    # Parts of different sizes: each is reduced on its own rank.
    parts = [tensor.clone() for tensor in inputs]
    members = dist.get_process_group_ranks(group or dist.group.WORLD)
    works = [
        _reduce(limits, part, dst, op, group, async_op) for part, dst in zip(parts, members, strict=True)
    ]
    own = parts[dist.get_rank(group)]
    return conclude(works, lambda: writable(output).copy_(own.view_as(output)), [output], async_op)


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "all_reduce": _all_reduce,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_tensor": _reduce_scatter_single,
}
