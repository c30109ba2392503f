"""The time and memory of `rankwise report` on 1,024 ranks, beside merely reading their files.

python benchmarks/report_scale.py
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.synthetic import Plan, simulate, write_run

LATE, CALLS_PER_STEP = 613, 4


def make(folder: Path, calls: int) -> None:
    plan = Plan(
        data=128, tensor=8, per_host=8, buckets=2, steps=calls // CALLS_PER_STEP, delays={LATE: lambda _: 10}
    )
    write_run(folder, simulate(plan))


def read_seconds(folder: Path) -> float:
    """To have every file's bytes in memory, from the page cache."""
    began = time.perf_counter()
    contents = [path.read_bytes() for path in folder.glob("*/*")]
    seconds = time.perf_counter() - began
    del contents
    return seconds


def report(folder: Path) -> tuple[float, int]:
    """The command's seconds and peak bytes."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "rankwise", "report", folder, "--json"], stdout=subprocess.PIPE
    )
    summary = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    assert summary["stragglers"]["ranks"] == [LATE], summary["stragglers"]["message"]
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def main() -> None:
    times = []
    for calls in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as name, multiprocessing.Pool(1) as elsewhere:
            # A child's peak memory starts at its parent's, so all that is large happens in another process.
            folder = Path(name)
            elsewhere.apply(make, (folder, calls))
            size = sum(path.stat().st_size for path in folder.glob("*/*"))
            reading = min(elsewhere.apply(read_seconds, (folder,)) for _ in range(3))
            seconds, peak = report(folder)
        times.append(seconds)
        print(
            f"1,024 ranks x {calls:>6,} calls, {size / 2**20:4.0f} MB: read in {reading:.2f} s, reported in "
            f"{seconds:.1f} s ({seconds / reading:.0f} times), peak memory {peak / size:.1f} times the files"
        )
    print(f"Ten times the calls took {times[1] / times[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
