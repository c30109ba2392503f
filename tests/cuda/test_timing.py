"""A record's times. The fake link carries 200 MB in 20 ms, however busy the host is."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from support import cuda_jobs
from support.cuda import calls_of, fake_only, report
from support.cuda_jobs import AHEAD_MS, buffer, compute, get_ahead

FUTURES_BLOCK = torch.__version__.startswith("2.15.")  # there, get_future() makes the stream wait

pytestmark = [pytest.mark.cuda, pytest.mark.live_verdict, fake_only]
BYTES = 2 * 10**8


def timed(job, program, **options):
    def run():
        tensor = buffer(BYTES)
        get_ahead()
        program(tensor)

    return calls_of(job(run, **options)[1], 0, skip=2)


def about(*milliseconds):
    return pytest.approx(milliseconds, abs=0.2)


def without_the_pool():
    """As on a backend whose stream is not one of torch's."""
    return mock.patch("rankwise.accelerator.Accelerator._pooled_streams", return_value=[])


@pytest.mark.parametrize("eager", [False, True])
def test_time_in_the_queue_is_not_latency(job, eager):
    def program(tensor):
        for handle in [dist.all_reduce(tensor, async_op=True) for _ in range(8)]:
            handle.wait()

    calls = timed(job, program, eager=eager)
    assert calls["latency_ms"].tolist() == calls["exposed_ms"].tolist() == about(*[20] * 8)
    # Starts are on the host's clock, whose offset from the device's is refined upwards as events are read.
    assert np.diff(calls["start"]).min() > 0.0198
    assert (calls["start"] - calls["issued"]).min() > 0.02
    assert set(calls["timing"]) == {"device"}


def test_the_summary_gives_the_links_bandwidth(job):
    def program():
        tensor = buffer(BYTES)
        get_ahead()
        for handle in [dist.all_reduce(tensor, async_op=True) for _ in range(8)]:
            handle.wait()

    row = report(job(program)[1])["summary"]["all_reduce"][BYTES]
    assert (row["avg_latency_ms"], row["tput_avg_gbps"], row["untimed"]) == about(20, 80, 0)


def by_handle(tensor):
    return dist.all_reduce(tensor, async_op=True).wait


def by_future(tensor):
    return dist.all_reduce(tensor, async_op=True).get_future().wait


def by_output(tensor):
    output = cuda_jobs.functional_all_reduce(tensor)
    return lambda: functional.wait_tensor(output)


def by_outputs(tensor):
    output = cuda_jobs.functional_all_reduce(tensor)
    return lambda: cuda_jobs.wait_tensors([output])


def on_a_side_stream(tensor):
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(tensor)
    return lambda: torch.cuda.current_stream().wait_stream(side)


def in_a_batch(tensor):
    function, peer = dist.isend if dist.get_rank() else dist.irecv, 1 - dist.get_rank()
    handles = dist.batch_isend_irecv([dist.P2POp(function, tensor, peer)])
    return handles[0].wait


@pytest.mark.parametrize("issue", [by_handle, by_future, by_output, by_outputs, on_a_side_stream, in_a_batch])
def test_exposed_time_is_what_computing_does_not_hide(job, issue):
    if issue is by_outputs and not hasattr(torch.ops._c10d_functional, "wait_tensors"):
        pytest.skip("this torch has no wait_tensors")

    def program(tensor):
        for computing_ms in (0, 5, 50):
            wait = issue(tensor)
            compute(computing_ms)
            wait()

    calls = timed(job, program)
    assert calls["latency_ms"].tolist() == about(20, 20, 20)
    waits_at_once = issue is by_future and FUTURES_BLOCK
    assert calls["exposed_ms"].tolist() == (about(20, 20, 20) if waits_at_once else about(20, 15, 0))


def test_a_host_that_synchronizes_exposes_the_rest_of_a_call(job):
    def program(tensor):
        dist.all_reduce(tensor, async_op=True)
        compute(5)
        torch.cuda.synchronize()

    assert timed(job, program)["exposed_ms"].tolist() == about(15)


