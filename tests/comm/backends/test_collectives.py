"""What every backend promises, on real ranks and the real library."""

import threading
import warnings

import pytest
import torch
import torch.distributed as torch_dist

import rankwise.comm as dist
from rankwise._common.errors import InputError
from rankwise.testing import check_backend


@pytest.mark.parametrize("size", [2, 3])
def test_every_function_dtype_and_reduction_gives_the_right_values(job, backend, size):
    def check():
        check_backend()
        return dist.get_backend(), torch_dist.get_backend(), dist.get_world_group().name()

    assert job(backend, size).run(check) == [(backend, f"rankwise_{backend}", f"rankwise_{backend}")] * size


def test_views_are_read_and_written_where_they_lie(job, backend):
    def exercise():
        rank = dist.get_rank()
        matrix = torch.arange(12.0).view(3, 4) * (rank + 1)
        dist.all_reduce(matrix[:, 1])
        turned = torch.full((2, 3), float(rank)) + torch.arange(3)
        dist.broadcast(turned.t(), 1, async_op=True).wait()
        columns = torch.zeros(2, 3)
        dist.all_gather([columns[:, peer] for peer in range(3)], torch.tensor([rank + 1.0]).expand(2))
        spaced = torch.arange(4.0) * (rank == 0)
        if rank < 2:
            dist.recv(spaced[::2], 0) if rank else dist.send(spaced[1::2], 1)
        return matrix.tolist(), turned.tolist(), columns.tolist(), spaced.tolist()

    matrix, turned, columns, spaced = job(backend, 3).run(exercise)[1]
    assert matrix == [[0, 6, 4, 6], [8, 30, 12, 14], [16, 54, 20, 22]]
    assert turned == columns == [[1, 2, 3], [1, 2, 3]]
    assert spaced == [1, 0, 3, 0]


def test_an_output_may_share_memory_with_the_input(job, backend):
    def exercise():
        rank = dist.get_rank()
        gathered, reduced, exchanged = (torch.arange(6.0) + 10 * rank for _ in range(3))
        dist.all_gather_into_tensor(gathered, gathered[2 * rank : 2 * rank + 2])
        dist.reduce_scatter_tensor(reduced[:2], reduced)
        dist.all_to_all_single(exchanged, exchanged)
        return gathered.tolist(), reduced[:2].tolist(), exchanged.tolist()

    assert job(backend, 3).run(exercise)[2] == ([0, 1, 12, 13, 24, 25], [42, 45], [4, 5, 14, 15, 24, 25])


def test_lists_may_hold_tensors_of_different_lengths(job, backend):
    def exercise():
        rank, lengths = dist.get_rank(), [0, 400_000, 3]
        dist.all_gather(
            gathered := [torch.empty(n) for n in lengths], torch.full((lengths[rank],), rank + 1.0)
        )
        dist.reduce_scatter(
            reduced := torch.empty(lengths[rank]), [torch.arange(n) + 1.0 * rank for n in lengths]
        )
        wanted = torch.arange(lengths[rank]) * 3.0 + 3
        return [part.unique().tolist() for part in gathered], torch.equal(reduced, wanted)

    assert job(backend, 3).run(exercise) == [([[], [2], [3]], True)] * 3


def test_premultiplied_sums_scale_each_input_and_leave_it_alone(job, backend):
    def exercise():
        rank = dist.get_rank()
        dist.all_reduce(whole := torch.tensor([4.0, 8.0]), torch_dist._make_nccl_premul_sum(rank + 0.5))
        data, op = torch.tensor([4.0, 8.0]), torch_dist._make_nccl_premul_sum(torch.tensor([0.25]))
        dist.reduce_scatter_tensor(part := torch.empty(1), data, op)
        return whole.tolist(), part.item(), data.tolist()

    assert job(backend, 2).run(exercise) == [([8, 16], 2, [4, 8]), ([8, 16], 4, [4, 8])]


def test_narrow_and_unusual_dtypes_reduce_without_loss(job, backend):
    def exercise():
        def reduced(values, dtype, op=dist.ReduceOp.SUM):
            dist.all_reduce(data := torch.tensor([values[dist.get_rank()]]).to(dtype), op)
            return data.item()

        return [
            reduced([256, 1, 1], torch.bfloat16),  # rounded at each hop, it would stay 256
            reduced([60000, 60000, 60000], torch.float16, dist.ReduceOp.AVG),  # whose sum overflows
            reduced([100, 100, 100], torch.int8),  # wraps, and does not saturate
            reduced([-3, -2, -2], torch.int32, dist.ReduceOp.AVG),
            reduced([2**31, 1, 1], torch.uint32),
            reduced([1 + 2j, 1, 1j], torch.complex64),
            reduced([1, 2, 3], torch.float8_e4m3fn),
            str(reduced([1, float("nan"), 2], torch.float32, dist.ReduceOp.MAX)),
        ]

    assert job(backend, 3).run(exercise) == [[258, 60000, 44, -2, 2**31 + 2, 2 + 3j, 6, "nan"]] * 3


@pytest.mark.parametrize("size", [2, 3])
def test_every_rank_gets_the_same_bits(job, backend, size):
    def exercise():
        sums = []
        for count in (77, 20_001, 1_300_003):
            parts = [
                torch.randn(count, generator=torch.Generator().manual_seed(seed)) for seed in range(size)
            ]
            dist.all_reduce(data := parts[dist.get_rank()].clone())
            torch.testing.assert_close(data, sum(part.double() for part in parts).float())
            sums.append(int(data.view(torch.int32).sum()))
        return sums

    first, *others = job(backend, size).run(exercise)
    assert others == [first] * (size - 1)


