"""What the logger has been told to do. `_config` builds these from what users write."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_WINDOW = 50_000
MAX_WINDOW = 10_000_000
STUCK_AFTER_SECONDS = 10.0
"""The default of `--stuck-after`."""


@dataclass(frozen=True)
class Settings:
    enabled: bool = False
    prof_all: bool = True
    prof_ops: frozenset[str] = frozenset()
    verbose: bool = False
    debug: bool = False
    log_dir: Path | None = None
    window: int = DEFAULT_WINDOW
