"""How far apart the mean step times of two runs may be although nothing changed.

Consecutive steps are correlated, and what slows a few seconds of one run can slow all of the next. So the
standard error over steps is far too small. Each run is cut into a few parts instead, and a whole run is
taken to be as uncertain as one of its parts. benchmarks/compare.py counts the false alarms.
"""

import math

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.compare.measurement import Measurement

PARTS = 5
DEVIATIONS = 2.0
LEAST_SHARE = 0.02
"""Two runs differ by this much for reasons that neither shows, such as where the ranks were placed."""


def noise_ms(before: Measurement, after: Measurement) -> float | None:
    """None if either run has too few steps to tell."""
    if before.step_ms is None or min(len(before.times_ms), len(after.times_ms)) < thresholds.MIN_STEPS:
        return None
    return max(DEVIATIONS * math.hypot(_deviation(before), _deviation(after)), LEAST_SHARE * before.step_ms)


def _deviation(run: Measurement) -> float:
    parts = np.array_split(np.arange(len(run.steps)), PARTS)
    return float(np.std([np.average(run.times_ms[part], weights=run.steps[part]) for part in parts], ddof=1))
