"""Chooses the intervals that the ranks share: their steps or, where those do not line up, moments in time."""

from dataclasses import dataclass

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.clocks import Timeline
from rankwise.logging._analysis.matching import Match
from rankwise.logging._analysis.steps import has_sampled_steps, steady_rows, step_ends
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import Values, lengths_of

_MAX_CELLS, _MAX_INTERVALS = 2**19, 1024  # so that a very large job gets coarser intervals


@dataclass(frozen=True)
class Axis:
    positions: list[int]
    numbers: Values
    """Of the steps at the intervals' edges."""
    moments: Values
    """The same edges on each rank's own clock."""
    counts_steps: bool
    """False if the steps were inferred."""
    by_step: bool
    """Whether each rank's edges are those of its own rows."""


def axis_of(job: Job, matches: list[Match]) -> Axis | None:
    axis = _by_step(job) or _by_time(job, matches)
    if axis is None or len(axis.numbers) <= (thresholds.MIN_REPEATS if job.capabilities.history else 1):
        return None
    count = len(axis.numbers)
    stride = count // min(_MAX_CELLS // len(axis.positions), _MAX_INTERVALS) + 1
    kept = np.union1d(np.arange(0, count, stride), count - 1)
    return Axis(axis.positions, axis.numbers[kept], axis.moments[:, kept], axis.counts_steps, axis.by_step)


def _by_step(job: Job) -> Axis | None:
    if any(map(has_sampled_steps, job.logs)):
        return None
    found = {at: rows for at, log in enumerate(job.logs) if len(rows := steady_rows(log))}
    if 2 * len(found) <= len(job.logs) or not _count_alike(job):
        return None
    edges = {
        at: np.append(rows["index"], rows["index"][-1] + int(rows["steps"][-1])) for at, rows in found.items()
    }
    # One rank whose log is cut short must not shrink what the rest have in common.
    enough = np.median([own[-1] - own[0] for own in edges.values()]) / 2
    edges = {at: own for at, own in edges.items() if own[-1] - own[0] >= enough}
    numbers, counts = np.unique(np.concatenate(list(edges.values())), return_counts=True)
    numbers = numbers[counts == len(edges)]
    moments = [
        np.append(found[at]["begin"], found[at]["begin"][-1] + lengths_of(found[at][-1:]))[
            np.searchsorted(own, numbers)
        ]
        for at, own in edges.items()
    ]
    return Axis(list(edges), numbers.astype(float), np.array(moments), counts_steps=True, by_step=True)


def _count_alike(job: Job) -> bool:
    """Under DDP's `join()`, a rank that has run out of batches makes the others' calls but not their steps.

    Logs of a running job are not equally recent, so steps are weighed against calls.
    """
    steps = np.array([log.steps for log in job.logs])
    calls = np.array([max((group.collectives for group in log.values()), default=0) for log in job.progress])
    most = int(steps.argmax())
    by_calls = steps[most] * calls / max(calls[most], 1)
    is_behind = (steps > 0) & (np.minimum(by_calls, steps[most]) > steps * thresholds.UNEQUAL_RATIO + 2)
    is_behind &= [log.status in ("running", "exited") for log in job.logs]  # others' steps are out of date
    return not (is_behind & (2 * by_calls > steps + steps[most])).any()


def _by_time(job: Job, matches: list[Match]) -> Axis | None:
    """The steps of one rank, on every rank's clock."""
    reference = max(range(len(job.logs)), key=lambda at: (job.logs[at].steps, len(job.logs[at].calls)))
    numbers, own = step_ends(job.logs[reference])
    if len(own) < 2:
        return None
    timeline, moments = Timeline(job, matches), {}
    shared = timeline.of(reference, own)
    for at, log in enumerate(job.logs):
        times = shared - (timeline.of(at, own[:1]) - own[:1])
        times -= timeline.of(at, times) - shared  # clocks drift
        if log.profile and not has_sampled_steps(log):
            rows = log.profile.history
            first, last = (
                rows["begin"][0],
                log.calls["end"].max(initial=int(rows["begin"][-1] + lengths_of(rows[-1:])[0])),
            )
        else:
            first, last = log.calls["start"].min(initial=2**62), log.calls["end"].max(initial=0)
        moments[at] = times, (times >= first) & (times <= last + 10**7)
    moments = {at: own for at, own in moments.items() if own[1].mean() >= 0.5}
    if not moments:
        return None
    inside = np.all([own for _, own in moments.values()], axis=0)
    times = np.array([own[inside] for own, _ in moments.values()], float)
    return Axis(
        list(moments), numbers[inside].astype(float), times, bool(job.logs[reference].steps), by_step=False
    )
