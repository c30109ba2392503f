"""The page of one run."""

from pathlib import Path
from typing import Any

from rankwise._common import words
from rankwise.logging._analysis.clocks import Timeline
from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._model.frames import of_user
from rankwise.logging._model.summary import Summary
from rankwise.logging._render import overview
from rankwise.logging._render.page import charts
from rankwise.logging._render.page.document import document
from rankwise.logging._render.page.ranks import rank_details
from rankwise.logging._render.page.timeline import last_calls
from rankwise.logging._render.problems import REASONS, is_trace
from rankwise.logging._render.tables import call_sheets, group_sheet, kernel_sheet


def render_page(summary: Summary, analysis: Analysis) -> str:
    job, named = analysis.job, _named(summary, analysis)
    data: dict[str, Any] = {**rank_details(summary, analysis), "named": named}
    series = None
    if summary.findings is not None:  # dumps, and ranks that never started, give no times
        timeline = Timeline(job, analysis.matches)
        series = analysis.ledger
        data |= {
            "steps": series and charts.step_times(series, named),
            "heat": series and charts.ranks_over_time(series),
            "timeline": last_calls(summary, analysis, timeline, named),
            "bandwidth": charts.bandwidths(summary),
        }
    data["memory"] = charts.memory(job)
    kind, straggler = overview.straggler_line(summary)
    is_broken = bool(summary.problems) or summary.status in ("hung", "failed")
    return document(
        "report",
        data,
        summary=summary,
        run=Path(getattr(summary.metadata, "run", "")).name,
        hosts=len({log.identity.host for log in job.logs} - {""}),
        overview=overview,
        reasons=REASONS,
        status="profiler's trace" if is_trace(summary) else summary.status,
        is_trace=is_trace(summary),
        straggler=(kind, "" if is_broken and kind == "none" else straggler),
        attempts=_attempts(summary),
        kernels=kernel_sheet(summary),
        duration=lambda seconds: words.duration(seconds * 1e9),
        series=series,
        logged=job.positions,
        groups=group_sheet(summary),
        sheets=list(call_sheets(summary)),
        name_ranks=words.ranks,
        of_user=of_user,
    )


def _attempts(summary: Summary) -> list[tuple[str, int, float]]:
    """The stretches of the job's line of time: each one's kind, its attempt's number and its seconds."""
    stretches = []
    for number, own in enumerate(summary.attempts or (), 1):
        lost = min(own.lost_s or 0, own.duration_s or 0)
        lengths = {"down": own.down_s or 0, "ran": (own.duration_s or 0) - lost, "repeated": lost}
        stretches += [(kind, number, seconds) for kind, seconds in lengths.items() if seconds > 0]
    return stretches


def _named(summary: Summary, analysis: Analysis) -> list[int]:
    """The positions of the ranks at fault, the worst first. Beside a problem, only its own are."""
    job = analysis.job
    ranks = [rank for problem in summary.problems for rank in problem.ranks]
    if not summary.problems:
        singled_out = (own for own in summary.findings or () if len(own.ranks) < job.world_size)
        ranks = [*(rank for own in singled_out for rank in own.ranks), *analysis.stragglers.ranks]
    return [job.positions[rank] for rank in dict.fromkeys(ranks) if rank in job.positions]
