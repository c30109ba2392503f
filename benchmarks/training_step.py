"""How much slower a step of the demo is with logging to files on, from interleaved blocks of steps.

rankwise run --num_gpus 2 --no_local_rank benchmarks/training_step.py ddp|fsdp [seconds]
"""

import sys
import tempfile
import threading
import time

import numpy as np
import torch

import rankwise.comm as dist
from rankwise._demo.text import read_text
from rankwise._demo.train import train

STEPS_PER_BLOCK = 3
ORDER = (False, True, True, False)  # so that a drift favours neither


def slowdown(rounds: np.ndarray) -> float:
    """Of the faster half of the steps, since other programs only ever add time."""
    on, off = (np.sort(rounds[:, np.equal(ORDER, enabled)], axis=None) for enabled in (True, False))
    return on[: len(on) // 2].mean() / off[: len(off) // 2].mean() - 1


def thread_seconds() -> float:
    """Our threads work once a second or so, which short blocks would miss, so they are counted apart."""
    ours = sys._current_frames().keys() - {thread.ident for thread in threading.enumerate()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in ours)


def main(strategy: str, seconds: float) -> None:
    dist.init_distributed(verbose=False)
    training, rounds = train(read_text(None), 10**9, strategy), []

    def block(enabled: bool, steps: int = STEPS_PER_BLOCK) -> np.ndarray:
        dist.configure(enabled=enabled)
        # The first step after a switch pays for the switch, and is left out.
        return np.diff([(next(training), time.perf_counter())[1] for _ in range(steps + 1)])

    with tempfile.TemporaryDirectory() as folder:
        dist.configure(log_dir=folder)
        block(True, 20)
        began, go_on = time.monotonic(), torch.ones(1)
        while go_on:
            rounds.append([block(enabled) for enabled in ORDER])
            dist.broadcast(go_on.fill_(time.monotonic() < began + seconds), 0)
        block(True)
        began, writing = time.monotonic(), thread_seconds()
        block(True, 300)
        writing = (thread_seconds() - writing) / (time.monotonic() - began)
        if dist.get_rank() == 0:
            times, random = np.array(rounds), np.random.default_rng(0)
            low, high = np.quantile(
                [slowdown(random.choice(times, len(times))) for _ in range(999)], [0.025, 0.975]
            )
            print(
                f"{strategy}: a step takes {np.median(times) * 1e3:.1f} ms. Logging adds "
                f"{slowdown(times):+.2%} (95% interval {low:+.2%} to {high:+.2%}, {len(times)} rounds), "
                f"and its threads use {writing:.2%} of a core."
            )
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 120)
