"""Figures per training step, the steps of a program that marks none, and the rule for warmup."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis import thresholds
from rankwise.logging._model.profile import NO_CORE, Values, columns_of, lengths_of
from rankwise.logging._model.records import NEVER, RankLog, Table, Timing, exposed_from, placed, timed
from rankwise.logging._model.spans import Times, covered
from rankwise.logging._model.summary import Phases, Steps

_REGULAR_SHARE = 0.8  # a call marks the step if this share of its repeats come at one distance
_CYCLE_SHARE = 0.5  # times between equal calls that differ by this much may form a cycle, which is the step
_MAX_CYCLE, _MAX_WARMUP_CALLS = 64, 200


def is_sample(calls: Table) -> bool:
    """Whether a device timed only some of these calls, as Gaudi does, so that sums of their times mislead."""
    timing = calls["timing"]
    return bool((timing == Timing.DEVICE).any() and (timing == Timing.UNTIMED).mean() > 0.25)


def has_sampled_steps(log: RankLog) -> bool:
    """Whether its device timed only some steps. Its calls then tell more of each than its accounts do."""
    return (
        bool(log.profile and log.profile.facts.get("sampled_steps")) and len(log.calls) > thresholds.MIN_STEPS
    )


def is_cut(log: RankLog) -> bool:
    """Whether the rank made more calls than are here: its window has moved on, or only a part was read."""
    return bool(log.bins["count"].sum() > len(log.calls))


def is_within_a_step(log: RankLog) -> bool:
    """Whether so few of its calls are here that they may lack a part of the step."""
    return bool(log.steps and len(log.calls) and is_cut(log) and np.ptp(log.calls["step"]) < 2)


def warmup_steps(log: RankLog) -> int:
    return min(thresholds.WARMUP_STEPS, log.steps // 10)


def warmup_calls(log: RankLog) -> int:
    """How many of the window's first calls are warmup. Some rank is always the last to load its model."""
    if steps := warmup_steps(log):
        return int(np.count_nonzero(log.calls["step"] < log.first_step + steps))
    if is_cut(log):  # the window has moved past it
        return 0
    return min(len(log.calls) // 20, _MAX_WARMUP_CALLS)


def steady_rows(log: RankLog) -> Table:
    """The rows of a rank's history that hold whole steps after warmup."""
    if log.profile is None:
        return log.calls[:0]
    rows = log.profile.history
    is_steady = (rows["steps"] > 0) & (rows["start_up"] == 0)
    steady: Table = rows.compress(is_steady & (rows["index"] >= log.first_step + warmup_steps(log)))
    return steady


def _repeats(calls: Table) -> NDArray[np.intp]:
    """The positions of the rarest kind of call that recurs at a steady distance."""
    kinds = ((calls["bytes"] * 32 + calls["op"]) * 64 + calls["group"] % 64) * 61 + calls["peer"] % 61
    values, counts = np.unique(kinds, return_counts=True)
    for kind in values[np.argsort(counts)][np.sort(counts) > thresholds.MIN_REPEATS + 1][:16]:
        places = np.flatnonzero(kinds == kind)[-1024:]
        # It may come several times in a step, as once for each micro-batch.
        strides = range(1, min(len(places) // thresholds.MIN_REPEATS, _MAX_CYCLE) + 1)
        gaps = [places[stride:] - places[:-stride] for stride in strides]
        regular = np.array([np.mean(own == np.sort(own)[len(own) // 2]) for own in gaps])
        if regular.max() >= _REGULAR_SHARE:
            return places[:: strides[int(np.argmax(regular >= regular.max() - 0.01))]]
    return np.arange(0)


def calls_per_step(log: RankLog) -> float | None:
    """With no `step()` and no optimizer, a step is a batch from the loader or a repeat of the calls."""
    calls = log.calls
    batches, made = (
        float(log.profile.history[name].sum()) if log.profile else 0 for name in ("batches", "calls")
    )
    if batches > thresholds.MIN_STEPS and (per_batch := round(made / batches)):
        return per_batch
    if not len(boundaries := _repeats(calls)):
        return None
    times = calls["end" if placed(calls[boundaries]).all() else "start"][boundaries[-512:]]
    return float(np.median(np.diff(boundaries))) * _period(np.diff(times))


def ordinals(log: RankLog) -> Times:
    """Each call's place in its step, or 0 if steps are not known."""
    calls, places = log.calls, np.arange(len(log.calls))
    if log.steps:
        return places - np.searchsorted(calls["step"], calls["step"])
    return places % int(calls_per_step(log) or 1)


def _period(gaps: NDArray[np.int64]) -> int:
    """Where a step has several equal calls, such as buckets, the times between them form a cycle."""
    shifts = range(1, min(len(gaps) // thresholds.MIN_REPEATS, _MAX_CYCLE) + 1)
    changes = [float(np.quantile(np.abs(gaps[shift:] - gaps[:-shift]), 0.8)) for shift in shifts]
    if not changes or changes[0] < _CYCLE_SHARE * gaps.mean():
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


def step_ends(log: RankLog) -> tuple[NDArray[np.int64], Times]:
    """The numbers of a rank's steps after warmup, counted or inferred, and the moments between them."""
    if len(rows := steady_rows(log)) and not has_sampled_steps(log):
        last = rows[-1:]
        numbers = np.append(rows["index"], last["index"] + int(last["steps"][0]))
        return numbers, np.append(rows["begin"], last["begin"] + lengths_of(last).astype(np.int64))
    calls, length = log.calls, None if log.steps else calls_per_step(log)
    if log.profile and not log.steps and (is_cut(log) or not len(calls)):
        # Slices of time reach further back than the window.
        rows = log.profile.history[log.profile.history["start_up"] == 0]
        done = np.cumsum(rows["calls"] / length if length else rows["batches"]).astype(np.int64)
        numbers, firsts = np.unique(done, return_index=True)
        return numbers[1:-1], (rows["begin"] + lengths_of(rows).astype(np.int64))[firsts[1:-1]]
    if log.steps or length:
        numbers, firsts = steady_steps(log, length)
    else:  # the calls have no pattern
        firsts = np.flatnonzero((calls["end"] > 0) & (calls["lead_us"] != NEVER))[warmup_calls(log) + 1 :]
        numbers = np.arange(len(firsts))
    waits, kept = np.unique(np.cumsum(calls["lead_us"] != NEVER)[firsts - 1], return_index=True)
    if (
        not log.steps and 1 < len(waits) < len(firsts) / 2
    ):  # the pattern was one of buckets, which nobody awaits
        numbers, firsts = np.arange(len(kept)), firsts[kept]
    # Ranks leave a call together, so a step begins where the call before it has ended.
    return numbers, np.maximum.accumulate(np.maximum(calls["end"], calls["start"])[firsts - 1])


def per_step(log: RankLog, waits: NDArray[np.float32] | None = None, exposure: bool = True) -> Steps | None:
    """Averages over the whole steps in the window, after warmup. None if no step was found.

    `waits` holds each call's wait for other ranks, where that is known.
    """
    calls, total, (numbers, moments) = log.calls, log.steps, step_ends(log)
    if not total:
        length, batches = calls_per_step(log), log.profile.history["batches"].sum() if log.profile else 0
        if not (total := int(max(log.bins["count"].sum(), len(calls)) / length if length else batches)):
            return None
    has_all = True  # of the calls in these steps
    if is_cut(log) and len(calls):
        first, stop = int(np.searchsorted(moments, calls["start"][0])), len(moments)
        if log.steps:  # the calls that were read may end before the history does
            stop = int(np.searchsorted(numbers, calls["step"][calls["end"] != 0].max(initial=0) + 1, "right"))
        has_all = stop - first > 1
        kept = slice(first, stop) if has_all else slice(-2, None)
        numbers, moments = numbers[kept], moments[kept]
    if len(moments) < 2:
        return Steps(total)
    edges, has_span = moments[[0, -1]], placed(calls)
    count, elapsed = int(numbers[-1] - numbers[0]), max(float(edges[1] - edges[0]), 1)
    if is_sample(calls):
        # The host may be ahead, so the device's own times are used if they span several steps.
        own = calls[has_span & np.isin(calls["step"], numbers)]
        if len(own) and (spanned := int(np.ptp(own["step"]))) >= thresholds.MIN_STEPS:
            elapsed, count = int(np.ptp(own["start"])), spanned
        if not has_sampled_steps(log):
            return Steps(total, elapsed / count / 1e6)
    # Of a call whose end is only bounded, no more than its exposed time is known to be its own.
    begins = np.where(timed(calls), calls["start"], exposed_from(calls)), exposed_from(calls)
    inside, exposed = (float(np.ptp(covered(own[has_span], calls["end"][has_span], edges))) for own in begins)
    within, phases = (calls["start"] >= edges[0]) & (calls["start"] < edges[1]), None
    samples = 0.0
    if log.profile is not None:
        rows = log.profile.history
        ends = np.append(rows["begin"][1:], rows["begin"][-1] + lengths_of(rows[-1:]))
        overlap = np.clip(np.minimum(ends, edges[1]) - np.maximum(rows["begin"], edges[0]), 0, None)
        by_row, weights = columns_of(rows), overlap / np.maximum(ends - rows["begin"], 1)
        columns = dict(zip(by_row, np.array([*by_row.values()]) @ weights, strict=True))
        phases = {name: float(ns) for name, ns in as_phases(columns).items()}
        samples = float(columns["samples"])
        if has_sampled_steps(log):  # the accounts give only proportions
            scale = elapsed / max(sum(phases.values()), 1)
            phases, samples = {name: ns * scale for name, ns in phases.items()}, samples * scale
            exposed = phases["communication"]
        elif columns["steps"] or not (
            len(calls) and has_span[within].all() and calls["start"][0] <= edges[0]
        ):
            count = round(columns["steps"]) or count  # logging may have been off for a while
            elapsed, exposed = max(sum(phases.values()), 1), phases["communication"]
        else:  # slices of time begin and end in mid-step, and the calls are exact
            scale = (elapsed - exposed) / max(sum(phases.values()) - phases["communication"], 1)
            phases = {name: ns * scale for name, ns in phases.items()} | {"communication": exposed}
    ms = 1 / count / 1e6
    wait_ms = None if waits is None else float(waits[within].sum(dtype=np.float64)) * ms
    exposed_ms = exposed * ms if phases or (exposure and has_all and has_span[within].all()) else None
    phases_ms = Phases(**{name: ns * ms for name, ns in phases.items()}) if phases else None
    share, rate = min(inside / elapsed, 1), samples / elapsed * 1e9 or None
    if is_sample(calls) or not has_all:
        return Steps(total, elapsed * ms, None, None, None, exposed_ms, phases_ms, rate)
    return Steps(total, elapsed * ms, inside * ms, wait_ms, share, exposed_ms, phases_ms, rate)


def as_phases(columns: dict[str, Values]) -> dict[str, Values]:
    """A ledger's accounts as the summary's six phases."""
    phases = {
        name: columns[name] + columns[NO_CORE[name]] for name in ("input", "forward", "backward", "optimizer")
    }
    rest = (
        "other",
        "evaluation",
        NO_CORE["other"],
        NO_CORE["evaluation"],
        "checkpoint",
        "compile",
        "gc",
        "start_up",
    )
    return phases | {
        "communication": columns["communication"],
        "other": np.sum([columns[name] for name in rest], axis=0),
    }


def mean_step(by_rank: list[Steps]) -> Steps | None:
    """Each figure is the mean over the ranks that have it, but samples are added up."""
    if not by_rank:
        return None
    means: dict[str, Any] = {"count": max(steps.count for steps in by_rank)}
    for name in ("avg_step_ms", "avg_comm_ms", "avg_wait_ms", "comm_share", "exposed_comm_ms"):
        known = [value for steps in by_rank if (value := getattr(steps, name)) is not None]
        means[name] = sum(known) / len(known) if known else None
    means["samples_per_s"] = sum(steps.samples_per_s or 0 for steps in by_rank) or None
    if phases := [
        dataclasses.astuple(steps.phases_ms) for steps in by_rank if steps.phases_ms and steps.avg_step_ms
    ]:
        means["phases_ms"] = Phases(
            *(
                np.mean(phases, axis=0) * means["avg_step_ms"] / max(np.sum(phases, axis=1).mean(), 1e-9)
            ).tolist()
        )
    return Steps(**means)
