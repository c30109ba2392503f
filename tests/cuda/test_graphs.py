"""Calls in captured graphs are logged as they are replayed, and no capture is disturbed."""

import contextlib
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rankwise._common.errors import InputError
from support import cuda_jobs
from support.cuda import calls_of, fake_only, problems_once, report

pytestmark = pytest.mark.cuda


def captured(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph


def test_ranks_that_capture_at_different_times_number_their_calls_alike(job):
    """Rank 1 keeps meeting new shapes, for each of which inductor warms up, records, and then replays."""

    def program():
        from torch._inductor.cudagraph_trees import cudagraphify_impl, reset_cudagraph_trees

        large, small = torch.ones(8, device="cuda"), torch.ones(2, device="cuda")

        def model(inputs):
            tensor = inputs[-1] + 1
            inputs.clear()
            dist.all_reduce(large)
            dist.all_reduce(large, async_op=True).wait()
            return [tensor]

        dist.all_reduce(small)
        options = {"device_index": small.device.index, "is_backward": False, "is_inference": True}
        compiled = cudagraphify_impl(model, [1, small], (), **options)
        for step in range(9):
            size = 1 + step // 3 * dist.get_rank()
            compiled([size, torch.ones(size, device="cuda")])
            dist.all_reduce(small)
        reset_cudagraph_trees()

    logs = job(program)[1]
    assert report(logs)["problems"] == []
    for rank in range(2):
        assert calls_of(logs, rank)["bytes"].tolist() == [32, 32, 8] * 9
    assert calls_of(logs, 0)["timing"].tolist().count("untimed") == 2 * 8


def test_a_replayed_call_keeps_its_label_and_is_not_logged_while_logging_is_off(job):
    def program():
        import rankwise.comm

        tensor = torch.ones(4, device="cuda")
        dist.all_reduce(tensor)
        with rankwise.comm.label("gradients"):
            graph = captured(lambda: dist.all_reduce(tensor))
        for enabled in (True, False, True):
            rankwise.comm.configure(enabled=enabled)
            graph.replay()
        torch.cuda.synchronize()

    assert calls_of(job(program)[1], 0)["name"].tolist() == ["gradients"] * 2


def test_a_rank_that_stops_replaying_is_named(job):
    def program():
        tensor = torch.ones(4, device="cuda")
        dist.all_reduce(tensor)
        graph = captured(lambda: dist.all_reduce(tensor))
        for step in range(6):
            if (step, dist.get_rank()) == (4, 1):
                time.sleep(200)
            graph.replay()
            torch.cuda.synchronize()

    [problem] = problems_once(job(program, wait=False)[1], lambda found: found[0]["stacks"])
    assert (problem["kind"], problem["ranks"]) == ("missing", [1])
    assert "all_reduce #5" in problem["message"]


@fake_only
def test_on_rocm_nothing_is_queried_during_a_capture(job):
    """There, a query on any thread ruins a capture, whatever that thread's capture mode."""

    def program():
        mock.patch("rankwise.accelerator._devices.cuda.built_for", lambda name: name == "hip").start()
        tensor, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        dist.all_reduce(tensor)
        cuda_jobs.compute(1000)
        dist.all_reduce(tensor)  # still pending as the capture begins
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            dist.all_reduce(tensor)
            time.sleep(0.4)
            graph.capture_end()
        # Only the background thread is left to find the second call's end, so it must have gone on.
        logs, deadline = Path(os.environ["RANKWISE_LOG_DIR"]), time.monotonic() + 60
        while time.monotonic() < deadline:
            time.sleep(0.3)
            with contextlib.suppress(InputError):  # no log yet
                if calls_of(logs, 0, skip=0)["timing"].tolist() == ["device"] * 2:
                    return True
        return False

    assert job(program)[0] == [True, True]
