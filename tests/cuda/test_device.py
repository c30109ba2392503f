"""Faults that leave a GPU idle or slow get their reason and their line. One card is enough for these."""

import warnings

import pytest
import torch

from rankwise.accelerator import get_accelerator
from rankwise.cli._checkup.device_checks import DEVICE_CHECKS
from support import cuda_jobs, device_jobs, fake_cuda
from support.cuda import FAKE, report
from support.ranks import Ranks

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def rank():
    """One process, with no group, for all the cases."""
    job = Ranks(1, {"DS_ACCELERATOR": "cuda"})
    yield job
    job.close()


def logged(case, folder, least_steps):
    import rankwise.comm

    with warnings.catch_warnings(record=True) as seen:
        rankwise.comm.configure(enabled=True, log_dir=folder / "logs")
        device_jobs.train(case, 1.5, least_steps)
        torch.cuda.synchronize()
        rankwise.comm.configure(enabled=False, log_dir=folder / "next")
    assert (case == "anomaly" or not seen, torch.cuda.get_sync_debug_mode()) == (True, 0)


@pytest.mark.parametrize(
    ("case", "reason", "has_line"),
    [
        ("syncs", "host_sync", True),
        ("grad_norms", "host_sync", True),
        ("empty_cache", "empty_cache", True),
        ("retries", "allocator_retries", True),
        ("copies", "pageable_copy", True),
        ("sleeps", "idle", True),
        ("loader", "no_workers", False),
        ("small", "launch_bound", False),
        ("float32", "float32", False),
        ("neighbour", "shared_device", False),
        pytest.param(
            "throttled", "throttled", False, marks=pytest.mark.skipif(not FAKE, reason="needs root")
        ),
    ],
)
def test_a_planted_fault_gets_its_reason_and_its_line(rank, tmp_path, case, reason, has_line):
    rank.run(logged, case, tmp_path, 70 if case in ("neighbour", "throttled") else 15)
    summary = report(tmp_path / "logs")
    found = {own["reason"] or own["cause"]: own for own in summary["findings"][::-1]}
    assert reason in found
    if has_line:
        assert f"device_jobs.py:{device_jobs.line_of(case)} in" in found[reason]["where"]
    if case in ("syncs", "grad_norms"):
        assert found[reason]["evidence"]["syncs_per_step"] > 100
    assert summary["device"]["idle_share"] is not None
    assert summary["device"]["utilization"] is not None


def test_a_report_waits_for_nothing_and_ruins_no_capture(rank):
    def program():
        tensor = torch.ones(4, device="cuda")
        cuda_jobs.compute(0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tensor.add_(1)
            before = get_accelerator().device_report()
        graph.replay()
        tensor[0].item()
        waits = FAKE and fake_cuda.counter("host_waits")
        after = get_accelerator().device_report()
        return (
            after.syncs - before.syncs,
            waits == (FAKE and fake_cuda.counter("host_waits")),
            after.clock_mhz > 0,
        )

    assert rank.run(program) == [(1, True, True)]


@pytest.mark.parametrize("name", DEVICE_CHECKS)
def test_the_doctor_finds_what_it_plants(job, name):
    def check():
        from rankwise.cli._checkup import device_checks

        if FAKE:  # its matrix products take no time, and it cannot gather objects
            device_checks.from_all = lambda value: [value]
            device_checks.compute = lambda seconds: (
                cuda_jobs.compute(seconds * 1e3) or torch.ones(1, device="cuda")
            )
        return DEVICE_CHECKS[name]()

    assert "found to cost" in job(check, size=1, logged=False)[0][0]
