"""A device that runs out of memory, and a kernel that fails an assertion."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from support import fake_cuda
from support.cuda import FAKE, report

pytestmark = pytest.mark.cuda
MB, GB = 2**20, 2**30


def run_out_of_memory(fault):
    """torch itself holds the process to 1 GB, so no card is filled."""
    torch.cuda.set_per_process_memory_fraction(GB / torch.cuda.get_device_properties().total_memory)
    model, kept = torch.nn.Linear(64, 64).cuda(), []
    optimizer = torch.optim.SGD(model.parameters())
    rows = [2**22 if (fault, step) == ("batch", 20) else 64 for step in range(60)]
    loader = torch.utils.data.DataLoader(rows, None, collate_fn=lambda count: torch.empty(count, 64))
    try:
        for step, batch in enumerate(loader):
            model(torch.empty_like(batch, device="cuda")).sum().backward()
            optimizer.step()
            if fault == "leak":
                kept.append(torch.empty(32 * MB, dtype=torch.uint8, device="cuda"))
            if (fault, step) == ("pieces", 20):  # a small tensor keeps each large segment from being freed
                for _ in range(3):
                    kept.append(torch.empty(256 * MB, dtype=torch.uint8, device="cuda"))
                kept.clear()
                kept += [torch.empty(size * MB, dtype=torch.uint8, device="cuda") for size in [136, 136, 136]]
                torch.empty(300 * MB, dtype=torch.uint8, device="cuda")
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("leak", "grew from step to step, by 32.0 MB"), ("pieces", "fragmented"), ("batch", "[4194304, 64]")],
)
def test_a_full_device_is_explained(job, tmp_path, fault, cause):
    with pytest.raises(AssertionError, match=r"CUDA out of memory|NVML_SUCCESS") as raised:
        job(run_out_of_memory, fault, size=1)
    if fault == "pieces" and "NVML_SUCCESS" in str(raised.value):
        pytest.skip("torch gives no figures where NVML does not list a device's processes")
    summary = report(tmp_path)
    [problem] = summary["problems"]
    assert problem["reason"] == "out_of_memory"
    assert cause in problem["message"]
    assert "in run_out_of_memory" in problem["message"]
    assert ("grew" in problem["message"]) == (fault == "leak")
    assert 0 < summary["memory"]["device_peak_bytes"] <= GB < summary["memory"]["device_total_bytes"]


def count_waits():
    model = torch.nn.Linear(64, 64).cuda()
    optimizer, counts = torch.optim.SGD(model.parameters()), []
    for _ in range(20):
        model(torch.empty(4, 64, device="cuda")).sum().backward()
        optimizer.step()
        counts.append(fake_cuda.counter("host_waits") if FAKE else 0)
        time.sleep(0.03)
    return counts[-1] - counts[1]


def test_reading_memory_never_waits_for_the_device(job):
    [waits], logs = job(count_waits, size=1)
    assert waits == 0
    assert report(logs)["memory"]["device_peak_bytes"] > 0


ASSERTION = """
import ctypes, pathlib, resource, time, torch, torch.distributed as dist, rankwise.comm
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
torch.cuda.set_device(0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
weight = torch.ones(8, device="cuda", requires_grad=True)
while not any(pathlib.Path("logs").glob("*/rank0.json")):
    time.sleep(0.05)
for step in range(40):
    weight.sum().backward()
    dist.all_reduce(weight.grad)
    if step == 30:
        getattr(ctypes.CDLL(None), "fake_fail_assertion", lambda: weight[torch.tensor([9]).cuda()])()
        torch.cuda.synchronize()
    rankwise.comm.step()
"""


@pytest.mark.skipif(FAKE and not hasattr(ctypes.CDLL(None), "fake_fail_assertion"), reason="no way to fail")
def test_a_device_side_assert_is_a_device_error(tmp_path):
    (tmp_path / "job.py").write_text(ASSERTION)
    env = os.environ | {"RANKWISE_LOG_DIR": "logs"}
    ran = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode in (1, -signal.SIGABRT), ran.stderr
    [problem] = report(tmp_path / "logs")["problems"]
    if ran.returncode != 1 and problem["reason"] == "killed":  # NCCL's watchdog was the first to meet it
        assert "crashed with SIGABRT" in problem["message"]
    else:
        assert problem["reason"] == "device_error"
        assert "in step 30" in problem["message"]
        assert "CUDA_LAUNCH_BLOCKING=1" in problem["message"]
