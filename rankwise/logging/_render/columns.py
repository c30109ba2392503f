"""A run's calls as columns for a data frame."""

import logging
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.frames import innermost_of_user
from rankwise.logging._model.operations import OPERATIONS
from rankwise.logging._model.records import MAX_SITES, RankLog, Timing, exposed_from, placed, timed


def load(log_dir: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Every rank's recent calls in the newest run of a log folder, as columns that `pandas.DataFrame` takes.

    docs/log-files.md lists the columns. Files that cannot be read are named in warnings.
    """
    from rankwise.logging._storage.reader import read_run

    run = read_run(log_dir)
    for note in run.faults:
        logging.getLogger("rankwise").warning("rankwise: %s", note)
    job = run.job
    calls = np.concatenate([log.calls for log in job.logs])
    counts = [len(log.calls) for log in job.logs]

    def by_rank(values: list[Any], dtype: type) -> NDArray[Any]:
        return np.repeat(np.array(values, dtype), counts)

    origins = by_rank([log.clock_origin for log in job.logs], np.int64)
    # Format 1 has what follows only for the calls that the host itself waited for.
    complete = by_rank([log.version > 1 for log in job.logs], bool)
    has_issue_time = complete | (calls["timing"] != Timing.DEVICE)
    has_exposure = np.where(complete, placed(calls), np.isin(calls["timing"], (Timing.HOST, Timing.WAIT)))

    def named(table: list[str] | tuple[str, ...], column: str) -> NDArray[Any]:
        return np.take(np.array(table, object), calls[column])

    def sites(log: RankLog) -> NDArray[Any]:
        lines = [innermost_of_user(frames) or None for frames in log.sites]
        return np.take(np.array(lines + [None] * (MAX_SITES - len(lines)), object), log.calls["site"])

    return {
        "rank": by_rank([log.identity.rank for log in job.logs], np.int64),
        "host": by_rank([log.identity.host for log in job.logs], object),
        "name": named(job.names, "name"),
        "op": named([operation.name for operation in OPERATIONS], "op"),
        "group": named([group.name for group in job.groups], "group"),
        "group_size": np.array([len(group.ranks) for group in job.groups], np.int64)[calls["group"]],
        **{column: calls[column].astype(np.int64) for column in ("number", "bytes", "peer", "tag", "step")},
        "dtype": named(job.dtypes, "dtype"),
        "issued": np.where(has_issue_time, (calls["issued"] + origins) / 1e9, np.nan),
        "start": (calls["start"] + origins) / 1e9,
        "latency_ms": np.where(timed(calls), (calls["end"] - calls["start"]) / 1e6, np.nan),
        "exposed_ms": np.where(has_exposure, (calls["end"] - exposed_from(calls)) / 1e6, np.nan),
        "gc_ms": calls["gc_us"] / 1e3,
        "site": np.concatenate([sites(log) for log in job.logs]),
        "timing": named([timing.name.lower() for timing in Timing], "timing"),
    }
