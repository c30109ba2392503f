"""How long an empty script takes on 2 ranks, and how fast output passes, beside torchrun and deepspeed.

python benchmarks/launcher.py [--runs N]

deepspeed takes part if it is installed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINES = 200_000
SCRIPTS = {
    "empty script": "",
    f"{LINES:,} lines a rank": f"for step in range({LINES}): print(f'step {{step}}: loss 0.123456')",
}
LAUNCHERS = {
    "rankwise": ["run", "--num_gpus", "2"],
    "torchrun": ["--standalone", "--nproc-per-node", "2"],
    "deepspeed": ["--num_gpus", "2"],
}


def seconds(command: list[str | Path]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    found = {name: shutil.which(name, path=os.path.dirname(sys.executable)) for name in LAUNCHERS}
    commands = {name: [path, *LAUNCHERS[name]] for name, path in found.items() if path}

    print("| Job | Launcher | Median, s | Range, s | Ratio to torchrun |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        for job, text in SCRIPTS.items():
            script.write_text(text)
            # The launchers take turns, so that a change in the machine's load meets them all.
            rounds = [
                {name: seconds([*each, script]) for name, each in commands.items()} for _ in range(runs)
            ]
            times = {name: [each[name] for each in rounds] for name in commands}
            for name, own in times.items():
                median = statistics.median(own)
                ratio = median / statistics.median(times["torchrun"])
                print(f"| {job} | {name} | {median:.2f} | {min(own):.2f} to {max(own):.2f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
