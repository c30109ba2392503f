"""Lines up ranks that work together, with each one's compute time (its time outside communication).

Ranks that share a group advance at one pace, so the one that holds the others up is the one with the most
compute time. A rank that is late because it waited in another group has no more than its peers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.matching import Match
from rankwise.logging._analysis.stages import Layout
from rankwise.logging._analysis.steps import is_sample, step_boundaries, warmup_calls
from rankwise.logging._analysis.thresholds import MIN_INTERVALS
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern
from rankwise.logging._model.records import NEVER, Table, Timing
from rankwise.logging._model.spans import Times, covered

_MAX_INTERVALS = 1024
_MAX_PIPELINE_INTERVALS = 24

Known = NDArray[np.intp] | None
"""The intervals in which every call has a time; None to use them all."""


@dataclass(frozen=True)
class Cohort:
    """The arrays are members by intervals, in nanoseconds."""

    members: list[int]
    edges: Times
    """Where the intervals begin and end, on each member's own clock."""
    compute: NDArray[np.float64]
    gc: NDArray[np.float64]
    is_pipeline: bool
    skipped: NDArray[np.float64] | float = 0.0
    """Where only bursts of calls are timed: the time at each interval's end that is left out."""

    @property
    def lengths(self) -> NDArray[np.float64]:
        lengths: NDArray[np.float64] = np.diff(self.edges).mean(axis=0) - self.skipped
        return lengths


def cohorts_of(job: Job, layout: Layout, matches: list[Match], arrivals: Arrivals) -> list[Cohort]:
    collectives = [found for found in matches if not found.channel.is_pair]
    plans = [
        (found.channel.members, edges, False, known)
        for found in collectives
        for edges, known in _edges_at_calls(job, found)
    ]
    plans += [(members, edges, True, None) for members, edges in _pipelines(job, layout, matches)]
    cohorts = [
        Cohort(members, edges, np.diff(edges).astype(float), np.zeros(np.diff(edges).shape), is_pipeline)
        for members, edges, is_pipeline, _ in plans
    ]
    rows: list[list[tuple[Cohort, int]]] = [[] for _ in job.logs]
    for cohort in cohorts:
        for row, member in enumerate(cohort.members):
            rows[member].append((cohort, row))
    for position, own_rows in enumerate(rows):
        if own_rows:
            _measure(job, arrivals, position, own_rows)
    for cohort in cohorts:
        if cohort.is_pipeline:  # its members' intervals differ in length
            cohort.compute[:] *= cohort.lengths / np.maximum(np.diff(cohort.edges), 1)
    return [_only(cohort, known) for cohort, (*_, known) in zip(cohorts, plans, strict=True)]


def _only(cohort: Cohort, known: Known) -> Cohort:
    if known is None:
        return cohort
    edges = cohort.edges[:, np.append(known, known[-1] + 1)]
    skipped = np.diff(edges).mean(axis=0) - cohort.lengths[known]
    compute, gc = cohort.compute[:, known], cohort.gc[:, known]
    return replace(cohort, edges=edges, compute=compute, gc=gc, skipped=skipped)


def _measure(job: Job, arrivals: Arrivals, position: int, rows: list[tuple[Cohort, int]]) -> None:
    calls = job.logs[position].calls
    moments = np.concatenate([cohort.edges[row] for cohort, row in rows])
    held = covered(*arrivals.held(job, position), moments)
    collected = np.concatenate([[0], np.cumsum(calls["gc_us"] * 1e3)])[
        np.searchsorted(calls["start"], moments)
    ]
    at = 0
    for cohort, row in rows:
        part = slice(at, at := at + cohort.edges.shape[1])
        own = np.diff(held[part])
        if cohort.is_pipeline and is_sample(calls):  # its intervals are long, so the sample is scaled up
            own = _scaled_up(calls, cohort.edges[row], own)
        cohort.compute[row] -= own
        cohort.gc[row] = np.diff(collected[part])


