"""What a pipeline would gain if some of its ranks computed faster, found by replaying its latest calls.

A stage's extra time is not the pipeline's loss, since part of it falls into bubbles that exist anyway.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.steps import is_sample, warmup_calls
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, RECV, SEND, Pattern
from rankwise.logging._model.records import placed
from rankwise.logging._model.spans import covered

_MAX_CALLS = 2000
_Key = tuple[int, ...]


class _Event(NamedTuple):
    compute: float
    """The rank's compute time since its previous event."""
    call: _Key
    role: _Key
    """Equal for the same event on a rank that does the same work in another pipeline."""
    transfer: float | None = None
    """None as the rank arrives at the call. Otherwise it waits for it, and this is the call's own length."""
    needs_peers: bool = False


def saving(
    job: Job,
    arrivals: Arrivals,
    scales: Mapping[int, float],
    peers: Mapping[int, int | None] | None = None,
    longest: float = np.inf,
) -> float | None:
    """The share of time saved if each member's compute time were multiplied by its scale.

    It matters where in the step a slow rank loses its time. So a member that is in `peers` takes that peer's
    times instead or, if it has none, loses the time from its longest stretches. The last `longest`
    nanoseconds are replayed at most. None if the calls do not fit together.
    """
    if any(is_sample(job.logs[member].calls) for member in scales):
        return None
    for member in scales:
        calls = job.logs[member].calls[warmup_calls(job.logs[member]) :][-_MAX_CALLS:]
        longest = min(longest, calls["end"].max() - calls["start"][0] if len(calls) else 0)
    events, mended = {member: _events(job, arrivals, member, longest) for member in scales}, {}
    for member, own in events.items():
        gaps = np.array([event.compute for event in own], float)
        if member not in (peers := peers or {}):
            gaps *= scales[member]
        elif (peer := peers[member]) is None:
            gaps = _longest_cut(gaps, scales[member] * gaps.sum())
        else:
            theirs = {event.role: event.compute for event in _events(job, arrivals, peer, longest)}
            gaps = np.array([theirs.get(event.role, event.compute * scales[member]) for event in own])
        mended[member] = [event._replace(compute=gap) for event, gap in zip(own, gaps.tolist(), strict=True)]
    before, after = _replay(events), _replay(mended)
    return max(1 - after / before, 0) if before and after else None


def _longest_cut(gaps: NDArray[np.float64], total: float) -> NDArray[np.float64]:
    """The gaps, capped at the length at which they add up to `total`."""
    ordered = np.sort(np.append(gaps, 0))
    totals = np.cumsum(ordered) + ordered * np.arange(len(ordered))[::-1]
    capped: NDArray[np.float64] = np.minimum(gaps, np.interp(total, totals, ordered))
    return capped


def _events(job: Job, arrivals: Arrivals, member: int, length: float) -> list[_Event]:
    log, early = job.logs[member], arrivals.early[job.part(member)].tolist()
    calls, rank, (held_from, held_to) = log.calls, log.identity.rank, arrivals.held(job, member)
    timeline: list[tuple[int, _Event]] = []
    order: dict[tuple[int, ...], int] = {}
    for channel in calls[["group", "op", "peer"]][-2 * _MAX_CALLS :].tolist():
        order.setdefault(channel, len(order))
    for at in np.flatnonzero(placed(calls) & (calls["start"] >= calls["end"].max() - length)).tolist():
        group, number, op, peer, start = calls[["group", "number", "op", "peer", "start"]][at].item()
        key = (group, number, *({SEND: (rank, peer), RECV: (peer, rank)}.get(op, ())))
        role = order.get((group, op, peer), -1), number
        timeline.append((start, _Event(0, key, (*role, 0))))
        if held_to[at] > held_from[at]:
            # A send may be buffered, so it depends on its receiver only if it was seen to wait.
            needs_peers = op == RECV or PATTERNS[op] == Pattern.ALL or (op == SEND and early[at] > 0)
            transfer = max(held_to[at] - start - early[at], 0)
            timeline.append((held_from[at], _Event(0, key, (*role, 1), transfer, needs_peers)))
    timeline.sort(key=lambda entry: (entry[0], entry[1].role[-1]))
    moments = np.array([moment for moment, _ in timeline], np.int64)
    computed = moments - covered(held_from, held_to, moments)
    gaps = np.diff(computed, prepend=computed[:1]).tolist()
    return [event._replace(compute=gap) for gap, (_, event) in zip(gaps, timeline, strict=True)]


def _replay(events: Mapping[int, list[_Event]]) -> float | None:
    """When the last rank is done."""
    arrived: dict[_Key, dict[int, float | None]] = {}
    for member, own in events.items():
        for event in own:
            arrived.setdefault(event.call, {})[member] = None
    clocks, done, moved = dict.fromkeys(events, 0.0), dict.fromkeys(events, 0), True
    while moved:
        moved = False
        for member, own in events.items():
            while done[member] < len(own):
                event = own[done[member]]
                now, times = clocks[member] + event.compute, arrived[event.call]
                if event.transfer is None:
                    times[member] = now
                elif None in (needed := list(times.values()) if event.needs_peers else [times[member]]):
                    break
                else:
                    now = max(now, max(filter(None, needed), default=0) + event.transfer)
                clocks[member], done[member], moved = now, done[member] + 1, True
    return max(clocks.values()) if all(done[member] == len(own) for member, own in events.items()) else None
