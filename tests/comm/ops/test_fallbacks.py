"""One result on every vendor: real gloo on the CPU, and fakes for NCCL, oneCCL and hccl on sim."""

import enum
import functools
import operator
from unittest import mock

import pytest
import torch

import rankwise.comm as dist
from rankwise._common.errors import InputError
from rankwise.accelerator import get_accelerator
from rankwise.accelerator._common import backends
from rankwise.comm import ReduceOp
from rankwise.comm._ops import fallbacks, routing
from support.vendor_backends import behaving_like
from support.vendors import needs_sim

SIZE = 3
ODD_DTYPES = [torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.complex64]
ODD_DTYPES += [torch.complex128, torch.float64, torch.bool]
IN_PYTHON = {
    "SUM": sum,
    "PRODUCT": lambda values: functools.reduce(operator.mul, values),
    "MIN": min,
    "MAX": max,
    "AVG": lambda values: int(sum(values) / SIZE) if isinstance(values[0], int) else sum(values) / SIZE,
    "BAND": lambda values: functools.reduce(operator.and_, values),
    "BOR": lambda values: functools.reduce(operator.or_, values),
    "BXOR": lambda values: functools.reduce(operator.xor, values),
}
# Each rank's value. No case fits through float32 unless its dtype does.
CASES = [
    (torch.int64, "SUM", [2**24, 1, 0]),
    (torch.int64, "SUM", [2**62, 1, -3]),
    (torch.int64, "MAX", [2**40 + 1, 2**40, -5]),
    (torch.int64, "PRODUCT", [2**24 + 1, -3, 5]),
    (torch.int64, "AVG", [-(2**30), -1, 0]),
    (torch.int32, "MIN", [2**24 + 3, 2**24 + 1, 2**25]),
    (torch.int32, "AVG", [2**31 - 1, 2**31 - 1, 2**31 - 1]),
    (torch.int32, "BXOR", [2**30 + 1, 6, 3]),
    (torch.int16, "SUM", [30000, -1, 5]),
    (torch.uint8, "BAND", [255, 14, 7]),
    (torch.uint8, "AVG", [200, 200, 203]),
    (torch.uint32, "MAX", [2**32 - 1, 1, 2**31]),
    (torch.uint64, "SUM", [2**63, 2**40, 1]),
    (torch.float64, "SUM", [1.0, 2.0**-40, 2.0**-50]),
    (torch.float64, "AVG", [3.0, 3 * 2.0**-40, 0.0]),
    (torch.float32, "MIN", [4.0, 2.0, 6.0]),
    (torch.float32, "AVG", [1.0, 2.0, 6.0]),
    (torch.bfloat16, "AVG", [1.0, 2.0, 6.0]),
    (torch.float16, "AVG", [1.0, 2.0, 6.0]),
    (torch.float8_e4m3fn, "SUM", [1.0, 2.0, 0.5]),
    (torch.complex128, "SUM", [1 + 2j, 2.0**-40, 1j]),
    (torch.complex64, "AVG", [3 + 3j, 3j, 0j]),
    (torch.bool, "SUM", [True, False, True]),
    (torch.bool, "PRODUCT", [True, False, True]),
    (torch.bool, "BXOR", [True, False, True]),
]


@pytest.fixture(params=["gloo", *(pytest.param(name, marks=needs_sim) for name in ("nccl", "xccl", "hccl"))])
def on_backend(request, ranks):
    """Runs a function on every rank of a job whose backend behaves so."""
    backend = request.param
    job = ranks(SIZE, DS_ACCELERATOR="cpu" if backend == "gloo" else "sim")

    def within(function):
        with behaving_like(backend):
            return function()

    return lambda function: job.run(within, function)


def on_device(values, dtype):
    return torch.tensor(values, dtype=dtype).to(get_accelerator().current_device_name())


def finish(handle, async_op):
    assert (handle is not None) == async_op
    if async_op:
        handle.wait()


@pytest.mark.parametrize("name", ["MIN", "MAX"])
def test_a_nan_on_any_rank_survives(on_backend, request, name):
    if "hccl" in request.node.name:
        pytest.skip("hccl cannot compare integers, so it keeps its own maximum")

    def check():
        values = [torch.nan if place == dist.get_rank() else -1.0 for place in range(SIZE)]
        dist.all_reduce(
            tensor := on_device([*values, -dist.get_rank()], torch.float32), getattr(ReduceOp, name)
        )
        return tensor[:SIZE].cpu().isnan().tolist(), tensor[SIZE].item()

    assert on_backend(check) == [([True] * SIZE, 0 if name == "MAX" else 1 - SIZE)] * SIZE


