"""The figures of the charts of step time, of ranks against time, of memory and of bandwidth."""

from collections import Counter
from typing import Any

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import Values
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


def phases_of(ledger: Ledger) -> dict[str, Values]:
    """The summary's phases, with what the account of time names taken out of `other`. None is all zeros."""
    if ledger.phases is None:
        return {}
    phases = dict(ledger.phases)
    other = phases.pop("other")
    for name in ("evaluation", "checkpoint", "compile"):
        phases[name] = np.minimum(ledger.ns[name], other)
        other = other - phases[name]
    return {name: ns for name, ns in (phases | {"other": other}).items() if ns.any()}


def step_times(ledger: Ledger, named: list[int]) -> dict[str, Any]:
    """The average rank's parts of a step, then those of each rank at fault."""
    firsts, edges = _merged(ledger, _MAX_INTERVALS)
    unit = np.add.reduceat(ledger.steps, firsts) * 1e6
    parts = phases_of(ledger) or {
        "outside communication": ledger.busy,
        "transfer": ledger.ns["transfer"],
        "waiting for other ranks": ledger.ns["waiting"],
    }

    def view(position: int | None) -> dict[str, Any]:
        rows = slice(None) if position is None else [ledger.positions.index(position)]
        sums = {name: np.add.reduceat(part[rows].mean(axis=0), firsts) for name, part in parts.items()}
        return {
            "position": position,
            "parts": {name: (ns / unit).clip(0).round(3).tolist() for name, ns in sums.items()},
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


def memory(job: Job) -> dict[str, Any] | None:
    """For the host and the device, the ranks with the highest and the median peak. Times are in seconds."""
    logs = {at: log.memory for at, log in enumerate(job.logs) if log.memory and len(log.memory.readings) > 1}
    hosts = Counter(log.identity.host for log in job.logs)
    places = {}
    for place, columns in (("device", ("device_peak",)), ("host", ("host", "workers"))):
        used = {at: np.sum([own.readings[name] for name in columns], axis=0) for at, own in logs.items()}
        if not (order := sorted((at for at in used if used[at].any()), key=lambda at: -used[at].max())):
            continue
        worst, lines = logs[order[0]], []
        for at, label in ({order[len(order) // 2]: "median peak"} | {order[0]: "highest peak"}).items():
            readings = logs[at].readings
            series = {label: used[at]} | (
                {"between steps": readings["device"]} if (place, at) == ("device", order[0]) else {}
            )
            seconds = ((readings["at"] - readings["at"][0]) / 1e9).round(2).tolist()
            lines += [
                {
                    "position": at,
                    "label": name,
                    "seconds": seconds,
                    "steps": readings["step"].tolist(),
                    "bytes": own.tolist(),
                }
                for name, own in series.items()
            ]
        # A host's limit is for all of its ranks together.
        is_alone = hosts[job.logs[order[0]].identity.host] == 1
        places[place] = {
            "lines": lines,
            "limit": worst.device_total if place == "device" else worst.host_limit * is_alone,
        }
    return places or None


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
