"""The one analysis behind `log_summary(show_straggler=True)` and `rankwise report`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rankwise.logging._analysis.arrivals import Arrivals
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
from rankwise.logging._model.records import Table, timed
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
    steps_by_rank: list[Steps | None]
    device: Device | None = None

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

    def steps(self, position: int) -> Steps | None:
        return self.steps_by_rank[position]

    def straggler_rows(self, positions: list[int], bins: Table) -> BySize[StragglerRow]:
        """Transfer and straggler time of these ranks' matched calls, in the rows that `bins` have."""
        job, totals = self.job, Totals()
        totals.restore(bins)
        parts: dict[tuple[int, int], list[Any]] = {}
        for position in positions:
            calls, least = job.logs[position].calls, self.arrivals.least[job.part(position)]
            beyond = np.maximum((calls["end"] - calls["start"]).astype(np.float32) - least, 0)
            matched = np.flatnonzero(~np.isnan(least) & timed(calls))
            for key, index in totals.split(calls["name"][matched], calls["bytes"][matched]):
                parts.setdefault(key, []).append(np.stack([least[matched[index]], beyond[matched[index]]]))
        rows: BySize[StragglerRow] = {}
        for row in rows_of(bins, job.logs[0].calls[:0], job.names, job.groups):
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
    exposure = job.capabilities.exposure
    steps = [per_step(log, attribution.waits[job.part(at)], exposure) for at, log in enumerate(job.logs)]
    ledger = ledger_of(job, layout, matches, arrivals) if job.capabilities.times else None
    found, share = find(ledger, matches, arrivals) if ledger else ([], None)
    stragglers = stragglers_of(job, ledger, found, arrivals, attribution)
    findings = tuple(finding(ledger, own) for own in found if ledger)
    verdicts = share, stragglers, problems, findings
    return Analysis(job, matches, arrivals, attribution, layout, ledger, *verdicts, steps, device_of(job))
