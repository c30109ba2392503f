"""The logger sees every collective once, whoever makes it, and changes nothing."""

import gc
import logging
import threading
import time
import weakref

import pytest
import torch
import torch.distributed._functional_collectives as functional
from torch.distributed.tensor import DTensor as Distributed
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import rankwise.comm as dist
from rankwise._capture import _torch
from rankwise._capture.calls import operators
from rankwise._demo.text import read_text
from rankwise._demo.train import train


def rows():
    return dist.log_summary(return_dict=True, print_log=False)["summary"]


def ddp():
    return list(train(read_text(None), 5, "ddp"))


def fsdp():
    return list(train(read_text(None), 5, "fsdp"))


def plain_torch():
    tensor, everyone = torch.ones(4), [None, None]
    with torch.inference_mode():
        torch.distributed.all_reduce(tensor)
    torch.distributed.all_gather_object(everyone, dist.get_rank())
    torch.distributed.all_reduce(sparse := torch.eye(2).to_sparse())
    torch.distributed.barrier()
    return tensor.tolist(), everyone, sparse.to_dense().tolist()


def dtensor():
    mesh = dist.initialize_mesh_device((2,), ("data",))
    whole = distribute_tensor(torch.arange(8.0), mesh, [Shard(0)]).full_tensor()
    partial = Distributed.from_local(torch.arange(8.0), mesh, [Partial()])
    return [whole.tolist()] + [
        partial.redistribute(mesh, [to]).to_local().tolist() for to in (Shard(0), Replicate())
    ]


def compiled():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def whole(x):
        y = x * 2
        with dist.label("kept out of the graph"):
            dist.all_reduce(y, log_name="likewise")
        return functional.all_reduce(y + 1, "sum", dist.group.WORLD)

    @torch.compile(backend="aot_eager")
    def broken_up(x):
        y = x * 3
        torch.distributed.all_reduce(y, async_op=True).wait()
        return y + 1

    torch._dynamo.reset()
    return [function(torch.ones(2)).tolist() for function in (whole, whole, broken_up, broken_up)]


@pytest.mark.parametrize("workload", [ddp, fsdp, plain_torch, dtensor, compiled])
def test_counts_equal_the_profilers_and_results_are_unchanged(ranks, workload):
    def run():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            unlogged = workload()
        events = [event for event in profiler.events() if event.name.startswith("c10d::")]
        dist.configure(enabled=True)
        logged = workload()
        untimed = sum(row["untimed"] for sizes in rows().values() for row in sizes.values())
        return len(events), dist.get_comm_operation_count(), untimed, unlogged, logged

    for expected, counted, untimed, unlogged, logged in ranks(2).run(run, timeout=200):
        assert counted == expected > 0
        assert untimed == 0
        assert logged == unlogged


def test_torch_has_no_operator_that_we_do_not_know():
    assert _torch.operator_names("c10d") - operators.NOT_COMMUNICATION <= operators.MEANINGS.keys()


def installed():
    kernel = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")
    return kernel, torch.distributed.Work.wait.__module__.startswith("rankwise")


def test_with_logging_off_nothing_is_installed(fresh_ranks):
    def run():
        dist.init_distributed()
        states, callbacks = [installed()], len(gc.callbacks)
        for enabled in (True, False, True, False):
            dist.configure(enabled=enabled)
            dist.barrier()
            states.append(installed())
        return states, dist.get_comm_operation_count(), len(gc.callbacks) - callbacks

    off, on = (False, False), (True, True)
    assert fresh_ranks(1).run(run) == [([off, on, off, on, off], 2, 0)]


@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter_tensor", "irecv"])
def test_an_asynchronous_call_is_timed_to_its_end(ranks, name):
    def run():
        dist.configure(enabled=True, prof_all=False)
        store, tensor = _torch.store("tests"), torch.ones(2)
        if dist.get_rank() == 1:
            store.wait([name])
            time.sleep(0.123)
        if name == "irecv":
            work = (dist.isend if dist.get_rank() else dist.irecv)(tensor, 1 - dist.get_rank(), prof=True)
        else:
            outputs = [torch.ones(1)] * (name != "all_reduce")
            work = getattr(dist, name)(*outputs, tensor, async_op=True, prof=True)
        during = rows()
        store.set(name, "begun")
        # gloo's reduce-scatter has no future, so `rankwise.comm` wraps it to keep later calls in order.
        assert type(work).__module__.startswith("rankwise.comm" if "scatter" in name else "torch")
        work.wait()
        return during, rows()

    during, after = ranks(2).run(run)[0]
    assert (during[name][8]["count"], during[name][8]["untimed"]) == (1, 1)
    assert after[name][8]["total_latency_ms"] >= 123


