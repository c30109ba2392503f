"""`RANKWISE_PROFILE_STEPS` records the device alone, over whole steps. CUPTI needs a real driver."""

import gzip
import json

import pytest
import torch

from support import cuda_jobs
from support.cuda import real_only, report

pytestmark = pytest.mark.cuda


def train():
    model = torch.nn.parallel.DistributedDataParallel(cuda_jobs.Layer(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        model(torch.ones(4, cuda_jobs.WIDTH, device="cuda")).sum().backward()
        optimizer.step()


def train_with_a_stand_in():
    """The operators are profiled in place of the device. Returns what held as it was started and stopped."""
    from rankwise._capture.profiling import _torch

    seen, start, stop = [], _torch.start, _torch.stop
    _torch.start = lambda device: seen.append((device, torch.cuda.current_stream().query())) or start(None)
    _torch.stop = lambda own, metadata: (
        seen.append((metadata["rankwiseSteps"], torch.cuda.current_stream().query())) or stop(own, metadata)
    )
    train()
    return seen


def test_a_profile_begins_and_ends_when_the_device_has_caught_up(job):
    results, logs = job(train_with_a_stand_in, size=1, RANKWISE_PROFILE_STEPS="4-6")
    assert results == [[("cuda", True), ([4, 6], True)]]
    summary = report(logs)
    assert (summary["steps"]["count"], bool(summary["kernels"])) == (10, True)


@real_only
def test_a_profile_holds_the_devices_kernels_and_no_operator(job):
    _, logs = job(train, size=1, RANKWISE_PROFILE_STEPS="4-6")
    trace = json.loads(gzip.decompress(next(logs.glob("run-*/traces/rank0.trace.json.gz")).read_bytes()))
    categories = {event.get("cat") for event in trace["traceEvents"]}
    assert ("kernel" in categories, "cpu_op" in categories, bool(report(logs)["kernels"])) == (
        True,
        False,
        True,
    )