def test_every_reduction_is_exact(on_backend):
    def check():
        rank = dist.get_rank()
        for number, (dtype, name, values) in enumerate(CASES):
            op, mine, async_op = getattr(ReduceOp, name), values[rank], bool(number % 2)
            expected = IN_PYTHON[name](values)
            expected = bool(expected) if dtype == torch.bool else expected
            everywhere, at_root, whole = (
                on_device(mine, dtype),
                on_device([mine], dtype),
                on_device([mine] * 3, dtype),
            )
            part, listed, first, second = (on_device([mine], dtype) for _ in range(4))
            finish(dist.all_reduce(everywhere, op, async_op=async_op), async_op)
            finish(dist.reduce(at_root, 1, op, async_op=async_op), async_op)
            finish(dist.reduce_scatter_tensor(part, whole, op, async_op=async_op), async_op)
            finish(dist.reduce_scatter(listed, list(whole.split(1)), op, async_op=async_op), async_op)
            finish(dist.all_reduce_coalesced([first, second], op, async_op=async_op), async_op)
            results = [everywhere, part, listed, first, second, *([at_root] if rank == 1 else [])]
            assert [result.item() for result in results] == [expected] * len(results), (dtype, name)
            assert whole.tolist() == [mine] * 3, f"the input was changed: {dtype}, {name}"
            if dtype == torch.bool:
                assert everywhere.view(torch.uint8).item() == expected

    on_backend(check)


def test_dtypes_that_a_backend_refuses_are_moved_unchanged(on_backend):
    def check():
        rank, device = dist.get_rank(), get_accelerator().current_device_name()
        for number, dtype in enumerate(ODD_DTYPES):
            noise = torch.Generator().manual_seed(number)
            data = torch.randint(
                2 if dtype == torch.bool else 120, (SIZE, SIZE * dtype.itemsize), generator=noise
            )
            rows, async_op = data.byte().view(dtype).to(device), bool(number % 2)

            def blank(*shape, dtype=dtype):
                return torch.zeros(shape, dtype=dtype, device=device)

            def same(found, expected, dtype=dtype):
                found = torch.stack(found) if isinstance(found, list) else found
                assert found.flatten().view(torch.uint8).equal(expected.flatten().view(torch.uint8)), dtype

            mine = rows[rank].clone()
            finish(dist.broadcast(scalar := mine[0].clone(), 2, async_op=async_op), async_op)
            same(scalar, rows[2, 0])
            finish(dist.all_gather(parts := list(blank(SIZE, SIZE)), mine, async_op=async_op), async_op)
            same(parts, rows)
            finish(
                dist.all_gather_into_tensor(whole := blank(SIZE, SIZE), mine[None], async_op=async_op),
                async_op,
            )
            same(whole, rows)
            finish(
                dist.all_gather_coalesced([whole := blank(SIZE * SIZE)], [mine], async_op=async_op), async_op
            )
            same(whole, rows)
            finish(dist.all_to_all_single(column := blank(SIZE), mine, async_op=async_op), async_op)
            same(column, rows[:, rank].contiguous())
            finish(
                dist.scatter(row := blank(SIZE), list(rows) if rank == 1 else None, 1, async_op=async_op),
                async_op,
            )
            same(row, mine)
            parts = list(blank(SIZE, SIZE)) if rank == 1 else None
            finish(dist.gather(mine, parts, 1, async_op=async_op), async_op)
            same(parts or rows, rows)
            after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
            sending = dist.isend(mine, after)
            row = blank(SIZE)
            assert dist.recv(row, before) == before
            sending.wait()
            same(row, rows[before])
            batch = [dist.P2POp(dist.isend, mine, before), dist.P2POp(dist.irecv, row := blank(SIZE), after)]
            if not dtype.is_complex:
                for work in dist.batch_isend_irecv(batch):
                    work.wait()
                same(row, rows[after])

    on_backend(check)


@pytest.mark.parametrize(
    ("dtype", "name", "reason"),
    [
        (torch.float32, "BAND", "for integers and bools"),
        (torch.bool, "AVG", "an average is not a bool"),
        (torch.complex64, "MAX", "right only for SUM and AVG"),
        (torch.uint64, "MIN", "no wider one"),
    ],
)
def test_what_cannot_be_made_right_is_refused_with_the_reason(on_backend, dtype, name, reason):
    def check():
        with pytest.raises(InputError, match=f"ReduceOp.{name} cannot be used on a .* tensor: .*{reason}"):
            dist.all_reduce(on_device([1], dtype), getattr(ReduceOp, name))

    on_backend(check)


