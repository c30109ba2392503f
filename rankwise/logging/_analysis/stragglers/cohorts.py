"""Lines up ranks that work together, with each one's compute time (its time outside communication).

Ranks that share a group advance at one pace, so the one that holds the others up is the one with the most
compute time. A rank that is late because it waited in another group has no more than its peers.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.matching import Match
from rankwise.logging._analysis.stages import Layout
from rankwise.logging._analysis.steps import step_boundaries, warmup_calls
from rankwise.logging._analysis.thresholds import MIN_INTERVALS
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import NEVER
from rankwise.logging._model.spans import Times, covered

_MAX_INTERVALS = 1024
_MAX_PIPELINE_INTERVALS = 24


@dataclass(frozen=True)
class Cohort:
    """The arrays are members by intervals, in nanoseconds."""

    members: list[int]
    edges: Times
    """Where the intervals begin and end, on each member's own clock."""
    compute: NDArray[np.float64]
    gc: NDArray[np.float64]
    is_pipeline: bool

    @property
    def lengths(self) -> NDArray[np.float64]:
        lengths: NDArray[np.float64] = np.diff(self.edges).mean(axis=0)
        return lengths


def cohorts_of(job: Job, layout: Layout, matches: list[Match], arrivals: Arrivals) -> list[Cohort]:
    collectives = [found for found in matches if not found.channel.is_pair]
    plans = [
        (found.channel.members, edges, False)
        for found in collectives
        for edges in _edges_at_calls(job, found)
    ]
    plans += [(members, edges, True) for members, edges in _pipelines(job, layout, matches)]
    cohorts = [
        Cohort(members, edges, np.diff(edges).astype(float), np.zeros(np.diff(edges).shape), is_pipeline)
        for members, edges, is_pipeline in plans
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
    return cohorts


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
        cohort.compute[row] -= np.diff(held[part])
        cohort.gc[row] = np.diff(collected[part])


def _edges_at_calls(job: Job, found: Match) -> Iterator[Times]:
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
    for chosen in choices:
        chosen = chosen[found.index[0][chosen] >= warmup]
        if len(chosen) > MIN_INTERVALS:
            chosen = chosen[:: -(-len(chosen) // _MAX_INTERVALS)]
            yield np.maximum.accumulate(
                Match(found.channel, found.index[:, chosen]).column(job, "end"), axis=1
            )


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
