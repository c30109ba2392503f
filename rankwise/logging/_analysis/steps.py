"""Figures per training step, from the marks that `step()` leaves on the records, and the rule for warmup."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis import thresholds
from rankwise.logging._model.records import RankLog, exposed_from, placed, timed
from rankwise.logging._model.spans import covered
from rankwise.logging._model.summary import Steps


def warmup_calls(log: RankLog) -> int:
    """How many of the window's first calls are warmup. Some rank is always the last to load its model."""
    if steps := min(thresholds.WARMUP_STEPS, int(log.steps * thresholds.WARMUP_MAX_SHARE)):
        return int(np.count_nonzero(log.calls["step"] < log.first_step + steps))
    if log.bins["count"].sum() > len(log.calls):  # the window has moved past it
        return 0
    return min(int(len(log.calls) * thresholds.WARMUP_CALL_SHARE), thresholds.WARMUP_MAX_CALLS)


def per_step(log: RankLog, waits: NDArray[np.float32] | None = None) -> Steps | None:
    """Averages over the whole steps in the window, after warmup. None if no step was marked.

    A step is measured from its first call to the next step's. Calls that overlap count once. `waits`
    holds each call's wait for other ranks, where that is known.
    """
    if not log.steps:
        return None
    has_span = placed(log.calls)
    calls = {name: log.calls[name][has_span] for name in ("start", "end", "step")}
    # Of a call whose end is only bounded, no more than its exposed time is known to be its own.
    begins = np.where(timed(log.calls), log.calls["start"], exposed_from(log.calls))[has_span]
    steps, firsts = np.unique(calls["step"], return_index=True)
    ended = steps < log.first_step + log.steps  # what follows the last mark is no step
    steady = ended & (steps > steps.min(initial=2**31)) & (firsts >= has_span[: warmup_calls(log)].sum())
    steps, firsts = steps[steady], firsts[steady]
    if len(steps) < 2:
        return Steps(log.steps)
    edges = calls["start"][firsts[[0, -1]]]
    count, elapsed = int(steps[-1] - steps[0]), max(int(edges[1] - edges[0]), 1)
    inside = float(np.diff(covered(begins, calls["end"], edges))[0])
    within = (log.calls["start"] >= edges[0]) & (log.calls["start"] < edges[1])
    wait_ms = None if waits is None else float(waits[within].sum(dtype=np.float64)) / count / 1e6
    return Steps(log.steps, elapsed / count / 1e6, inside / count / 1e6, wait_ms, inside / elapsed)


def mean_step(by_rank: list[Steps]) -> Steps | None:
    if not by_rank:
        return None

    def mean(name: str) -> Any:
        known = [value for steps in by_rank if (value := getattr(steps, name)) is not None]
        return sum(known) / len(known) if known else None

    names = "avg_step_ms", "avg_comm_ms", "avg_wait_ms", "comm_share", "exposed_comm_ms"
    return Steps(max(steps.count for steps in by_rank), **{name: mean(name) for name in names})
