"""`rankwise report` on the traces of 8 ranks, beside HolisticTraceAnalysis's loading and temporal breakdown.

python benchmarks/traces.py [--peer PYTHON] [--seed TRACE] [--megabytes 100]

PYTHON is that of an environment with HolisticTraceAnalysis. Each rank's trace is the seed's steps, repeated.
"""

import argparse
import contextlib
import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.traces import Tracer

RANKS = 8
PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
table = TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)
print(len(table), table["idle_time_pctg"].mean() / 100)
"""


def generated() -> dict:
    """A step of 1,200 kernels, with the arguments and the arrows that torch adds."""
    document = (
        Tracer(0, RANKS)
        .train(1, layers=600, host=30, device=25, after=lambda own: own.collective(5000))
        .document()
    )
    for number, event in enumerate(document["traceEvents"][:-1]):
        event["args"] |= {"External id": number, "Record function id": 0, "Ev Idx": number}
        if event["cat"] == "kernel":
            event["args"] |= {
                "device": 0,
                "registers per thread": 168,
                "grid": [2, 66, 1],
                "block": [384, 1, 1],
            }
        if link := event["args"].get("correlation"):
            arrow = {
                "ph": "f" if event["cat"] == "kernel" else "s",
                "id": link,
                "cat": "ac2g",
                "name": "ac2g",
            }
            document["traceEvents"].append(arrow | {key: event[key] for key in ("pid", "tid", "ts")})
    return document


def make(folder: Path, seed: dict, size: int) -> None:
    events = [own for own in seed.pop("traceEvents") if own["ph"] != "M" and own.get("cat") != "Trace"]
    period = max(own["ts"] + own.get("dur", 0) for own in events) - min(own["ts"] for own in events)
    steps = len({own["name"] for own in events if own["name"].startswith("ProfilerStep#")})
    parts, length, turn = [], 0, 0
    while length < size:
        for event in events:
            own, args = event | {"ts": round(event["ts"] + turn * period, 3)}, event.get("args", {})
            if ids := {
                key: args[key] + turn * 10**6 for key in ("correlation", "External id") if key in args
            }:
                own["args"] = args | ids
            if own["name"].startswith("ProfilerStep#"):
                own["name"] = f"ProfilerStep#{int(own['name'].partition('#')[2]) + turn * steps}"
            parts.append(json.dumps(own))
            length += len(parts[-1]) + 2
        turn += 1
    body = ",\n".join(parts)
    for rank in range(RANKS):
        header = seed | {"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": RANKS}}
        (folder / f"rank{rank}.pt.trace.json").write_text(
            f'{json.dumps(header)[:-1]},\n"traceEvents": [\n{body}]}}'
        )


def run(*command: object) -> tuple[float, float, bytes]:
    """Seconds, the peak megabytes of all its processes together, and the output."""
    with tempfile.TemporaryFile() as output:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(own.memory_full_info().pss for own in family))
            time.sleep(0.1)
        seconds = time.perf_counter() - began
        if process.returncode:
            sys.exit(f"{command[0]} ended with {process.returncode}")
        output.seek(0)
        return seconds, peak / 2**20, output.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--seed", type=Path)
    parser.add_argument("--megabytes", type=float, default=100)
    options = parser.parse_args()
    data = options.seed and options.seed.read_bytes()
    seed = (
        json.loads(gzip.decompress(data) if options.seed.suffix == ".gz" else data) if data else generated()
    )
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder), seed, int(options.megabytes * 1e6))
        *ours, output = run(sys.executable, "-m", "rankwise", "report", folder, "--json")
        summary = json.loads(output)
        assert len(summary["stragglers"]["by_rank"]) == RANKS
        *theirs, output = run(options.peer, "-c", PEER, folder)
        ranks, idle = map(float, output.split()[-2:])
        assert ranks == RANKS
    print("| Reader | Wall time, s | Peak memory, MB | Idle |\n|---|---|---|---|")
    print(f"| `rankwise report` | {ours[0]:.1f} | {ours[1]:,.0f} | {summary['device']['idle_share']:.1%} |")
    print(f"| HolisticTraceAnalysis | {theirs[0]:.1f} | {theirs[1]:,.0f} | {idle:.1%} |")
    print(f"| Ratio | {theirs[0] / ours[0]:.1f} | {theirs[1] / ours[1]:.1f} | |")


if __name__ == "__main__":
    main()
