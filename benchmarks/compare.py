"""How often `rankwise compare` calls two runs of one program faster or slower, and which changes it sees.

python benchmarks/compare.py                  synthetic runs
python benchmarks/compare.py FOLDER ...       every pair of these real runs of one program
python benchmarks/compare.py --twins FOLDER   the runs that `known_faults.py --keep FOLDER` has made
"""

import argparse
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


def twins(folder):
    """Each faulty run against each mended one, and against the other runs of its own kind."""
    unchanged = []
    print(
        "| Program | Faster | Stopwatch | Largest error, points | Noise: median | Largest |\n"
        + "|---" * 6
        + "|"
    )
    for program in sorted(folder.iterdir()):
        faulty, mended = (
            [
                (_measured(str(run / "logs")), float((run / "loop.txt").read_text()))
                for run in sorted(program.glob(f"{twin}-*"))
            ]
            for twin in ("faulty", "mended")
        )
        unchanged += [
            (one[0], other[0]) for runs in (faulty, mended) for one, other in itertools.combinations(runs, 2)
        ]
        pairs = [
            (compare(old[0], new[0]), new[1] / old[1] - 1) for old, new in itertools.product(faulty, mended)
        ]
        if pairs:
            faster, noise = (
                sum(own.verdict == "faster" for own, _ in pairs),
                [own.noise_share for own, _ in pairs],
            )
            error = max(abs(own.change_share - true) for own, true in pairs)
            true = statistics.median(true for _, true in pairs)
            print(
                f"| `{program.name}` | {faster} of {len(pairs)} | {true:.0%} | {100 * error:.1f} "
                f"| {statistics.median(noise):.0%} | {max(noise):.0%} |"
            )
    if unchanged:
        show("Unchanged", unchanged)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*")
    parser.add_argument("--twins", type=Path)
    parser.add_argument("--pairs", type=int, default=PAIRS, help="of synthetic runs, in each row")
    options = parser.parse_args()
    if options.twins:
        return twins(options.twins)
    if options.folders:
        return show("Real runs", itertools.combinations(map(_measured, options.folders), 2))
    plans = [dataclasses.replace(random_plan(seed, 4), marks_steps=True) for seed in range(options.pairs)]
    for drift in (0, 0.05):
        before = [measured(plan, plan.seed, drift) for plan in plans]
        for slowdown in (0, 0.05, 0.2):
            after = (measured(plan, plan.seed + options.pairs, drift, slowdown) for plan in plans)
            show(f"Drift {drift:.0%}, slower by {slowdown:.0%}", zip(before, after, strict=True))
    return None


if __name__ == "__main__":
    main()
