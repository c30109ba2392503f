"""A summary as flat numbers for a dashboard."""

from collections.abc import Mapping
from typing import Any

from rankwise._common.errors import InputError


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
        if isinstance(value, Mapping):
            flat |= {f"comm_steps/{phase}_ms": ms for phase, ms in value.items()}
        elif value is not None:
            flat[f"comm_steps/{key}"] = value
    if stragglers := summary.get("stragglers"):
        flat["comm_stragglers/count"] = len(stragglers["ranks"])
        flat["comm_stragglers/lost_share"] = stragglers["lost_share"]
        for entry in stragglers["by_rank"]:
            for key in ("caused_wait_ms", "waited_ms"):
                flat[f"comm_stragglers/rank{entry['rank']}/{key}"] = entry[key]
    return flat
