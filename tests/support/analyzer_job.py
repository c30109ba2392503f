"""An analysis that asks all it can of a backend: `python -m support.analyzer_job BACKEND FOLDER`."""

import sys
from pathlib import Path

import torch

import rankwise.comm as dist
from rankwise.analyzer import DistributedDataAnalyzer
from support.analyzer import (
    add_up,
    expected_index,
    expected_total,
    metrics,
    outcome,
    start_method,
    tree,
)

# Odd lengths, ties across ranks, and numbers that float32 and float64 would both round.
VALUES = [2**55 + 1 + at * 7 % 5 for at in range(31)]
COUNTS = (len(VALUES), 1)


def fail_on_the_last(batch):
    raise KeyError("the cause")


def analyze(folder, device="cpu"):
    functions = metrics(m=lambda batch: batch.to(device), total=(lambda batch: add_up(batch.to(device)),))
    for count in COUNTS:
        options = {"batch_size": 4, "num_threads": 2, "save_path": Path(folder, str(count))}
        with start_method("fork"):
            DistributedDataAnalyzer(torch.tensor(VALUES[:count]), **options, **functions).run_map_reduce()
        failing = DistributedDataAnalyzer([0], save_path=options["save_path"], **metrics(m=fail_on_the_last))
        assert "KeyError: 'the cause'" in outcome(failing.run_map_reduce)[1]


def check(folder):
    for count in COUNTS:
        values = VALUES[:count]
        expected = expected_index("m", values, distributed=True) | expected_total("total", [sum(values)])
        assert tree(Path(folder, str(count))) == expected


if __name__ == "__main__":
    dist.init_distributed(sys.argv[1])
    assert sys.argv[1] in dist.get_backend()
    analyze(sys.argv[2])
    dist.destroy_process_group()
