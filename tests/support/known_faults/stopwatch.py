"""What the programs share: a process group if a launcher started them, and a stopwatch on the loop."""

import atexit
import os
import time

import torch
import torch.distributed as dist

MENDED = os.environ.get("MENDED") == "1"
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(RANK)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)


def wrap(model):
    return torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


def steps(count, warmup=2):
    for step in range(count):
        if step == warmup:
            began = time.perf_counter()
        yield step
    print(f"LOOP {time.perf_counter() - began:.3f}\n", end="", flush=True)  # one write, so that no two mix
