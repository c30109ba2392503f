"""What each communication library cannot do. `rankwise.comm` reads this and makes up for it."""

from typing import NamedTuple


class Limits(NamedTuple):
    """Dtypes go by their names in torch, and operations by their names in `ReduceOp`."""

    ops: frozenset[str]
    """The reductions that the library has."""

    reduces: frozenset[str]
    """The dtypes that it reduces without losing anything."""

    moves: frozenset[str]
    """The dtypes that it broadcasts, gathers and sends unchanged."""

    rounds_in_all_to_all: frozenset[str] = frozenset()
    """Those of `moves` that `all_to_all_single` does change."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = _names("SUM PRODUCT MIN MAX")
_COMMON = _names("uint8 int8 int32 int64 float16 bfloat16 float32 float64")
_FLOAT8 = _names("float8_e4m3fn float8_e5m2")

# Its AVG and its sum of bools differ between releases of torch, so neither is relied on.
GLOO = Limits(ops=_ARITHMETIC | _names("BAND BOR BXOR"), reduces=_COMMON, moves=_COMMON | {"bool"})

NCCL = Limits(_ARITHMETIC | _names("AVG PREMUL_SUM"), reduces=_COMMON | {"bool"}, moves=_COMMON | {"bool"})

# AVG depends on the release of oneCCL.
ONECCL = Limits(ops=_ARITHMETIC, reduces=_COMMON | {"bool"}, moves=_COMMON | {"bool"})

# It reduces every other dtype through float32, which holds float16 and bool but not the integers' results.
HCCL = Limits(
    ops=_ARITHMETIC,
    reduces=_names("float32 bfloat16 float16 bool"),
    moves=_COMMON | _FLOAT8 | {"bool"},
    rounds_in_all_to_all=_names("float64"),
)
