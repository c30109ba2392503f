"""Step time as a series, from the history of the whole run or from the window of recent calls."""

from dataclasses import dataclass

import numpy as np

from rankwise.logging._analysis.causes.histories import Histories, Values
from rankwise.logging._analysis.clocks import Timeline
from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._analysis.steps import split, steady_steps
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import PHASES
from rankwise.logging._model.records import Timing
from rankwise.logging._model.spans import covered

_MAX_VALUES = 2**20  # of each part, so that a very large job gets coarser intervals


@dataclass(frozen=True)
class StepSeries:
    positions: list[int]
    """Of the logs that it covers."""
    parts: dict[str, Values]
    """Nanoseconds, ranks by intervals. The parts add up to the interval."""
    busy: Values | None
    """The same for the time outside communication; None if the calls were not all timed."""
    steps: Values
    """How many each interval holds; 0 if that is not known."""
    edges: Values
    """Where the intervals begin and end, in steps if the program counts them and otherwise in seconds."""
    counts_steps: bool
    is_whole_run: bool

    @property
    def lengths(self) -> Values:
        lengths: Values = np.sum([part.mean(axis=0) for part in self.parts.values()], axis=0)
        return lengths


def of_history(job: Job) -> StepSeries | None:
    if (histories := Histories.of(job)) is None:
        return None
    sums, has_steps = split(histories.columns), histories.has_steps
    edges = histories.edges if has_steps else np.cumsum([0, *histories.lengths]) / 1e9
    parts, steps = {name: sums[name] for name in PHASES}, sums["steps"].mean(axis=0)
    return StepSeries(list(histories.rows), parts, histories.compute, steps, edges, has_steps, True)


def of_window(analysis: Analysis, timeline: Timeline) -> StepSeries | None:
    """Calls tell only how long a rank was in them. One rank's steps give the intervals for all."""
    job, arrivals = analysis.job, analysis.arrivals
    reference = int(np.diff(job.offsets).argmax())
    log = job.logs[reference]
    numbers, firsts = steady_steps(log)
    stride = len(numbers) * len(job.logs) // _MAX_VALUES + 1
    numbers, moments = numbers[::stride], timeline.of(reference, log.calls["start"][firsts[::stride]])
    # A rank whose log is cut short would seem busy for the rest of the time.
    spans = {
        at: timeline.of(at, np.array([own.calls["start"][0], max(own.taken_at, own.calls["end"].max())]))
        for at, own in enumerate(job.logs)
        if len(own.calls)
    }
    if len(moments) < 2:
        return None
    first, last = np.quantile(moments, [0.25, 0.75])
    spans = {at: span for at, span in spans.items() if span[0] <= first and span[1] >= last}
    shared = (moments >= max(span[0] for span in spans.values())) & (
        moments <= min(span[1] for span in spans.values())
    )
    numbers, moments = numbers[shared], moments[shared]
    if len(moments) < 2:
        return None

    held, waiting = np.zeros((2, len(spans), len(moments) - 1))
    for row, at in enumerate(spans):
        for part, (begins, ends) in ((held, arrivals.held(job, at)), (waiting, arrivals.waiting(job, at))):
            part[row] = np.diff(covered(timeline.of(at, begins), timeline.of(at, ends), moments))
    busy = np.diff(moments) - held
    parts = {"outside communication": busy, "transfer": held - waiting, "waiting for other ranks": waiting}
    is_timed = not (log.calls["timing"][firsts[0] : firsts[-1]] == Timing.UNTIMED).any()
    edges = numbers.astype(float) if log.steps else (moments - moments[0]) / 1e9
    return StepSeries(
        list(spans),
        parts if is_timed else {"step": busy + held},
        busy if is_timed else None,
        np.diff(numbers).astype(float),
        edges,
        counts_steps=bool(log.steps),
        is_whole_run=False,
    )
