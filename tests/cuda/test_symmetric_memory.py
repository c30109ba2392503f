"""Waits in symmetric memory's kernels are communication, although no process group sees them."""

import time

import pytest
import torch
import torch.distributed as dist

from support import cuda_jobs
from support.cuda import calls_of, own_cards, problems_once, report

pytestmark = [pytest.mark.cuda, own_cards(2)]


def shared(group):
    from torch.distributed import _symmetric_memory

    tensor = _symmetric_memory.empty(1024, device=f"cuda:{torch.cuda.current_device()}")
    return tensor, _symmetric_memory.rendezvous(tensor, group.group_name)


@pytest.mark.live_verdict
def test_a_slow_rank_is_named_under_asynchronous_tensor_parallelism(job):
    def program():
        name, shard = dist.new_group(group_desc="tp").group_name, torch.ones(8, 8, device="cuda")
        for _ in range(20):
            cuda_jobs.compute(50 + 25 * dist.get_rank())
            cuda_jobs.symmetric_ops().fused_all_gather_matmul(shard, [shard], 0, name)
            torch.cuda.synchronize()

    summary = report(job(program)[1])
    assert (summary["stragglers"]["ranks"], summary["problems"]) == ([1], [])
    assert summary["stragglers"]["lost_share"] == pytest.approx(1 / 3, abs=0.06)
    assert summary["summary"]["symm_mem.barrier"][0]["count"] == 2 * 20 * 3
    assert "tp" in [row["label"] for row in summary["groups"]]


def test_a_collective_kernel_is_logged_once_and_again_at_each_replay(job):
    def program():
        (tensor, _), name = shared(dist.group.WORLD), dist.group.WORLD.group_name
        cuda_jobs.symmetric_ops().one_shot_all_reduce(tensor, "sum", name)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            cuda_jobs.symmetric_ops().two_shot_all_reduce_(tensor, "sum", name)
        graph.replay()
        torch.cuda.synchronize()

    calls = calls_of(job(program)[1], 0, skip=0)
    assert list(zip(calls["name"], calls["bytes"], calls["timing"], strict=True))[-2:] == [
        ("symm_mem.one_shot_all_reduce", 4096, "device"),
        ("symm_mem.two_shot_all_reduce_", 4096, "untimed"),
    ]


def test_a_rank_that_never_reaches_a_barrier_is_named(job):
    def program():
        _, handle = kept = shared(dist.group.WORLD)
        for step in range(4):
            if (step, dist.get_rank()) == (3, 1):
                time.sleep(200)
            handle.barrier(channel=1)
            torch.cuda.synchronize()
        return len(kept)

    [problem] = problems_once(job(program, wait=False)[1], lambda found: found[0]["stacks"])
    assert (problem["kind"], problem["ranks"], problem["op"]) == ("missing", [1], "barrier")
