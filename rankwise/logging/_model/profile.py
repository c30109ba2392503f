"""Where one rank's time went over the whole run: by phase of the step, and by line of the user's code."""

from dataclasses import dataclass, field

import numpy as np

from rankwise.logging._model.records import Table

PHASES = ("input", "forward", "backward", "optimizer", "communication", "other")
INPUT, FORWARD, BACKWARD, OPTIMIZER, COMMUNICATION, OTHER = range(len(PHASES))

SUMS = ("steps", "calls", "batches", *PHASES, "gc", "cpu", "sampled", "outside")
INTERVAL = np.dtype([("index", "<i8"), ("begin", "<i8"), *((name, "<f4") for name in SUMS)])
"""One row of the history: a step, or several that have been merged. Times are nanoseconds.

`index` is the number of its first step. A program with no steps gets slices of time, whose `steps` are 0.
The phases add up to its length. `gc` and `cpu` (ready to run, but without a core) are parts of those phases.
Of the `forward` time that was `sampled`, `outside` was in other code than the model's.
"""


@dataclass(frozen=True)
class Line:
    """The stack samples of one phase whose innermost frame in the user's code was `where`."""

    phase: int
    where: str
    ns: float
    stops: int = 0
    """In how many steps it held the rank for long."""


@dataclass(frozen=True)
class Profile:
    history: Table
    width: int = 1
    """How many steps a row of the history holds. It doubles whenever the history is full."""
    lines: tuple[Line, ...] = ()
    on_device: bool = False
    """Whether the phases are in a device's time."""
    health: dict[str, float | str] = field(default_factory=dict)
    """The device's clock, temperature and throttling, as last read."""


def merged(history: Table, width: int) -> Table:
    """The same history with one row for every `width` steps."""
    firsts = np.flatnonzero(np.diff(history["index"] // width, prepend=-1))
    rows: Table = history[firsts]
    for name in SUMS if len(firsts) < len(history) else ():
        rows[name] = np.add.reduceat(history[name], firsts)
    return rows
