"""One result on every backend, whatever the call, dtype, values, strides and group."""

import _thread
import os
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist
from torch.distributed import DistBackendError

import rankwise.comm as dist
from rankwise._common.errors import InputError
from rankwise.comm.backends._process_group import gloo_check
from support import backend_jobs, random_calls
from support.vendor_backends import behaving_like
from support.vendors import needs_sim

SEEDS = range(6000 if os.environ.get("RANKWISE_THOROUGH") else 200)
every_backend = pytest.mark.parametrize("backend", ["gloo", *backend_jobs.BACKENDS])


@every_backend
def test_random_calls_give_what_python_computes(job, backend):
    assert job(backend, 3).run(lambda: random_calls.faults(dist, SEEDS)[:3], timeout=600) == [[]] * 3


def test_random_calls_through_torch_give_the_same_on_our_backends(job, backend):
    def exercise():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return random_calls.faults(torch_dist, [-1 - seed for seed in SEEDS[::2]])[:3]

    assert job(backend, 3).run(exercise, timeout=600) == [[]] * 3


@backend_jobs.thorough
@needs_sim
@pytest.mark.parametrize("backend", ["shm", None])
def test_random_calls_on_a_devices_tensors(ranks, backend):
    def exercise():
        return random_calls.faults(dist, SEEDS[::4])[:3]

    assert ranks(3, backend, DS_ACCELERATOR="sim").run(exercise, timeout=600) == [[]] * 3


@every_backend
def test_the_mean_of_equal_values_is_that_value_at_the_end_of_the_range(job, backend):
    cases = [
        (200, torch.uint8),
        (1_500_000_000, torch.int32),
        (-(2**63), torch.int64),
        (60000, torch.float16),
    ]
    cases += [(torch.finfo(dtype).max, dtype) for dtype in (torch.bfloat16, torch.float32, torch.float64)]

    def exercise():
        found = []
        for value, dtype in cases:
            for reduce in (dist.all_reduce, dist.inference_all_reduce):
                reduce(data := torch.full((300_000,), value, dtype=dtype), dist.ReduceOp.AVG)
                found += data.unique().tolist()
        return found

    assert job(backend, 2).run(exercise) == [[value for value, _ in cases for _ in "ab"]] * 2


def second_calls(x):
    """Each makes a call on `x`, and returns what must be 4 after an all-reduce of ones on two ranks."""
    rank, out = dist.get_rank(), torch.zeros_like(x, memory_format=torch.contiguous_format)

    def reduce():
        dist.reduce(x, 0)
        return x * (1 + rank)

    def gather():
        dist.all_gather(parts := [out, out.clone()], x)
        return parts[0] + parts[1]

    def send():
        dist.recv(out, 0) if rank else dist.send(x, 1)
        return 2 * out if rank else out + 4

    return {
        "all_reduce": lambda: dist.all_reduce(x) or x,
        "asynchronous": lambda: dist.all_reduce(x, async_op=True).wait() and x,
        "a view": lambda: dist.all_reduce(x[:, 0]) or x[:, 0],
        "MAX": lambda: dist.all_reduce(x, dist.ReduceOp.MAX) or 2 * x,
        "inference": lambda: dist.inference_all_reduce(x) or x,
        "coalesced": lambda: dist.all_reduce_coalesced([x, torch.ones(1).to(x.device)]) or x,
        "reduce_scatter": lambda: dist.reduce_scatter(out, [x, x]) or out,
        "reduce": reduce,
        "all_gather": gather,
        "send": send,
    }


def stale_results(device="cpu", only=None):
    wrong = []
    for transposed in (False, True):
        for name in only or second_calls(torch.ones(2, 2)):
            x = torch.ones(2, 2, device=device)
            x = x.t() if transposed else x
            dist.barrier()
            time.sleep(0.01 * (dist.get_rank() == (name == "send")))  # so that the first call still runs
            first = dist.all_reduce(x, async_op=True)
            found = second_calls(x)[name]().flatten().tolist()
            first.wait()
            wrong += [(name, transposed, found)] * (set(found) != {4})
    return wrong


@every_backend
def test_a_second_call_on_a_tensor_follows_the_first(job, backend):
    assert job(backend, 2).run(stale_results) == [[], []]


@needs_sim
def test_a_copy_waits_for_an_earlier_call_on_a_backend_that_keeps_order(ranks):
    def exercise():
        with behaving_like("nccl"):
            return stale_results("sim", ["a view"])

    assert ranks(2, DS_ACCELERATOR="sim").run(exercise) == [[], []]


@every_backend
def test_a_barrier_delivers_the_results_of_calls_that_nobody_waited_for(job, backend):
    def exercise():
        matrix, mean = torch.ones(2, 2), torch.tensor([2.0 * dist.get_rank()])
        dist.all_reduce(matrix[:, 0], async_op=True)
        dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True)
        dist.barrier()
        return matrix.tolist(), mean.item()

    assert job(backend, 2).run(exercise) == [([[2, 1], [2, 1]], 1)] * 2


