"""The figures of a summary that need no comparison between ranks, and so can be had from one log or all."""

from collections.abc import Sequence
from typing import Any

from rankwise.logging._analysis.ledger.totals import RunTimes, run_times
from rankwise.logging._analysis.memory.usage import memory_of
from rankwise.logging._model.records import RankLog


def of_logs(logs: Sequence[RankLog], run: RunTimes | None = None) -> dict[str, Any]:
    """`run` is their times, if the caller has them already."""
    run = run or run_times(logs)
    return {"time_s": run and run.times, "goodput": run and run.goodput, "memory": memory_of(logs)}
