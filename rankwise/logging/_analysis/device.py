"""How busy the devices were in the training steps."""

import numpy as np

from rankwise.logging._analysis.steps import steady_rows
from rankwise.logging._model.job import Job
from rankwise.logging._model.summary import Device

# Each figure's gauge, the gauge of the time that it covers, and the key by which a device says it has it.
_SHARES = (
    ("idle", "watched", None),
    ("utilization", "reported", "utilization"),
    ("tensor_cores", "reported", "tensor_core_share"),
)


def device_of(job: Job) -> Device | None:
    """None on the CPU. A program without steps is judged by all of its time after start-up."""
    profiles = [(log, log.profile) for log in job.logs if log.profile and log.profile.on_device]
    shares: list[list[float]] = [[] for _ in _SHARES]
    for log, profile in profiles:
        rows = steady_rows(log) if log.steps else profile.history[profile.history["start_up"] == 0]
        for own, (part, whole, key) in zip(shares, _SHARES, strict=True):
            if part == "idle" and isinstance(told := profile.facts.get("idle_share"), float | int):
                own.append(min(told, 1))  # a trace's includes idle time that may be the profiler's own
            elif (ns := float(rows[whole].sum())) and (key is None or key in profile.health):
                own.append(min(float(rows[part].sum()) / ns, 1))
    return Device(*(float(np.mean(own)) if own else None for own in shares)) if profiles else None
