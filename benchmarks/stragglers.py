"""How often the verdict is right, on seeded synthetic jobs of 2 to 1,024 ranks.

    python benchmarks/stragglers.py [--scale 1.0] [--seed 0]

Each job is run twice: healthy, and with one rank delayed by 10% of the healthy job's step.
"""

import argparse
import dataclasses
import sys
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from support.synthetic import random_plan, simulate

JOBS = {2: 400, 3: 200, 4: 400, 8: 400, 16: 300, 32: 150, 64: 100, 256: 35, 1024: 15}


def trial(seed: int, size: int) -> tuple[bool, bool]:
    """Whether a healthy job had a rank blamed, and whether the late rank, alone, was named."""
    plan = random_plan(seed, size)
    logs = simulate(plan)
    step_ms = (logs[0].calls["end"][-1] - logs[0].calls["end"][0]) / plan.steps / 1e6
    false_alarm = bool(analyse(Job.of(logs)).stragglers.ranks)
    # In later stages the delay would fall into a bubble, and cost nothing.
    first_stage = np.arange(size).reshape(plan.data, plan.pipeline, plan.tensor)[:, 0].ravel()
    late = int(np.random.default_rng(seed).choice(first_stage))
    delayed = dataclasses.replace(plan, delays={late: lambda _step: step_ms / 10})
    return false_alarm, analyse(Job.of(simulate(delayed))).stragglers.ranks == (late,)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="run this share of the jobs")
    parser.add_argument("--seed", type=int, default=0, help="the first job's seed")
    options = parser.parse_args()
    total: Counter[str] = Counter()
    print(f"{'ranks':>6} {'jobs':>6} {'right rank':>11} {'healthy blamed':>15}")
    for size, jobs in JOBS.items():
        results = [trial(options.seed + job, size) for job in range(max(round(jobs * options.scale), 1))]
        blamed, right = np.sum(results, axis=0)
        total.update(jobs=len(results), right=right, blamed=blamed)
        print(f"{size:>6} {len(results):>6} {right:>11} {blamed:>15}", flush=True)
    right, blamed = total["right"] / total["jobs"], total["blamed"] / total["jobs"]
    print(f"{'all':>6} {total['jobs']:>6} {right:>11.2%} {blamed:>15.2%}")


if __name__ == "__main__":
    main()
