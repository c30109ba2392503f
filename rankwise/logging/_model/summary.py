"""The summary: the only product of the analysis, and what every output reads.

A field's name is its key in `log_summary(return_dict=True)` and `rankwise report --json`.
"""

import dataclasses
import enum
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

_Row = TypeVar("_Row")
BySize = dict[str, dict[int, _Row]]
"""Rows by the name of their calls, then by size."""


@dataclass(frozen=True)
class CallRow:
    count: int
    total_latency_ms: float
    avg_latency_ms: float
    tput_avg_gbps: float
    busbw_avg_gbps: float
    msg_size_bytes: int
    msg_size_str: str
    p50_latency_ms: float
    p99_latency_ms: float
    total_bytes: int
    untimed: int
    estimated: int


@dataclass(frozen=True)
class StragglerRow:
    count: int
    total_comm_lat_ms: float
    total_straggler_ms: float
    avg_comm_lat_ms: float
    avg_straggler_ms: float
    msg_size_bytes: int
    msg_size_str: str


@dataclass(frozen=True)
class RankWait:
    rank: int
    host: str
    caused_wait_ms: float
    waited_ms: float
    transfer_ms: float
    gc_ms: float


@dataclass(frozen=True, kw_only=True)
class Stragglers:
    verdict: Literal["none", "straggler", "imbalance"] = "none"
    ranks: tuple[int, ...] = ()
    message: str
    lost_ms: float = 0.0
    lost_share: float = 0.0
    since: str | None = None
    since_step: int | None = None
    hosts: tuple[str, ...] = ()
    by_rank: tuple[RankWait, ...] = ()


@dataclass(frozen=True)
class Phases:
    """Milliseconds per step."""

    input: float
    forward: float
    backward: float
    optimizer: float
    communication: float
    other: float


PHASES = tuple(own.name for own in dataclasses.fields(Phases))


@dataclass(frozen=True)
class Steps:
    count: int
    avg_step_ms: float | None = None
    avg_comm_ms: float | None = None
    avg_wait_ms: float | None = None
    comm_share: float | None = None
    exposed_comm_ms: float | None = None
    phases_ms: Phases | None = None
    samples_per_s: float | None = None
    """Of the loaders' batches, over all ranks."""


@dataclass(frozen=True)
class Times:
    """Seconds. The parts add up to `total`."""

    total: float
    start_up: float
    compile: float
    input: float
    forward: float
    backward: float
    optimizer: float
    communication: float
    evaluation: float
    checkpoint: float
    other: float
    repeated: float | None = 0.0
    down: float | None = 0.0
    """These two are None where the logs of an earlier attempt do not tell."""


@dataclass(frozen=True)
class Attempt:
    """One run of a job that may have been restarted."""

    run: str
    status: "JobStatus"
    started: str | None
    steps: int | None
    duration_s: float | None = None
    ending: str | None = None
    """Why it ended, unless it finished or still runs."""
    reason: str | None = None
    """That of the problem which ended it."""
    down_s: float | None = None
    """From the end of the attempt before it until its own processes began."""
    lost_steps: int | None = None
    lost_s: float | None = None
    """Its last steps, which the next attempt had to do again, and their time."""


@dataclass(frozen=True)
class Device:
    """Shares of the training steps' time, on the average rank."""

    idle_share: float | None
    utilization: float | None = None
    tensor_core_share: float | None = None


@dataclass(frozen=True)
class Memory:
    """Each figure is the worst rank's."""

    host_peak_bytes: int | None = None
    host_growth_bytes_per_step: float | None = None
    device_peak_bytes: int | None = None
    device_growth_bytes_per_step: float | None = None
    device_total_bytes: int | None = None


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    count: int
    total_ms: float
    share: float
    """Of all kernels' time."""


Cause = Literal[
    "input",
    "compute",
    "stage",
    "imbalance",
    "code",
    "gc",
    "cpu",
    "communication",
    "unknown",
    "link",
    "compile",
    "idle",
    "memory",
]


@dataclass(frozen=True)
class Finding:
    """One reason why the job is slow. `lost_share` is the share of its time that mending it would save."""

    cause: Cause
    ranks: tuple[int, ...]
    lost_share: float
    where: str | None
    since_step: int | None
    message: str
    advice: str
    reason: str | None = None
    evidence: dict[str, float | str] = field(default_factory=dict)


@dataclass(frozen=True)
class GroupRow:
    label: str
    size: int
    count: int
    total_bytes: int
    total_latency_ms: float
    exposed_ms: float | None
    busbw_avg_gbps: float | None


@dataclass(frozen=True)
class Stack:
    ranks: tuple[int, ...]
    frames: tuple[str, ...]
    label: str = ""
    """What it is the stack of, unless that is the rank's main thread."""


@dataclass(frozen=True)
class Problem:
    """One root cause of a hang or a wrong result. `ranks` are those at fault."""

    kind: Literal["missing", "mismatch", "deadlock", "device", "stalled", "start_up", "failed"]
    ranks: tuple[int, ...]
    op: str
    message: str
    stacks: tuple[Stack, ...] = ()
    reason: Literal["exception", "killed", "out_of_memory", "device_error", "skipped_backward"] | None = None
    """How the first rank to fail ended, or how a rank got out of step."""


@dataclass(frozen=True)
class Metadata:
    rank: int | None
    world_size: int
    host: str | None
    accelerator: str | None
    backend: str | None
    timestamp: str


@dataclass(frozen=True)
class RunMetadata(Metadata):
    """Of a run that was read from files. It has no rank or host of its own."""

    run: str
    notes: tuple[str, ...]
    script: str | None = None
    started: str | None = None


JobStatus = Literal["running", "finished", "hung", "failed", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Summary:
    status: JobStatus = "running"
    recoverable_share: float | None = None
    time_s: Times | None = None
    goodput: float | None = None
    attempts: tuple[Attempt, ...] | None = None
    device: Device | None = None
    memory: Memory | None = None
    kernels: tuple[Kernel, ...] | None = None
    findings: tuple[Finding, ...] | None = None
    """None when the ranks were not compared."""
    groups: tuple[GroupRow, ...] = ()
    summary: BySize[CallRow] = field(default_factory=dict)
    steps: Steps | None = None
    straggler_analysis: BySize[StragglerRow] | None = None
    stragglers: Stragglers | None = None
    problems: tuple[Problem, ...] = ()
    metadata: Metadata

    @property
    def notes(self) -> tuple[str, ...]:
        return self.metadata.notes if isinstance(self.metadata, RunMetadata) else ()


class _Key(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)


_NAMES = [
    own.name
    for kind in list(globals().values())
    if dataclasses.is_dataclass(kind)
    for own in dataclasses.fields(kind)
]
SummaryKey: Any = _Key("SummaryKey", {name.upper(): name for name in _NAMES})  # type: ignore[call-overload]
SummaryKey.__doc__ = (
    """Each member equals its key, so `summary[SummaryKey.METADATA]` is `summary["metadata"]`."""
)


def plain(value: Any) -> Any:
    """A summary, or a part of one, as dicts and lists."""
    if dataclasses.is_dataclass(value):
        return {own.name: plain(getattr(value, own.name)) for own in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value