def test_a_blocking_call_behind_an_asynchronous_one_is_timed_without_it(job):
    def program(tensor):
        handle = dist.all_reduce(tensor, async_op=True)
        dist.all_reduce(tensor[: BYTES // 10])
        handle.wait()

    calls = timed(job, program)
    assert calls["latency_ms"].tolist() == calls["exposed_ms"].tolist() == about(20, 2)


def test_a_batch_that_is_opened_in_cpp_gets_no_false_time(job):
    if not hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
        pytest.skip("this torch has no batch_p2p_ops")

    def program(tensor):
        by_handle(tensor)()
        functional.wait_tensor(cuda_jobs.functional_exchange(tensor)[0])

    assert timed(job, program)["timing"].tolist() == ["device", "untimed"]


def test_blocking_calls_in_a_batch_share_its_time(job):
    def program(tensor):
        with dist._coalescing_manager(device=tensor.device):
            for half in tensor.view(2, -1):
                dist.broadcast(half, 0)

    assert timed(job, program)["latency_ms"].tolist() == about(20, 20)


def test_two_groups_that_overlap_are_timed_on_their_own_streams(job):
    def program():
        groups, tensor = [dist.new_group([0, 1]) for _ in range(2)], buffer(BYTES)
        for group in groups:
            dist.barrier(group)
        get_ahead()
        parts = tensor, tensor[: BYTES // 10]
        for _ in range(3):
            handles = [dist.all_reduce(t, group=g, async_op=True) for t, g in zip(parts, groups, strict=True)]
            compute(30)
            for handle in handles:
                handle.wait()

    assert calls_of(job(program)[1], 0, skip=4)["latency_ms"].tolist() == about(*[20, 2] * 3)


def test_a_program_that_computes_on_another_stream_is_held_up_there(job):
    def program():
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = buffer(BYTES)
            get_ahead()
            dist.all_reduce(tensor)

    assert calls_of(job(program)[1], 0, skip=2)["exposed_ms"].tolist() == about(20)


def test_where_the_backends_stream_is_unknown_a_hidden_end_is_only_bounded(job):
    def program(tensor):
        with without_the_pool():
            for computing_ms in (5, 50):
                wait = by_handle(tensor)
                compute(computing_ms)
                wait()

    calls = timed(job, program)
    assert calls["timing"].tolist() == ["device", "bounded"]
    assert calls["exposed_ms"].tolist() == about(15, 0)
    assert calls["latency_ms"][0] == pytest.approx(20, abs=0.2)
    assert np.isnan(calls["latency_ms"][1])


def test_a_stream_that_was_taken_for_the_backends_gives_no_false_time(job):
    def program(tensor):
        with torch.cuda.stream(busy := torch.cuda.Stream()):
            compute(AHEAD_MS / 2)
        with mock.patch("rankwise.accelerator.Accelerator._pooled_streams", return_value=[busy]):
            dist.all_reduce(tensor, async_op=True)
        compute(200)

    assert timed(job, program)["timing"].tolist() == ["bounded"]


def test_ddps_buckets_are_timed_and_only_the_last_is_exposed(job):
    """A bucket takes 2.1 ms at 1 Gbps, and the backward pass takes 20 ms to fill the next."""
    logs = job(cuda_jobs.ddp, 1, 3, FAKE_LINK_GBPS=1)[1]
    latency, exposed = (
        np.array([calls_of(logs, rank)[name][-4 * cuda_jobs.LAYERS :] for rank in range(2)])
        .reshape(-1, cuda_jobs.LAYERS)
        .min(axis=0)  # the rank that came last, in the step with the least waiting
        for name in ("latency_ms", "exposed_ms")
    )
    assert latency.tolist() == about(*[2.1] * 8)
    assert exposed.tolist() == about(*[2.1 * FUTURES_BLOCK] * 7, 2.1)


def test_the_ranks_compare_their_logs_from_inside_the_job(job):
    def program():
        import rankwise.comm

        for _ in range(12):
            compute(50 + 50 * dist.get_rank())
            dist.all_reduce(buffer(4))
        return rankwise.comm.log_summary(show_straggler=True, return_dict=True, print_log=False)

    for summary in job(program)[0]:
        assert summary["stragglers"]["ranks"] == [1]
        assert summary["summary"]["all_reduce"][4]["untimed"] == 0
