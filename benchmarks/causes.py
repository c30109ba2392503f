"""How often the first finding is right, on seeded synthetic jobs of 2 to 1,024 ranks.

    python benchmarks/causes.py [--scale 1.0] [--seed 0]

Each job is run healthy, and with one cause planted that costs 10% of its time.
"""

import argparse
import itertools
import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from support.planted import CAUSES, healthy_plan, plant
from support.synthetic import simulate

JOBS = {2: 150, 4: 200, 8: 250, 16: 200, 32: 100, 64: 60, 256: 30, 1024: 10}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="run this share of the jobs")
    parser.add_argument("--seed", type=int, default=0, help="the first job's seed")
    parser.add_argument("--verbose", action="store_true", help="describe each job that is judged wrongly")
    options = parser.parse_args()
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    kinds, healthy, false_alarms = itertools.cycle(CAUSES), 0, 0
    for size, jobs in JOBS.items():
        for seed in range(options.seed, options.seed + max(round(jobs * options.scale), 1)):
            alarms = analyse(Job.of(simulate(healthy_plan(seed, size)))).findings
            healthy, false_alarms = healthy + 1, false_alarms + bool(alarms)
            kind, job = next((kind, job) for kind in kinds if (job := plant(kind, seed, size)))
            found = analyse(Job.of(job.logs)).findings
            right = bool(found) and (found[0].cause, found[0].ranks) == (job.cause, job.ranks)
            close = right and abs(found[0].lost_share - job.cost) <= 0.05
            for row in (kind, "all"):
                counts[row].update(jobs=1, right=right, close=bool(close))
            if options.verbose and (alarms or not close):
                print(size, seed, kind, f"{job.cost:.0%}", [own.message for own in (*found, *alarms)])
    print(f"{'planted':>14} {'jobs':>6} {'right cause and ranks':>22} {'and cost within 5 points':>25}")
    for kind in (*CAUSES, "all"):
        print(f"{kind:>14} {counts[kind]['jobs']:>6} {counts[kind]['right']:>22} {counts[kind]['close']:>25}")
    print(f"{false_alarms} of {healthy} healthy jobs have a finding.")


if __name__ == "__main__":
    main()
