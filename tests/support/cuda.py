"""What the CUDA tests need of the machine, and how they read a job's logs."""

import time

import numpy as np
import pytest
import torch

from rankwise._common.errors import InputError
from rankwise.logging import load
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.summary import plain
from rankwise.logging._storage.reader import read_run
from support import fake_cuda

FAKE = fake_cuda.is_loaded()
fake_only = pytest.mark.skipif(not FAKE, reason="needs the fake driver's counters or its known link")
real_only = pytest.mark.skipif(FAKE, reason="needs a real GPU: the fake driver's kernels compute nothing")


def own_cards(ranks):
    """Ranks that share a card take turns on it, which hides the delays that a test plants."""
    enough = FAKE or torch.cuda.device_count() >= ranks
    return pytest.mark.skipif(not enough, reason=f"needs {ranks} GPUs")


def report(logs, stuck_after=10.0):
    run = read_run(logs, stuck_after)
    return plain(summary_of(run, analyse(run.job, stuck_after)))


def calls_of(logs, rank, skip=1):
    """One rank's columns in the order of issue, without the first calls, which start the communicator."""
    columns = load(logs)
    own = np.flatnonzero(columns["rank"] == rank)
    own = own[np.argsort(columns["issued"][own])][skip:]
    return {name: column[own] for name, column in columns.items()}


def problems_once(logs, settled, seconds=90):
    """The problems of a running job as soon as `settled(problems)`, or the last ones seen."""
    deadline, problems = time.monotonic() + seconds, []
    while time.monotonic() < deadline and not (problems and settled(problems)):
        time.sleep(0.2)
        try:
            problems = [own for own in report(logs, 2.0)["problems"] if own["kind"] != "start_up"]
        except InputError:  # no log yet
            continue
    return problems