def test_the_whole_may_be_a_stack_of_the_parts_or_flat(on_backend):
    def check():
        rank, everyone = dist.get_rank(), [[[n, n + 10]] for n in range(SIZE)]
        for dtype in (torch.float32, torch.int64, torch.int16):
            stack, flat = on_device([[[0, 0]]] * SIZE, dtype), on_device([0, 0] * SIZE, dtype)
            part, total = on_device(everyone[rank], dtype), on_device(0, dtype)
            dist.all_gather_into_tensor(stack, part)
            dist.all_gather_coalesced([flat], [part])
            assert stack.tolist() == flat.view(SIZE, 1, 2).tolist() == everyone
            dist.reduce_scatter_tensor(part, stack)
            dist.reduce_scatter_fn(total, on_device([1, 2, 3], dtype))
            assert (part.tolist(), total.item()) == ([[SIZE * rank, SIZE * (rank + 10)]], SIZE * (rank + 1))

    on_backend(check)


def test_a_monitored_barrier_takes_its_time_out_in_seconds_too(on_backend):
    assert on_backend(lambda: dist.monitored_barrier(timeout=60)) == [None] * SIZE


def test_a_fallbacks_future_holds_the_result(on_backend):
    def check():
        futures = [
            dist.all_reduce(
                on_device([dist.get_rank()], torch.int16), ReduceOp.AVG, async_op=True
            ).get_future()
            for _ in range(20)
        ]
        return {future.wait()[0].item() for future in futures}

    assert on_backend(check) == [{1}] * SIZE


def test_tensors_of_two_dtypes_do_not_pass_as_bytes(on_backend):
    def check():
        with pytest.raises(InputError, match="one dtype"):
            dist.all_gather_into_tensor(on_device([0] * 3, torch.float16), on_device([1], torch.int16))

    on_backend(check)


@pytest.fixture
def on_hccl(ranks):
    def within(function):
        with behaving_like("hccl"):
            return function()

    return lambda function: ranks(SIZE, DS_ACCELERATOR="sim").run(within, function)


@needs_sim
def test_torchs_own_call_on_hccl_does_lose_the_token(on_hccl):
    def count():
        tokens = on_device([[2**24, 1, 0][dist.get_rank()]], torch.int64)
        torch.distributed.all_reduce(tokens)
        with pytest.raises(RuntimeError, match=r"no ReduceOp\.AVG"):
            torch.distributed.all_reduce(tokens.float(), ReduceOp.AVG)
        return tokens.item()

    assert on_hccl(count) == [2**24] * SIZE


@needs_sim
def test_a_fallback_is_logged_once_under_the_callers_name(on_hccl):
    def logged():
        dist.configure(enabled=True)
        dist.all_reduce(on_device([1, 2], torch.int64))
        dist.all_reduce(on_device([1, 2], torch.float32), ReduceOp.AVG, log_name="mean")
        summary = dist.log_summary(return_dict=True, print_log=False)["summary"]
        return {name: {size: row["count"] for size, row in rows.items()} for name, rows in summary.items()}

    assert on_hccl(logged) == [{"all_reduce": {16: 1}, "mean": {8: 1}}] * SIZE


@needs_sim
def test_large_empty_and_strided_tensors_subgroups_and_futures(on_hccl):
    def check():
        rank, pair = dist.get_rank(), dist.new_group([0, 2])
        table = on_device([[2**24 + column + rank for column in range(5)]] * 2, torch.int64)
        with mock.patch.object(fallbacks, "GATHERED_BYTES", 2 * 8 * SIZE):
            dist.all_reduce(table[:, 1:].t())
        assert table.tolist() == [[2**24 + rank, *(3 * (2**24 + column) + 3 for column in range(1, 5))]] * 2
        dist.all_reduce(on_device([], torch.int64))
        mean = on_device([float(rank)], torch.float32).requires_grad_()
        handle = dist.all_reduce(mean, ReduceOp.AVG, pair, async_op=True)
        if rank != 1:
            assert handle.get_future().wait()[0].item() == 1
            assert handle.is_completed()
            handle.wait()
        uneven = [on_device([2**24 + 1] * (place + 1), torch.int64) for place in range(SIZE)]
        dist.reduce_scatter(own := on_device([0] * (rank + 1), torch.int64), uneven)
        return mean.item(), own.tolist() == [3 * (2**24 + 1)] * (rank + 1)

    assert on_hccl(check) == [(1, True)] * SIZE


