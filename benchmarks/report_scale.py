"""How `rankwise report` and `show_straggler` grow with the job, on synthetic logs with one rank 30% late.

python benchmarks/report_scale.py [short] [full] [largest] [exchange] [--against CHECKOUT]
"""

import argparse
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rankwise.logging import _comparison
from rankwise.logging._model.memory import READING, MemoryLog
from rankwise.logging._model.profile import Line
from rankwise.logging._model.records import BIN, RankLog
from rankwise.logging._model.settings import DEFAULT_WINDOW
from rankwise.logging._recording.history import MAX_LINES
from rankwise.logging._recording.memory_history import MAX_READINGS
from support.synthetic import Plan, prolonged, simulate, write_run

LATE = 13
STEPS = 3_000
"""Of a long run, with 20 calls in each. That fills the window, and all but a few rows of the history."""


def short_run(ranks: int, steps: int = 50, buckets: int = 2) -> list[RankLog]:
    """A step has two calls in a tensor-parallel group, and its buckets."""
    delays = {LATE: lambda _: 30}
    return simulate(
        Plan(ranks // 8, 8, steps=steps, buckets=buckets, per_host=8, delays=delays, delays_in="input")
    )


def long_run(ranks: int, calls: int) -> Iterator[RankLog]:
    """With that many of each rank's latest calls, and as many lines and readings as a log can hold."""
    lines = tuple(Line("forward", f"/work/model/layers.py:{n} in forward", 1e6) for n in range(MAX_LINES))
    readings = np.zeros(MAX_READINGS, READING)
    readings["step"], readings["ends_step"] = np.linspace(0, STEPS, MAX_READINGS), 1
    readings["host"] = readings["own"] = 2**32 + np.random.default_rng(0).integers(0, 2**25, MAX_READINGS)
    others = np.ones(200, BIN)  # ten more rows of the summary, as calls during start-up would leave
    others["size"], others["bucket"] = np.divmod(np.arange(len(others)), 20)
    for log in prolonged(short_run(ranks, 23, buckets=18), STEPS, calls):
        readings["at"] = np.linspace(log.profile.history["begin"][0], log.taken_at, MAX_READINGS)
        for name in ("optimizer", "other", "gc", "forward_without_core", "blocked", "samples", "updates"):
            log.profile.history[name] += log.profile.history["steps"]
        profile = replace(log.profile, lines=(*log.profile.lines, *lines)[:MAX_LINES])
        bins = np.concatenate([log.bins, others])
        yield replace(log, bins=bins, profile=profile, memory=MemoryLog(readings.copy()))


def write(folder: Path, ranks: int, calls: int | None, version: int) -> None:
    """Where `calls` are fewer than the window, the ring's older slots are a hole in a sparse file."""
    if calls is None:
        write_run(folder, short_run(ranks))
    else:
        write_run(folder, long_run(ranks, calls), DEFAULT_WINDOW, version)


def report(ranks: int, calls: int | None = None, version: int = 3, against: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as name, multiprocessing.Pool(1) as elsewhere:
        # A child's peak memory starts at its parent's, so all that is large happens in another process.
        elsewhere.apply(write, (folder := Path(name), ranks, calls, version))
        seconds, peak = measured(folder, Path(__file__).parents[1])
        state = next(folder.glob("*/rank0.json")).stat().st_size
        print(
            f"{ranks:>6,} ranks, {'full windows' if calls else '200 calls'}, format {version}, states of "
            f"{state / 1e3:.0f} kB: {seconds:.1f} s and {peak / 1e6:,.0f} MB",
            flush=True,
        )
        if against:
            before = measured(folder, against)
            print(
                f"{against} takes {before[0]:.1f} s and {before[1] / 1e6:,.0f} MB: "
                f"{before[0] / seconds:.1f} times the time and {before[1] / peak:.1f} times the memory."
            )


def measured(folder: Path, checkout: Path) -> tuple[float, int]:
    """The command's processor seconds and peak bytes."""
    command = [sys.executable, "-m", "rankwise", "report", folder, "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=checkout)
    summary = json.load(process.stdout)
    assert summary["stragglers"]["ranks"] == [LATE]
    assert not any("damaged" in note for note in summary["metadata"]["notes"])
    usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def exchange(ranks: int) -> None:
    """A rank sends at most 512 calls among this many, so no more are made."""
    payloads = [_comparison._encode(_comparison._reduced(log), log) for log in long_run(ranks, 512)]
    began = time.process_time()
    shared, parts = _comparison._answer(payloads)
    stragglers = pickle.loads(zlib.decompress(shared))["stragglers"]
    print(
        f"{ranks:>6,} ranks: each sends {max(map(len, payloads)) / 1e3:.1f} kB and gets "
        f"{(len(shared) + max(map(len, parts))) / 1e3:.0f} kB, "
        f"after {time.process_time() - began:.1f} s on rank 0. "
        f"Named: {list(stragglers.ranks)}, at {stragglers.lost_share:.0%}.",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["short", "full", "largest", "exchange"])
    parser.add_argument("--against", type=Path, help="another release's checkout, to read the same files")
    options = parser.parse_args()
    for ranks in (1024, 16384) if "short" in options.cases else ():
        report(ranks)
    if "full" in options.cases:
        report(512, DEFAULT_WINDOW)
        report(512, DEFAULT_WINDOW, 2, options.against)
    for version in (3, 2) if "largest" in options.cases else ():
        report(16384, 1000, version)
    for ranks in (4096, 16384) if "exchange" in options.cases else ():
        exchange(ranks)
