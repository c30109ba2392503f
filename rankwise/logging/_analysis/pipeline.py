"""The one analysis behind `log_summary(show_straggler=True)` and `rankwise report`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.hangs.problems import Problem
from rankwise.logging._analysis.hangs.root_causes import problems_of
from rankwise.logging._analysis.matching import Match, channels_of, match
from rankwise.logging._analysis.rows import Rows, rows_of, trimmed_mean
from rankwise.logging._analysis.steps import per_step
from rankwise.logging._analysis.stragglers.attribution import WaitAttribution
from rankwise.logging._analysis.stragglers.verdict import Verdict, judge
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import Table, timed
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._model.totals import Totals


@dataclass(frozen=True)
class Analysis:
    job: Job
    matches: list[Match]
    arrivals: Arrivals
    attribution: WaitAttribution
    verdict: Verdict
    problems: list[Problem]

    def stragglers(self) -> dict[str, Any]:
        verdict, attribution = self.verdict, self.attribution
        by_rank = [
            {
                "rank": log.identity.rank,
                "host": log.identity.host,
                "caused_wait_ms": float(attribution.caused[position] / 1e6),
                "waited_ms": float(attribution.waited[position] / 1e6),
                "transfer_ms": float(attribution.transfer[position] / 1e6),
                "gc_ms": float(attribution.collecting[position] / 1e6),
            }
            for position, log in enumerate(self.job.logs)
        ]
        return {
            "verdict": verdict.kind,
            "ranks": list(verdict.ranks),
            "message": verdict.message,
            "lost_ms": verdict.lost_ms,
            "lost_share": verdict.lost_share,
            "since": verdict.since,
            "since_step": verdict.since_step,
            "hosts": list(verdict.hosts),
            "by_rank": by_rank,
        }

    def problem_dicts(self) -> list[dict[str, Any]]:
        return [problem.as_dict(self.job) for problem in self.problems]

    def steps(self, position: int) -> dict[str, Any] | None:
        return per_step(self.job.logs[position], self.attribution.waits[self.job.part(position)])

    def straggler_rows(self, positions: list[int], bins: Table) -> Rows:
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
        rows: Rows = {}
        for row in rows_of(bins, job.logs[0].calls[:0], job.names, job.groups):
            if (key := (row.code, row.size)) in parts:
                least, beyond = np.concatenate(parts.pop(key), axis=1)
                rows.setdefault(row.name, {})[row.size] = {
                    "count": len(least),
                    "total_comm_lat_ms": float(least.sum(dtype=np.float64) / 1e6),
                    "total_straggler_ms": float(beyond.sum(dtype=np.float64) / 1e6),
                    "avg_comm_lat_ms": trimmed_mean(least) / 1e6,
                    "avg_straggler_ms": trimmed_mean(beyond) / 1e6,
                    "msg_size_bytes": row.size,
                    "msg_size_str": row.size_text,
                }
        return rows


def analyse(job: Job, stuck_after: float = STUCK_AFTER_SECONDS) -> Analysis:
    channels = channels_of(job)
    problems = problems_of(job, channels, stuck_after)
    matches = [found for channel in channels if (found := match(job, channel)) is not None]
    arrivals = Arrivals.of(job, matches)
    attribution = WaitAttribution.of(job, arrivals)
    return Analysis(job, matches, arrivals, attribution, judge(job, matches, arrivals, attribution), problems)
