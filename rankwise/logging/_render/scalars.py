"""The log in the shapes that other tools take: scalars for dashboards, and columns for data frames."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise._errors import InputError
from rankwise.logging._model.operations import OPERATIONS
from rankwise.logging._model.records import Timing, exposed_from, placed, timed


def scalars(summary: Mapping[str, Any]) -> dict[str, float]:
    """A summary as flat numbers, such as `{"comm/all_reduce/count": 12}`, for TensorBoard, W&B or MLflow.

    Sizes are summed, so that the keys are the same from one epoch to the next.
    """
    if not isinstance(summary, Mapping) or "summary" not in summary:
        raise InputError(
            f"scalars() got {summary!r:.60}; expected the result of log_summary(return_dict=True)."
        )
    flat: dict[str, float] = {}

    def add(name: str, key: str, value: float) -> None:
        # MLflow allows only these characters in a key. Names that differ in others share one.
        name = "".join(letter if letter.isalnum() or letter in "_-" else " " for letter in name)
        path = f"comm/{'_'.join(name.split()) or '_'}/{key}"
        flat[path] = flat.get(path, 0) + value

    for name, rows in summary["summary"].items():
        for row in rows.values():
            for key in ("count", "total_latency_ms", "total_bytes"):
                add(name, key, row[key])
            add(name, "timed", row["count"] - row["untimed"])
            for key in ("avg_latency_ms", "tput_avg_gbps", "busbw_avg_gbps"):
                add(name, key, row[key] * (row["count"] - row["untimed"]))
    for prefix in [path.removesuffix("timed") for path in flat if path.endswith("/timed")]:
        calls = flat.pop(f"{prefix}timed") or 1
        for key in ("avg_latency_ms", "tput_avg_gbps", "busbw_avg_gbps"):
            flat[prefix + key] /= calls
    for name, rows in (summary.get("straggler_analysis") or {}).items():
        for row in rows.values():
            add(name, "total_straggler_ms", row["total_straggler_ms"])
    for key, value in (summary.get("steps") or {}).items():
        if value is not None:
            flat[f"comm_steps/{key}"] = value
    if stragglers := summary.get("stragglers"):
        flat["comm_stragglers/count"] = len(stragglers["ranks"])
        flat["comm_stragglers/lost_share"] = stragglers["lost_share"]
        for entry in stragglers["by_rank"]:
            for key in ("caused_wait_ms", "waited_ms"):
                flat[f"comm_stragglers/rank{entry['rank']}/{key}"] = entry[key]
    return flat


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
        "timing": named([timing.name.lower() for timing in Timing], "timing"),
    }
