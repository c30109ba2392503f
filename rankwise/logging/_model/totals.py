"""Totals of any number of calls in bounded memory: a histogram of latency for each row of the summary."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.operations import bandwidths
from rankwise.logging._model.records import (
    BIN,
    ESTIMATED_BUCKET,
    UNTIMED_BUCKET,
    Group,
    Table,
    estimated,
    timed,
)

Codes = NDArray[Any]

MAX_SIZES_PER_NAME = 64
MAX_SIZES = 2048
_BUCKETS_PER_DOUBLING = 8


def range_key(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """The row for sizes that get none of their own: 2**k - 1 for all between two powers of two.

    A power of two is its own key, so that the commonest sizes are never mixed with others.
    """
    ceiling = np.left_shift(np.int64(1), np.frexp(sizes)[1].astype(np.int64)) - 1
    return np.where(sizes & (sizes - 1) == 0, sizes, ceiling)


def bins_of(calls: Table, groups: Sequence[Group]) -> Table:
    """One bin for each call, under its exact size."""
    has_latency = timed(calls)
    latency = np.where(has_latency, np.maximum(calls["end"] - calls["start"], 1), 0)
    used, position = np.unique(calls["group"], return_inverse=True)
    members = np.array([len(groups[group].ranks) for group in used], np.int64)[position]
    tput, busbw = bandwidths(calls["op"], calls["bytes"] * has_latency, members, latency)
    bins = np.empty(len(calls), BIN)
    bins["name"], bins["count"] = calls["name"], 1
    bins["size"] = bins["bytes"] = bins["smallest"] = bins["largest"] = calls["bytes"]
    buckets = np.where(has_latency, np.log2(np.maximum(latency, 1)) * _BUCKETS_PER_DOUBLING, UNTIMED_BUCKET)
    bins["bucket"] = np.where(estimated(calls), ESTIMATED_BUCKET, buckets)
    bins["latency"], bins["tput"], bins["busbw"] = latency, tput, busbw
    return bins


def _runs(*columns: Codes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The order that sorts by the columns, and where in that order each distinct combination begins."""
    order = np.lexsort(columns[::-1])
    begins = np.zeros(len(order), bool)
    begins[:1] = True
    for column in columns:
        ordered = column[order]
        begins[1:] |= ordered[1:] != ordered[:-1]
    return order, np.flatnonzero(begins)


def by_row(names: Codes, keys: Codes) -> Iterator[tuple[tuple[int, int], NDArray[np.intp]]]:
    order, begins = _runs(names, keys)
    for index in np.split(order, begins[1:]) if len(order) else ():
        yield (int(names[index[0]]), int(keys[index[0]])), index


def merge_bins(bins: Table) -> Table:
    order, begins = _runs(bins["name"], bins["size"], bins["bucket"])
    merged: Table = bins[order[begins]]
    for field in ("count", "bytes", "latency", "tput", "busbw"):
        merged[field] = np.add.reduceat(bins[field][order], begins)
    merged["smallest"] = np.minimum.reduceat(bins["smallest"][order], begins)
    merged["largest"] = np.maximum.reduceat(bins["largest"][order], begins)
    return merged


class Totals:
    """Gives the first sizes of each name a row of their own, and folds later ones into ranges."""

    def __init__(self) -> None:
        self.bins: Table = np.empty(0, BIN)
        self._rows: set[tuple[int, int]] = set()
        self._exact: Counter[int] = Counter()

    def add(self, bins: Table) -> None:
        if len(bins):
            self.bins = merge_bins(np.concatenate([self.bins, self.placed(bins)]))

    def restore(self, bins: Table) -> None:
        """Take over bins that already lie in their rows."""
        self.bins = bins
        self._rows = set(zip(bins["name"].tolist(), bins["size"].tolist(), strict=True))
        self._exact = Counter(name for name, _ in self._rows)

    def placed(self, bins: Table) -> Table:
        """A copy of `bins` in which `size` is the row that each belongs to."""
        placed = bins.copy()
        placed["size"] = self._row_keys(bins["name"], bins["size"])
        return placed

    def split(self, names: Codes, sizes: Codes) -> Iterator[tuple[tuple[int, int], NDArray[np.intp]]]:
        """Each row that these calls belong to, and which of them do."""
        return by_row(names, self._row_keys(names, sizes))

    def _row_keys(self, names: Codes, sizes: Codes) -> NDArray[np.int64]:
        order, begins = _runs(names, sizes)
        firsts = order[begins]
        pairs = list(zip(names[firsts].tolist(), sizes[firsts].tolist(), strict=True))
        exact = np.zeros(len(firsts), bool)
        for index in np.argsort(firsts).tolist():
            exact[index] = self._admit(*pairs[index])
        keys = np.empty(len(sizes), np.int64)
        rows = np.where(exact, sizes[firsts], range_key(sizes[firsts]))
        keys[order] = np.repeat(rows, np.diff(begins, append=len(sizes)))
        return keys

    def _admit(self, name: int, size: int) -> bool:
        if (name, size) not in self._rows:
            if self._exact[name] >= MAX_SIZES_PER_NAME or len(self._rows) >= MAX_SIZES:
                return False
            self._rows.add((name, size))
            self._exact[name] += 1
        return True