def test_a_call_ends_when_it_ends_not_when_it_is_waited_for(ranks):
    def run():
        dist.configure(enabled=True)
        began = time.perf_counter()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed():
            time.sleep(0.001)
        ended = time.perf_counter()
        time.sleep(0.05)
        work.wait()
        return rows()["all_reduce"][4]["total_latency_ms"], (ended - began) * 1e3

    for logged, seen in ranks(2).run(run):
        assert 0 < logged <= seen


def test_threads_lose_no_call_while_summaries_are_taken(ranks):
    def run():
        dist.configure(enabled=True)
        groups, totals = [dist.new_group([0, 1]) for _ in range(3)], []

        def work(index):
            with dist.label(f"thread {index}"):
                for turn in range(100):
                    handle = dist.all_reduce(
                        tensor := torch.ones(1), group=groups[index], async_op=turn % 2 == 0
                    )
                    handle and handle.wait()
                    totals.append(tensor.item())

        threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            rows()
            time.sleep(0.001)
        return set(totals), {name: sizes[4]["count"] for name, sizes in rows().items()}

    assert ranks(2).run(run) == [({2}, {f"thread {index}": 100 for index in range(3)})] * 2


def test_logging_can_be_switched_while_another_thread_is_in_a_call(fresh_ranks):
    def run():
        dist.init_distributed()
        totals = []

        def work():
            for _ in range(1500):
                dist.all_reduce(tensor := torch.ones(1))
                totals.append(tensor.item())

        thread, enabled = threading.Thread(target=work), False
        thread.start()
        while thread.is_alive():
            dist.configure(enabled=(enabled := not enabled))
            time.sleep(0)
        return totals

    assert fresh_ranks(1).run(run) == [[1] * 1500]


def test_the_logger_keeps_no_tensor_or_group_alive(ranks):
    def run():
        dist.configure(enabled=True)
        group, tensor = dist.new_group([0, 1]), torch.ones(2)
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        dist.reduce_scatter_tensor(torch.ones(1), tensor, group=group)
        dist.barrier(group)
        watched = weakref.ref(group), weakref.ref(tensor)
        dist.destroy_process_group(group)
        del group, tensor
        gc.collect()
        return [reference() for reference in watched]

    assert ranks(2).run(run) == [[None, None]] * 2


def test_a_refused_call_raises_as_ever_and_leaves_the_numbering_intact(ranks):
    def run():
        dist.configure(enabled=True)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="invalid tensor size"):
                dist.all_gather([torch.ones(3)] * 2, torch.ones(1))
        dist.all_reduce(torch.ones(1))
        return dist.log_summary(True, True, print_log=False)

    for summary in ranks(2).run(run):
        assert summary["problems"] == []
        assert summary["straggler_analysis"]["all_reduce"][4]["count"] == 1


def warnings_while(action):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("rankwise").addHandler(handler)
    action()
    return [record.getMessage() for record in records]


@pytest.mark.parametrize(
    ("breakage", "loss"),
    [
        (lambda: operators.MEANINGS.pop("allreduce_"), "cannot see c10d::allreduce_"),
        (lambda: delattr(torch._C, "_dispatch_get_all_op_names"), "cannot see any call"),
        (lambda: setattr(torch.distributed.ProcessGroup, "unbox", None), "some calls are not logged"),
        (lambda: setattr(torch.distributed.Work, "unbox", None), "some calls are not timed"),
    ],
)
def test_a_torch_with_other_internals_costs_one_warning(fresh_ranks, breakage, loss):
    def run():
        dist.init_distributed()
        breakage()

        def train():
            for enabled in (True, False, True):
                dist.configure(enabled=enabled)
                dist.all_reduce(tensor := torch.ones(1))
                assert tensor.item() == 1

        return warnings_while(train)

    [[warning]] = fresh_ranks(1).run(run)
    assert loss in warning
    assert warning.endswith("Training goes on.")
