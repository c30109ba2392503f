"""Arithmetic on spans of time that may overlap, as asynchronous calls do."""

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]


def disjoint(begins: Times, ends: Times) -> tuple[Times, Times]:
    """The same spans in the same order, each cut to the part that no earlier span covers."""
    order = begins.argsort(kind="stable")
    cut_begins, cut_ends = np.empty_like(begins), np.empty_like(begins)
    cut_begins[order], cut_ends[order] = _in_turn(begins[order], ends[order])
    return cut_begins, cut_ends


def covered(begins: Times, ends: Times, moments: Times) -> Times:
    """How much time the spans cover before each moment."""
    if not len(begins):
        return np.zeros_like(moments)
    order = begins.argsort(kind="stable")
    begins, ends = _in_turn(begins[order], ends[order])
    last = np.maximum(begins.searchsorted(moments, "right") - 1, 0)
    total: Times = (ends - begins).cumsum()[last] - np.maximum(
        ends[last] - np.maximum(moments, begins[last]), 0
    )
    return total


def _in_turn(begins: Times, ends: Times) -> tuple[Times, Times]:
    """`disjoint` for spans that are in the order of their beginnings."""
    reach = np.maximum.accumulate(np.maximum(begins, ends))
    return np.maximum(begins, np.concatenate([begins[:1], reach[:-1]])), reach
