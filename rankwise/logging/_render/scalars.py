"""A summary as flat numbers for a dashboard."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, get_args

from rankwise._common.errors import InputError
from rankwise.logging._model.summary import Cause


def scalars(summary: Mapping[str, Any]) -> dict[str, float]:
    """A summary as flat numbers, such as `{"comm/all_reduce/count": 12}`, for TensorBoard, W&B or MLflow.

    Sizes are summed, so that the keys are the same from one epoch to the next.
    """
    if not isinstance(summary, Mapping) or "summary" not in summary:
        raise InputError(
            f"scalars() got {summary!r:.60}; expected the result of log_summary(return_dict=True)."
        )
    flat: dict[str, float] = {}
    weights = defaultdict[str, float](float)

    def add(name: str, key: str, value: float) -> None:
        flat[_path(name, key)] = flat.get(_path(name, key), 0) + value

    for name, rows in summary["summary"].items():
        for row in rows.values():
            for key in ("count", "total_latency_ms", "total_bytes"):
                add(name, key, row[key])
            # Bandwidths are weighed by bytes, as a group's is, so that tiny calls do not halve them.
            timed = row["count"] - row["untimed"]
            moved = row["total_bytes"] * timed / max(row["count"], 1)
            for key, weight in (
                ("avg_latency_ms", timed),
                ("tput_avg_gbps", moved),
                ("busbw_avg_gbps", moved),
            ):
                add(name, key, row[key] * weight)
                weights[_path(name, key)] += weight
    for path, weight in weights.items():
        flat[path] /= weight or 1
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
    return flat | _of_the_job(summary)


def _path(name: str, key: str) -> str:
    """MLflow allows only these characters in a key. Names that differ in others share one."""
    name = "".join(letter if letter.isalnum() or letter in "_-" else " " for letter in name)
    return f"comm/{'_'.join(name.split()) or '_'}/{key}"


def _of_the_job(summary: Mapping[str, Any]) -> dict[str, float]:
    """Every cause has a key, so that its curve falls to 0 once mended. A reason has one while it is found."""
    flat = {
        f"{part}/{key}": value
        for part in ("time_s", "device", "memory")
        for key, value in (summary.get(part) or {}).items()
    }
    flat["job/goodput"] = summary.get("goodput")
    flat["job/attempts"] = len(summary.get("attempts") or ()) or None
    if (findings := summary.get("findings")) is not None:
        flat |= {"findings/count": len(findings), "job/problems": len(summary["problems"])}
        flat["findings/recoverable_share"] = summary.get("recoverable_share")
        flat |= {f"findings/cause/{cause}": 0.0 for cause in get_args(Cause)}
        for finding in findings:
            for key in filter(finding.get, ("cause", "reason")):
                path = f"findings/{key}/{finding[key]}"
                flat[path] = max(flat.get(path, 0), finding["lost_share"])
    return {key: value for key, value in flat.items() if value is not None}
