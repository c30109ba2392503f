"""The reduce on each backend, and on the simulated device, whose backend refuses tensors on the CPU."""

from pathlib import Path

import pytest
import torch

import rankwise.comm as dist
from rankwise.accelerator import get_accelerator
from rankwise.analyzer import DataAnalyzer
from rankwise.cli._ranks import start_ranks
from rankwise.comm.backends._installed import availability
from support import analyzer_job, vendor_backends
from support.analyzer import metrics, on_device, outcome, rows, start_method

simulated = pytest.mark.skipif(torch.__version__ < (2, 13), reason="the simulated device needs torch 2.13")


def require(backend):
    [found] = [entry for entry in availability() if entry.name == backend]
    if not found.available:
        pytest.skip(found.reason)


def test_over_shared_memory(ranks, tmp_path):
    require("shm")
    ranks(3, "shm").run(analyzer_job.analyze, tmp_path)
    analyzer_job.check(tmp_path)


@pytest.mark.parametrize("backend", ["mpi", "ccl"])
@pytest.mark.slow
def test_over_a_library_of_its_own(tmp_path, monkeypatch, backend):
    require(backend)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    assert start_ranks("support.analyzer_job", [backend, str(tmp_path)], ranks=2, backend=backend) == 0
    analyzer_job.check(tmp_path)


@simulated
@pytest.mark.parametrize("library", ["gloo", "nccl", "xccl", "hccl"])
def test_on_the_simulated_device_with_each_vendors_refusals_and_rounding(ranks, tmp_path, library):
    def analyze():
        with vendor_backends.behaving_like(library):
            analyzer_job.analyze(tmp_path, get_accelerator().current_device_name())

    ranks(2, DS_ACCELERATOR="sim").run(analyze)
    analyzer_job.check(tmp_path)


@simulated
@pytest.mark.slow
def test_workers_that_are_not_forked_take_the_device_of_their_rank(fresh_ranks, tmp_path):
    def analyze():
        analyzer = DataAnalyzer([7], num_threads=2, save_path=tmp_path, **metrics(m=on_device))
        with start_method("spawn"):
            analyzer.run_map_reduce()
            get_accelerator().current_device = lambda: 3  # a worker that follows finds no such device
            return outcome(analyzer.run_map_reduce)

    [(_, message)] = fresh_ranks(1, DS_ACCELERATOR="sim").run(analyze)
    assert rows(tmp_path, "m", "index_to_metric") == [[7]]
    assert "Invalid device index 3" in message


def test_its_collectives_have_a_row_of_their_own_in_the_log(ranks, tmp_path):
    def analyze():
        dist.configure(enabled=True)
        analyzer_job.analyze(tmp_path)
        return list(dist.get_logged_comm_ops())

    assert ranks(2).run(analyze) == [["data_analyzer"]] * 2
