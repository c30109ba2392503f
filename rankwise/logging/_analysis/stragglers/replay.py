"""What a pipeline would gain if some of its ranks computed faster, found by replaying its latest calls.

A stage's extra time is not the pipeline's loss, since part of it falls into bubbles that exist anyway.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.steps import warmup_calls
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, RECV, SEND, Pattern
from rankwise.logging._model.records import placed
from rankwise.logging._model.spans import covered

_MAX_CALLS = 2000
_Key = tuple[int, ...]


class _Event(NamedTuple):
    compute: int
    """The rank's compute time since its previous event."""
    call: _Key
    transfer: float | None = None
    """None as the rank arrives at the call. Otherwise it waits for it, and this is the call's own length."""
    needs_peers: bool = False


def saving(
    job: Job, arrivals: Arrivals, scales: Mapping[int, float], longest: float = np.inf
) -> float | None:
    """The share of time saved if each member's compute time were multiplied by its scale.

    The last `longest` nanoseconds are replayed at most. None if the calls do not fit together.
    """
    for member in scales:
        calls = job.logs[member].calls[warmup_calls(job.logs[member]) :][-_MAX_CALLS:]
        longest = min(longest, calls["end"].max() - calls["start"][0] if len(calls) else 0)
    events = {member: _events(job, arrivals, member, longest) for member in scales}
    before, after = _replay(events, dict.fromkeys(scales, 1.0)), _replay(events, scales)
    return max(1 - after / before, 0) if before and after else None


def _events(job: Job, arrivals: Arrivals, member: int, length: float) -> list[_Event]:
    log, early = job.logs[member], arrivals.early[job.part(member)].tolist()
    calls, rank, (held_from, held_to) = log.calls, log.identity.rank, arrivals.held(job, member)
    timeline: list[tuple[int, int, _Key, float | None, bool]] = []
    for at in np.flatnonzero(placed(calls) & (calls["start"] >= calls["end"].max() - length)).tolist():
        group, number, op, peer, start = calls[["group", "number", "op", "peer", "start"]][at].item()
        key = (group, number, *({SEND: (rank, peer), RECV: (peer, rank)}.get(op, ())))
        timeline.append((start, 0, key, None, False))
        if held_to[at] > held_from[at]:
            # A send may be buffered, so it depends on its receiver only if it was seen to wait.
            needs_peers = op == RECV or PATTERNS[op] == Pattern.ALL or (op == SEND and early[at] > 0)
            timeline.append((held_from[at], 1, key, max(held_to[at] - start - early[at], 0), needs_peers))
    timeline.sort(key=lambda entry: entry[:2])
    moments = np.array([entry[0] for entry in timeline], np.int64)
    computed = moments - covered(held_from, held_to, moments)
    gaps = np.diff(computed, prepend=computed[:1]).tolist()
    return [_Event(gap, *entry[2:]) for gap, entry in zip(gaps, timeline, strict=True)]


def _replay(events: Mapping[int, list[_Event]], scales: Mapping[int, float]) -> float | None:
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
                now, times = clocks[member] + event.compute * scales[member], arrived[event.call]
                if event.transfer is None:
                    times[member] = now
                elif None in (needed := list(times.values()) if event.needs_peers else [times[member]]):
                    break
                else:
                    now = max(now, max(filter(None, needed), default=0) + event.transfer)
                clocks[member], done[member], moved = now, done[member] + 1, True
    return max(clocks.values()) if all(done[member] == len(own) for member, own in events.items()) else None
