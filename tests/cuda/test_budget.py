"""In long runs of small calls only a sample is timed. Counts, totals and verdicts must stay right."""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rankwise.comm
from support.cuda import calls_of, fake_only, own_cards, problems_once, report
from support.cuda_jobs import buffer, compute

pytestmark = pytest.mark.cuda
RUN, LEARNING = 100, 16


def quicker():
    """Fewer samples suffice, and a busy host does not break a run."""
    from rankwise._capture.calls.device import budget

    budget._SAMPLES, budget._HOST_GAP_NS = 256, 20 * 10**6


def steps(count, between=lambda step, index: None, asynchronous=False, nbytes=16):
    tensor = buffer(nbytes)
    for step in range(count):
        compute(30)  # the host gets ahead, as in training
        for index in range(RUN):
            between(step, index)
            if handle := dist.all_reduce(tensor, async_op=asynchronous):
                handle.wait()
        torch.cuda.synchronize()
        time.sleep(0.03)
        rankwise.comm.step()


def estimates(logs, rank=0):
    return calls_of(logs, rank, skip=0)["timing"] == "estimated"


@fake_only
@pytest.mark.live_verdict
@pytest.mark.parametrize("asynchronous", [False, True])
def test_every_call_is_counted_and_the_sample_gives_their_times(job, asynchronous):
    def program():
        quicker()
        steps(30, asynchronous=asynchronous, nbytes=50_000)

    sampled, whole = (job(program, FAKE_LINK_GBPS=2, RANKWISE_TIME_ALL_CALLS=own)[1] for own in "01")
    [row], [exact] = (report(logs)["summary"]["all_reduce"].values() for logs in (sampled, whole))
    assert (row["count"], row["total_bytes"], row["untimed"]) == (6000, 6000 * 50_000, 0)
    assert (exact["count"], exact["estimated"]) == (6000, 0)
    assert row["estimated"] == estimates(sampled).sum() + estimates(sampled, 1).sum() > 4000
    for flags in ([], ["--tables"]):
        command = [sys.executable, "-m", "rankwise", "report", sampled, *flags]
        text = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        assert text.count(f"The times of {row['estimated']:,} small calls are estimates") == 1
    for column in ("latency_ms", "exposed_ms"):
        found, true = (calls_of(logs, 0, skip=RUN * 10)[column].sum() for logs in (sampled, whole))
        assert found == pytest.approx(true, rel=0.15)
    timed = [~estimates(sampled, rank)[-10 * RUN :] for rank in (0, 1)]
    assert timed[0][::RUN].all()
    assert (timed[0] & timed[1]).sum() >= 10 + 10 * RUN // 64 - 2


@pytest.mark.parametrize(
    "options", [{"between": lambda *_: compute(0.8)}, {"nbytes": 2**16 + 1}], ids=["computing", "large"]
)
def test_calls_that_are_large_or_far_apart_on_the_device_are_all_timed(job, options):
    def program():
        quicker()
        steps(8, **options)

    assert not estimates(job(program)[1]).any()


@own_cards(2)
@pytest.mark.live_verdict
@pytest.mark.parametrize("at", [None, 0, 50], ids=["healthy", "before", "inside"])
def test_a_rank_that_is_late_before_or_inside_a_run_is_named(job, at):
    def program():
        quicker()
        steps(80, lambda step, index: (dist.get_rank(), index) == (1, at) and step >= 20 and compute(40))

    logs = job(program)[1]
    assert estimates(logs)[: 20 * RUN].mean() > 0.5
    waited = report(logs)["stragglers"]["by_rank"][0]["waited_ms"]
    assert waited == pytest.approx(0 if at is None else 60 * 40, abs=300)
    assert report(logs)["stragglers"]["ranks"] == ([] if at is None else [1])


def in_the_last_run(job, fault):
    def program():
        quicker()
        steps(LEARNING + 1, lambda *at: at == (LEARNING, 50) and fault())
        time.sleep(200)

    return job(program, wait=False)[1]


def test_a_rank_that_stops_inside_a_run_is_named_with_the_exact_call(job):
    logs = in_the_last_run(job, lambda: dist.get_rank() and time.sleep(200))
    [problem] = problems_once(logs, lambda problems: problems[0]["stacks"])
    assert estimates(logs).any()
    assert (problem["kind"], problem["ranks"]) == ("missing", [1])
    assert f"never reached all_reduce #{LEARNING * RUN + 50} " in problem["message"]


@fake_only
def test_ranks_that_disagree_inside_a_run_are_found(job):
    logs = in_the_last_run(job, lambda: dist.all_reduce(buffer(32 if dist.get_rank() else 16)))
    problem = problems_once(logs, lambda problems: problems[0]["kind"] == "mismatch")[0]
    assert estimates(logs).any()
    assert f"disagree on the size of call #{LEARNING * RUN + 50} " in problem["message"]


@own_cards(2)
def test_a_device_that_stops_inside_a_run_is_a_hang_whose_rank_is_not_guessed(job):
    logs = in_the_last_run(job, lambda: dist.get_rank() and compute(200_000))
    [problem] = problems_once(logs, lambda problems: "only counted" in problems[0]["message"])
    assert problem["ranks"] == [0, 1]
    assert "RANKWISE_TIME_ALL_CALLS=1" in problem["message"]
    assert "suspect a kernel" not in problem["message"]
    assert report(logs, 2.0)["status"] == "hung"


def test_a_call_that_is_refused_inside_a_run_takes_no_number(job):
    def refused(step, index):
        if step >= LEARNING and index % 10 == 5 and dist.get_rank():
            with pytest.raises((RuntimeError, TypeError, ValueError)):
                dist.all_reduce(torch.ones(4, device="cuda"), dist.ReduceOp.BAND)

    def program():
        quicker()
        steps(LEARNING + 1, refused)

    logs = job(program)[1]
    numbers = calls_of(logs, 1, skip=0)["number"]
    assert estimates(logs, 1)[-RUN:].any()
    assert np.array_equal(numbers[numbers >= 0], np.arange((LEARNING + 1) * RUN))
    assert report(logs)["problems"] == []
