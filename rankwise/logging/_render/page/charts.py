"""The figures of the charts of step time, of ranks against time, and of bandwidth."""

from typing import Any

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis.step_series import StepSeries
from rankwise.logging._model.summary import Summary

_MAX_INTERVALS, _MAX_NAMED = 512, 8
_MAX_COLUMNS, _MAX_CELLS = 160, 2**18
_MAX_OPERATIONS = 10


def _merged(series: StepSeries, limit: int) -> tuple[Any, list[float]]:
    """The first interval of each column, when there may be no more than `limit`, and the columns' edges."""
    count = len(series.steps)
    firsts = np.arange(0, count, -(-count // limit))
    return firsts, series.edges[[*firsts, count]].round(3).tolist()


def step_times(series: StepSeries, named: list[int]) -> dict[str, Any]:
    """The average rank's parts of a step, then those of each rank at fault. With no steps, shares of time."""
    firsts, edges = _merged(series, _MAX_INTERVALS)
    steps, lengths = (np.add.reduceat(own, firsts) for own in (series.steps, series.lengths))
    per_step = bool(steps.min() >= 0.99)
    unit = steps * 1e6 if per_step else np.maximum(lengths, 1) / 100

    def view(position: int | None) -> dict[str, Any]:
        rows = slice(None) if position is None else [series.positions.index(position)]
        sums = {name: np.add.reduceat(part[rows].mean(axis=0), firsts) for name, part in series.parts.items()}
        return {
            "position": position,
            "parts": {name: (ns / unit).round(3).tolist() for name, ns in sums.items()},
        }

    shown = [position for position in named[:_MAX_NAMED] if position in series.positions]
    views = [view(position) for position in (None, *shown)]
    return {"edges": edges, "inSteps": series.counts_steps, "perStep": per_step, "views": views}


def ranks_over_time(series: StepSeries) -> dict[str, Any] | None:
    """Each rank's time outside communication beyond the median rank's, in percent of the interval."""
    if series.busy is None or len(series.positions) < 2:
        return None
    firsts, edges = _merged(series, min(_MAX_COLUMNS, max(_MAX_CELLS // len(series.positions), 1)))
    busy, lengths = np.add.reduceat(series.busy, firsts, axis=1), np.add.reduceat(series.lengths, firsts)
    excess = (busy - np.quantile(busy, 0.5, axis=0, method="lower")) / np.maximum(lengths, 1)
    rows = np.rint(100 * excess).clip(-100, 100).astype(int).tolist()
    return {
        "edges": edges,
        "inSteps": series.counts_steps,
        "rows": dict(zip(series.positions, rows, strict=True)),
    }


def bandwidths(summary: Summary) -> list[dict[str, Any]]:
    """Mean size and bus bandwidth of each row, for the operations that moved the most."""
    moved = sorted(
        summary.summary.items(), key=lambda item: -sum(row.total_bytes for row in item[1].values())
    )
    lines = [
        {"name": words.printable(name), "points": sorted(points)}
        for name, rows in moved
        if (
            points := [
                (row.total_bytes / row.count, row.busbw_avg_gbps)
                for row in rows.values()
                if row.busbw_avg_gbps
            ]
        )
    ]
    return lines[:_MAX_OPERATIONS] if any(len(line["points"]) > 1 for line in lines) else []
