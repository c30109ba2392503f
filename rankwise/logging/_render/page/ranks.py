"""What the page says of each rank: its row in the table, and its phases, hottest lines and stack."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._model.profile import ACCOUNTS
from rankwise.logging._model.records import Frames, RankLog
from rankwise.logging._model.summary import PHASES, Summary
from rankwise.logging._render.page.charts import phases_of

_MAX_LINES = 6
_MAX_ERROR = 160  # characters; each rank's may differ, and the notes give the first ones whole
_STATES = {"died": "ended without closing its log", "frozen": "not responding", "dumped": ""}
_STATES |= {"suspended": "suspended", "unheard": "not writing its log"}


def rank_details(summary: Summary, analysis: Analysis) -> dict[str, Any]:
    """Ranks mostly share their lines and stacks, so each text is sent once and referred to by position."""
    texts: dict[str, int] = {}

    def code(text: str) -> int:
        return texts.setdefault(text, len(texts))

    job, stages = analysis.job, _stages(analysis)
    waits = {row.rank: astuple(row)[2:] for row in (summary.stragglers.by_rank if summary.stragglers else ())}
    stacks: dict[int, dict[Frames, str]] = {}
    for stack in (stack for problem in summary.problems for stack in problem.stacks):
        for rank in stack.ranks:
            stacks.setdefault(rank, {}).setdefault(stack.frames, stack.label)
    ranks, (names, phases) = [], _phases(analysis)
    for position, log in enumerate(job.logs):
        lines = log.profile.lines if log.profile else ()
        sampled = max(sum(line.ns for line in lines if line.account in ACCOUNTS), 1)
        tables = [[line for line in lines if (line.account in ACCOUNTS) == own] for own in (True, False)]
        ranks.append(
            {
                "rank": log.identity.rank,
                "host": words.printable(log.identity.host),
                "stage": stages[position],
                "state": code(_state(analysis, log)),
                "waits": [round(ms, 2) for ms in waits.get(log.identity.rank, ())],
                "phases": [round(max(ms, 0), 3) for ms in phases[position]] if position in phases else None,
                "lines": [
                    [
                        [code(line.where), code(line.account), round(100 * line.ns / sampled, 1)]
                        for line in own[:_MAX_LINES]
                    ]
                    for own in tables
                ],
                "stacks": [
                    [code(label), [code(frame) for frame in reversed(frames)]]
                    for label, frames in _stacks(analysis, log, stacks)
                ],
            }
        )
    return {"ranks": ranks, "texts": list(map(words.printable, texts)), "phases": names}


def _phases(analysis: Analysis) -> tuple[Sequence[str], dict[int, Sequence[float]]]:
    """Their names, and each log's average step in ms. These are the chart's figures, if it has any."""
    if (ledger := analysis.ledger) and (phases := phases_of(ledger)):
        means = np.stack([ns.sum(axis=1) for ns in phases.values()], axis=1) / ledger.steps.sum() / 1e6
        return list(phases), dict(zip(ledger.positions, means.tolist(), strict=True))
    by_rank = enumerate(analysis.steps_by_rank)
    return PHASES, {at: astuple(steps.phases_ms) for at, steps in by_rank if steps and steps.phases_ms}


def _stacks(
    analysis: Analysis, log: RankLog, shown: dict[int, dict[Frames, str]]
) -> list[tuple[str, Frames]]:
    """Those that the problems show of it. Failing that its own or, in a dump, that of its last call."""
    if found := shown.get(log.identity.rank):
        return [(label, frames) for frames, label in found.items()]
    if log.stack:
        return [("", log.stack)]
    calls = log.calls[log.calls["end"] == 0][:1]
    label, calls = ("its unfinished call", calls) if len(calls) else ("its last call", log.calls[-1:])
    if label == "its last call" and analysis.job.capabilities.times:
        return []
    return [(label, site) for call in calls if (site := analysis.job.site_of(log.identity.rank, call))]


def _stages(analysis: Analysis) -> list[int | None]:
    """Each log's pipeline stage, numbered by its lowest rank."""
    layout = analysis.layout
    firsts = {id(stage): min(stage) for stage in {id(own): own for own in layout.stage}.values()}
    numbers = {key: number for number, key in enumerate(sorted(firsts, key=firsts.__getitem__))}
    has_stages = len(numbers) > 1 and any(len(own) > 1 for own in layout.pipeline)
    return [numbers[id(stage)] if has_stages else None for stage in layout.stage]


def _state(analysis: Analysis, log: RankLog) -> str:
    if log.error:
        return f"ended with {log.error[:_MAX_ERROR]}{'…' * (len(log.error) > _MAX_ERROR)}"
    facts = [_STATES.get(log.status, log.status), "in init_process_group" * (log.stage == "starting")]
    facts += [f"in {analysis.job.name_call(call)}" for call in log.calls[log.calls["end"] == 0][:1]]
    return ", ".join(filter(None, facts)) or "no unfinished call"
