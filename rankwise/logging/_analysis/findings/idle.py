"""Which of a device's idle time would go with the calls in which the host waits for it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._model.profile import Values
from rankwise.logging._model.summary import Cause


class Wait(NamedTuple):
    """One line's calls of one kind, on one rank, over the whole run."""

    where: str
    call: str
    ns: float
    """The host's time in them, whether or not the device had work."""
    idle_ns: float
    """The device's idle time at that line, as far as those calls explain it."""


def by_line(ledger: Ledger, row: int, account: str) -> Counter[str]:
    sums = Counter[str]()
    for line in ledger.lines(row, account):
        sums[line.where] += int(line.ns)
    return sums


def waits_of(ledger: Ledger, row: int, kind: str) -> list[Wait]:
    """The costliest first. A line that mostly does something else, like a trainer's, keeps its idle time."""
    idle, lines = by_line(ledger, row, "idle"), sorted(ledger.lines(row, kind), key=lambda own: own.ns)
    calls = {line.where: line.library for line in lines}
    waits = [
        Wait(where, calls[where], ns, idle[where] if ns >= idle[where] * thresholds.MINOR_RATIO else ns)
        for where, ns in by_line(ledger, row, kind).items()
    ]
    # Waiting for a device that has work costs nothing in itself, so it counts for less.
    return sorted(waits, key=lambda own: -own.idle_ns - own.ns * thresholds.MINOR_RATIO)


def idle_in_other(ledger: Ledger) -> Values:
    idle: Values = np.clip(ledger.gauges["idle_other"], 0, ledger.ns["other"].clip(0))
    return idle


def is_large(ledger: Ledger, ns: Values, share: float = thresholds.FINDING_SHARE) -> np.ndarray:
    """For each rank, against its work as it ran. Idle time is sampled, so a little of it may be chance."""
    work = sum((ledger.phases or {}).get(name, 0) for name in ("forward", "backward", "optimizer"))
    large: np.ndarray = ns > share * ledger.unprofiled * np.sum(work + idle_in_other(ledger), axis=1)
    return large


def beyond_the_usual(ledger: Ledger) -> Values:
    """Each rank's idle time in the model's phases, less what a healthy job has too."""
    usual = thresholds.USUAL_IDLE * ledger.unprofiled * ledger.ns["compute"]
    beyond: Values = np.sum(ledger.ns["idle"] - usual, axis=1).clip(0)
    return beyond


def spread(cells: Values, totals: Values) -> Values:
    """Each rank's total, divided among the intervals as `cells` are, and never more than those."""
    cells = cells.clip(0)
    part: Values = cells * np.minimum(totals / np.maximum(cells.sum(axis=1), 1), 1)[:, None]
    return part


def claims_on_waits(ledger: Ledger, kind: str, cause: Cause, aftermath: float = 1) -> Iterator[Claim]:
    """The idle time at those lines, and what follows it while the host gets ahead again.

    Without the calls, the host would be ahead by the time that it now spends in them, and by no more. So a
    step never gets shorter than the host alone needs. `aftermath` is for calls that slow later ones down.
    """
    in_model, in_other = np.zeros((2, len(ledger.positions)))
    spare, cells = beyond_the_usual(ledger), ledger.ns["other"] if kind == "copy" else idle_in_other(ledger)
    for row in np.flatnonzero(is_large(ledger, np.sum(ledger.ns["idle"] + cells, axis=1))).tolist():
        compute, other, ahead = by_line(ledger, row, "compute"), by_line(ledger, row, "other"), 0.0
        for wait in waits_of(ledger, row, kind):
            ahead += max(wait.ns - wait.idle_ns / 2, 0) * aftermath
            if compute[wait.where] > other[wait.where]:
                in_model[row] += wait.idle_ns
            else:  # a stream that runs a copy is not empty, but does not compute either
                in_other[row] += max(wait.idle_ns, min(other[wait.where], wait.ns) * (kind == "copy"))
        left = spare[row] - in_model[row] - by_line(ledger, row, "asleep").total()
        in_model[row] += np.clip(left, 0, ahead)
    parts = {"idle": spread(ledger.ns["idle"], in_model), "other": spread(cells, in_other)}
    if (large := is_large(ledger, np.sum(parts["idle"] + parts["other"], axis=1))).any():
        parts = {name: cut * large[:, None] for name, cut in parts.items()}
        yield claim_on(cause, parts)


def per_step(ledger: Ledger, gauge: str, row: int) -> float:
    return float(ledger.gauges[gauge][row].sum() / ledger.steps.sum())


def evidence_of(ledger: Ledger, row: int, wait: Wait | None = None) -> dict[str, float | str]:
    idle, watched = (float(ledger.gauges[name][row].sum()) for name in ("idle", "watched"))
    evidence: dict[str, float | str] = {"idle_share": min(idle / watched, 1)} if watched else {}
    if wait:
        to_ms = 1 / max(ledger.job.logs[ledger.positions[row]].steps, float(ledger.steps.sum())) / 1e6
        evidence |= {"call": wait.call, "in_call_ms_per_step": wait.ns * to_ms}
        evidence |= {"idle_at_line_ms_per_step": wait.idle_ns * to_ms}
    return evidence
