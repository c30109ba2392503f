"""A summary in Prometheus's text format.

Apart from the log folder, every label takes its values from a fixed list. So a job has the same number of
series whatever its size, and however often it restarts.
"""

import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import get_args, get_type_hints

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from rankwise._common import words
from rankwise.logging._model.summary import Cause, JobStatus, Problem, RunMetadata, Summary
from rankwise.logging._render.trend import Trend

_KINDS = get_args(get_type_hints(Problem)["kind"])
_DEVICE = {
    "idle_share": (
        "device_idle_ratio",
        "The share of the training steps' time in which the device had no work.",
    ),
    "utilization": ("device_utilization_ratio", "The utilization that the device reports."),
    "tensor_core_share": (
        "device_tensor_core_ratio",
        "The share of time in which its matrix units were in use.",
    ),
}
_MEMORY = {
    "host_peak_bytes": ("host_memory_peak_bytes", "The most host memory that a rank has used."),
    "host_growth_bytes_per_step": ("host_memory_step_growth_bytes", "By how much it grows in a step."),
    "device_peak_bytes": ("device_memory_peak_bytes", "The most device memory that a rank has used."),
    "device_growth_bytes_per_step": ("device_memory_step_growth_bytes", "By how much it grows in a step."),
    "device_total_bytes": ("device_memory_capacity_bytes", "How much memory the device has."),
}


def metrics(log_dir: Path, summary: Summary | None, trend: Trend | None, *, ended: bool) -> str:
    """A figure that the logs do not give is left out, and never written as 0."""
    registry, folder = CollectorRegistry(), words.printable(str(log_dir))

    def one(name: str, meaning: str, value: float | None, scale: float = 1) -> None:
        if value is not None:
            Gauge(name, meaning, ["log_dir"], "rankwise", registry=registry).labels(folder).set(value * scale)

    def each(name: str, meaning: str, label: str, values: Mapping[str, float]) -> None:
        gauge = Gauge(name, meaning, ["log_dir", label], "rankwise", registry=registry)
        for key, value in values.items():
            gauge.labels(folder, key).set(value)

    status = summary.status if summary else "waiting"
    statuses = {own: own == status for own in ("waiting", *get_args(JobStatus))}
    each("status", "1 for the job's status, and 0 for the others.", "status", statuses)
    one("updated_timestamp_seconds", "When the watch wrote this file.", time.time())
    one("ended", "1 once every rank has ended.", ended)
    if summary is None:
        return generate_latest(registry).decode()

    metadata, steps, findings = summary.metadata, summary.steps, summary.findings
    one("ranks", "The job's world size.", metadata.world_size)
    if isinstance(metadata, RunMetadata) and metadata.started:
        started = datetime.fromisoformat(metadata.started).timestamp()
        one("start_timestamp_seconds", "When the newest run began.", int(started))
    counts = {kind: sum(own.kind == kind for own in summary.problems) for kind in _KINDS}
    each("problems", "How many problems the job has.", "kind", counts)
    if findings is not None:
        shares = {
            cause: max((own.lost_share for own in findings if own.cause == cause), default=0)
            for cause in get_args(Cause)
        }
        each("lost_ratio", "The share of time that the costliest finding would save.", "cause", shares)
    blamed = [own.ranks for own in summary.problems] or [own.ranks for own in findings or ()]
    suspect = next((ranks[0] for ranks in blamed if 0 < len(ranks) < metadata.world_size), None)
    one("suspect_rank", "The first rank that a problem, or else a finding, singles out.", suspect)
    if steps:
        one("step_seconds", "The mean step time in the recent calls.", steps.avg_step_ms, 1e-3)
        exposed = steps.exposed_comm_ms if metadata.world_size > 1 else None
        one("exposed_communication_seconds", "Per step, not hidden by computing.", exposed, 1e-3)
        one("samples_per_second", "Of the loaders' batches, over all ranks.", steps.samples_per_s)
    one(
        "recoverable_ratio",
        "The share of time that mending every finding would save.",
        summary.recoverable_share,
    )
    one("goodput_ratio", "The share of time in training steps that were kept.", summary.goodput)
    one(
        "attempts", "How often the job has been started.", len(summary.attempts) if summary.attempts else None
    )
    if summary.time_s:
        seconds = {
            name: own for name, own in vars(summary.time_s).items() if name != "total" and own is not None
        }
        each("account_seconds", "The average rank's whole time, by account.", "account", seconds)
    for part, gauges in ((summary.device, _DEVICE), (summary.memory, _MEMORY)):
        for key, (name, meaning) in gauges.items() if part else ():
            one(name, meaning, getattr(part, key))
    if steps and steps.phases_ms:
        phases = {name: ms / 1e3 for name, ms in vars(steps.phases_ms).items()}
        each("phase_seconds", "The mean time of each phase of a step.", "phase", phases)
    if trend:
        one("latest_step_seconds", "The mean time of the last few steps.", trend.recent_ms, 1e-3)
    return generate_latest(registry).decode()
