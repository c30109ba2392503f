"""The simulated device, and what it shows about the rest of rankwise."""

import contextlib
import copy
import io
import math
from datetime import timedelta
from unittest import mock

import pytest
import torch

import rankwise.comm as dist
from rankwise.accelerator import AcceleratorError, get_accelerator
from rankwise.testing import check_accelerator
from support.backend_jobs import check_briefly
from support.vendors import needs_sim

pytestmark = needs_sim


@pytest.fixture
def sim(ranks):
    return ranks(3, DS_ACCELERATOR="sim")


def test_it_passes_both_suites(sim):
    sim.run(lambda: (check_accelerator(get_accelerator()), check_briefly()))


def test_it_is_a_device_of_its_own_and_refuses_cpu_tensors(sim):
    def check():
        ours, hosts = torch.arange(3.0, device="sim"), torch.ones(3)
        assert (type(ours), str(ours.device), ours.is_cpu) == (torch.Tensor, "sim:0", False)
        for mix in (
            lambda: ours + hosts,
            lambda: torch.cat([hosts, ours]),
            lambda: torch.nn.Linear(3, 1)(ours),
        ):
            with pytest.raises(RuntimeError, match="same device"):
                mix()
        with pytest.raises(TypeError, match="numpy"):
            ours.numpy()
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(hosts)
        with pytest.raises(RuntimeError, match="must be on the sim device"):
            dist.all_gather([hosts] * 3, ours)
        return (ours * torch.tensor(2))[torch.tensor([2])].tolist()  # a GPU allows these two as well

    assert sim.run(check) == [[4.0]] * 3


def test_choosing_it_after_a_backward_pass_is_refused_clearly(fresh_ranks):
    def too_late():
        torch.ones(1, requires_grad=True).sum().backward()
        with pytest.raises(AcceleratorError, match="already run a backward pass"):
            get_accelerator().current_device_name()

    fresh_ranks(1, DS_ACCELERATOR="sim").run(too_late)


def test_its_tensors_can_be_viewed_resized_copied_and_saved(sim):
    def check():
        tensor, file = torch.zeros(2, 2, device="sim"), io.BytesIO()
        tensor.t()[0].fill_(1)
        torch.save(tensor, file)
        copies = [copy.deepcopy(tensor), torch.load(io.BytesIO(file.getvalue()))]
        before = torch.sim.memory_allocated()
        tensor.untyped_storage().resize_(0)  # as FSDP frees a parameter
        return before - torch.sim.memory_allocated(), [(str(each.device), each.tolist()) for each in copies]

    assert sim.run(check)[0] == (16, [("sim:0", [[1, 0], [1, 0]])] * 2)


@contextlib.contextmanager
def stalled():
    """The device reaches no event until the host waits for it."""
    with mock.patch.object(torch.sim.timeline, "lag", math.inf):
        yield torch.sim.timeline


def test_its_events_finish_late(sim):
    def check():
        start, end = (torch.sim.Event(enable_timing=True) for _ in range(2))
        with stalled():
            start.record()
            end.record()
            assert not end.query()
            with pytest.raises(RuntimeError, match="finished"):
                start.elapsed_time(end)
            torch.ones(1, device="sim").item()
            assert start.elapsed_time(end) > 0
        assert torch.sim.timeline.lag > 0

    sim.run(check)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_demo_has_the_cpus_losses_and_the_same_calls(ranks, strategy):
    def train():
        from rankwise._demo.train import train

        dist.configure(enabled=True)
        losses = list(train(bytes(range(256)) * 4, 3, strategy))
        summary = dist.log_summary(show_straggler=True, return_dict=True, print_log=False)
        assert summary["stragglers"]["by_rank"]
        assert not summary["problems"]
        rows = {
            (name, size): row for name, sizes in summary["summary"].items() for size, row in sizes.items()
        }
        assert all(row["total_latency_ms"] > 0 for row in rows.values())
        return losses, {key: row["count"] for key, row in rows.items()}

    assert ranks(3, DS_ACCELERATOR="sim").run(train) == ranks(3, DS_ACCELERATOR="cpu").run(train)


