"""Planted delays on real ranks. They dwarf any scheduling noise, and only lower bounds are set on times."""

import gc
import time

import pytest
import torch
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import rankwise.comm as dist
from rankwise.comm import _torch
from rankwise.logging._model.records import exposed_from

DELAY = 0.1


def judged(step, steps=10):
    dist.barrier()
    dist.configure(enabled=True)
    for number in range(steps):
        step(dist.get_rank(), number)
    return dist.log_summary(show_straggler=True, return_dict=True, print_log=False)


def by_rank(summary, key):
    return [entry[key] for entry in summary["stragglers"]["by_rank"]]


@pytest.mark.live_verdict
def test_a_slow_rank_0_is_named_and_sees_the_others_wait(ranks):
    def run():
        model = DistributedDataParallel(torch.nn.Linear(4, 4))

        def step(rank, _):
            time.sleep(DELAY * (rank == 0))
            model(torch.ones(4)).sum().backward()
            dist.step()

        return judged(step)

    first, second, _ = ranks(3).run(run)
    assert first["stragglers"] == second["stragglers"]
    assert (first["stragglers"]["verdict"], first["stragglers"]["ranks"]) == ("straggler", [0])
    assert first["stragglers"]["message"].startswith("Rank 0 (")
    assert min(by_rank(first, "waited_ms")[1:]) > 700
    assert by_rank(first, "caused_wait_ms")[0] > 1400
    assert second["straggler_analysis"]["all_reduce"][80]["total_straggler_ms"] > 600
    assert (
        second["steps"]["avg_step_ms"]
        >= second["steps"]["avg_comm_ms"]
        >= second["steps"]["avg_wait_ms"]
        > 50
    )


@pytest.mark.live_verdict
def test_a_rank_that_waited_in_another_group_is_not_blamed(ranks):
    def run():
        rank = dist.get_rank()
        rows = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
        columns = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]

        def step(rank, _):
            time.sleep(DELAY * (rank == 3))
            dist.all_reduce(torch.ones(1), group=rows)
            dist.all_reduce(torch.ones(1), group=columns)

        return judged(step)

    summary = ranks(4).run(run)[0]
    *others, culprit = by_rank(summary, "caused_wait_ms")
    assert summary["stragglers"]["ranks"] == [3]
    assert max(others) < culprit / 5


def test_disjoint_groups_of_different_sizes_are_not_compared(ranks):
    def run():
        rank = dist.get_rank()
        group = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
        tensor = torch.ones(4 * 2**20 if rank < 2 else 4)
        return judged(lambda *_: dist.all_reduce(tensor, group=group), steps=5)

    results = ranks(4).run(run)
    transfers = []
    for summary, size in zip(results, (2**24, 2**24, 16, 16), strict=True):
        row = summary["straggler_analysis"]["all_reduce"][size]
        transfers.append(row["total_comm_lat_ms"])
        assert row["total_comm_lat_ms"] + row["total_straggler_ms"] == pytest.approx(
            summary["summary"]["all_reduce"][size]["total_latency_ms"]
        )
    assert transfers[0] == transfers[1] != transfers[2] == transfers[3]


@pytest.mark.live_verdict
def test_the_slow_stage_of_a_pipeline_is_named(ranks):
    def step(rank, _):
        tensor = torch.ones(8)
        if rank > 0:
            dist.recv(tensor, None if rank == 2 else 0)
        time.sleep(DELAY * (rank == 1))
        if rank < 2:
            dist.send(tensor, rank + 1)

    first, middle, last = ranks(3).run(lambda: judged(step, steps=14))
    assert first["stragglers"]["ranks"] == [1], (first["stragglers"]["message"], first["findings"])
    assert {name: rows[32]["count"] for name, rows in middle["straggler_analysis"].items()} == {
        "send": 14,
        "recv": 14,
    }
    assert last["straggler_analysis"]["recv"][32]["total_straggler_ms"] > 900


@pytest.mark.live_verdict
def test_lateness_that_rotates_is_imbalance(ranks):
    def step(rank, number):
        time.sleep(DELAY * (number % 3 == rank))
        dist.barrier()

    stragglers = ranks(3).run(lambda: judged(step, steps=13))[0]["stragglers"]
    assert (stragglers["verdict"], stragglers["ranks"]) == ("imbalance", [])


