"""Figures per training step, from the marks that `step()` leaves on the records."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.spans import covered
from rankwise.logging._model.records import RankLog, exposed_from, placed, timed


def start_up_steps(log: RankLog) -> int:
    """How many steps a run is long enough to spare. DDP rebuilds its buckets in the second."""
    return 2 if log.steps >= 20 else 0


def per_step(log: RankLog, waits: NDArray[np.float32] | None = None) -> dict[str, Any] | None:
    """Averages over the whole steps in the window, after start-up. None if no step was marked.

    A step is measured from its first call to the next step's. Calls that overlap count once. `waits`
    holds each call's wait for other ranks, where that is known.
    """
    if not log.steps:
        return None
    figures = {
        "count": log.steps,
        "avg_step_ms": None,
        "avg_comm_ms": None,
        "avg_wait_ms": None,
        "comm_share": None,
    }
    has_span = placed(log.calls)
    calls = {name: log.calls[name][has_span] for name in ("start", "end", "step")}
    # Of a call whose end is only bounded, no more than its exposed time is known to be its own.
    begins = np.where(timed(log.calls), log.calls["start"], exposed_from(log.calls))[has_span]
    steps, firsts = np.unique(calls["step"], return_index=True)
    ended = steps < log.first_step + log.steps  # what follows the last mark is no step
    steady = ended & (steps > steps.min(initial=2**31)) & (steps >= log.first_step + start_up_steps(log))
    steps, firsts = steps[steady], firsts[steady]
    if len(steps) < 2:
        return figures
    edges = calls["start"][firsts[[0, -1]]]
    count, elapsed = int(steps[-1] - steps[0]), max(int(edges[1] - edges[0]), 1)
    inside = float(np.diff(covered(begins, calls["end"], edges))[0])
    within = (log.calls["start"] >= edges[0]) & (log.calls["start"] < edges[1])
    return figures | {
        "avg_step_ms": elapsed / count / 1e6,
        "avg_comm_ms": inside / count / 1e6,
        "avg_wait_ms": None if waits is None else float(waits[within].sum(dtype=np.float64)) / count / 1e6,
        "comm_share": inside / elapsed,
    }
