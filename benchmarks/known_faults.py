"""What the report says can be saved, against what a stopwatch gains when the fault is mended.

Each program of tests/support/known_faults runs beside its mended twin, on two CPU ranks. It needs idle cores.
With `--record`, each program's quickest runs, which are the least disturbed, become the logs that the
tests replay.
"""

import argparse
import dataclasses
import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.frames import of_user
from rankwise.logging._storage.reader import read_run
from support.synthetic import write_run

PROGRAMS = Path(__file__).parents[1] / "tests/support/known_faults"


def run(program, folder, mended):
    """The seconds of the average rank's loop. A run that is in the folder already is only read again."""
    if not (seconds := folder / "loop.txt").exists():
        command = [sys.executable, "-m", "rankwise", "run", "--num_gpus", "2", "--no_local_rank", program]
        variables = {
            "RANKWISE_LOG_DIR": str(folder / "logs"),
            "MENDED": str(int(mended)),
            "OMP_NUM_THREADS": "1",
        }
        done = subprocess.run(
            command, env=os.environ | variables, cwd=PROGRAMS, capture_output=True, text=True, check=True
        )
        loops = map(float, re.findall(r"LOOP (\S+)", done.stdout))
        seconds.write_text(f"{statistics.mean(loops):.3f}")
    return float(seconds.read_text()), analyse(read_run(folder / "logs").job)


def listed(analysis):
    return (
        ", ".join(f"{own.reason or own.cause} {own.lost_share:.0%}" for own in analysis.findings) or "nothing"
    )


def measure(program, folder, repeats):
    has_twin, true, reported, said = "MENDED" in program.read_text(), [], [], []
    for turn in range(repeats):
        seconds, analysis = run(program, folder / f"faulty-{turn}", mended=False)
        reported.append(analysis.recoverable_share)
        said.append(listed(analysis))
        true.append(1 - run(program, folder / f"mended-{turn}", mended=True)[0] / seconds if has_twin else 0)
    spread = f"{min(true):.0%} to {max(true):.0%}"
    with_findings = f"{sum(own != 'nothing' for own in said)} of {repeats}"
    medians = " | ".join(f"{statistics.median(own):.0%}" for own in (true, reported))
    print(f"| `{program.stem}` | {medians} | {spread} | {with_findings} | {said[0]} |", flush=True)


def record(kept):
    """Without the stacks, which only hangs need and which hold the paths of libraries."""
    with tempfile.TemporaryDirectory() as scratch:
        for program, twin in itertools.product(sorted(kept.iterdir()), ("faulty", "mended")):
            runs = sorted(program.glob(f"{twin}-*"), key=lambda own: float((own / "loop.txt").read_text()))
            if not runs:
                continue
            folder = runs[0]
            logs = [
                dataclasses.replace(
                    log, stack=(), threads=(), sampled="", sites=tuple(map(of_user, log.sites))
                )
                for log in read_run(folder / "logs").job.logs
            ]
            target = Path(scratch, program.name, twin)
            write_run(target / "logs", logs)
            shutil.copy(folder / "loop.txt", target)
        shutil.make_archive(str(PROGRAMS / "recorded"), "xztar", scratch)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs to run; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the logs; runs that it holds are not repeated"
    )
    parser.add_argument("--record", action="store_true", help="renew the logs that the tests replay")
    options = parser.parse_args()
    print(
        "| Program | True | Reported | True, from and to | Runs with a finding | The first run's findings |"
    )
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names or sorted({path.stem for path in PROGRAMS.glob("*.py")} - {"stopwatch"}):
            measure(
                PROGRAMS / f"{name}.py", (options.keep or Path(scratch)).absolute() / name, options.repeats
            )
        if options.record:
            record(options.keep or Path(scratch))


if __name__ == "__main__":
    main()
