"""What the page says of each rank: its row in the table, and its phases, hottest lines and stack."""

from dataclasses import astuple
from typing import Any

from rankwise._common import words
from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._model.records import RankLog
from rankwise.logging._model.summary import PHASES, Summary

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
    ranks = []
    for position, log in enumerate(job.logs):
        steps, lines = analysis.steps(position), log.profile.lines if log.profile else ()
        sampled = max(sum(line.ns for line in lines), 1)
        ranks.append(
            {
                "rank": log.identity.rank,
                "host": words.printable(log.identity.host),
                "stage": stages[position],
                "state": code(_state(analysis, log)),
                "waits": [round(ms, 2) for ms in waits.get(log.identity.rank, ())],
                "phases": steps and steps.phases_ms and [round(ms, 2) for ms in astuple(steps.phases_ms)],
                "lines": [
                    [code(line.where), line.account, round(100 * line.ns / sampled, 1)]
                    for line in lines[:_MAX_LINES]
                ],
                "stack": [code(frame) for frame in reversed(log.stack)],
            }
        )
    return {"ranks": ranks, "texts": list(map(words.printable, texts)), "phases": PHASES}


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
