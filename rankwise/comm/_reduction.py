"""What each `ReduceOp` computes. Ranks' parts are combined in rank order, so all get the same bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
_FLOATS = _NARROW_FLOATS | {torch.float32, torch.float64}
_BITS = _INTEGERS | {torch.bool}

# torch has no arithmetic on these. Wrapping sums, products and bit operations are those of the signed type.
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
        elif dtype in _NARROW_FLOATS and (count > 2 or self.average or dtype in _BYTE_FLOATS):
            total = parts[0].float()  # rounded once, at the end
            for part in parts[1:]:
                self.binary_op(total, part.float(), out=total)
            out.copy_(total.div_(count) if self.average else total)
        else:
            self.binary_op(parts[0], parts[1], out=out)
            for index in range(2, count):
                self.binary_op(out, parts[index], out=out)
            if self.average:
                self.divide(out, count, out)

    def divide(self, total: Tensor, count: int, out: Tensor | None = None) -> Tensor:
        """The result, given the sum over `count` ranks. A mean of integers is truncated, as NCCL's is."""
        rounding = None if total.is_floating_point() else "trunc"
        return torch.div(total, count, rounding_mode=rounding, out=out) if self.average else total


SUM = Reduction("SUM", torch.add, _FLOATS | _BITS)
BY_NAME = {
    reduction.name: reduction
    for reduction in (
        SUM,
        Reduction("PREMUL_SUM", torch.add, _FLOATS),
        Reduction("AVG", torch.add, _FLOATS | _INTEGERS, average=True),
        Reduction("PRODUCT", torch.mul, _FLOATS | _BITS),
        Reduction("MIN", torch.minimum, _FLOATS | _BITS),
        Reduction("MAX", torch.maximum, _FLOATS | _BITS),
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
