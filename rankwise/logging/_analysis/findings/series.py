"""Tells the shapes in a series of step times apart: its level, its jitter, its stops and its slow spells."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._model.profile import Values

_WINDOW = 7
_MAX_SPELLS = 3


@dataclass(frozen=True)
class Series:
    """Ranks by intervals."""

    steady: Values
    """Nanoseconds a step, without the stops."""
    stops: Values
    """Nanoseconds, in the intervals that stand far out from their neighbours."""
    jitter: Values
    """Each rank's standard deviation from step to step, in a form that stops and spells do not raise."""

    @classmethod
    def of(cls, ledger: Ledger, ns: Values) -> "Series":
        per_step = ns / ledger.steps
        beyond = per_step - smooth(per_step)
        jitter = 1.7 * np.median(np.abs(beyond), axis=1)  # the factor gives a normal distribution's deviation
        least = np.maximum(thresholds.DEVIATIONS * jitter, thresholds.PEER_SHARE * ledger.step_ns)
        beyond *= beyond > least[:, None]
        return cls(per_step - beyond, beyond * ledger.steps, jitter)


def smooth(values: Values) -> Values:
    """A running median along the last axis."""
    half = min(_WINDOW // 2, values.shape[-1] - 1)
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(half, half)], "reflect")
    level: Values = np.partition(sliding_window_view(padded, 2 * half + 1, axis=-1), half)[..., half]
    return level


def costliest_run(values: Values) -> slice:
    """The consecutive values with the greatest sum."""
    sums = np.concatenate([[0], np.cumsum(values)])
    end = max(int((sums - np.minimum.accumulate(sums)).argmax()), 1)
    return slice(int(sums[:end].argmin()), end)


def noise_of(values: Values) -> float:
    """The standard deviation from step to step, with frequent stops counted and rare ones left out."""
    return float(np.quantile(np.abs(np.diff(values)), 0.8)) / 1.8


def _may_go_on(spell: Values, rest: Values, jitter: float) -> bool:
    """The last few steps can be quick by chance. That is no sign that a lasting spell has ended."""
    if not 0 < len(rest) < len(spell):
        return False
    return bool(spell.mean() - rest.mean() < thresholds.DEVIATIONS * jitter / np.sqrt(len(rest)))


def spells(excess: Values, least: float, jitter: float, searches: int = 1) -> Iterator[tuple[slice, float]]:
    """The runs of intervals in which an excess is above `least`, each with the level that it stands on.

    That level is zero, except for a spell that has ended and was far worse than what followed it.
    The more series are searched, and the shorter a spell is, the further it must stand out.
    """
    excess = excess.copy()
    for _ in range(_MAX_SPELLS):
        run, base = costliest_run(excess - least / 2), 0.0
        core = costliest_run(excess - max(least, float(smooth(excess).max())) / 2)
        around, after = (
            np.delete(excess, core)[run.start : run.stop - (core.stop - core.start)],
            excess[core.stop : run.stop],
        )
        by_chance = thresholds.DEVIATIONS * jitter / np.sqrt(max(len(around), 1))
        if len(around) < thresholds.MIN_REPEATS or np.median(around) < max(least / 2, by_chance):
            run = core
        elif (
            len(after) >= thresholds.MIN_STEPS
            and excess[core].mean() > 2 * after.mean() + thresholds.DEVIATIONS * jitter
        ):
            run, base = core, max(float(after.mean()), 0)
        if not base and _may_go_on(excess[run], excess[run.stop :], jitter):
            run = slice(run.start, len(excess))
        own = excess[run] - base
        deviations = np.sqrt(thresholds.DEVIATIONS**2 + 2 * np.log(searches * len(excess) / len(own)))
        error = max(own.std(), jitter) / np.sqrt(max(len(own) - 2, 1))
        is_plain = len(own) == len(excess) and own.min() >= thresholds.DEVIATIONS * least  # for a short run
        if len(own) >= thresholds.MIN_REPEATS and (is_plain or own.mean() >= max(least, deviations * error)):
            yield run, base
        excess[run] = base
