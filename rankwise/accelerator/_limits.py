"""What each communication library can do. `rankwise.comm` reads this and makes up for the rest."""

from typing import NamedTuple


class Limits(NamedTuple):
    """Dtypes go by their names in torch, and operations by their names in `ReduceOp`."""

    ops: frozenset[str]
    """The reductions that the library has. AVG counts for floating-point types only."""

    reduces: frozenset[str]
    """The dtypes that it reduces without losing anything."""

    moves: frozenset[str]
    """The dtypes that it broadcasts, gathers and exchanges unchanged."""

    host_only: frozenset[str] = frozenset()
    """Dtypes that the device lays out in its own way, so that only the host can see their bytes."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = _names("SUM PRODUCT MIN MAX")
_NUMBERS = _names("uint8 int8 int32 int64 float16 bfloat16 float32 float64")
_MOVED = _NUMBERS | {"bool"}  # no library's sum of bools is relied on: some add the bytes

GLOO = Limits(_ARITHMETIC | _names("AVG BAND BOR BXOR"), _NUMBERS, _MOVED)
NCCL = Limits(_ARITHMETIC | _names("AVG PREMUL_SUM"), _NUMBERS, _MOVED)
ONECCL = Limits(_ARITHMETIC, _NUMBERS, _MOVED)  # whether it has AVG depends on its release

# Other dtypes go through float32 in a reduction, as float64 does in all_to_all_single. Only float16 fits.
HCCL = Limits(
    _ARITHMETIC,
    reduces=_names("float32 bfloat16 float16"),
    moves=_MOVED - {"float64"},
    host_only=_names("float64 complex128"),
)