@every_backend
def test_an_output_may_be_the_input_and_an_expanded_tensor_only_an_input(job, backend):
    def exercise():
        rank = dist.get_rank()
        dist.all_to_all_single(x := torch.arange(4.0) + rank, x)
        dist.broadcast(copy := torch.zeros(3) if rank else torch.ones(1).expand(3), 0)
        with pytest.raises(InputError, match=r"elements share memory.*clone"):
            dist.all_reduce(torch.ones(1).expand(3))
        return x.tolist(), copy.tolist()

    assert job(backend, 2).run(exercise) == [([0, 1, 1, 2], [1, 1, 1]), ([2, 3, 3, 4], [1, 1, 1])]


@every_backend
def test_a_short_message_leaves_the_rest_of_a_strided_buffer_alone(job, backend):
    def exercise():
        buffer = torch.full((8,), -1.0)
        dist.recv(buffer[::2], 0) if dist.get_rank() else dist.send(torch.ones(2), 1)
        return buffer.tolist()

    assert job(backend, 2).run(exercise)[1] == [1, -1, 1, -1, -1, -1, -1, -1]


def disagreements(rank):
    half = [torch.float16, torch.bfloat16][rank]
    ones, parts = torch.ones, [torch.ones(2), torch.ones(2)]
    return [
        lambda g: dist.all_reduce(ones(4 + 4 * rank), group=g),
        lambda g: dist.all_reduce(ones(4, dtype=[torch.float32, torch.int32][rank]), group=g),
        lambda g: dist.all_reduce(ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT][rank], g),
        lambda g: dist.broadcast(ones(4, dtype=half), 0, g),
        lambda g: dist.broadcast(ones(4), rank, g),
        lambda g: dist.all_gather_into_tensor(ones(4, dtype=half), ones(2, dtype=half), g),
        lambda g: dist.reduce(ones(4), 1 - rank, group=g),
        lambda g: dist.reduce_scatter_tensor(ones(2, dtype=half), ones(4, dtype=half), group=g),
        lambda g: dist.scatter(ones(2 + 2 * rank), None if rank else parts, 0, g),
        lambda g: dist.gather(ones(2 - rank), None if rank else parts, 0, g),
        lambda g: dist.all_to_all_single(ones(4 + 4 * rank), ones(4 + 4 * rank), group=g),
        lambda g: dist.all_to_all_single(ones(4, dtype=half), ones(4, dtype=half), group=g),
    ]


@every_backend
def test_ranks_that_disagree_all_get_an_error(expendable, backend):
    def exercise():
        with mock.patch.object(gloo_check, "_WITHDRAWAL_SECONDS", 0):
            for attempt in disagreements(dist.get_rank()):
                with pytest.raises(DistBackendError, match="another size, dtype, root or reduction"):
                    attempt(dist.new_group())

    expendable(backend, 2).run(exercise)


def test_ranks_that_agree_on_gloo_are_not_accused_after_messages_refusals_and_calls_through_torch(job):
    def exercise():
        rank, totals, group = dist.get_rank(), [], dist.new_group()
        for count in range(1, 30):
            if rank < 2 and count > 15:
                dist.recv(torch.ones(1), 0, group) if rank else dist.send(torch.ones(1), 1, group)
            with pytest.raises(InputError):
                dist.all_reduce(torch.ones(count + 1), dist.ReduceOp.BAND, group)
            dist.all_reduce(data := torch.ones(count), group=group)
            api = torch_dist if count > 10 and rank == count % 3 else dist
            api.all_reduce(data := data.repeat(2), group=group)
            totals += data.tolist()
        return set(totals)

    assert job("gloo", 3).run(exercise) == [{9}] * 3


def test_a_message_of_another_dtype_is_an_error_on_shm(expendable):
    def exercise():
        for dtype in (torch.int64, torch.bfloat16):
            dist.recv(torch.ones(2, dtype=dtype), 0) if dist.get_rank() else dist.send(
                torch.ones(2).to(dtype), 1
            )
        if dist.get_rank() == 0:
            dist.send(torch.ones(2).half(), 1)
            return
        with pytest.raises(DistBackendError, match=r"rank 0 sent another dtype than torch\.bfloat16"):
            dist.recv(torch.ones(2).bfloat16(), 0)

    expendable("shm", 2).run(exercise)


def test_polled_receives_leave_few_threads(job, backend):
    def exercise():
        rank, before = dist.get_rank(), _thread._count()
        works = [dist.irecv(torch.zeros(1), 0, tag=tag) for tag in range(50)] if rank else []
        assert not any(work.is_completed() for work in works)
        dist.barrier()
        for work in works or [dist.isend(torch.ones(1), 1, tag=tag) for tag in range(50)]:
            work.wait()
        deadline = time.monotonic() + 30
        while _thread._count() > before + 5 and time.monotonic() < deadline:
            time.sleep(0.01)
        return _thread._count() - before

    assert max(job(backend, 2).run(exercise)) <= 5
