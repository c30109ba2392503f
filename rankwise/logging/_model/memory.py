"""How much memory a rank used over its run, and how much it could have used. Sizes are in bytes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Reading(NamedTuple):
    at: int
    """On the records' clock."""
    step: int
    """How many steps had ended."""
    ends_step: int
    """1 if it was taken as a step ended. Only such readings can be compared, and only they read a device."""
    host: int
    """The process's resident set."""
    own: int
    """The same without mapped files, which the kernel can drop, and with what has been swapped out."""
    workers: int = 0
    """What its worker processes hold that they do not share with it."""
    device: int = 0
    """What tensors occupy on its device."""
    device_peak: int = 0
    """The most that they have occupied so far, within steps too."""


READING = np.dtype([(name, "<i8") for name in Reading._fields])


@dataclass(frozen=True)
class MemoryLog:
    """A size of 0 was not read."""

    readings: NDArray[Any]
    """Of `READING`, the oldest first. There is at least one, and a long run keeps a few hundred."""
    host_peak: int = 0
    """Of the process and its workers together."""
    host_limit: int = 0
    """The host's memory, or the limit of the control group that has the least left."""
    host_free: int = 0
    """What was last left of that, counting cached files as free."""
    device_total: int = 0
    oom_kills: int = 0
    """How many processes of its control group the kernel had killed for lack of memory."""
    oom_killed_at: int = 0
    """When that count was last seen to rise."""
    oom_counter: str = ""
    """The file that holds the count."""
