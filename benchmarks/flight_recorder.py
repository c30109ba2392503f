"""`rankwise report` on flight recorder dumps, beside torch's `fr_trace`.

python benchmarks/flight_recorder.py [RANKS [ENTRIES [PATIENCE]]]

`fr_trace` is stopped once it has taken PATIENCE times as long as we did; by default it runs to its end.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.dumps import Dump, write

TENSOR = 8


def make(folder: Path, size: int, entries: int, absent: int) -> None:
    """Three calls in four are in a tensor parallel group. One rank stops before the last two calls."""
    groups = {"default_pg": range(size)}
    groups |= {f"tp{first}": range(first, first + TENSOR) for first in range(0, size, TENSOR)}
    groups |= {f"dp{first}": range(first, size, TENSOR) for first in range(TENSOR)}
    for rank in range(size):
        dump, tp, dp = Dump(rank, groups), f"tp{rank - rank % TENSOR}", f"dp{rank % TENSOR}"
        dump.add()
        for number in range(entries - 3):
            dump.add(group=tp if number % 4 else dp, size=1024 * (1 + number % 4))
        if rank != absent:
            dump.add(
                group=tp, state="scheduled" if rank // TENSOR == absent // TENSOR else "completed"
            ).stuck()
        write(folder, [dump])


def run(*command: object, limit: float = 86_400) -> tuple[float, float, bytes | None]:
    """Seconds, peak megabytes, and the output unless it was stopped."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    timer = threading.Timer(limit, process.kill)
    timer.start()
    output = process.stdout.read()
    timer.cancel()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    assert not status or seconds >= limit, output[-2000:].decode()
    print(f"{command[0]}: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU", end="")
    print(f", {usage.ru_maxrss / 1024:,.0f} MB{', stopped unfinished' if status else ''}", flush=True)
    return seconds, usage.ru_maxrss / 1024, None if status else output


def main(size: int = 1024, entries: int = 2000, patience: int = 10**4) -> None:
    absent = size * 3 // 5
    with tempfile.TemporaryDirectory() as name:
        make(folder := Path(name), size, entries, absent)
        megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
        print(f"{size:,} ranks x {entries:,} entries, {megabytes:,.0f} MB", flush=True)
        ours, _, output = run("rankwise", "report", folder, "--json")
        assert [problem["ranks"] for problem in json.loads(output)["problems"]] == [[absent]]
        theirs, _, output = run("torch.distributed.flight_recorder.fr_trace", folder, limit=patience * ours)
    print(f"rankwise was {'' if output is not None else 'at least '}{theirs / ours:.1f} times as fast.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
