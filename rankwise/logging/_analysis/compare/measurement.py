"""One run's figures, in units that do not depend on its length, its bucket size or its number of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.groups import group_rows
from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._analysis.steps import steady_steps
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import Values
from rankwise.logging._model.records import Group, RankLog, Timing
from rankwise.logging._model.summary import GroupRow, Phases, Summary


@dataclass(frozen=True)
class Traffic:
    """What the average rank has in one step."""

    count: float
    bytes: float
    latency_ms: float | None
    exposed_ms: float | None
    busbw_avg_gbps: float | None


@dataclass(frozen=True)
class Measurement:
    summary: Summary
    step_ms: float | None
    exposed_comm_ms: float | None
    phases_ms: Phases | None
    times_ms: Values
    """The step time in each of the consecutive intervals that `step_ms` covers."""
    steps: Values
    """How many steps each of those intervals holds."""
    counts_steps: bool
    """False if it counts neither steps nor batches, so that a step was inferred from the pattern of calls."""
    core_wait_ms: float | None
    """For how long in a step the average rank was ready to run but had no core."""
    groups: dict[tuple[str, int], Traffic]
    """By label and size."""
    operations: dict[str, Traffic]

    @property
    def spread_ms(self) -> tuple[float, float] | None:
        """The 10th and 90th percentiles of the step time."""
        if len(self.times_ms) < 2:
            return None
        low, high = np.quantile(self.times_ms, [0.1, 0.9]).tolist()
        return low, high


def measure(summary: Summary, analysis: Analysis) -> Measurement:
    """Over all steps after warmup."""
    job, mean, ledger = analysis.job, summary.steps, analysis.ledger
    windows = [(log, *steady_steps(log)) for log in job.logs]
    figures = (mean.avg_step_ms, mean.exposed_comm_ms, mean.phases_ms) if mean else (None, None, None)
    steps = times = np.zeros(0)
    core_wait_ms = None
    if ledger and mean:
        steps, times, to_ms = ledger.steps, ledger.lengths / ledger.steps / 1e6, 1 / ledger.steps.sum() / 1e6
        if ledger.phases and ledger.numbers is not None:
            parts = {name: float(ns.mean(axis=0).sum() * to_ms) for name, ns in ledger.phases.items()}
            figures = sum(parts.values()), parts["communication"], Phases(**parts)
            core_wait_ms = None if ledger.on_device else float(ledger.ns["cpu"].mean(axis=0).sum() * to_ms)

    steady = [
        (replace(log, calls=log.calls[firsts[0] : firsts[-1]]), int(numbers[-1] - numbers[0]))
        for log, numbers, firsts in windows
        if len(numbers) > 1
    ]
    groups, operations = _traffic(job, steady) if steady else ({}, {})
    counts_steps = any(
        log.steps or (log.profile and log.profile.history["batches"].sum() > thresholds.MIN_STEPS)
        for log in job.logs
    )
    return Measurement(summary, *figures, times, steps, counts_steps, core_wait_ms, groups, operations)


def _traffic(
    job: Job, steady: Sequence[tuple[RankLog, int]]
) -> tuple[dict[tuple[str, int], Traffic], dict[str, Traffic]]:
    """Of the calls of whole steps after warmup, so that start-up is left out."""
    logs, steps = [log for log, _ in steady], sum(count for _, count in steady)
    is_timed = not any((log.calls["timing"] == Timing.UNTIMED).any() for log in logs)

    def per_step(rows: Sequence[GroupRow]) -> Traffic:
        exposed = [row.exposed_ms for row in rows if row.exposed_ms is not None]
        rates = [(row.busbw_avg_gbps, row.count) for row in rows if row.busbw_avg_gbps]
        return Traffic(
            sum(row.count for row in rows) / steps,
            sum(row.total_bytes for row in rows) / steps,
            sum(row.total_latency_ms for row in rows) / steps if is_timed else None,
            sum(exposed) / steps if exposed and is_timed else None,
            sum(rate * count for rate, count in rates) / sum(count for _, count in rates) if rates else None,
        )

    # To sum by operation, each pair of a name and a size of group stands in for a group with that label.
    by_size = {len(group.ranks): group.ranks for group in job.groups}
    sizes = np.array([list(by_size).index(len(group.ranks)) for group in job.groups])
    named = tuple(Group(name, ranks, description=name) for name in job.names for ranks in by_size.values())
    relabelled = [replace(log, calls=log.calls.copy(), groups=named) for log in logs]
    for calls in (log.calls for log in relabelled):
        calls["group"] = calls["name"].astype(np.int64) * len(by_size) + sizes[calls["group"]]
    by_name: dict[str, list[GroupRow]] = {}
    for row in group_rows(relabelled):
        by_name.setdefault(row.label, []).append(row)
    groups = {(row.label, row.size): per_step([row]) for row in group_rows(logs)}
    return groups, {name: per_step(rows) for name, rows in by_name.items()}
