"""Finds traces and makes a run of them."""

from collections.abc import Sequence
from pathlib import Path

from rankwise.logging._storage.run import Run


def read_traces(root: Path, files: Sequence[Path], faults: list[str]) -> Run | None:
    """None if none of these files is a trace. `root` is their folder, or the one file that was named."""
    return None


def with_kernels(run: Run, folders: Sequence[Path] = ()) -> Run:
    """A logged run, with the kernels of the steps that it profiled."""
    return run
