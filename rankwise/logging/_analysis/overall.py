"""The figures of a summary that need no comparison between ranks, and so can be had from one log or all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rankwise.logging._analysis.ledger.totals import RankTimes, rank_times, run_times
from rankwise.logging._analysis.memory.growth import Trends, trends_of
from rankwise.logging._analysis.memory.usage import memory_of
from rankwise.logging._model.records import RankLog


class Digest(NamedTuple):
    """What one log says alone. In a running job each rank works out its own, which spares rank 0 the time."""

    times: RankTimes | None
    trends: Trends

    @classmethod
    def of(cls, log: RankLog) -> "Digest":
        return cls(rank_times(log), trends_of(log))


def of_logs(logs: Sequence[RankLog], digests: Sequence[Digest]) -> dict[str, Any]:
    run, memory = run_times(own.times for own in digests), memory_of(logs, [own.trends for own in digests])
    return {"time_s": run and run.times, "goodput": run and run.goodput, "memory": memory}
