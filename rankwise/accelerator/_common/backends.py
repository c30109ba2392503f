"""Facts about the vendors' communication backends. `rankwise.comm` reads them, and names no vendor."""

from collections.abc import Set
from typing import NamedTuple

_ARITHMETIC = frozenset({"SUM", "PRODUCT", "MIN", "MAX"})
_NUMBERS = frozenset({"uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"})
_MOVED = _NUMBERS | {"bool"}  # bools are never reduced natively, because some backends add their bytes


class Limits(NamedTuple):
    """What a backend can do; `rankwise.comm` supplies the rest. Names are those in `ReduceOp` and torch."""

    ops: Set[str] = _ARITHMETIC
    """The reductions that it has. AVG counts for floating-point types only."""
    reduces: Set[str] = _NUMBERS
    """The dtypes that it reduces without losing anything."""
    moves: Set[str] = _MOVED
    """The dtypes that it broadcasts, gathers and exchanges unchanged."""
    host_only: Set[str] = frozenset()
    """Dtypes that the device stores in its own format, so that only a copy on the host has their bytes."""
    uneven_all_to_all: bool = True
    """False if `all_to_all` needs parts of one shape, or `all_to_all_single` fails on an empty tensor."""


GLOO = Limits(_ARITHMETIC | {"AVG", "BAND", "BOR", "BXOR"}, uneven_all_to_all=False)
NCCL = Limits(_ARITHMETIC | {"AVG", "PREMUL_SUM"})
ONECCL = Limits()  # whether it has AVG depends on its release
# hccl reduces other dtypes through float32, and does the same to float64 in all_to_all_single.
HCCL = Limits(
    reduces={"float32", "bfloat16", "float16"},
    moves=_MOVED - {"float64"},
    host_only={"float64", "complex128"},
    uneven_all_to_all=False,
)

ALIASES = {"xccl": "ccl"}  # a second name for a device's backend: both are oneCCL
REGISTERED_BY_VENDORS = ("hccl",)  # valid names that torch knows only after the vendor's import
USE_POOLED_STREAMS = ("nccl", "xccl")  # prefixes of the backends that take their streams from torch's pool
BLOCK_ON_CALLERS_STREAM = ("nccl2",)  # they run a blocking call there, although they return a handle
