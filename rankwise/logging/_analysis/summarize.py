"""The summary of a whole run, over all of its ranks."""

from datetime import datetime
from typing import Any

import numpy as np

from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._analysis.rows import rows_of, summarize
from rankwise.logging._model.totals import Totals
from rankwise.logging._storage.reader import Run

_MAX_EXACT_CALLS = 500_000
"""Beyond this, averages and percentiles come from the histograms alone."""


def summary_of(run: Run, analysis: Analysis) -> dict[str, Any]:
    """It has the shape of one rank's summary. Counts and totals are sums over the ranks."""
    job, totals = run.job, Totals()
    for first in range(0, len(job.logs), 64):
        totals.add(np.concatenate([log.bins for log in job.logs[first : first + 64]]))
    exact = job.offsets[-1] <= _MAX_EXACT_CALLS
    calls = np.concatenate([log.calls if exact else log.calls[log.calls["end"] == 0] for log in job.logs])
    everyone, identity = list(range(len(job.logs))), job.logs[0].identity
    last_heard = max(log.taken_at + log.clock_origin for log in job.logs)
    return {
        "summary": summarize(rows_of(totals.bins, calls, job.names, job.groups)),
        "straggler_analysis": analysis.straggler_rows(everyone, totals.bins),
        "stragglers": analysis.stragglers(),
        "problems": analysis.problem_dicts(),
        "steps": _mean_step([figures for position in everyone if (figures := analysis.steps(position))]),
        "metadata": {
            "rank": None,
            "world_size": job.world_size,
            "host": None,
            "accelerator": identity.accelerator,
            "backend": identity.backend,
            "timestamp": datetime.fromtimestamp(last_heard / 1e9).astimezone().isoformat(),
            "run": str(run.folder),
            "notes": run.remarks + run.faults,
        },
    }


def _mean_step(by_rank: list[dict[str, Any]]) -> dict[str, Any] | None:
    if not by_rank:
        return None
    known = {key: [figures[key] for figures in by_rank if figures[key] is not None] for key in by_rank[0]}
    means = {key: sum(values) / len(values) if values else None for key, values in known.items()}
    return means | {"count": max(known["count"])}
