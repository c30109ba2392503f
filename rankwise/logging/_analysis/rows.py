"""The rows of the summary, by name and size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise._common import words
from rankwise.logging._model.records import ESTIMATED_BUCKET, UNTIMED_BUCKET, Group, Table
from rankwise.logging._model.summary import BySize, CallRow
from rankwise.logging._model.totals import Totals, bins_of, by_row

_TRIM = 0.1


@dataclass(frozen=True)
class Row:
    code: int
    name: str
    size: int
    totals: Table
    """The row's histogram over the whole run."""
    singles: Table
    """A bin for each of its calls that are in the window."""

    @property
    def count(self) -> int:
        return int(self.totals["count"].sum())

    @property
    def size_text(self) -> str:
        smallest, largest = int(self.totals["smallest"].min()), int(self.totals["largest"].max())
        return words.size(smallest) + (f" to {words.size(largest)}" if largest > smallest else "")


def rows_of(bins: Table, calls: Table, names: Sequence[str], groups: Sequence[Group]) -> Iterator[Row]:
    """`bins` are the totals of the finished calls; `calls` are the unfinished ones and any others."""
    totals = Totals()
    totals.restore(bins)
    singles = totals.placed(bins_of(calls, groups))
    recent = dict(by_row(singles["name"], singles["size"]))
    everything = np.concatenate([bins, singles[calls["end"] == 0]])
    for (name, size), index in by_row(everything["name"], everything["size"]):
        yield Row(name, names[name], size, everything[index], singles[recent.get((name, size), slice(0))])


def call_rows(rows: Iterator[Row]) -> BySize[CallRow]:
    summary: BySize[CallRow] = {}
    for row in rows:
        summary.setdefault(row.name, {})[row.size] = _figures(row)
    return summary


def _figures(row: Row) -> CallRow:
    """Exact while the window holds all of the row's calls; from its histogram after that."""
    histogram, singles = (bins[bins["bucket"] != UNTIMED_BUCKET] for bins in (row.totals, row.singles))
    timed = int(histogram["count"].sum())
    sample = singles if len(singles) == timed else histogram
    counts = sample["count"]
    latency, tput, busbw = (sample[field] / counts for field in ("latency", "tput", "busbw"))
    return CallRow(
        count=row.count,
        total_latency_ms=float(histogram["latency"].sum() / 1e6),
        avg_latency_ms=trimmed_mean(latency, counts) / 1e6,
        tput_avg_gbps=trimmed_mean(tput, counts),
        busbw_avg_gbps=trimmed_mean(busbw, counts),
        msg_size_bytes=row.size,
        msg_size_str=row.size_text,
        p50_latency_ms=percentile(latency, counts, 0.5) / 1e6,
        p99_latency_ms=percentile(latency, counts, 0.99) / 1e6,
        total_bytes=int(row.totals["bytes"].sum()),
        untimed=row.count - timed,
        estimated=int(histogram["count"][histogram["bucket"] == ESTIMATED_BUCKET].sum()),
    )


def trimmed_mean(values: NDArray[Any], counts: NDArray[Any] | None = None) -> float:
    """The mean without the lowest and highest tenth, where each value stands `counts` times. 0 if none."""
    if not len(values):
        return 0.0
    if counts is None:
        cut = round(len(values) * _TRIM)
        return float(np.sort(values)[cut : len(values) - cut].mean(dtype=np.float64))
    order = np.argsort(values)
    reached = np.cumsum(counts[order])
    cut = round(int(reached[-1]) * _TRIM)
    kept = np.diff(np.clip(reached, cut, reached[-1] - cut), prepend=cut)
    return float(np.average(values[order], weights=kept))


def percentile(values: NDArray[Any], counts: NDArray[Any], share: float) -> float:
    """As `numpy.quantile` of the values repeated `counts` times. 0 if none."""
    if not len(values):
        return 0.0
    order = np.argsort(values)
    reached = np.cumsum(counts[order])
    position = share * (reached[-1] - 1)
    below, above = values[order[np.searchsorted(reached, [np.floor(position), np.ceil(position)], "right")]]
    return float(below + (above - below) * (position % 1))
