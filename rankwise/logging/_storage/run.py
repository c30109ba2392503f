"""What a reader gives: a job, and what there is to say about its files."""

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
    is_first: bool = True
    """Whether its log folder holds no earlier run."""
    kernels: tuple[Kernel, ...] | None = None
    """From a profiler's trace, the costliest first."""


def capped(notes: list[str]) -> list[str]:
    more = len(notes) - MAX_NAMED
    return notes if more <= 0 else [*notes[:MAX_NAMED], f"The like holds for {more:,} more files or folders."]
