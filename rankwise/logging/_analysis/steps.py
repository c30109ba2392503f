"""Figures per training step, the steps of a program that marks none, and the rule for warmup."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis import thresholds
from rankwise.logging._model.profile import PHASES, SUMS
from rankwise.logging._model.records import RankLog, Table, Timing, exposed_from, placed, timed
from rankwise.logging._model.spans import covered
from rankwise.logging._model.summary import Phases, Steps


def is_sample(calls: Table) -> bool:
    """Whether a device timed only some of these calls, as Gaudi does, so that sums of their times mislead."""
    timing = calls["timing"]
    return bool((timing == Timing.DEVICE).any() and (timing == Timing.UNTIMED).mean() > 0.25)


def warmup_steps(log: RankLog) -> int:
    return min(thresholds.WARMUP_STEPS, int(log.steps * thresholds.WARMUP_MAX_SHARE))


def warmup_calls(log: RankLog) -> int:
    """How many of the window's first calls are warmup. Some rank is always the last to load its model."""
    if steps := warmup_steps(log):
        return int(np.count_nonzero(log.calls["step"] < log.first_step + steps))
    if log.bins["count"].sum() > len(log.calls):  # the window has moved past it
        return 0
    return min(int(len(log.calls) * thresholds.WARMUP_CALL_SHARE), thresholds.WARMUP_MAX_CALLS)