@pytest.mark.live_verdict
def test_garbage_collection_is_named_as_the_cause(ranks):
    def step(rank, _):
        began = time.monotonic()
        while rank == 1 and time.monotonic() - began < DELAY:
            gc.collect()
        dist.barrier()

    stragglers = ranks(2).run(lambda: judged(step, steps=10))[0]["stragglers"]
    assert stragglers["ranks"] == [1]
    assert "Garbage collection accounts for" in stragglers["message"]


def test_a_silent_mismatch_of_dtype_is_found(ranks):
    def step(rank, number):
        dist.all_to_all_single(torch.ones(6), torch.ones(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)
        torch.distributed.all_reduce(
            torch.ones(2, dtype=torch.int32 if (rank, number) == (2, 1) else torch.float32)
        )

    [problem] = ranks(3).run(lambda: judged(step, steps=3))[0]["problems"]
    assert (problem["kind"], problem["ranks"], problem["op"]) == ("mismatch", [2], "all_reduce")
    assert "dtype" in problem["message"]


def on_backend(ranks, backend):
    return ranks(2) if backend == "gloo" else ranks(2, backend)


def exposed_ms(count):
    calls = dist.comms_logger._snapshot().calls[-count:]
    return ((calls["end"] - exposed_from(calls)) / 1e6).tolist()


@pytest.mark.parametrize("backend", ["gloo", "shm"])
def test_ddps_buckets_are_exposed_only_if_they_outlast_the_backward_pass(ranks, backend):
    def until_the_buckets_so_far_have_ended(_gradient):
        while (dist.comms_logger._snapshot().calls["end"] == 0).any():
            time.sleep(0.001)

    class Patient(torch.nn.Linear):
        def forward(self, x):
            self.weight.register_hook(until_the_buckets_so_far_have_ended)
            return super().forward(x)

    def run():
        layers = torch.nn.Sequential(*(Patient(64, 64, bias=False) for _ in range(4)))
        model, store = DistributedDataParallel(layers, bucket_cap_mb=0.001), _torch.store("tests")
        for _ in range(2):  # DDP settles on its buckets
            model(torch.ones(64)).sum().backward()
        dist.configure(enabled=True)
        loss = model(torch.ones(64)).sum()

        def at_the_last_bucket(_gradient):
            store.wait([f"last {backend}"]) if dist.get_rank() else store.set(f"last {backend}", "")
            time.sleep(5 * DELAY * dist.get_rank())

        layers[0].weight.register_hook(at_the_last_bucket)
        loss.backward()
        return exposed_ms(4)

    *hidden, last = on_backend(ranks, backend).run(run)[0]
    assert hidden == [0, 0, 0]
    assert last > 0


@pytest.mark.parametrize("backend", ["gloo", "shm"])
@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.live_verdict
def test_a_late_call_that_blocks_nobody_is_no_straggler(ranks, backend, waits):
    def run():
        handles = []

        def step(rank, _):
            time.sleep(0.06 * rank)
            handles.append(dist.all_reduce(torch.ones(1), async_op=True))
            time.sleep(0.2 - 0.06 * rank)
            while not handles[-1].is_completed():  # on a machine that is very busy
                time.sleep(0.01)
            if waits:
                handles[-1].wait()

        return judged(step, steps=10)

    stragglers = on_backend(ranks, backend).run(run)[0]["stragglers"]
    assert (stragglers["verdict"], stragglers["lost_share"]) == ("none", 0)
    assert stragglers["message"].startswith("No straggler: ")


@pytest.mark.parametrize("backend", ["gloo", "shm"])
@pytest.mark.parametrize("way", ["handle", "future", "functional", "buffers"])
@pytest.mark.live_verdict
def test_every_way_to_block_on_an_asynchronous_call_counts(ranks, backend, way):
    def step(rank, _):
        time.sleep(DELAY * (rank == 0))
        tensor, world = torch.ones(1), dist.group.WORLD
        match way:
            case "handle":
                dist.all_reduce(tensor, async_op=True).wait()
            case "future":
                dist.all_reduce(tensor, async_op=True).get_future().wait()
            case "functional":
                functional.all_reduce(tensor, "sum", world).wait()
            case "buffers":  # as DDP does before the forward pass of a model with batch norm
                torch.distributed._broadcast_coalesced(world, [tensor], 2**20, 0)

    assert on_backend(ranks, backend).run(lambda: judged(step, steps=10))[0]["stragglers"]["ranks"] == [0]
