"""By what factor the step times of two runs may differ although nothing changed.

Consecutive steps are correlated, and what slows a few seconds of one run can slow all of the next. So the
standard error over steps is far too small. Each run is cut into a few parts instead, and a whole run is
taken to be as uncertain as one of its parts. Stops are counted apart, since a checkpoint that falls into one
part and not the next is no noise. benchmarks/compare.py counts the false alarms.

Every figure here is the logarithm of a ratio, so that the verdict is the same whichever run comes first.
"""

import math

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.compare.accounts import COMPUTING, PLANNED, Accounts
from rankwise.logging._analysis.ledger.ledger import IN_CALLS
from rankwise.logging._model.profile import Values

PARTS = 5
DEVIATIONS = 2.0
LEAST, LEAST_ON_SHARED_CORES = 0.02, 0.05
"""Two runs differ by this much for reasons that neither shows, such as where the ranks were placed."""
HOST_DRIFT = 0.3
"""By how much the speed of cores that are shared with others may differ from run to run."""

_PHASES_APART = 0.1  # a change in the host's speed moves all phases to within this of each other
_LEAST_OF_STOPS = 0.05
_PACE_CHANGE, _PACE_FIT = 0.3, 0.9


def noise_of(
    before: Accounts, after: Accounts, scale: float, shares_cores: bool
) -> tuple[float, float] | None:
    """The runs' own noise, and how much more of the change the host's speed may explain.

    None if either run has too few steps. `scale` turns a step after into the same work as one before.
    """
    runs, least = (before, after), LEAST_ON_SHARED_CORES if shares_cores else LEAST
    if min(len(run.steps) for run in runs) < thresholds.MIN_STEPS:
        return None
    sign = 1 if after.mean(after.times_ms) * scale > before.mean(before.times_ms) else -1
    noise, host = DEVIATIONS * math.hypot(*(_deviation(run) for run in runs)), 0.0
    old, new = (np.array([run.means(name)[0] for name in COMPUTING]) for run in runs)
    if old.sum() > 0 and new.sum() > 0:
        if shares_cores:
            host = _host_drift(old, new * [scale, scale, 1], sign)  # an optimizer's work has no batch
        # The rest of a step keeps its proportion to computing when the host or a batch makes that slower.
        # So if all of computing's change is put down to chance, little other noise is left.
        computing = max(sign * math.log(new.sum() * scale / old.sum()) - host, 0)
        beside = DEVIATIONS * math.hypot(*(_deviation(run, beside_computing=True) for run in runs))
        noise = min(noise, computing + max(beside, least))
    common = min(run.steps.sum() for run in runs)
    return max(noise, least) + sum(_of_length(run, common) for run in runs), host


def _host_drift(old: Values, new: Values, sign: int) -> float:
    """The change that all phases of computing have in common, as far as a host's speed could cause it."""
    known = (old > 0) & (new > 0)
    changes = sign * np.log(new[known] / old[known]) if known.any() else np.zeros(1)
    return float(np.clip(min(np.median(changes), changes.min() + _PHASES_APART), 0, HOST_DRIFT))


def _of_length(run: Accounts, steps: float) -> float:
    """The longer run may hold a checkpoint, or a slowdown, that the shorter one ended before."""
    ends, elapsed = (np.cumsum([0, *own]) for own in (run.steps, run.steps * run.times_ms))
    return abs(math.log(np.interp(steps, ends, elapsed) / steps / run.mean(run.times_ms)))


def _deviation(run: Accounts, beside_computing: bool = False) -> float:
    """Of the mean step time, as a share of it."""
    computing = np.sum([run.steady[name] for name in COMPUTING], axis=0) if beside_computing else None

    def of(ms: Values) -> float:
        means = _parts(run, ms, 2 * PARTS)
        if computing is not None:
            means *= run.mean(computing) / np.maximum(_parts(run, computing, 2 * PARTS), 1e-9)
        return float(np.std(_without_pace(means).reshape(PARTS, 2).mean(axis=1), ddof=1))

    # Where a long run's intervals hold many steps each, its stops have evened out and cannot all be found.
    return min(math.hypot(of(run.steady_ms), _of_stops(run)), of(run.times_ms)) / run.mean(run.times_ms)


def _parts(run: Accounts, ms: Values, count: int) -> Values:
    """The mean in each of so many parts with equal numbers of steps."""
    ends, elapsed = (np.cumsum([0, *own]) for own in (run.steps, run.steps * ms))
    edges = np.linspace(0, ends[-1], count + 1)
    means: Values = np.diff(np.interp(edges, ends, elapsed)) / np.diff(edges)
    return means


def _without_pace(means: Values) -> Values:
    """Steps that plainly grow, or that change once to a far other level, do so for a reason."""
    at = np.arange(len(means))
    levels = [np.where(at < cut, means[:cut].mean(), means[cut:].mean()) for cut in at[2:-1]]
    fit = min([np.polyval(np.polyfit(at, means, 1), at), *levels], key=lambda own: float(np.var(means - own)))
    is_plain = (
        np.var(means - fit) < (1 - _PACE_FIT) * np.var(means) and np.ptp(fit) > _PACE_CHANGE * fit.min()
    )
    return means - fit if is_plain else means


def _of_stops(run: Accounts) -> float:
    """Stops that are planned or regular vary only in length. Any other might as well not have come."""
    lengths, names = run.periodic_ms * run.steps, list(run.periodic)
    # A stop goes by its largest account. Waiting is that only if no rank had another reason.
    weights = [0.25 if name in IN_CALLS else 1 for name in names]
    kinds = np.argmax(
        [run.periodic[name] * weight for name, weight in zip(names, weights, strict=True)], axis=0
    )
    variance = 0.0
    for kind in np.unique(kinds[lengths > 0]).tolist():
        places = np.flatnonzero((kinds == kind) & (lengths > 0))
        own = lengths[places]
        if names[kind] in PLANNED or _is_regular(np.diff(np.cumsum(run.steps)[places])):
            variance += max(own.var() * len(own) * min(len(own), PARTS), (own.sum() * _LEAST_OF_STOPS) ** 2)
        else:
            variance += np.sum(own**2)
    return math.sqrt(variance) / float(run.steps.sum())


def _is_regular(gaps: Values) -> bool:
    if len(gaps) < thresholds.MIN_REPEATS - 1:
        return False
    return bool(np.median(gaps) > 1 and np.mean(np.abs(gaps - np.median(gaps)) < 0.1 * gaps) > 0.6)
