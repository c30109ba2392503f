"""Each fault of a device's, planted in a real program: its true cost beside the reported one.

    PYTHONPATH=tests python -m support.fake_cuda python benchmarks/device.py [CASE...]

That runs on a GPU if there is one, and otherwise over the fake driver. The true cost is what the healthy twin
saves by the stopwatch.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import rankwise.comm
from support import device_jobs
from support.cuda import report

CASES = [
    "healthy",
    "loader",
    "collect",
    "syncs",
    "grad_norms",
    "empty_cache",
    "retries",
    "copies",
    "sleeps",
    "neighbour",
    "throttled",
]
WITHOUT_A_TWIN = ["small", "anomaly", "float32"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES + WITHOUT_A_TWIN)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--messages", action="store_true", help="print the findings too")
    options = parser.parse_args()
    healthy_ms = device_jobs.train("healthy", options.seconds)
    print(
        "| Case | Step, ms | Idle | True | Reported | Reason or cause | Line |\n|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            if case == "throttled" and not device_jobs.FAKE:
                continue
            rankwise.comm.configure(enabled=True, log_dir=Path(folder, case))
            step_ms = device_jobs.train(case, options.seconds)
            torch.cuda.synchronize()
            rankwise.comm.configure(enabled=False, log_dir=Path(folder, "unused"))
            summary = report(Path(folder, case))
            found, true = summary["findings"], f"{1 - healthy_ms / step_ms:.0%}" * (case in CASES)
            names = ", ".join(own["reason"] or own["cause"] for own in found)
            cells = case, f"{step_ms:.1f}", f"{summary['device']['idle_share']:.0%}", true
            where = Path(found[0]["where"] or "").name if found else ""
            print(
                "|",
                " | ".join([*cells, f"{summary['recoverable_share']:.0%}", names, where]),
                "|",
                flush=True,
            )
            for own in found * options.messages:
                print("   ", own["message"], own["advice"], own["evidence"])


if __name__ == "__main__":
    main()