def step_boundaries(kinds: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """The positions of the rarest kind of call that recurs at a steady interval.

    The interval is counted in these calls or in all calls, since either number may vary from step to step.
    """
    values, counts = np.unique(kinds, return_counts=True)
    for kind in values[np.argsort(counts)][np.sort(counts) > thresholds.MIN_INTERVALS + 1][:16]:
        places = np.flatnonzero(kinds == kind)
        gaps = np.diff([places, positions[places]])
        if any(np.mean(own == np.median(own)) >= thresholds.STEP_REGULARITY for own in gaps):
            return positions[places]
    return np.arange(0)


def calls_per_step(log: RankLog) -> float | None:
    """With no `step()` and no optimizer, a step is a batch from the loader or a repeat of the calls."""
    calls = log.calls
    batches, made = (
        float(log.profile.history[name].sum()) if log.profile else 0 for name in ("batches", "calls")
    )
    if batches > thresholds.MIN_STEPS and (per_batch := round(made / batches)):
        return per_batch
    kinds = (calls["bytes"] * 32 + calls["op"]) * 64 + calls["group"] % 64
    boundaries = step_boundaries(kinds, np.arange(len(calls)))
    if not len(boundaries):
        return None
    return float(np.median(np.diff(boundaries))) * _period(np.diff(calls["start"][boundaries[-512:]]))


def _period(gaps: NDArray[np.int64]) -> int:
    """Where a step has several equal calls, such as buckets, the times between them form a cycle."""
    shifts = range(1, min(len(gaps) // thresholds.MIN_INTERVALS, 64) + 1)
    changes = [float(np.quantile(np.abs(gaps[shift:] - gaps[:-shift]), 0.8)) for shift in shifts]
    if not changes or changes[0] < thresholds.CYCLE_SHARE * gaps.mean():
        return 1
    return next((shift for shift, own in zip(shifts, changes, strict=True) if own < changes[0] / 3), 1)


def steady_steps(log: RankLog, length: float | None = None) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """The number and the first call of each whole step in the window, after warmup.

    `length` is `calls_per_step(log)`, if the caller has it already.
    """
    calls, numbers, last = log.calls, log.calls["step"].astype(np.int64), log.first_step + log.steps
    if not log.steps:
        count = int(length or calls_per_step(log) or len(calls) + 1)
        numbers, last = np.arange(len(calls)) // count, len(calls) // count
    steps, firsts = np.unique(numbers, return_index=True)
    steady = (steps < last) & (steps > steps.min(initial=2**31)) & (firsts >= warmup_calls(log))
    steady &= calls["end"][firsts] > 0
    return steps[steady], firsts[steady]


def per_step(log: RankLog, waits: NDArray[np.float32] | None = None) -> Steps | None:
    """Averages over the whole steps in the window, after warmup. None if no step was found.

    A step is measured from its first call to the next step's. Calls that overlap count once. `waits`
    holds each call's wait for other ranks, where that is known.
    """
    calls, total, length = log.calls, log.steps, None
    if not total:
        if (length := calls_per_step(log)) is None:
            return None
        total = max(int(log.bins["count"].sum() / length), len(calls) // int(length))
    steps, firsts = steady_steps(log, length)
    if len(steps) < 2:
        return _from_history(log, total)
    edges, has_span = calls["start"][firsts[[0, -1]]], placed(calls)
    count, elapsed = int(steps[-1] - steps[0]), max(int(edges[1] - edges[0]), 1)
    if is_sample(calls):
        # The host may be ahead, so the device's own times are used if they span several steps.
        own = calls[has_span & np.isin(calls["step"], steps)]
        if len(own) and (spanned := int(np.ptp(own["step"]))) >= thresholds.MIN_STEPS:
            elapsed, count = int(np.ptp(own["start"])), spanned
        return Steps(total, elapsed / count / 1e6)
    # Of a call whose end is only bounded, no more than its exposed time is known to be its own.
    begins = np.where(timed(calls), calls["start"], exposed_from(calls)), exposed_from(calls)
    inside, exposed = (
        float(np.diff(covered(own[has_span], calls["end"][has_span], edges))[0]) for own in begins
    )
    within, per_step_ms = (calls["start"] >= edges[0]) & (calls["start"] < edges[1]), 1 / count / 1e6
    wait_ms = None if waits is None else float(waits[within].sum(dtype=np.float64)) * per_step_ms
    figures = Steps(total, elapsed * per_step_ms, inside * per_step_ms, wait_ms, inside / elapsed)
    if log.version == 1 or not has_span[within].all():
        return figures
    phases = _phases_between(log, int(edges[0]), int(edges[1]), elapsed * per_step_ms, exposed * per_step_ms)
    return dataclasses.replace(figures, exposed_comm_ms=exposed * per_step_ms, phases_ms=phases)


def split(sums: dict[str, Any]) -> dict[str, Any]:
    """The phases of summed rows of a history, with sampled time outside the model moved to `other`."""
    outside = sums["forward"] * sums["outside"] / np.maximum(sums["sampled"], 1)
    return {**sums, "forward": sums["forward"] - outside, "other": sums["other"] + outside}


def _phases_between(log: RankLog, begin: int, end: int, step_ms: float, exposed_ms: float) -> Phases | None:
    """The history divides the part of a step that is not exposed communication."""
    if log.profile is None:
        return None
    rows = log.profile.history
    lengths = np.maximum(sum(rows[name].astype(float) for name in PHASES), 1)
    overlap = np.clip(np.minimum(rows["begin"] + lengths, end) - np.maximum(rows["begin"], begin), 0, None)
    sums = split({name: float(rows[name] @ (overlap / lengths)) for name in SUMS})
    rest = sum(sums[name] for name in PHASES) - sums["communication"]
    if rest <= 0:
        return None
    parts = {name: float(sums[name] / rest * (step_ms - exposed_ms)) for name in PHASES}
    return Phases(**parts | {"communication": exposed_ms})


def _from_history(log: RankLog, total: int) -> Steps:
    """For a program that makes too few calls to measure its steps by."""
    if log.profile is None:
        return Steps(total)
    rows = log.profile.history[log.profile.history["index"] >= log.first_step + warmup_steps(log)]
    sums = split({name: float(rows[name].sum(dtype=float)) for name in SUMS})
    if sums["steps"] < 2:
        return Steps(total)
    parts = {name: float(sums[name] / sums["steps"] / 1e6) for name in PHASES}
    return Steps(
        total, sum(parts.values()), exposed_comm_ms=parts["communication"], phases_ms=Phases(**parts)
    )


def mean_step(by_rank: list[Steps]) -> Steps | None:
    """Each figure is the mean over the ranks that have it."""
    if not by_rank:
        return None
    means: dict[str, Any] = {"count": max(steps.count for steps in by_rank)}
    for name in ("avg_step_ms", "avg_comm_ms", "avg_wait_ms", "comm_share", "exposed_comm_ms"):
        known = [value for steps in by_rank if (value := getattr(steps, name)) is not None]
        means[name] = sum(known) / len(known) if known else None
    if phases := [dataclasses.astuple(steps.phases_ms) for steps in by_rank if steps.phases_ms]:
        means["phases_ms"] = Phases(
            *(np.mean(phases, axis=0) * means["avg_step_ms"] / np.sum(phases, axis=1).mean()).tolist()
        )
    return Steps(**means)
