"""Assembles the summary of a whole run."""

from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from rankwise.logging._analysis.attempts.cost import with_attempts
from rankwise.logging._analysis.hangs.status import notes_on, status_of
from rankwise.logging._analysis.ledger.totals import run_times
from rankwise.logging._analysis.memory.usage import memory_findings
from rankwise.logging._analysis.overall import Digest, of_logs
from rankwise.logging._analysis.pipeline import Analysis, straggler_rows
from rankwise.logging._analysis.rows import call_rows, rows_of
from rankwise.logging._model.summary import RunMetadata, Summary
from rankwise.logging._model.totals import Totals
from rankwise.logging._storage.run import Run

_MAX_EXACT_CALLS = 500_000
"""Beyond this, averages and percentiles come from the histograms alone."""


def summary_of(run: Run, analysis: Analysis) -> Summary:
    """Counts and totals are sums over the ranks."""
    job, totals = run.job, Totals()
    for first in range(0, len(job.logs), 64):
        totals.add(np.concatenate([log.bins for log in job.logs[first : first + 64]]))
    exact = job.offsets[-1] <= _MAX_EXACT_CALLS
    calls = np.concatenate([log.calls if exact else log.calls[log.calls["end"] == 0] for log in job.logs])
    least, first_rank = analysis.arrivals.least, job.logs[0].identity
    last_heard = max(log.taken_at + log.clock_origin for log in job.logs)
    where = None, job.world_size, None, first_rank.accelerator, first_rank.backend
    notes = *run.remarks, *notes_on(job, analysis.problems, run.stuck_after), *run.faults
    started = None if run.started is None else _date(run.started)
    summary = Summary(
        status=status_of(job, analysis.problems, run.stuck_after),
        summary=call_rows(rows_of(totals.bins, calls, job.names, job.groups)),
        kernels=run.kernels,
        groups=analysis.groups,
        problems=analysis.problems,
        metadata=RunMetadata(*where, _date(last_heard), str(run.folder), notes, run.script or None, started),
    )
    if not job.capabilities.times:
        return summary
    digests = list(map(Digest.of, job.logs))
    times = run_times(own.times for own in digests)
    if any(log.stage != "starting" for log in job.logs):
        has_group = job.capabilities.peers or first_rank.backend is not None
        summary = replace(
            summary,
            **of_all_ranks(analysis, digests),
            steps=analysis.mean_steps,
            straggler_analysis=straggler_rows(job.logs, least, totals.bins) if has_group else None,
            stragglers=analysis.stragglers if has_group else None,
        )
    return with_attempts(summary, run, times) if job.capabilities.history else replace(summary, goodput=None)


def of_all_ranks(analysis: Analysis, digests: list[Digest]) -> dict[str, Any]:
    """The fields of a summary that a running job's ranks share with a report."""
    return {
        **of_logs(analysis.job.logs, digests),
        "recoverable_share": analysis.recoverable_share,
        "device": analysis.device,
        "findings": (*analysis.findings, *memory_findings(analysis.job, [own.trends for own in digests])),
    }


def _date(nanoseconds: int) -> str:
    return datetime.fromtimestamp(nanoseconds / 1e9).astimezone().isoformat()
