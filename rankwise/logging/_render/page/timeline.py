"""The spans of the timeline: the last calls of as many ranks as a chart can show."""

from typing import Any

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis.clocks import Timeline
from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._model.records import Timing, placed
from rankwise.logging._model.summary import Summary

_MAX_TRACKS, _SAMPLED_TRACKS = 64, 32
_MAX_CALLS, _MAX_CALLS_OF_A_RANK = 2000, 400
_STEPS_IN_VIEW, _CALLS_IN_VIEW = 4, 60


def _tracks(analysis: Analysis, named: list[int]) -> list[int]:
    """Every rank if there is room; otherwise those at fault, and others from all over the job."""
    count = len(analysis.job.logs)
    if count <= _MAX_TRACKS:
        return list(range(count))
    spread = np.linspace(0, count - 1, _SAMPLED_TRACKS).astype(int).tolist()
    return sorted(list(dict.fromkeys(named[: _SAMPLED_TRACKS // 2] + spread))[:_SAMPLED_TRACKS])


def last_calls(
    summary: Summary, analysis: Analysis, timeline: Timeline, named: list[int]
) -> dict[str, Any] | None:
    """Each span is [track, begin, length, call], in milliseconds. None if no call has times."""
    job, tracks = analysis.job, _tracks(analysis, named)
    logs = {at: job.logs[at] for at in tracks if len(job.logs[at].calls)}
    if not any(placed(log.calls).any() or (log.calls["end"] == 0).any() for log in logs.values()):
        return None

    def moment(at: int, time: int) -> int:
        return int(timeline.of(at, np.array([time], np.int64))[0])

    # All tracks begin together, so that a gap always means that the rank was in no call.
    room = min(_MAX_CALLS // len(tracks), _MAX_CALLS_OF_A_RANK)
    cuts = [moment(at, log.calls["start"][-room]) for at, log in logs.items() if len(log.calls) > room]
    zero = max(cuts, default=min(moment(at, log.calls["start"][0]) for at, log in logs.items()))
    is_stuck = bool(summary.problems) or summary.status == "hung"
    last_call = {
        at: moment(at, max(log.calls["end"].max(), log.calls["start"][-1])) for at, log in logs.items()
    }
    last_heard = {at: max(moment(at, log.taken_at), last_call[at]) for at, log in logs.items()}
    end = max(
        (last_heard if is_stuck or (log.calls["end"] == 0).any() else last_call)[at]
        for at, log in logs.items()
    )

    spans: dict[str, list[list[Any]]] = {}
    names: dict[str, int] = {}

    def add(kind: str, at: int, begin: int, until: int, name: str) -> None:
        code = names.setdefault(words.printable(name), len(names))
        span = [tracks.index(at), round((begin - zero) / 1e6, 3), round((until - begin) / 1e6, 4), code]
        spans.setdefault(kind, []).append(span)

    for at, log in logs.items():
        starts, ends, *parts = (
            timeline.of(at, times)
            for times in (
                log.calls["start"],
                log.calls["end"],
                *analysis.arrivals.held(job, at),
                *analysis.arrivals.waiting(job, at),
            )
        )
        unfinished = log.calls["end"] == 0
        shown = np.flatnonzero(unfinished)[:1], np.flatnonzero(~unfinished & (ends >= zero))[-2 * room :]
        for index in np.concatenate(shown):
            call = log.calls[index]
            name = job.name_call(call) + (f", step {call['step']:,}" if log.steps else "")
            held, released, waits, arrived = (int(times[index]) for times in parts)
            if unfinished[index]:
                behind = f", and {unfinished.sum() - 1:,} more after it" * bool(unfinished.sum() > 1)
                add("unfinished", at, int(starts[index]), last_heard[at], name + behind)
            elif call["timing"] in (Timing.UNTIMED, Timing.FAILED):
                kind = "failed" if call["timing"] == Timing.FAILED else "untimed"
                add(kind, at, int(starts[index]), int(ends[index]), name)
            else:
                pieces = {
                    "overlapped": (int(starts[index]), held),
                    "transfer": (max(held, arrived) if arrived > waits else held, released),
                    "waiting": (waits, arrived),
                }
                for kind, (begin, until) in pieces.items():
                    if until > begin:
                        add(kind, at, begin, until, name)
        if is_stuck and at in named and not unfinished.any():
            add("absent", at, last_call[at], end, "no call")

    busiest = max(logs, key=lambda at: len(logs[at].calls))
    recent = logs[busiest].calls
    by_step = recent["step"].astype(np.int64) + _STEPS_IN_VIEW > recent["step"][-1]
    recent = recent[by_step] if logs[busiest].steps else recent[-_CALLS_IN_VIEW:]
    view = [max(moment(busiest, recent["start"][0]) - zero, 0), max(last_call.values()) - zero]
    return {
        "tracks": tracks,
        "spans": spans,
        "calls": list(names),
        "end": (end - zero) / 1e6,
        "recent": [ns / 1e6 for ns in view],
        "isStuck": is_stuck,
    }
