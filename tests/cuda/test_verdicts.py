"""The report names the slowed rank and what it truly costs, and explains hangs."""

import time

import pytest
import torch
import torch.distributed as dist

from support import cuda_jobs
from support.cuda import calls_of, fake_only, own_cards, problems_once, report

pytestmark = pytest.mark.cuda


@own_cards(2)
@pytest.mark.parametrize(
    ("strategy", "slowdown", "ranks"),
    [
        (cuda_jobs.ddp, 1, []),
        (cuda_jobs.ddp, 1.2, [1]),
        (cuda_jobs.fsdp, 1.01, []),
        (cuda_jobs.fsdp, 1.1, [1]),
    ],
)
@pytest.mark.live_verdict
def test_a_slow_gpu_is_named_with_its_true_cost(job, strategy, slowdown, ranks):
    def program():
        cuda_jobs.LAYER_MS *= 2  # so that a busy host still stays ahead of its device
        strategy(slowdown)

    summary = report(job(program, FAKE_LINK_GBPS=2)[1])
    assert (summary["stragglers"]["ranks"], summary["problems"]) == (ranks, [])
    assert not any(row["untimed"] for rows in summary["summary"].values() for row in rows.values())
    if ranks:
        assert summary["stragglers"]["lost_share"] == pytest.approx(1 - 1 / slowdown, abs=0.04)


@fake_only
@pytest.mark.live_verdict
def test_where_the_link_sets_the_pace_a_slow_gpu_costs_only_its_delay_to_the_first_bucket(job):
    """A bucket takes 30 ms. The first starts after 100 ms or, slowed, 140: a step takes 380 ms, not 340."""
    stragglers = report(job(cuda_jobs.ddp, 1.4, FAKE_LINK_GBPS=0.07)[1])["stragglers"]
    assert stragglers["lost_share"] == pytest.approx(40 / 380, abs=0.04)


@own_cards(2)
@pytest.mark.live_verdict
def test_a_rank_whose_lateness_computing_hides_is_no_straggler(job):
    def program():
        tensor = cuda_jobs.buffer(4)
        cuda_jobs.get_ahead()
        for _ in range(15):
            cuda_jobs.compute(60 * dist.get_rank())
            handle = dist.all_reduce(tensor, async_op=True)
            cuda_jobs.compute(200 - 60 * dist.get_rank())
            handle.wait()

    assert report(job(program)[1])["stragglers"]["verdict"] == "none"


@own_cards(2)
@pytest.mark.live_verdict
def test_waiting_for_one_rank_is_stated_when_no_finding_explains_it(job):
    """Nothing marks the steps, so each call counts as one, and rank 1 is late in only one of a hundred."""

    def program():
        tensor = cuda_jobs.buffer(16)
        for _ in range(40):
            cuda_jobs.compute(30 + 25 * dist.get_rank())
            for _ in range(100):
                dist.all_reduce(tensor)
            torch.cuda.synchronize()
            time.sleep(0.03)

    message = report(job(program)[1])["stragglers"]["message"]
    assert "rank 1" in message.lower()
    assert not message.startswith("No straggler")


@own_cards(4)
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.live_verdict
def test_the_slow_stage_of_a_pipeline_alone_is_named(job, stage):
    assert report(job(cuda_jobs.pipeline, stage, size=4)[1])["stragglers"]["ranks"] == [stage]


def where(problems):
    return [frame for problem in problems for stack in problem["stacks"] for frame in stack["frames"]]


@own_cards(2)
def test_a_device_that_never_starts_a_call_is_named(job):
    logs = job(cuda_jobs.stuck_gpu, wait=False)[1]
    [problem] = problems_once(logs, lambda problems: "rank 0 waited" in problems[0]["message"])
    assert (problem["kind"], problem["ranks"], problem["op"]) == ("device", [1], "all_reduce")
    assert "issued all_reduce #5" in problem["message"]
    assert "rank 0 waited" in problem["message"]


@pytest.mark.parametrize(
    ("program", "op"), [(cuda_jobs.absent, "all_reduce"), (cuda_jobs.unanswered_send, "send")]
)
def test_an_absent_rank_is_named_with_its_line(job, program, op):
    [problem] = problems_once(job(program, wait=False)[1], where)
    assert (problem["kind"], problem["ranks"], problem["op"]) == ("missing", [1], op)
    assert "time.sleep(200)" in problem["message"]


@own_cards(2)
@pytest.mark.parametrize(("stops", "kind"), [("host", "missing"), ("device", "device")])
def test_calls_queued_behind_the_stuck_one_do_not_turn_the_blame_on_its_rank(job, stops, kind):
    def program():
        tensor, groups = torch.ones(4, device="cuda"), [None, dist.new_group()]
        for step in range(6):
            if (step, dist.get_rank()) == (3, 1):
                time.sleep(200) if stops == "host" else cuda_jobs.compute(200_000)
            for group in groups:
                cuda_jobs.compute(100)
                dist.all_reduce(tensor, group=group)
        torch.cuda.synchronize()

    [problem] = problems_once(job(program, wait=False)[1], where)
    assert (problem["kind"], problem["ranks"]) == (kind, [1])
    assert "all_reduce #3 (16.0 B of float32) in the world group" in problem["message"]


def test_a_call_that_the_watchdog_aborted_has_failed(job):
    ranks, logs = job(cuda_jobs.absent, wait=False, timeout=8, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=1000)
    ranks.processes[0].join(150)
    assert ranks.processes[0].exitcode not in (None, 0)
    assert calls_of(logs, 0)["timing"].tolist() == ["device"] * 4 + ["failed"]
    [problem] = report(logs)["problems"]
    assert (problem["kind"], problem["ranks"]) == ("missing", [1])
    assert "it failed on rank 0" in problem["message"]
    assert "time.sleep(200)" in problem["message"]


@own_cards(2)
def test_a_host_far_ahead_of_a_working_device_is_no_hang(job):
    def program():
        tensor = torch.ones(4, device="cuda")
        for _ in range(60):
            cuda_jobs.compute(100)
            dist.all_reduce(tensor)
        torch.cuda.synchronize()
        time.sleep(200)

    logs, deadline = job(program, wait=False)[1], time.monotonic() + 100
    while not any(logs.glob("*/rank1.json")) or not any(logs.glob("*/rank0.json")):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    while True:
        summary = report(logs, stuck_after=3.0)
        assert summary["problems"] == []
        row = summary["summary"].get("all_reduce", {}).get(16)
        if row and (row["count"], row["untimed"]) == (120, 0):
            break
        assert time.monotonic() < deadline
        time.sleep(0.2)
