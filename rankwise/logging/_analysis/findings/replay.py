"""What a pipeline would gain if its ranks computed differently, found by replaying its latest calls.

A stage's extra time is not the pipeline's loss, since part of it falls into bubbles that exist anyway.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.stages import Layout
from rankwise.logging._analysis.steps import is_sample, is_within_a_step, ordinals, warmup_calls
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, RECV, SEND, Pattern
from rankwise.logging._model.profile import Values
from rankwise.logging._model.records import placed
from rankwise.logging._model.spans import Times, covered

_MAX_RANKS, _MAX_CALLS, _MAX_CALLS_EACH = 64, 40_000, 2000
_STOP_RATIO = 8
_Key = tuple[int, ...]
ByRank = Mapping[int, Values]


class _Event(NamedTuple):
    call: _Key
    transfer: float | None = None
    """None as the rank arrives at the call. Otherwise it waits for it, and this is the call's own length."""
    needs_peers: bool = False


@dataclass(frozen=True)
class _Rank:
    events: list[_Event]
    gaps: Values
    """Its compute time before each event."""
    kinds: Times
    """Equal for the gaps that hold the same work in different steps, and on ranks of one stage."""
    opens_step: NDArray[np.bool_]
    moments: Times


@dataclass(frozen=True)
class Replay:
    ranks: dict[int, _Rank]
    order: list[tuple[int, int]]
    """Each event as its rank and position, after all that it waits for."""
    layout: Layout
    before: float
    length: float

    @classmethod
    def of(
        cls, job: Job, layout: Layout, arrivals: Arrivals, worst: Sequence[int], longest: float
    ) -> "Replay | None":
        """Of the pipelines of the first ranks in `worst`. None if the calls do not fit together."""
        members: dict[int, None] = {}
        for position in worst:
            if not members or len(members) + len(layout.pipeline[position]) <= _MAX_RANKS:
                members |= dict.fromkeys(layout.pipeline[position])
        for log in (job.logs[member] for member in members):
            calls = log.calls[warmup_calls(log) :][-min(_MAX_CALLS // len(members), _MAX_CALLS_EACH) :]
            if is_sample(log.calls) or is_within_a_step(log) or not len(calls):
                return None
            longest = min(longest, calls["end"].max() - calls["start"][0])
        kinds: dict[_Key, int] = {}
        ranks = {member: _rank(job, arrivals, member, longest, kinds) for member in members}
        if not all(own.events for own in ranks.values()) or (order := _order(ranks)) is None:
            return None
        before = _time(ranks, order, {member: own.gaps for member, own in ranks.items()})
        return cls(ranks, order, layout, before, longest)

    def saving(self, cuts: Sequence[tuple[ByRank, str]], moments: ByRank, evenly: bool) -> float:
        """The share of the time saved. A cut is what each rank loses between its moments, and the account."""
        gaps = {member: own.gaps.copy() for member, own in self.ranks.items()}
        for cut, account in cuts:
            for member in (member for member in self.ranks if member in cut and cut[member].any()):
                own = self.ranks[member]
                interval = np.clip(np.searchsorted(moments[member], own.moments) - 1, 0, len(cut[member]) - 1)
                # The calls may cover more than the first or the last interval, or a part of it.
                covers = np.bincount(interval, np.diff(own.moments, prepend=own.moments[0]), len(cut[member]))
                ns = cut[member] * covers / np.maximum(np.diff(moments[member]), 1)
                weights = self._weights(member, ns.sum(), account, cut)
                part = weights / np.maximum(np.bincount(interval, weights), 1)[interval]
                gaps[member] = np.maximum(gaps[member] - part * ns[interval], 0)
        for member, own in self.ranks.items() if evenly else ():
            is_usual = gaps[member] <= _STOP_RATIO * _by_kind(own.kinds, gaps[member], np.median)
            gaps[member][is_usual] = _by_kind(own.kinds[is_usual], gaps[member][is_usual], np.mean)
        return max(1 - _time(self.ranks, self.order, gaps) / max(self.before, 1), 0)

    def _weights(self, member: int, ns: float, account: str, cut: ByRank) -> Values:
        """It matters where in the step a rank loses its time. A peer that does not lose it shows where."""
        own, weights = self.ranks[member], self.ranks[member].gaps
        peers = (
            self.ranks[at]
            for at in self.layout.stage[member]
            if at in self.ranks and at in cut and not cut[at].any()
        )
        if ns > 0 and (peer := next(peers, None)) is not None:
            usual = dict(zip(peer.kinds.tolist(), _by_kind(peer.kinds, peer.gaps, np.mean), strict=True))
            mine = _by_kind(own.kinds, own.gaps, np.mean)
            weights = np.maximum(mine - [usual.get(kind, np.inf) for kind in own.kinds.tolist()], 0)
        elif account != "compute" and own.gaps[own.opens_step].sum() >= ns / 2:
            weights = own.gaps * own.opens_step
        elif ns > 0 and (account != "compute" or len(self.layout.stage[member]) == 1):
            weights = own.gaps - _capped(own.gaps, own.gaps.sum() - ns)  # it is in the longest stretches
        return weights if weights.sum() >= ns / 2 else own.gaps


def _by_kind(kinds: Times, gaps: Values, summary: Callable[[Values], Any]) -> Values:
    """For each gap, the mean or the median of its kind."""
    result, order = np.empty_like(gaps), np.argsort(kinds, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1) if len(gaps) else ():
        result[own] = summary(gaps[own])
    return result


def _capped(gaps: Values, total: float) -> Values:
    """The gaps, capped at the length at which they add up to `total`."""
    ordered = np.sort(np.append(gaps, 0))
    totals = np.cumsum(ordered) + ordered * np.arange(len(ordered))[::-1]
    capped: Values = np.minimum(gaps, np.interp(total, totals, ordered))
    return capped


def _rank(job: Job, arrivals: Arrivals, member: int, length: float, kinds: dict[_Key, int]) -> _Rank:
    log, (held_from, held_to) = job.logs[member], arrivals.held(job, member)
    calls, rank = log.calls, log.identity.rank
    chosen = np.flatnonzero(placed(calls) & (calls["start"] >= calls["end"].max() - length))
    columns = (
        *(calls[name] for name in ("group", "number", "op", "peer", "start")),
        held_from,
        held_to,
        ordinals(log),
    )
    early, timeline = arrivals.early[job.part(member)], []
    for group, number, op, peer, start, since, until, ordinal, wait in zip(
        *(own[chosen].tolist() for own in (*columns, early)), strict=True
    ):
        key = (group, number, *({SEND: (rank, peer), RECV: (peer, rank)}.get(op, ())))
        role = op, int(op in (SEND, RECV) and peer > rank), ordinal
        timeline.append((start, 0, role, _Event(key)))
        if until > since:
            # A send may be buffered, so it depends on its receiver only if it was seen to wait.
            needs_peers = op == RECV or PATTERNS[op] == Pattern.ALL or (op == SEND and wait > 0)
            timeline.append((since, 1, role, _Event(key, max(until - start - wait, 0), needs_peers)))
    timeline.sort(key=lambda entry: entry[:2])
    moments = np.array([entry[0] for entry in timeline], np.int64)
    computed = moments - covered(held_from, held_to, moments)
    roles = [(entry[1], *entry[2]) for entry in timeline]
    codes = [
        kinds.setdefault((*before, *own), len(kinds))
        for before, own in zip([(), *roles], roles, strict=False)
    ]
    gaps = np.diff(computed, prepend=computed[:1]).astype(float)
    opens_step = np.array([role[0] == role[-1] == 0 for role in roles], bool)
    return _Rank(
        [entry[3] for entry in timeline],
        gaps,
        np.array(codes),
        opens_step,
        moments,
    )


def _order(ranks: Mapping[int, _Rank]) -> list[tuple[int, int]] | None:
    absent: dict[_Key, int] = {}
    for event in (event for own in ranks.values() for event in own.events):
        absent[event.call] = absent.get(event.call, 0) + (event.transfer is None)
    order, done, count = list[tuple[int, int]](), dict.fromkeys(ranks, 0), -1
    while count < len(order):
        count = len(order)
        for member, own in ranks.items():
            for at in range(done[member], len(own.events)):
                if (event := own.events[at]).needs_peers and absent[event.call]:
                    break
                absent[event.call] -= event.transfer is None
                order.append((member, at))
                done[member] = at + 1
    return order if order and all(done[member] == len(own.events) for member, own in ranks.items()) else None


def _time(ranks: Mapping[int, _Rank], order: list[tuple[int, int]], gaps: Mapping[int, Values]) -> float:
    """When the last rank is done."""
    listed, clocks = {member: own.tolist() for member, own in gaps.items()}, dict.fromkeys(ranks, 0.0)
    last: dict[_Key, float] = {}
    own: dict[tuple[int, _Key], float] = {}
    for member, at in order:
        (call, transfer, needs_peers), now = ranks[member].events[at], clocks[member] + listed[member][at]
        if transfer is None:
            own[member, call], last[call] = now, max(now, last.get(call, 0))
        else:
            now = max(now, (last[call] if needs_peers else own[member, call]) + transfer)
        clocks[member] = now
    return max(clocks.values())
