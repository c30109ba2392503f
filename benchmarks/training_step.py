"""How much slower a step of the demo is with logging to files on, from interleaved blocks of steps.

rankwise run --num_gpus 2 --no_local_rank benchmarks/training_step.py ddp|fsdp [seconds]
"""

import statistics
import sys
import tempfile
import time

import torch

import rankwise.comm as dist
from rankwise._demo.text import read_text
from rankwise._demo.train import train

STEPS_PER_BLOCK = 2
ORDER = (False, True, True, False)  # so that a drift favours neither


def main(strategy: str, seconds: float) -> None:
    dist.init_distributed(verbose=False)
    training, ratios, plain = train(read_text(None), 10**9, strategy), [], []

    def block(enabled: bool, steps: int = STEPS_PER_BLOCK) -> float:
        dist.configure(enabled=enabled)
        next(training)  # the step after a switch pays for the switch
        began = time.perf_counter()
        for _ in range(steps):
            next(training)
        return (time.perf_counter() - began) / steps

    with tempfile.TemporaryDirectory() as folder:
        dist.configure(log_dir=folder)
        block(True, 20)
        deadline, go_on = time.monotonic() + seconds, torch.ones(1)
        while go_on:
            off, on, on_again, off_again = map(block, ORDER)
            ratios.append((on + on_again) / (off + off_again) - 1)
            plain.append(off)
            dist.broadcast(go_on.fill_(time.monotonic() < deadline), 0)
        if dist.get_rank() == 0:
            low, median, high = statistics.quantiles(ratios, n=4)
            error = 1.57 * (high - low) / len(ratios) ** 0.5  # a 95% interval for the median
            print(
                f"{strategy}: a step takes {statistics.median(plain) * 1e3:.1f} ms; logging adds "
                f"{median:+.2%} ± {error:.2%} "
                f"(median of {len(ratios)} rounds; quartiles {low:+.1%} and {high:+.1%})"
            )
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 120)
