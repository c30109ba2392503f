"""What each operation means: who waits for whom, and how its bandwidth is counted (as nccl-tests does)."""

import enum
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


class Pattern(enum.IntEnum):
    """Who must have arrived before a rank can leave the call."""

    ALL = 0
    FROM_ROOT = 1
    TO_ROOT = 2
    PAIR = 3


@dataclass(frozen=True)
class Operation:
    name: str
    pattern: Pattern
    bus_passes: int = 0
    """Bus bandwidth is this many times (n-1)/n of the throughput; 0 makes the two equal."""
    per_rank: bool = False
    """A record's bytes are one rank's part, so the whole array is n times as large."""
    uneven: bool = False
    """Ranks may pass different sizes."""


# Log files store positions in this table, so it may only grow at its end.
OPERATIONS = (
    Operation("all_reduce", Pattern.ALL, bus_passes=2),
    Operation("reduce", Pattern.TO_ROOT),
    Operation("broadcast", Pattern.FROM_ROOT),
    Operation("all_gather", Pattern.ALL, bus_passes=1, per_rank=True, uneven=True),
    Operation("all_gather_into_tensor", Pattern.ALL, bus_passes=1, per_rank=True),
    Operation("reduce_scatter", Pattern.ALL, bus_passes=1),
    Operation("reduce_scatter_tensor", Pattern.ALL, bus_passes=1),
    Operation("all_to_all", Pattern.ALL, bus_passes=1, uneven=True),
    Operation("all_to_all_single", Pattern.ALL, bus_passes=1, uneven=True),
    Operation("gather", Pattern.TO_ROOT, bus_passes=1, per_rank=True),
    Operation("scatter", Pattern.FROM_ROOT, bus_passes=1, per_rank=True),
    Operation("send", Pattern.PAIR, uneven=True),
    Operation("recv", Pattern.PAIR, uneven=True),
    Operation("barrier", Pattern.ALL),
    Operation("monitored_barrier", Pattern.ALL),
)
CODES = {operation.name: code for code, operation in enumerate(OPERATIONS)}
SEND, RECV = CODES["send"], CODES["recv"]
PATTERNS = np.array([operation.pattern for operation in OPERATIONS], np.uint8)

_PASSES = np.array([operation.bus_passes for operation in OPERATIONS])
_PER_RANK = np.array([operation.per_rank for operation in OPERATIONS])


def bandwidths(
    op: NDArray[np.integer],
    nbytes: NDArray[np.integer],
    ranks: NDArray[np.integer],
    latency_ns: NDArray[np.integer],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Throughput and bus bandwidth in gigabits per second, for calls in groups of `ranks` members."""
    throughput = 8.0 * nbytes * np.where(_PER_RANK[op], ranks, 1) / np.maximum(latency_ns, 1)
    passes = _PASSES[op]
    return throughput, throughput * np.where(passes > 0, passes * (ranks - 1) / ranks, 1.0)
