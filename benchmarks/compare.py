"""How often `rankwise compare` calls two runs of one program faster or slower, and which changes it sees.

python benchmarks/compare.py [FOLDER ...]

Folders are the logs of real runs of one program. Every pair of them is compared, in place of synthetic runs.
"""

import dataclasses
import itertools
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rankwise.cli._compare import _measured
from rankwise.logging._analysis.compare.comparison import compare
from support.synthetic import random_plan, simulate, write_run

PAIRS = 200


def measured(plan, seed, drift, slowdown=0.0):
    """With `drift`, all ranks' steps wander by that share, and each keeps 90% of the last one's offset."""
    shocks = np.random.default_rng(seed).normal(0, drift * (1 - 0.9**2) ** 0.5, 100 + plan.steps)
    offsets = list(itertools.accumulate(shocks, lambda last, shock: 0.9 * last + shock))[100:]
    step_ms = plan.step_ms * (1 + slowdown)
    delays = dict.fromkeys(range(plan.size), lambda step: step_ms * max(4 * drift + offsets[step], 0))
    with tempfile.TemporaryDirectory() as name:
        logs = simulate(dataclasses.replace(plan, seed=seed, step_ms=step_ms, delays=delays))
        return _measured(str(write_run(Path(name), logs)))


def show(title, pairs):
    found = [compare(before, after) for before, after in pairs]
    noise = statistics.median(own.noise_share for own in found if own.noise_share is not None)
    print(f"{title}: {dict(Counter(own.verdict for own in found))}, median noise {noise:.1%}", flush=True)


def main():
    if folders := sys.argv[1:]:
        return show("Real runs", itertools.combinations(map(_measured, folders), 2))
    plans = [dataclasses.replace(random_plan(seed, 4), marks_steps=True) for seed in range(PAIRS)]
    for drift in (0, 0.05):
        before = [measured(plan, plan.seed, drift) for plan in plans]
        for slowdown in (0, 0.05, 0.2):
            after = (measured(plan, plan.seed + PAIRS, drift, slowdown) for plan in plans)
            show(f"Drift {drift:.0%}, slower by {slowdown:.0%}", zip(before, after, strict=True))
    return None


if __name__ == "__main__":
    main()