def make_our_own_tensors():
    """Every call whose tensors rankwise makes itself. The backend refuses any on the CPU."""
    dist.configure(enabled=True)
    objects, greeting = [None] * 3, [dist.get_rank()]
    dist.barrier()
    dist.monitored_barrier(timeout=timedelta(seconds=60))
    dist.all_gather_object(objects, dist.get_rank())
    dist.broadcast_object_list(greeting, src=2)
    summary = dist.log_summary(show_straggler=True, return_dict=True, print_log=False)
    assert summary["stragglers"]["by_rank"], "the ranks were not compared"
    return objects, greeting, len(summary["stragglers"]["by_rank"]), sorted(summary["summary"])


def test_every_tensor_made_for_communication_is_on_the_device(sim):
    names = ["all_gather_object", "barrier", "broadcast_object_list", "monitored_barrier"]
    assert sim.run(make_our_own_tensors) == [([0, 1, 2], [2], 3, names)] * 3


@pytest.mark.parametrize(
    ("target", "answer", "complaint"),
    [
        ("rankwise.testing._sim.SimAccelerator.communication_device_name", "cpu", "not compared"),
        ("torch.distributed.distributed_c10d._get_object_coll_device", "cpu", "device type cpu"),
        ("torch._C._get_accelerator", torch.device("cpu"), "device type cpu"),
    ],
    ids=["straggler exchange", "object collectives", "barrier"],
)
def test_that_test_fails_when_a_tensor_is_left_on_the_cpu(sim, target, answer, complaint):
    def sabotaged():
        # A barrier goes where object collectives go, once torch knows of no accelerator.
        objects = "torch.distributed.distributed_c10d._get_object_coll_device"
        also = mock.patch(objects, return_value="cpu") if "_C." in target else contextlib.nullcontext()
        with mock.patch(target, return_value=answer), also, pytest.raises(Exception, match=complaint):
            make_our_own_tensors()

    sim.run(sabotaged)


def waits_caused_by_logging():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to("sim"))
    tensor = torch.ones(3, device="sim")
    for _ in range(2):  # DDP itself waits in these, to settle its buckets
        model(torch.ones(4, device="sim")).sum().backward()
    dist.configure(enabled=True)
    dist.reset_log()
    with stalled() as timeline:
        before = timeline.synchronizations
        for _ in range(5):
            model(torch.ones(4, device="sim")).sum().backward()
            dist.all_reduce(tensor, async_op=True, log_name="async").wait()
            dist.reduce_scatter_tensor(torch.empty(1, device="sim"), tensor)
            dist.step()
        dist.log_summary(print_log=False)
        waits = timeline.synchronizations - before
        torch.sim.synchronize()
    summary = dist.log_summary(return_dict=True, print_log=False)["summary"]
    timed = {
        name: row["count"] for name in summary for row in summary[name].values() if row["total_latency_ms"]
    }
    return waits, timed


def test_logging_never_synchronizes_and_times_every_call_once(sim):
    assert (
        sim.run(waits_caused_by_logging)
        == [(0, {"all_reduce": 5, "async": 5, "reduce_scatter_tensor": 5})] * 3
    )


def test_that_test_fails_when_the_logger_waits_for_an_event(sim):
    def sabotaged():
        with mock.patch.object(
            torch.sim.Event, "query", side_effect=lambda: not torch.sim.timeline.catch_up()
        ):
            return waits_caused_by_logging()[0]

    assert all(waits > 0 for waits in sim.run(sabotaged))


def test_monitored_barrier_names_the_rank_that_did_not_come(sim):
    def check():
        group = dist.new_group([0, 2])
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match=r"Rank 2 did not reach monitored_barrier\(\) in 0.05 s"):
                dist.monitored_barrier(group, timedelta(milliseconds=50))
        dist.barrier()

    sim.run(check)
