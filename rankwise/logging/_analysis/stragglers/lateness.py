"""Within one cohort, tells a persistently slow rank from lateness that rotates, and both from noise."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.stragglers.cohorts import Cohort

Values = NDArray[np.float64]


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


def lower_median(values: Values) -> Values:
    """Over ranks. Of two ranks it is the faster, and it holds while no more than half are slow."""
    middle = (len(values) - 1) // 2
    lower: Values = np.partition(values, middle, axis=0)[middle]
    return lower


def _excess(values: Values) -> tuple[Values, Values]:
    """Each rank's excess over the typical rank in each interval: as it is, and with the noise taken out."""
    late = values - lower_median(values)
    return late, late - lower_median(winsorized(late).mean(axis=1))


def suspects(cohort: Cohort, comparisons: int, least_share: float = 0.0) -> Iterator[Suspect]:
    """`comparisons` counts the members of all cohorts. The p-value is corrected for that many tests."""
    late, excess = _excess(cohort.compute)
    # One long stall must not hide a slow rank.
    lengths, excess = winsorized(cohort.lengths), winsorized(excess)
    tail = max(len(lengths) // 10, thresholds.MIN_INTERVALS)
    rough = np.maximum(
        *(excess[:, -n:].sum(axis=1) / max(lengths[-n:].sum(), 1) for n in (len(lengths), tail))
    )
    rows = np.flatnonzero(
        (rough >= thresholds.OCCASIONAL_SHARE) & (excess.sum(axis=1) >= thresholds.MIN_TOTAL_NS)
    )
    if not len(rows):
        return
    log_p_values, typical = _log_p_value(late, rows), float(np.median(lengths))
    late_steps = (late >= max(thresholds.SHORT_RUN_DELAY_NS, thresholds.SHORT_RUN_DELAY_SHARE * typical)).sum(
        axis=1
    )
    for row, log_p_value in zip(rows.tolist(), log_p_values.tolist(), strict=True):
        # A short run cannot reach the p-value. There it is enough to be the only rank that is often late.
        often = late_steps[row] >= max(
            thresholds.MIN_INTERVALS, len(lengths) * thresholds.SHORT_RUN_LATE_STEPS
        )
        alone = late_steps[row] >= thresholds.SHORT_RUN_OVER_PEERS * (late_steps.sum() - late_steps[row])
        significant = log_p_value <= np.log(thresholds.P_VALUE / comparisons)
        recovered = excess[row, len(lengths) // 3 :].mean() < excess[row].mean() * thresholds.RECOVERED_RATIO
        if recovered or not (significant or (often and alone and not cohort.is_pipeline)):
            continue
        onset = _change_point(excess[row])
        share = float(excess[row, onset:].sum() / max(lengths[onset:].sum(), 1))
        size = weighted_median(winsorized(late[row])[onset:])
        peers = winsorized(np.abs(np.delete(late, row, axis=0)))
        noise = thresholds.LARGE_DELAY_OVER_NOISE * float(np.quantile(peers, 0.9))
        stands_out = size >= max(
            thresholds.LARGE_DELAY_NS, thresholds.LARGE_DELAY_SHARE * lengths.mean(), noise
        )
        needed = thresholds.OCCASIONAL_SHARE if stands_out else thresholds.STEADY_SHARE
        # Ranks that compete for cores have small lasting differences, and far greater jitter.
        jitter = (
            0.0 if cohort.is_pipeline else min(peers.mean() / lengths.mean(), thresholds.MAX_JITTER_SHARE)
        )
        if size >= thresholds.MIN_DELAY_NS and share >= max(needed, least_share, jitter):
            gc_share = _excess(cohort.gc)[1][row, onset:].sum() / max(excess[row, onset:].sum(), 1)
            since = int(cohort.edges[row, onset])
            share *= lengths[onset:].sum() / max(cohort.lengths[onset:].sum(), 1)
            yield Suspect(cohort.members[row], min(share, 1.0), since, onset == 0, float(gc_share))


def _upper_quantile(values: Values) -> Values:
    """Along the last axis, the largest value that recurs."""
    times = int(np.clip(values.shape[-1] // 10, min(2, values.shape[-1]), 8))
    return np.partition(values, -times)[..., -times, None]


def winsorized(values: Values) -> Values:
    """The values capped at their upper quantile, so that a few stalls carry little weight."""
    capped: Values = np.minimum(values, _upper_quantile(values))
    return capped


def _log_p_value(late: Values, rows: NDArray[np.intp]) -> Values:
    """Chernoff's bound on the p-value of such a total, if each interval's values were shuffled among ranks.

    It assumes nothing about the noise. Values are clipped to the suspects' own scale, so that other ranks'
    rare long stalls do not drown a small steady delay.
    """
    scale = max(1.0, float(_upper_quantile(late[rows]).max()))
    values = np.clip(late / scale, -1, 1)
    totals = values[rows].sum(axis=1)
    bounds = [np.log(np.exp(t * values).mean(axis=0)).sum() - t * totals for t in np.geomspace(0.05, 30, 14)]
    least: Values = np.min(bounds, axis=0)
    return least


def _change_point(excess: Values) -> int:
    """The interval from which a rank was slow; 0 unless it clearly was not before."""
    onset = int(np.cumsum(excess - excess.mean()).argmin()) + 1
    before, after = excess[:onset], excess[onset:]
    if min(len(before), len(after)) < thresholds.CHANGE_MIN_INTERVALS:
        return 0
    if before.mean() > after.mean() * thresholds.RECOVERED_RATIO:
        return 0
    late_rate = np.mean(after > after.mean())
    return onset if len(before) * late_rate >= thresholds.MIN_INTERVALS else 0


def rotation(cohort: Cohort) -> Rotation | None:
    """Much time is lost to whichever rank happens to be last, and it is not mostly the same one."""
    if cohort.is_pipeline:
        return None
    own = cohort.compute - cohort.compute.mean(axis=1, keepdims=True)  # a steady difference does not rotate
    intervals, last = np.arange(own.shape[1]), cohort.compute.argmax(axis=0)
    behind = np.minimum(cohort.compute.max(axis=0) - lower_median(cohort.compute), np.ptp(own, axis=0))
    others_lost = np.minimum(cohort.compute.max(axis=0) - cohort.compute.mean(axis=0), np.ptp(own, axis=0))
    share = float(winsorized(others_lost).sum() / max(cohort.lengths.sum(), 1))
    turns = np.bincount(last[behind >= thresholds.LARGE_DELAY_NS], minlength=1)
    # Small noise gives every rank turns, so they are also weighed by their length.
    parts = turns, np.bincount(last, winsorized(behind))
    one_rank = any(part.max() > thresholds.IMBALANCE_MAX_TURNS * part.sum() for part in parts)
    rare = turns.sum() < thresholds.IMBALANCE_MIN_STEPS
    size = weighted_median(winsorized(behind))
    if share < thresholds.FINDING_SHARE or size < thresholds.LARGE_DELAY_NS or rare or one_rank:
        return None
    collecting = (cohort.gc[last, intervals] - lower_median(cohort.gc)).sum()
    return Rotation(share, size, float(collecting / behind.sum()))
