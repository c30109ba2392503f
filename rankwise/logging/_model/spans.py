"""Arithmetic on spans of time that may overlap, as asynchronous calls do."""

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]


def disjoint(begins: Times, ends: Times) -> tuple[Times, Times]:
    """The same spans in the same order, each cut to the part that no earlier span covers."""
    order = np.argsort(begins, kind="stable")
    lengths = np.maximum(ends - begins, 0)[order]
    reach = np.maximum.accumulate(begins[order] + lengths)
    cut_begins, cut_ends = np.empty_like(begins), np.empty_like(begins)
    cut_begins[order] = np.maximum(begins[order], np.concatenate([begins[order[:1]], reach[:-1]]))
    cut_ends[order] = reach
    return cut_begins, cut_ends


def covered(begins: Times, ends: Times, moments: Times) -> Times:
    """How much time the spans cover before each moment."""
    if not len(begins):
        return np.zeros_like(moments)
    order = np.argsort(begins, kind="stable")
    begins, ends = disjoint(begins[order], ends[order])
    before = np.cumsum(ends - begins)
    last = np.maximum(np.searchsorted(begins, moments, "right") - 1, 0)
    total: Times = before[last] - np.clip(ends[last] - moments, 0, ends[last] - begins[last])
    return total
