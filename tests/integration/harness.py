"""Runs the script that STACK_SCRIPT names, unedited, in each rank: slowed or profiled if the test asks.

Its settings are environment variables because Lightning starts the other rank with this same command line.
"""

import collections
import json
import math
import os
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class Delay:
    """Sleeps after each optimizer step, for as long as the quickest step took, so it shows on any host."""

    def __init__(self):
        self.quickest, self.woke = math.inf, None

    def __call__(self, *_):
        if self.woke is not None:
            self.quickest = min(self.quickest, time.perf_counter() - self.woke)
            time.sleep(self.quickest)
        self.woke = time.perf_counter()


def run(script):
    """Not runpy, which changes sys.argv[0] and so the program that Lightning starts."""
    exec(compile(script.read_text(), script, "exec"), vars(sys.modules["__main__"]))


def main():
    script, rank = Path(os.environ["STACK_SCRIPT"]), os.environ.get("LOCAL_RANK", "0")
    if os.environ.get("STACK_SLOW_RANK") == rank:
        register_optimizer_step_post_hook(Delay())
    if "STACK_PROFILE_DIR" not in os.environ:
        run(script)
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        run(script)
    names = (event.name() for event in profiler.profiler.kineto_results.events())
    counts = collections.Counter(name for name in names if name.startswith("c10d::"))
    Path(os.environ["STACK_PROFILE_DIR"], f"{rank}.json").write_text(json.dumps(counts))


if __name__ == "__main__":
    main()
