"""How often the report names the rank that was killed, when a launcher then ends the other three.

python benchmarks/first_to_die.py --runs 40
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo  # an optimizer imports it, and the ranks are forked
import torch.distributed as dist

from rankwise._common.addresses import free_port

RANKS = 4


def train(rank, port, logs, has_handler, steps):
    os.environ.update(RANKWISE_LOG_DIR=str(logs), GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    import rankwise.comm  # noqa: F401

    torch.set_num_threads(1)
    if has_handler:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for steps.value in itertools.count():
        model(torch.randn(8, 64)).sum().backward()
        optimizer.step()
        time.sleep(0.03)


def verdict(dice, has_handler):
    from rankwise.logging._analysis.pipeline import analyse
    from rankwise.logging._storage.reader import read_run

    context, port, victim = multiprocessing.get_context("fork"), free_port(), dice.randrange(RANKS)
    with tempfile.TemporaryDirectory() as folder:
        steps = context.RawValue("i")
        ranks = [
            context.Process(target=train, args=(rank, port, Path(folder), has_handler, steps), daemon=True)
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        while steps.value < 3 and all(rank.is_alive() for rank in ranks):
            time.sleep(0.01)
        time.sleep(dice.random())
        ranks[victim].kill()
        ranks[victim].join()
        time.sleep(0.1 * dice.random() ** 2)
        for rank in ranks:
            rank.terminate()
        for rank in ranks:
            rank.join()
        problems = analyse(read_run(folder).job).problems
    named = {rank for problem in problems for rank in problem.ranks}
    if named != {victim}:
        print(f"Rank {victim} was killed:", *(problem.message for problem in problems), flush=True)
    return "an innocent rank" if named - {victim} else "the killed rank" if named else "no rank"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    dice, runs = random.Random(0), parser.parse_args().runs
    for has_handler in (False, True):
        counts = Counter(verdict(dice, has_handler) for _ in range(runs // 2))
        print(f"{'With' if has_handler else 'Without'} a handler of the program's:", dict(counts))
