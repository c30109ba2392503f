"""What a vendor's communication library cannot do. `rankwise.comm` reads this and makes up for it."""

from typing import NamedTuple


class Limits(NamedTuple):
    """Dtypes go by their names in torch, and operations by their names in `ReduceOp`."""

    missing_ops: frozenset[str] = frozenset()
    """Reductions that the library refuses."""

    missing_dtypes: frozenset[str] = frozenset()
    """Dtypes that it refuses in every call."""

    rounded_dtypes: frozenset[str] = frozenset()
    """Dtypes that it accepts, and then silently reduces in a type that cannot hold them."""
