"""What each `ReduceOp` computes. Ranks' parts are combined in rank order, so all get the same bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from rankwise._common.errors import InputError

_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
_BYTE_FLOATS = frozenset(
    {torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
)
_NARROW_FLOATS = _BYTE_FLOATS | {torch.float16, torch.bfloat16}
_WIDE_FLOATS = frozenset({torch.float32, torch.float64})
_FLOATS = _NARROW_FLOATS | _WIDE_FLOATS
_UNSIGNED = frozenset({torch.uint16, torch.uint32})  # torch has no arithmetic on these, but int64 holds them
_BITS = _INTEGERS | {torch.bool}

# Wrapping sums, products and bit operations are those of the signed type.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

# Only sums of these are left to MPI, oneCCL or gloo. Otherwise they disagree: they lack bf16, round at each
# hop, saturate small integers, or drop a NaN from a maximum.
NATIVE_SUM_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class Reduction:
    """One of torch's reductions. Each rank multiplies its input by `factor` first, if there is one."""

    name: str
    binary_op: Callable[..., Tensor]
    dtypes: frozenset[torch.dtype]
    average: bool = False
    factor: float | Tensor | None = None

    @property
    def sums(self) -> bool:
        return self.binary_op is torch.add

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype to view a tensor of `dtype` as, in order to reduce it."""
        if dtype in self.dtypes:
            return dtype
        if dtype.is_complex and self.sums:
            return dtype.to_real()
        if dtype in _SIGNED and self.name in ("SUM", "PRODUCT", "BAND", "BOR", "BXOR"):
            return _SIGNED[dtype]
        raise InputError(f"ReduceOp.{self.name} is not defined on {dtype}. Convert the tensor first.")

    def scaled(self, data: Tensor) -> Tensor:
        """`data` times the factor, if there is one. `data` itself is not changed."""
        if self.factor is None:
            return data
        return ((data.float() if data.dtype in _BYTE_FLOATS else data) * self.factor).to(data.dtype)

    def combine(self, parts: Sequence[Tensor], out: Tensor) -> None:
        """Reduce one part per rank into `out`, which may be one of the first two."""
        count, dtype = len(parts), out.dtype
        if count == 1:
            out.copy_(parts[0])
        elif self.average:
            _float_mean(parts, out) if dtype in _WIDE_FLOATS else out.copy_(_mean(parts))
        elif dtype in _UNSIGNED or dtype in _BYTE_FLOATS or (dtype in _NARROW_FLOATS and count > 2):
            wide = torch.int64 if dtype in _UNSIGNED else torch.float32  # rounded once, at the end
            total = parts[0].to(wide)
            for part in parts[1:]:
                self.binary_op(total, part.to(wide), out=total)
            out.copy_(total)
        else:
            self.binary_op(parts[0], parts[1], out=out)
            for index in range(2, count):
                self.binary_op(out, parts[index], out=out)

    def is_library_sum(self, dtype: torch.dtype) -> bool:
        """Whether MPI, oneCCL or gloo may add up the parts. A sum of integers could wrap before its mean."""
        return self.sums and dtype in (_WIDE_FLOATS if self.average else NATIVE_SUM_DTYPES)


def mean_scale(count: int) -> float:
    """What `count` floats are multiplied by so that their sum is finite. A power of two adds no rounding."""
    return 0.5 ** (count - 1).bit_length()


def finish_mean(total: Tensor, count: int) -> Tensor:
    """Turn a sum of scaled floats into their mean, in place."""
    return total if (rest := count * mean_scale(count)) == 1 else total.div_(rest)


def split_for_mean(values: Tensor, count: int) -> Tensor:
    """Each int64's quotient and remainder by `count`, in a new last dimension. Their sums lose nothing."""
    quotients = values.div(count, rounding_mode="trunc")
    return torch.stack([quotients, values - quotients * count], dim=-1)


def join_mean(sums: Tensor, count: int) -> Tensor:
    """The mean, given the sums of `split_for_mean`. It is truncated toward zero, as NCCL's is."""
    quotients, remainders = sums.unbind(-1)
    carried = remainders.div(count, rounding_mode="floor")
    floor = quotients + carried
    return floor + ((floor < 0) & (remainders != carried * count))


def _float_mean(parts: Sequence[Tensor], out: Tensor) -> Tensor:
    scale = mean_scale(len(parts))
    # `out` may be the second part. The order of the two is kept, so that all ranks round alike.
    torch.add(parts[0].to(out.dtype) * scale, parts[1].to(out.dtype), alpha=scale, out=out)
    for part in parts[2:]:
        out.add_(part.to(out.dtype), alpha=scale)
    return finish_mean(out, len(parts))


def _mean(parts: Sequence[Tensor]) -> Tensor:
    """The mean of integers or of narrow floats, in a wider type."""
    count, first = len(parts), parts[0]
    if first.is_floating_point():
        return _float_mean(parts, torch.empty_like(first, dtype=torch.float32))
    if first.dtype is torch.int64:
        return join_mean(reduce(torch.add, (split_for_mean(part, count) for part in parts)), count)
    return reduce(torch.add, (part.long() for part in parts)).div_(count, rounding_mode="trunc")


SUM = Reduction("SUM", torch.add, _FLOATS | _BITS)
BY_NAME = {
    reduction.name: reduction
    for reduction in (
        SUM,
        Reduction("PREMUL_SUM", torch.add, _FLOATS),
        Reduction("AVG", torch.add, _FLOATS | _INTEGERS | _UNSIGNED, average=True),
        Reduction("PRODUCT", torch.mul, _FLOATS | _BITS),
        Reduction("MIN", torch.minimum, _FLOATS | _BITS | _UNSIGNED),
        Reduction("MAX", torch.maximum, _FLOATS | _BITS | _UNSIGNED),
        Reduction("BAND", torch.bitwise_and, _BITS),
        Reduction("BOR", torch.bitwise_or, _BITS),
        Reduction("BXOR", torch.bitwise_xor, _BITS),
    )
}
_BY_CODE = {getattr(ReduceOp.RedOpType, name).value: reduction for name, reduction in BY_NAME.items()}


def reduction_for(op: Any) -> Reduction:
    """The reduction that a `ReduceOp`, or one of its constants, stands for."""
    reduction = _BY_CODE[getattr(op, "op", op).value]
    if reduction.name != "PREMUL_SUM":
        return reduction
    if not hasattr(op, "op"):
        raise InputError("ReduceOp.PREMUL_SUM needs a factor.")
    factor = op.__getstate__()[1]  # older versions of torch expose it only to pickle
    return replace(reduction, factor=factor.detach().cpu().reshape(()) if torch.is_tensor(factor) else factor)