def test_the_dtypes_that_skip_the_question_are_right_in_every_backend():
    for limits in (backends.GLOO, backends.NCCL, backends.ONECCL, backends.HCCL):
        assert set(map(fallbacks.dtype_name, routing._MOVED_BY_ALL)) <= limits.moves
        assert set(map(fallbacks.dtype_name, routing._REDUCED_BY_ALL)) <= limits.reduces


def test_the_wrappers_compile_whole_and_a_fallback_breaks_the_graph(ranks):
    def check():
        def step(tensor, op):
            tensor = tensor + 1
            dist.all_reduce(tensor, op)
            return tensor * 2

        compiled = functools.partial(torch.compile, step, backend="eager")
        return [
            compiled(fullgraph=True)(torch.ones(1), ReduceOp.SUM).item(),
            compiled(fullgraph=True)(torch.ones(1, dtype=torch.int64), ReduceOp.MAX).item(),
            compiled()(torch.ones(1, dtype=torch.int16), ReduceOp.SUM).item(),
        ]

    assert ranks(SIZE, DS_ACCELERATOR="cpu").run(check) == [[12, 4, 12]] * SIZE


def test_compiled_calls_on_views_and_extreme_floats_are_right_and_whole(ranks):
    def check():
        def step(matrix, half, part):
            dist.all_reduce(matrix[:, 0])
            dist.all_reduce(matrix[:, 1], ReduceOp.MAX)
            dist.all_reduce(half, ReduceOp.AVG)
            dist.reduce_scatter_tensor(part, half, ReduceOp.AVG)

        rank = dist.get_rank()
        matrix, half = (
            torch.tensor([[1.0, torch.nan if rank == 1 else 0], [2, -rank]]),
            torch.full((3,), 6e4).half(),
        )
        torch.compile(step, backend="aot_eager", fullgraph=True)(matrix, half, part := half.new_zeros(1))
        table = torch.full((2, 2), float(rank))
        torch.compile(lambda: dist.broadcast(table[:, 0], 2, async_op=True).wait(), backend="eager")()
        return str(matrix.tolist()), half.tolist(), part.item(), table.tolist()

    assert ranks(SIZE, DS_ACCELERATOR="cpu").run(check) == [
        ("[[3.0, nan], [6.0, 0.0]]", [6e4] * 3, 6e4, [[2, rank]] * 2) for rank in range(SIZE)
    ]


def test_another_packages_reduce_op_works_by_its_name(ranks):
    def check():
        theirs = enum.Enum("ReduceOp", ["MAX", "AVG", "UNUSED"])  # numbered unlike torch's, as DeepSpeed's is
        own = [torch.tensor([dist.get_rank()] * SIZE) for _ in range(5)]
        dist.all_reduce(own[0], theirs.MAX)
        dist.inference_all_reduce(own[1], theirs.MAX)
        dist.all_reduce_coalesced([own[2]], theirs.AVG)
        dist.reduce(own[3], 0, theirs.MAX)
        dist.broadcast(own[3], 0)
        dist.reduce_scatter_tensor(part := torch.tensor([0]), own[4], theirs.MAX)
        for wrong in (theirs.UNUSED, "sum"):
            with pytest.raises(ValueError, match="is not a reduction"):
                dist.all_reduce(own[0], wrong)
        return [tensor[0].item() for tensor in (*own[:4], part)]

    assert ranks(SIZE, DS_ACCELERATOR="cpu").run(check) == [[2, 2, 1, 2, 2]] * SIZE


@pytest.mark.parametrize("on_backend", ["gloo", pytest.param("hccl", marks=needs_sim)], indirect=True)
def test_all_to_all_takes_unequal_and_empty_parts(on_backend):
    def part(sender, receiver, dtype):
        """Rank 2 sends nothing, and rank 0 receives nothing."""
        rows = 0 if sender == 2 else receiver * (sender + 1)
        return on_device([[10 * sender + receiver, row] for row in range(rows)], dtype).view(rows, 2)

    def check():
        rank = dist.get_rank()
        for dtype in (torch.bfloat16, torch.int64, torch.float64, torch.int16):
            inputs = [part(rank, peer, dtype) for peer in range(SIZE)]
            wanted = [part(peer, rank, dtype) for peer in range(SIZE)]
            dist.all_to_all(
                outputs := [torch.zeros_like(own) for own in wanted], inputs, async_op=True
            ).wait()
            assert [own.tolist() for own in outputs] == [own.tolist() for own in wanted]
            whole, sizes = torch.zeros_like(torch.cat(wanted)), [list(map(len, x)) for x in (wanted, inputs)]
            dist.all_to_all_single(whole, torch.cat(inputs), *sizes)
            assert whole.tolist() == torch.cat(wanted).tolist()

    on_backend(check)
