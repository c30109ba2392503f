"""How `rankwise report` and `show_straggler` grow with the job, on synthetic logs with one rank 30% late.

python benchmarks/report_scale.py [ranks] [calls] [exchange]
"""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rankwise.logging import _comparison
from support.synthetic import Plan, simulate, write_run

LATE = 13


def logs_of(ranks: int, steps: int, buckets: int = 2) -> list:
    """A step has two calls in a tensor-parallel group, and its buckets."""
    delays = {LATE: lambda _: 30}
    return simulate(
        Plan(ranks // 8, 8, steps=steps, buckets=buckets, per_host=8, delays=delays, delays_in="input")
    )


def write(folder: Path, ranks: int, calls: int) -> None:
    write_run(folder, logs_of(ranks, calls // 4))


def report(ranks: int, calls: int) -> tuple[float, int]:
    """Prints and returns the command's processor seconds and peak bytes."""
    with tempfile.TemporaryDirectory() as name, multiprocessing.Pool(1) as elsewhere:
        # A child's peak memory starts at its parent's, so all that is large happens in another process.
        elsewhere.apply(write, (folder := Path(name), ranks, calls))
        command = [sys.executable, "-m", "rankwise", "report", folder, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert json.load(process.stdout)["stragglers"]["ranks"] == [LATE]
        usage, [run] = os.wait4(process.pid, 0)[2], folder.iterdir()
        state, files = (run / "rank0.json").stat().st_size, sum(path.stat().st_size for path in run.iterdir())
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    print(
        f"{ranks:>6,} ranks x {calls:>6,} calls: {seconds:5.1f} s, {peak / 1e6:5.0f} MB of memory, "
        f"{files / 1e6:4.0f} MB of files, a state of {state:,} bytes",
        flush=True,
    )
    return seconds, peak


def exchange(ranks: int) -> None:
    """Each rank has 800 calls, 40 to a step, so that in the largest job only three steps may be sent."""
    payloads = [_comparison._encode(log, log) for log in logs_of(ranks, 20, buckets=38)]
    began = time.process_time()
    shared, parts = _comparison._answer(payloads)
    stragglers = pickle.loads(zlib.decompress(shared))["stragglers"]
    print(
        f"{ranks:>6,} ranks: each sends {max(map(len, payloads)) / 1e3:.1f} kB and gets "
        f"{(len(shared) + max(map(len, parts))) / 1e3:.0f} kB, "
        f"after {time.process_time() - began:.0f} s on rank 0. "
        f"Named: {list(stragglers.ranks)}, at {stragglers.lost_share:.0%}.",
        flush=True,
    )


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["ranks", "calls", "exchange"]
    if "ranks" in wanted:
        _, small, _, large = (report(ranks, 200) for ranks in (16, 1024, 4096, 16384))
        print(
            f"16 times the ranks: {large[0] / small[0]:.1f} times the time, "
            f"{large[1] / small[1]:.1f} times the memory."
        )
    if "calls" in wanted:
        small, large = (report(1024, calls) for calls in (1_000, 10_000))
        print(f"10 times the calls: {large[0] / small[0]:.1f} times the time.")
    for ranks in (4096, 16384) if "exchange" in wanted else ():
        exchange(ranks)
