"""One run's figures, in units that do not depend on its length, its bucket size or its number of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.compare.accounts import Accounts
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
    accounts: Accounts | None
    """Of the steps that `step_ms` covers. None if there are too few."""
    samples: float | None
    """In a step, over all ranks."""
    activations: float | None
    """The size of the last tensors before a step's losses, which shows a batch's size if no loader does."""
    shares_cores: bool
    is_trace: bool
    """A trace does not say how its job ended."""
    counts_steps: bool
    """False if it counts neither steps nor batches, so that a step was inferred from the pattern of calls."""
    groups: dict[tuple[str, int], Traffic]
    """By label and size."""
    operations: dict[str, Traffic]

    @property
    def spread_ms(self) -> tuple[float, float] | None:
        """The 10th and 90th percentiles of the step time."""
        if self.accounts is None:
            return None
        low, high = np.quantile(self.accounts.times_ms, [0.1, 0.9]).tolist()
        return low, high

    @property
    def samples_per_s(self) -> float | None:
        return self.samples / self.step_ms * 1e3 if self.samples and self.step_ms else None

    @property
    def is_broken(self) -> bool:
        is_well = self.is_trace or self.summary.status in ("running", "finished")
        return bool(self.summary.problems) or not is_well


def measure(summary: Summary, analysis: Analysis) -> Measurement:
    """Over all steps after warmup."""
    job, mean, ledger = analysis.job, summary.steps, analysis.ledger
    windows = [(log, *steady_steps(log)) for log in job.logs]
    figures = (mean.avg_step_ms, mean.exposed_comm_ms, mean.phases_ms) if mean else (None, None, None)
    samples = mean and mean.samples_per_s and mean.avg_step_ms and mean.samples_per_s * mean.avg_step_ms / 1e3
    accounts = activations = None
    if ledger and mean:
        accounts = Accounts.of(ledger)

        def per_step(values: Values) -> float:
            return float(values.mean(axis=0).sum() / ledger.steps.sum())

        samples, activations = (per_step(ledger.gauges[name]) for name in ("samples", "activations"))
        samples *= job.world_size
        parts = {name: per_step(ns) / 1e6 for name, ns in (ledger.phases or {}).items()}
        if parts and ledger.numbers is not None:
            figures = sum(parts.values()), parts["communication"], Phases(**parts)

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
    sizes, shares_cores = (samples or None, activations or None), bool(ledger and ledger.shares_cores)
    is_trace = not job.capabilities.history
    return Measurement(
        summary, *figures, accounts, *sizes, shares_cores, is_trace, counts_steps, groups, operations
    )


def _traffic(
    job: Job, steady: Sequence[tuple[RankLog, int]]
) -> tuple[dict[tuple[str, int], Traffic], dict[str, Traffic]]:
    """Of the calls of whole steps after warmup, so that start-up is left out."""
    logs, steps = [log for log, _ in steady], sum(count for _, count in steady)
    is_timed = not any((log.calls["timing"] == Timing.UNTIMED).any() for log in logs)

    def per_step(rows: Sequence[GroupRow]) -> Traffic:
        exposed = [row.exposed_ms for row in rows if row.exposed_ms is not None]
        rates = [(row.busbw_avg_gbps, row.total_bytes) for row in rows if row.busbw_avg_gbps]
        return Traffic(
            sum(row.count for row in rows) / steps,
            sum(row.total_bytes for row in rows) / steps,
            sum(row.total_latency_ms for row in rows) / steps if is_timed else None,
            sum(exposed) / steps if exposed and is_timed else None,
            sum(rate * moved for rate, moved in rates) / sum(moved for _, moved in rates) if rates else None,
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
