"""What a reader gives: a job, and what there is to say about its files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rankwise.logging._model.job import Job
from rankwise.logging._model.summary import Kernel

MAX_NAMED = 10


@dataclass(frozen=True)
class Run:
    folder: Path
    job: Job
    remarks: list[str]
    """Which run this is."""
    faults: list[str]
    """What could not be read."""
    stuck_after: float
    script: str = ""
    started: int | None = None
    """In nanoseconds since 1970."""
    earlier: tuple["EarlierRun", ...] = ()
    """The runs of the same script and size in its log folder, the newest first."""
    restarts: int = 0
    """How often its launcher or scheduler says that it had restarted the job."""
    kernels: tuple[Kernel, ...] | None = None
    """From a profiler's trace, the costliest first."""


@dataclass(frozen=True, eq=False)
class EarlierRun:
    """It is read only when asked for. Whoever follows a job keeps this object, and so can remember it."""

    name: str
    read: Callable[[], Run]


def capped(notes: list[str]) -> list[str]:
    more = len(notes) - MAX_NAMED
    return notes if more <= 0 else [*notes[:MAX_NAMED], f"The like holds for {more:,} more files or folders."]
