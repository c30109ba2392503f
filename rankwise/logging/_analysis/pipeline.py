"""The one analysis behind `log_summary(show_straggler=True)` and `rankwise report`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rankwise.logging._analysis.arrivals import Arrivals, Lengths
from rankwise.logging._analysis.attribution import WaitAttribution
from rankwise.logging._analysis.device import device_of
from rankwise.logging._analysis.findings.find import find
from rankwise.logging._analysis.findings.sentences import finding
from rankwise.logging._analysis.findings.stragglers import stragglers_of
from rankwise.logging._analysis.groups import group_rows
from rankwise.logging._analysis.hangs.root_causes import problems_of
from rankwise.logging._analysis.ledger.building import ledger_of
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._analysis.matching import Match, channels_of, match
from rankwise.logging._analysis.rows import rows_of, trimmed_mean
from rankwise.logging._analysis.stages import Layout, sharing_batches
from rankwise.logging._analysis.steps import mean_step, per_step
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import RankLog, Table, timed
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._model.summary import (
    BySize,
    Device,
    Finding,
    GroupRow,
    Problem,
    Steps,
    StragglerRow,
    Stragglers,
)
from rankwise.logging._model.totals import Totals


@dataclass(frozen=True)
class Analysis:
    job: Job
    matches: list[Match]
    arrivals: Arrivals
    attribution: WaitAttribution
    layout: Layout
    ledger: Ledger | None
    recoverable_share: float | None
    stragglers: Stragglers
    problems: tuple[Problem, ...]
    findings: tuple[Finding, ...]
    device: Device | None = None

    @cached_property
    def steps_by_rank(self) -> list[Steps | None]:
        job, waits = self.job, self.attribution.waits
        return [
            per_step(log, waits[job.part(at)], job.capabilities.exposure) for at, log in enumerate(job.logs)
        ]

    @property
    def mean_steps(self) -> Steps | None:
        """A batch that several ranks load counts once."""
        mean, rates = mean_step(list(filter(None, self.steps_by_rank))), self.steps_by_rank
        if mean is None or mean.samples_per_s is None:
            return mean
        sets = sharing_batches(self.job, self.layout)
        total = sum(
            max((own.samples_per_s or 0) if (own := rates[at]) else 0 for at in ranks) for ranks in sets
        )
        return replace(mean, samples_per_s=total)

    @property
    def groups(self) -> tuple[GroupRow, ...]:
        return group_rows(self.job.logs)


def straggler_rows(logs: Sequence[RankLog], least: Lengths, bins: Table) -> BySize[StragglerRow]:
    """Transfer and straggler time of these logs' matched calls, in the rows that `bins` have.

    `least` has the least latency of each of their calls.
    """
    totals, parts, done = Totals(), dict[tuple[int, int], list[Any]](), 0
    totals.restore(bins)
    for calls in (log.calls for log in logs):
        own, done = least[done : done + len(calls)], done + len(calls)
        beyond = np.maximum((calls["end"] - calls["start"]).astype(np.float32) - own, 0)
        matched = np.flatnonzero(~np.isnan(own) & timed(calls))
        for key, index in totals.split(calls["name"][matched], calls["bytes"][matched]):
            parts.setdefault(key, []).append(np.stack([own[matched[index]], beyond[matched[index]]]))
    rows: BySize[StragglerRow] = {}
    for row in rows_of(bins, logs[0].calls[:0], logs[0].names, logs[0].groups):
        if (key := (row.code, row.size)) in parts:
            times = np.concatenate(parts.pop(key), axis=1)
            sums = [float(own.sum(dtype=np.float64) / 1e6) for own in times]
            means = [trimmed_mean(own) / 1e6 for own in times]
            figures = StragglerRow(
                times.shape[1], sums[0], sums[1], means[0], means[1], row.size, row.size_text
            )
            rows.setdefault(row.name, {})[row.size] = figures
    return rows


def analyse(job: Job, stuck_after: float = STUCK_AFTER_SECONDS) -> Analysis:
    channels = channels_of(job)
    problems = problems_of(job, channels, stuck_after)
    matches = [own for channel in channels if (own := match(job, channel)) is not None]
    arrivals = Arrivals.of(job, matches)
    attribution, layout = WaitAttribution.of(job, arrivals), Layout.of(job, matches)
    ledger = ledger_of(job, layout, matches, arrivals) if job.capabilities.times else None
    found, share = find(ledger, matches, arrivals) if ledger else ([], None)
    stragglers = stragglers_of(job, ledger, found, arrivals, attribution)
    findings = tuple(finding(ledger, own) for own in found if ledger)
    verdicts = share, stragglers, problems, findings
    return Analysis(job, matches, arrivals, attribution, layout, ledger, *verdicts, device_of(job))
