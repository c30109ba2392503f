"""Tells a rank that is persistently slow from lateness that rotates, and both from noise, within one cohort.

docs/diagnosing.md states these thresholds, and benchmarks/stragglers.py measures how often they are right.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.stragglers.cohorts import MIN_INTERVALS, Cohort

Values = NDArray[np.float64]

STEADY_SHARE = 0.04  # of the time, for a rank that is always a little slow
OCCASIONAL_SHARE = 0.02  # for one whose late steps stand out from the noise
STAGE_SHARE = 0.25  # for a pipeline's stage, whose work may differ from its neighbours' by design
IMBALANCE_SHARE = 0.10
NOTICEABLE_NS = 0.5e6
CONSPICUOUS_NS = 5e6
_MOST_JITTER = 0.08  # however unsteady the others are, this share is always enough
_LEAST_TOTAL_NS = 20e6
_CHANCE = 0.03
"""An upper bound on how often luck alone may single out a rank of a job."""


@dataclass(frozen=True)
class Suspect:
    position: int
    share: float
    """Its time beyond that of its peers, as a share of the time since `since`."""
    since: int
    """On its own clock."""
    from_start: bool
    gc_share: float
    """How much of that excess was garbage collection."""


@dataclass(frozen=True)
class Rotation:
    share: float
    typical_ns: float
    gc_share: float


def weighted_median(values: NDArray[np.floating]) -> float:
    """The size at or above which half of the total lies. Many tiny values do not drag it down."""
    ordered = np.sort(values[values > 0])
    reached = np.cumsum(ordered, dtype=np.float64)
    return float(ordered[np.searchsorted(reached, reached[-1] / 2)]) if len(ordered) else 0.0


def _lower_median(values: Values) -> Values:
    """Over ranks. Of two ranks it is the faster, and it holds while no more than half are slow."""
    middle = (len(values) - 1) // 2
    lower: Values = np.partition(values, middle, axis=0)[middle]
    return lower


def _excess(values: Values) -> tuple[Values, Values]:
    """Each rank's amount beyond the typical rank's in each slice, and that less what noise gives everyone."""
    late = values - _lower_median(values)
    return late, late - _lower_median(late.mean(axis=1))


def suspects(cohort: Cohort, comparisons: int, least_share: float = 0.0) -> Iterator[Suspect]:
    """`comparisons` counts the members of all the job's cohorts: each is a chance to be unlucky."""
    late, excess = _excess(cohort.own)
    lengths = cohort.lengths
    tail = max(len(lengths) // 10, MIN_INTERVALS)
    rough = np.maximum(
        excess.sum(axis=1) / lengths.sum(), excess[:, -tail:].sum(axis=1) / lengths[-tail:].sum()
    )
    rows = np.flatnonzero((rough >= OCCASIONAL_SHARE) & (excess.sum(axis=1) >= _LEAST_TOTAL_NS))
    if not len(rows):
        return
    unlikely = _log_chance(late, rows) <= np.log(_CHANCE / comparisons)
    conspicuous = (late >= max(CONSPICUOUS_NS, 0.15 * float(np.median(lengths)))).sum(axis=1)
    for row, beyond_luck in zip(rows.tolist(), unlikely.tolist(), strict=True):
        # A short run cannot rule out luck, so there it is enough to be often plainly late, and alone in it.
        alone = conspicuous[row] >= max(3, len(lengths) / 5, 5 * (conspicuous.sum() - conspicuous[row]))
        if not (beyond_luck or (alone and not cohort.is_pipeline)):
            continue
        if excess[row, len(lengths) // 3 :].mean() < excess[row].mean() / 4:
            continue  # it was slow at first and is no longer
        onset = _change_point(excess[row])
        share = float(_winsorized(excess[row])[onset:].sum() / lengths[onset:].sum())
        size = weighted_median(_winsorized(late[row])[onset:])
        stands_out = size >= max(CONSPICUOUS_NS, 0.06 * lengths.mean()) and size >= 3 * _noise(late, row)
        # Ranks that compete for cores differ a little, and lastingly, amid far greater jitter.
        jitter = 0.0 if cohort.is_pipeline else np.abs(np.delete(late, row, axis=0)).mean() / lengths.mean()
        needed = max(OCCASIONAL_SHARE if stands_out else STEADY_SHARE, least_share, min(jitter, _MOST_JITTER))
        if size >= NOTICEABLE_NS and share >= needed:
            gc_share = _excess(cohort.gc)[1][row, onset:].sum() / max(excess[row, onset:].sum(), 1)
            since = int(cohort.edges[row, onset])
            yield Suspect(cohort.members[row], min(share, 1.0), since, onset == 0, float(gc_share))


def _upper_quantile(values: Values) -> float:
    """The largest value that is reached again and again. A few stalls are not a habit."""
    times = int(np.clip(len(values) // 10, 2, 8))
    return float(np.partition(values, -times)[-times])


def _winsorized(values: Values) -> Values:
    winsorized: Values = np.minimum(values, _upper_quantile(values))
    return winsorized


def _noise(late: Values, row: int) -> float:
    return float(np.quantile(np.abs(np.delete(late, row, axis=0)), 0.9))


def _log_chance(late: Values, rows: NDArray[np.intp]) -> Values:
    """Chernoff's bound on the chance of such a total, if each slice's values were dealt out at random.

    It assumes nothing about the noise. Values are clipped to the suspects' own scale, so that other ranks'
    rare long stalls do not drown a small steady delay.
    """
    scale = max(1.0, *(_upper_quantile(late[row]) for row in rows))
    values = np.clip(late / scale, -1, 1)
    totals = values[rows].sum(axis=1)
    bounds = [np.log(np.exp(t * values).mean(axis=0)).sum() - t * totals for t in np.geomspace(0.05, 30, 14)]
    least: Values = np.min(bounds, axis=0)
    return least


def _change_point(excess: Values) -> int:
    """The slice from which a rank was slow; 0 unless it clearly was not before."""
    onset = int(np.cumsum(excess - excess.mean()).argmin()) + 1
    before, after = excess[:onset], excess[onset:]
    if min(len(before), len(after)) < 5 or before.mean() > after.mean() / 4:
        return 0
    late_rate = np.mean(after > after.mean())
    return onset if len(before) * late_rate >= 3 else 0


def rotation(cohort: Cohort) -> Rotation | None:
    """Much time is lost to whichever rank happens to be last, and it is not mostly the same one."""
    if cohort.is_pipeline:
        return None
    own = cohort.own - cohort.own.mean(axis=1, keepdims=True)  # a steady difference does not rotate
    slices, last = np.arange(own.shape[1]), cohort.own.argmax(axis=0)
    behind = np.minimum(cohort.own.max(axis=0) - _lower_median(cohort.own), np.ptp(own, axis=0))
    others_lost = np.minimum(cohort.own.max(axis=0) - cohort.own.mean(axis=0), np.ptp(own, axis=0))
    share = float(_winsorized(others_lost).sum() / max(cohort.lengths.sum(), 1))
    turns = np.bincount(last[behind >= CONSPICUOUS_NS], minlength=1)
    # Small noise gives every rank turns, so they are also weighed by their length.
    one_rank = any(part.max() > 0.8 * part.sum() for part in (turns, np.bincount(last, _winsorized(behind))))
    size = weighted_median(_winsorized(behind))
    if share < IMBALANCE_SHARE or size < CONSPICUOUS_NS or turns.sum() < 5 or one_rank:
        return None
    collecting = (cohort.gc[last, slices] - _lower_median(cohort.gc)).sum()
    return Rotation(share, size, float(collecting / behind.sum()))
