"""One rank's ledger: every moment of its run in exactly one account, interval by interval."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

WORKING = ("input", "forward", "backward", "optimizer", "evaluation", "other")
NO_CORE = {name: f"{name}_without_core" for name in WORKING}
"""Time in which the thread was ready to run but had no core, by the account from which it was carved."""
ACCOUNTS = ("start_up", "compile", *WORKING, "communication", "checkpoint", "gc", *NO_CORE.values())

IDLE = {name: f"idle_{name}" for name in ("forward", "backward", "optimizer", "other")}
"""The gauges of the time in which the device had no work, by the account in which it fell."""
DEVICE_SHARES = "utilization", "tensor_cores", "float32_units", "throttled", "shared", "others"
"""What the device says of itself, each as a share times the time in `reported`.

`throttled` is the part of the highest clock that is withheld. `shared` is 1 while other processes have the
device open, and `others` is what they use of it.
"""
DEVICE_COUNTS = (
    "syncs",
    "device_frees",
    "allocator_retries",
    "cpu_fallbacks",
    "graph_compiles",
    "graph_compile_ns",
)

GAUGES = (
    "steps",
    "calls",
    "batches",  # from a loader or, in a program that has none, backward passes
    "samples",  # in the batches from a loader
    "elements",  # of those batches' tensors
    "activations",  # elements of the last tensors before each loss
    "sampled",  # the time that the stack samples of `forward` stand for
    "outside",  # the part of that in other code than the model's
    "blocked",  # the time in `forward` and `other` in which the thread neither ran nor waited for a core
    "tracing",  # the time in which anomaly detection saved tracebacks
    "anomaly_checks",  # backward passes under anomaly detection
    "reductions",  # backward passes in which DDP reduced gradients
    "updates",  # steps of any optimizer that followed a backward pass
    "overlapped",  # the time in `backward` in which a call ran beside it
    "loading",  # the time in `input` for loaders that have no workers
    "starting_workers",  # the time in `input` in which a loader started or stopped its workers
    "worker_starts",
    "asked_gc",  # the time in the program's calls of `gc.collect()`
    "watched",  # the time in which it could be told whether the device had work
    "idle",  # the part of that in which it had none, in any account but `communication`
    *IDLE.values(),
    "reported",  # the time that the device's own readings cover
    *DEVICE_SHARES,
    *DEVICE_COUNTS,
)
INTERVAL = np.dtype([("index", "<i8"), ("begin", "<i8"), *((name, "<f4") for name in ACCOUNTS + GAUGES)])
"""One row: a step, or several that have been merged. The accounts, in nanoseconds, add up to its length.

`index` is the number of its first step. A program that has no steps gets numbered slices of time instead.
"""

WAITS = "sync", "copy", "empty_cache"
"""The calls in which the host waits for the device: for a value, for a copy, or while memory is freed."""

_LENGTH_BINS_PER_DOUBLING, _IDLE_BINS_PER_DOUBLING = 2, 4


@dataclass(frozen=True, slots=True)
class Line:
    """The stack samples of one account whose innermost frame in the user's code was `where`.

    On a device, the same samples are listed again under `idle`, if they count in a gauge of `IDLE`, and under
    one of `WAITS`, whether or not the device had work. `asleep` is the part of `idle` in which the model's
    code slept, or waited for something else than the device.
    """

    account: str
    where: str
    ns: float
    stops: int = 0
    """In how many steps it held the rank for long."""
    library: str = ""
    """The innermost function of another library than torch that the line had called; for a wait, the call."""


@dataclass(frozen=True)
class Profile:
    history: NDArray[np.void]
    lines: tuple[Line, ...] = ()
    on_device: bool = False
    """Whether the accounts are in a device's time."""
    health: dict[str, float | str] = field(default_factory=dict)
    """The device's clock, temperature and throttling, as last read."""
    facts: dict[str, float | str] = field(default_factory=dict)
    """Settings and counters that reasons rest on, as last read."""


def sums_of(rows: NDArray[np.void]) -> NDArray[np.float32]:
    """The accounts and the gauges as one matrix. It is a view, if the rows lie next to each other."""
    count = INTERVAL.itemsize // 4
    return np.ascontiguousarray(rows).view(np.float32).reshape(-1, count)[:, count - len(ACCOUNTS + GAUGES) :]


def row_starts(index: NDArray[np.int64], width: int, keep: int) -> NDArray[np.intp]:
    """Which rows begin one of `merged`."""
    recent = (index[-1] + 1 - keep) // 16 * 16 if keep else index[-1] + 1  # rounded, so that ranks agree
    keys = np.where(index < recent, index // width, index + 1)
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))


def merged(rows: NDArray[np.void], width: int, keep: int = 0) -> NDArray[np.void]:
    """The same history with one row for every `width` steps, but for about the last `keep` steps."""
    result = rows.take(firsts := row_starts(rows["index"], width, keep))
    if len(firsts) < len(rows):
        sums_of(result)[:] = np.add.reduceat(sums_of(rows), firsts)
    return result


def lengths_of(rows: NDArray[np.void]) -> Values:
    lengths: Values = sums_of(rows)[:, : len(ACCOUNTS)].sum(axis=1, dtype=float)
    return lengths


def columns_of(rows: NDArray[np.void]) -> dict[str, Values]:
    """The rows' columns, with the part of `forward` that samples place outside the model moved to `other`.

    A step has few samples, so steps of about one length pool theirs.
    """
    columns = dict(zip(ACCOUNTS + GAUGES, sums_of(rows).T.astype(float, order="C"), strict=True))
    if columns["outside"].any():
        length = (columns["forward"] + columns[NO_CORE["forward"]]) / np.maximum(columns["steps"], 1)
        pool = (np.log2(length + 1) * _LENGTH_BINS_PER_DOUBLING).astype(int)
        outside, sampled = (np.bincount(pool, columns[name]) for name in ("outside", "sampled"))
        share = np.minimum(outside / np.maximum(sampled, 1), 1)[pool]
        for source, target in (("forward", "other"), (NO_CORE["forward"], NO_CORE["other"])):
            columns[target] += columns[source] * share
            columns[source] *= 1 - share
    for account, gauge in IDLE.items() if columns["idle"].any() else ():
        whole = columns[account] + columns[NO_CORE[account]]
        idle = _pooled(columns[gauge], whole, columns["steps"])
        columns[gauge] = np.maximum(idle - columns[NO_CORE[account]], 0)  # that part has its own account
    return columns


def _pooled(sampled: Values, whole: Values, steps: Values) -> Values:
    """A sampled part of `whole`, shared out among rows of about one length. No row gets more than it has."""
    pool = (np.log2(whole / np.maximum(steps, 1) + 1) * _IDLE_BINS_PER_DOUBLING).astype(int)
    part = whole * np.minimum(np.bincount(pool, sampled) / np.maximum(np.bincount(pool, whole), 1), 1)[pool]
    room = whole - part
    result: Values = part + room * min(max(sampled.sum() - part.sum(), 0) / max(room.sum(), 1), 1)
    return result