def test_autograd_and_inference_mode_do_not_get_in_the_way(job, backend):
    def exercise():
        weight = torch.nn.Parameter(torch.ones(3))
        loss = (weight * weight).sum()
        dist.all_reduce(weight)
        dist.all_reduce(weight, async_op=True).wait()
        loss.backward()  # refused if the weight counted as changed in place
        with torch.inference_mode():
            dist.all_reduce(made_inside := torch.ones(3), async_op=True).get_future().wait()
        dist.all_reduce(made_inside)
        return weight.tolist(), made_inside.tolist()

    assert job(backend, 2).run(exercise) == [([4, 4, 4], [4, 4, 4])] * 2


def test_futures_complete_unawaited_and_their_callbacks_may_communicate(job, backend):
    def exercise():
        rank, finished = dist.get_rank(), threading.Event()

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0].item()

        twice = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        twice.add_done_callback(lambda _: finished.set())
        assert finished.wait(60)
        received = dist.irecv(torch.zeros(1), 1 - rank).get_future()
        dist.isend(torch.tensor([rank + 5.0]), 1 - rank)  # its handle is dropped
        return twice.value(), received.wait()[0].item()

    assert job(backend, 2).run(exercise) == [(4, 6), (4, 5)]


def test_a_receive_in_flight_does_not_hold_up_collectives(job, backend):
    def exercise():
        rank = dist.get_rank()
        receipt = dist.irecv(late := torch.zeros(1), 1 - rank)
        pending = not receipt.is_completed()
        dist.all_reduce(total := torch.ones(1))
        dist.send(total + rank, 1 - rank)
        receipt.wait()
        return pending, late.item()

    assert job(backend, 2).run(exercise) == [(True, 3), (True, 2)]


def test_a_mistake_is_explained_and_leaves_the_group_usable(job, backend):
    def exercise():
        one, other = torch.ones(4), 1 - dist.get_rank()
        mistakes = {
            "must have 8 elements, but it has 7": lambda: dist.all_gather_into_tensor(torch.ones(7), one),
            "give them one dtype": lambda: dist.reduce_scatter_tensor(torch.ones(2).double(), one),
            "a list of 2 tensors": lambda: dist.all_gather([one], one),
            r"4 rows cannot be split as \[1, 2\]": lambda: dist.all_to_all_single(one, one, [2, 2], [1, 2]),
            "BAND is not defined on torch.float32": lambda: torch_dist.all_reduce(one, dist.ReduceOp.BAND),
            "takes tags from 0 to": lambda: dist.send(one, other, tag=-1),
            "dense tensor with data": lambda: torch_dist.broadcast(one.to("meta"), 0),
        }
        for words, mistake in mistakes.items():
            with pytest.raises(InputError, match=words):
                mistake()
        dist.all_reduce(one)
        return one.tolist()

    assert job(backend, 2).run(exercise) == [[2] * 4] * 2


def test_the_rest_of_torch_distributed_works(job, backend):
    def exercise():
        rank, world = dist.get_rank(), dist.get_world_group()
        with torch_dist.distributed_c10d._coalescing_manager(
            device=torch.device("cpu"), async_ops=True
        ) as batch:
            torch_dist.all_reduce(summed := torch.ones(1))
            torch_dist.all_reduce(whole := torch.ones(1, dtype=torch.int64))
        batch.wait()
        rows = [[torch.zeros(1), torch.zeros(2)] for _ in range(2)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            torch_dist.all_gather_coalesced(rows, [torch.tensor([rank + 0.0]), torch.full((2,), rank + 2.0)])
        world.allreduce(short := torch.tensor([rank]), dist.ReduceOp.MAX).wait()
        torch_dist.scatter_object_list(word := [None], ["a", "b"], src=0)
        return summed.item(), whole.item(), [torch.cat(row).tolist() for row in rows], short.item(), word

    assert job(backend, 2).run(exercise)[1] == (2, 2, [[0, 2, 2], [1, 3, 3]], 1, ["b"])


def test_a_gather_may_fill_one_tensor(job, backend):
    def exercise():
        out = torch.zeros(3, 2)
        dist.get_world_group().gather_single(out, torch.full((2,), dist.get_rank() + 1.0), 1).wait()
        return out.sum(1).tolist()

    assert job(backend, 3).run(exercise) == [[0, 0, 0], [2, 4, 6], [0, 0, 0]]


def test_each_call_is_logged_once_with_its_bytes(job, backend):
    def exercise():
        rank = dist.get_rank()
        dist.configure(enabled=True)
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(torch.ones(2), async_op=True).wait()
        dist.inference_all_reduce(torch.ones(2))
        torch_dist.all_to_all_single(torch.empty(4), torch.ones(4))
        dist.scatter(torch.empty(3), None if rank else [torch.ones(3)] * 2)
        dist.recv(torch.empty(5)) if rank else dist.send(torch.ones(5), 1)
        dist.monitored_barrier()
        summary = dist.log_summary(show_straggler=True, return_dict=True, print_log=False)
        dist.configure(enabled=False)
        dist.reset_log()
        counts = {
            (op, int(size)): row["count"]
            for op, rows in summary["summary"].items()
            for size, row in rows.items()
        }
        return counts, summary["problems"], summary["metadata"]["backend"]

    shared = {
        ("all_reduce", 8): 3,
        ("all_to_all_single", 16): 1,
        ("scatter", 12): 1,
        ("monitored_barrier", 0): 1,
    }
    assert job(backend, 2).run(exercise) == [(shared | {(op, 20): 1}, [], backend) for op in ("send", "recv")]