def _scaled_up(calls: Table, edges: Times, held: Times) -> NDArray[np.float64]:
    """An interval with no timed call gets the average of the others."""
    made = np.diff(np.searchsorted(np.sort(calls["issued"]), edges))
    timed = np.diff(np.searchsorted(np.sort(calls["issued"][calls["timing"] != Timing.UNTIMED]), edges))
    return made * np.where(timed > 0, held / np.maximum(timed, 1), held.sum() / max(timed.sum(), 1))


def _timed_throughout(job: Job, found: Match, chosen: NDArray[np.intp]) -> NDArray[np.intp]:
    """The intervals between these calls in which no member issued a call that has no time.

    Calls of rarer channels are overlooked. Their bursts fall elsewhere, so they would rule out the same part
    of every step, and ranks that meet this often wait in them equally.
    """
    untimed = np.zeros(len(chosen) - 1, np.intp)
    for member, index in zip(found.channel.members, found.index, strict=True):
        calls = job.logs[member].calls
        pairs = np.where(PATTERNS[calls["op"]] == Pattern.PAIR, (calls["peer"] + 1) * 64 + calls["op"], 0)
        _, channel, sizes = np.unique(
            calls["group"].astype(np.int64) << 32 | pairs, return_inverse=True, return_counts=True
        )
        frequent = sizes[channel] > sizes[channel[index[0]]] * 0.75
        moments = np.sort(calls["issued"][frequent & (calls["timing"] == Timing.UNTIMED)])
        untimed += np.diff(np.searchsorted(moments, calls["issued"][index[chosen]]))
    return np.flatnonzero(untimed == 0)


def _edges_at_calls(job: Job, found: Match) -> Iterator[tuple[Times, Known]]:
    """Intervals end with the group's last call in each step.

    Where steps are not marked, the job is looked at twice: call by call, and by what seems to be a step.
    """
    first = job.logs[found.channel.members[0]].calls.take(found.index[0])
    choices = [np.flatnonzero(np.diff(first["step"].astype(np.int64), append=-1))]
    if len(choices[0]) <= MIN_INTERVALS + 1:
        blocking = np.flatnonzero((found.column(job, "lead_us") != NEVER).any(axis=0))
        if len(blocking) <= MIN_INTERVALS + 1:  # computing hides them all
            blocking = np.arange(len(first))
        boundaries = step_boundaries(first["bytes"][blocking] * 32 + first["op"][blocking], blocking)
        choices = [blocking, boundaries] if len(boundaries) < len(blocking) else [blocking]
    warmup = warmup_calls(job.logs[found.channel.members[0]])
    sample = is_sample(job.logs[found.channel.members[0]].calls)
    if sample:  # a step may be longer than a burst
        choices.append(np.arange(len(first)))
    for chosen in choices:
        chosen, known = chosen[found.index[0][chosen] >= warmup], None
        if len(chosen) <= MIN_INTERVALS:
            continue
        if not sample:
            chosen = chosen[:: -(-len(chosen) // _MAX_INTERVALS)]
        elif len(known := _timed_throughout(job, found, chosen)) < max(MIN_INTERVALS, len(chosen) // 2):
            continue
        ends = Match(found.channel, found.index[:, chosen]).column(job, "end")
        yield np.maximum.accumulate(ends, axis=1), known


def _pipelines(job: Job, layout: Layout, matches: list[Match]) -> Iterator[tuple[list[int], Times]]:
    """Ranks joined by send and receive. They share no call to cut at, so each one's time is cut evenly."""
    ends: dict[int, list[Times]] = {}
    for found in matches:
        if found.channel.is_pair:
            for member, index in zip(found.channel.members, found.index, strict=True):
                log = job.logs[member]
                ends.setdefault(member, []).append(log.calls["end"][index[index >= warmup_calls(log)]])
    for members in (
        sorted(layout.pipeline[member]) for member in ends if member == layout.pipeline[member][0]
    ):
        times = [np.concatenate(ends[member]) for member in members]
        intervals = min(_MAX_PIPELINE_INTERVALS, min(map(len, times)) - 1)
        if intervals >= MIN_INTERVALS:
            shares = np.linspace(0, 1, intervals + 1)
            yield members, np.stack([own.min() + (np.ptp(own) * shares).astype(np.int64) for own in times])
