"""Logging changes nothing that the device does."""

import gc
import json
import os
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from support import cuda_jobs, fake_cuda
from support.cuda import FAKE, calls_of, fake_only, own_cards, real_only, report
from support.cuda_jobs import buffer, compute

pytestmark = pytest.mark.cuda
MB = 2**20


def test_a_loader_can_fork_its_workers_after_a_collective(job):
    def program():
        dist.all_reduce(torch.ones(4, device="cuda"))
        torch.cuda.synchronize()
        compute(300)
        handle = dist.all_reduce(torch.ones(4, device="cuda"), async_op=True)

        def collate(_):
            gc.collect()
            return fake_cuda.counter("calls_after_fork") if FAKE else 0

        options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": collate}
        batches = list(torch.utils.data.DataLoader(range(8), **options))
        handle.wait()
        return batches

    assert job(program)[0] == [[0] * 8] * 2


WAYS_TO_WAIT = {
    "blocking": lambda tensor: dist.all_reduce(tensor),
    "handle": lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
    "functional": lambda tensor: functional.wait_tensor(cuda_jobs.functional_all_reduce(tensor)),
    "buffers": lambda tensor: dist._broadcast_coalesced(dist.group.WORLD, [tensor[:9], tensor[9:]], 2**30, 0),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_memory_is_reused_while_the_host_runs_ahead(job, way):
    """In the first round, loading a kernel blocks the host for long enough that its stack is read."""

    def program():
        dist.all_reduce(buffer(4), async_op=True).wait()
        for ahead_ms in (2000, 500):
            compute(ahead_ms)
            for _ in range(10):
                WAYS_TO_WAIT[way](buffer(100 * MB))
        return torch.cuda.max_memory_reserved() // MB

    assert job(program)[0] == job(program, logged=False)[0] == [202 if way == "buffers" else 102] * 2


def test_no_tensor_outlives_its_wait(job):
    def program():
        dist.barrier()
        compute(1000)
        dist.all_reduce(tensor := buffer(4), async_op=True).wait()
        reference = weakref.ref(tensor.untyped_storage())
        del tensor
        return reference()

    assert job(program)[0] == [None, None]


@fake_only
def test_a_call_still_overlaps_computing(job):
    """By the device's clock: 100 ms of all-reduce beside 100 ms of computing."""

    def program():
        tensor, spans = buffer(10**9), []
        for _ in range(5):
            begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            compute(100)
            begin.record()
            handle = dist.all_reduce(tensor, async_op=True)
            compute(100)
            handle.wait()
            end.record()
            end.synchronize()
            spans.append(begin.elapsed_time(end))
        return min(spans)

    assert min(job(program)[0]) == pytest.approx(100, abs=2)


@fake_only
@pytest.mark.parametrize("strategy", [cuda_jobs.ddp, cuda_jobs.fsdp])
def test_no_wait_stream_or_context_is_added(job, strategy):
    def program():
        strategy(1, 2)
        time.sleep(0.2)  # for the background threads to have their turn
        counters = {name: fake_cuda.counter(name) for name in ("host_waits", "streams_made", "contexts")}
        return counters, torch.cuda.Stream().stream_id, fake_cuda.counter("stream_waits")

    for rank, (logged, plain) in enumerate(zip(job(program)[0], job(program, logged=False)[0], strict=True)):
        assert logged[:2] == plain[:2]
        assert logged[0]["contexts"] == 1 << rank
        # A wait for a call that the backend already knows to be complete is left out, in either run.
        assert logged[2] == pytest.approx(plain[2], abs=4)


@fake_only
def test_events_are_reused(job):
    def program():
        tensor = buffer(4)
        for _ in range(20):
            for _ in range(50):
                dist.all_reduce(tensor)
            torch.cuda.synchronize()
            sys.modules["rankwise.comm"].log_summary(print_log=False)
        return fake_cuda.counter("events_made")

    # Ours would be 2,000 if none were reused. The backend makes up to two for each call.
    assert job(program, size=1)[0][0] < job(program, size=1, logged=False)[0][0] + 1000


def test_a_graph_is_captured_as_it_is_without_logging(job):
    def program():
        tensor, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        dist.all_reduce(tensor, async_op=True).wait()
        torch.cuda.synchronize()
        # This call is still pending as the capture begins, so the background thread goes on asking about it.
        compute(600)
        dist.all_reduce(tensor)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(side):
            graph.capture_begin()
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
            sys.modules["rankwise.comm"].log_summary(print_log=False)
            time.sleep(0.3)
            graph.capture_end()
        torch.cuda.synchronize()
        tensor.copy_(torch.ones(4))
        graph.replay()
        total = tensor.cpu().tolist()
        dist.all_reduce(tensor)
        del graph
        return total, FAKE and fake_cuda.counter("captured_records")

    results, logs = job(program)
    assert results == job(program, logged=False)[0]
    assert results[0][0] == [4] * 4
    assert calls_of(logs, 0)["timing"].tolist() == ["device", "untimed", "untimed", "device"]  # one replay


@own_cards(2)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_unedited_job_with_workers_is_logged_and_keeps_its_memory(tmp_path, strategy):
    def run(**env):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launcher, "--nproc-per-node=2", cuda_jobs.__file__, strategy, "1", "3", "1"]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        assert "rankwise:" not in done.stderr
        return [json.loads(line)["reserved"] for line in done.stdout.splitlines() if line.startswith("{")]

    assert run(RANKWISE_LOG_DIR=str(tmp_path)) == run() != []
    assert report(tmp_path)["steps"]["count"] > 0


@real_only
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_losses_are_the_same_with_logging_on(job, strategy):
    def program():
        from rankwise._demo.text import read_text
        from rankwise._demo.train import train

        return list(train(read_text(None), 10, strategy))

    logged, plain = job(program)[0][0], job(program, logged=False)[0][0]
    assert logged == pytest.approx(plain, rel=1e-4)  # some kernels add in an order that varies
    assert logged[-1] < logged[0]


@real_only
def test_the_doctors_checks_pass():
    command = [sys.executable, "-m", "rankwise", "doctor", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=230)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "over nccl" in done.stdout
