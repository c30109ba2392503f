"""Tables are stored with the names and types of their columns, so that a new column needs no new format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rankwise.logging._model.records import Table


def columns_of(dtype: np.dtype[Any]) -> dict[str, str]:
    """Each column's numpy type, such as `<i8`, in the order in which they are packed into a row."""
    return {name: dtype[name].str for name in dtype.names or ()}


def by_name(stored: Table, dtype: np.dtype[Any], defaults: Mapping[str, Any]) -> Table:
    """The table with today's columns. Others are dropped, and a missing one has its default, or 0."""
    if stored.dtype == dtype:
        return stored
    table = np.empty(len(stored), dtype)
    with np.errstate(invalid="ignore"):  # the caller checks the values
        for name in dtype.names or ():
            table[name] = stored[name] if name in (stored.dtype.names or ()) else defaults.get(name, 0)
    return table
