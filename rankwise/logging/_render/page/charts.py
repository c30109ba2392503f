"""The figures of the charts of step time, of ranks against time, and of bandwidth."""

from typing import Any

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._model.summary import Summary

_MAX_INTERVALS, _MAX_NAMED = 512, 8
_MAX_COLUMNS, _MAX_CELLS = 160, 2**18
_MAX_OPERATIONS = 10


def _merged(ledger: Ledger, limit: int) -> tuple[Any, list[float]]:
    """The first interval of each column, when there may be no more than `limit`, and the columns' edges."""
    count = len(ledger.steps)
    firsts = np.arange(0, count, -(-count // limit))
    edges = np.cumsum([0, *ledger.lengths]) / 1e9 if ledger.numbers is None else ledger.numbers
    return firsts, edges[[*firsts, count]].round(3).tolist()


def step_times(ledger: Ledger, named: list[int]) -> dict[str, Any]:
    """The average rank's parts of a step, then those of each rank at fault."""
    firsts, edges = _merged(ledger, _MAX_INTERVALS)
    unit = np.add.reduceat(ledger.steps, firsts) * 1e6
    parts = ledger.phases or {
        "outside communication": ledger.busy,
        "transfer": ledger.ns["transfer"],
        "waiting for other ranks": ledger.ns["waiting"],
    }

    def view(position: int | None) -> dict[str, Any]:
        rows = slice(None) if position is None else [ledger.positions.index(position)]
        sums = {name: np.add.reduceat(part[rows].mean(axis=0), firsts) for name, part in parts.items()}
        return {
            "position": position,
            "parts": {name: (ns / unit).round(3).tolist() for name, ns in sums.items()},
        }

    shown = [position for position in named[:_MAX_NAMED] if position in ledger.positions]
    views = [view(position) for position in (None, *shown)]
    return {"edges": edges, "inSteps": ledger.numbers is not None, "views": views}


def ranks_over_time(ledger: Ledger) -> dict[str, Any] | None:
    """Each rank's time outside communication beyond the median rank's, in percent of the interval."""
    if len(ledger.positions) < 2:
        return None
    firsts, edges = _merged(ledger, min(_MAX_COLUMNS, max(_MAX_CELLS // len(ledger.positions), 1)))
    busy, lengths = np.add.reduceat(ledger.busy, firsts, axis=1), np.add.reduceat(ledger.lengths, firsts)
    excess = (busy - np.quantile(busy, 0.5, axis=0, method="lower")) / np.maximum(lengths, 1)
    rows = np.rint(100 * excess).clip(-100, 100).astype(int).tolist()
    return {
        "edges": edges,
        "inSteps": ledger.numbers is not None,
        "rows": dict(zip(ledger.positions, rows, strict=True)),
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
