"""The one analysis behind `log_summary(show_straggler=True)` and `rankwise report`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.causes.find import slowdowns
from rankwise.logging._analysis.causes.sentences import finding
from rankwise.logging._analysis.causes.slowdown import Slowdown
from rankwise.logging._analysis.groups import group_rows
from rankwise.logging._analysis.hangs.root_causes import problems_of
from rankwise.logging._analysis.matching import Match, channels_of, match
from rankwise.logging._analysis.rows import rows_of, trimmed_mean
from rankwise.logging._analysis.steps import mean_step, per_step
from rankwise.logging._analysis.stragglers.attribution import WaitAttribution
from rankwise.logging._analysis.stragglers.verdict import Verdict, describe, judge
from rankwise.logging._analysis.thresholds import MIN_STEPS
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import Table, timed
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._model.summary import (
    BySize,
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
    verdict: Verdict
    stragglers: Stragglers
    problems: tuple[Problem, ...]
    findings: tuple[Finding, ...]
    steps_by_rank: list[Steps | None]

    @property
    def mean_steps(self) -> Steps | None:
        return mean_step(list(filter(None, self.steps_by_rank)))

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
    attribution, verdict = WaitAttribution.of(job, arrivals), judge(job, matches, arrivals)
    steps = [per_step(log, attribution.waits[job.part(at)]) for at, log in enumerate(job.logs)]
    step_ms = [own.avg_step_ms for own in steps if own and own.avg_step_ms]
    found = slowdowns(
        job, matches, arrivals, attribution, verdict, float(np.median(step_ms)) * 1e6 if step_ms else None
    )
    stragglers = _in_the_light_of(job, found, verdict, describe(verdict, job, arrivals, attribution))
    findings = tuple(finding(job, own) for own in found)
    return Analysis(job, matches, arrivals, attribution, verdict, stragglers, problems, findings, steps)


def _in_the_light_of(job: Job, found: list[Slowdown], verdict: Verdict, stragglers: Stragglers) -> Stragglers:
    """Ranks that have more batches are not stragglers, and a job with a finding is not healthy."""
    uneven = [own for own in found if own.cause == "imbalance" and own.against == "peers"]
    if uneven and all(suspect.position in uneven[0].positions for suspect in verdict.blamed):
        message = "No single rank is slow, but some have more batches than others."
        return replace(
            stragglers, verdict="imbalance", ranks=(), hosts=(), message=message, lost_share=uneven[0].share
        )
    slow = [
        own for own in found if own.against == "peers" and own.cause not in ("stage", "link", "imbalance")
    ]
    slow = [own for own in slow if not (own.stops or own.span.has_ended)]
    if slow and not verdict.blamed and verdict.steps < 2 * MIN_STEPS:  # only the history could show them
        ranks = tuple(sorted({job.logs[at].identity.rank for own in slow for at in own.positions}))
        share = sum(own.share for own in slow if own.positions == slow[0].positions)
        text = f"{job.name_ranks(ranks)} held the others up for {share:.0%} of the whole run"
        return replace(
            stragglers, verdict="straggler", ranks=ranks, message=words.sentence(text), lost_share=share
        )
    if found and stragglers.verdict == "none":
        return replace(stragglers, message=f"{stragglers.message} The findings say where the job loses time.")
    return stragglers
