"""On a GPU the phases are in the device's time, and a host that waits for a busy device is not a cause."""

import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

from support import cuda_jobs
from support.cuda import fake_only, own_cards, report

pytestmark = [pytest.mark.cuda, pytest.mark.live_verdict, own_cards(2)]


def train(loading=(0, 0), slowdown=1, waits="never"):
    """A step computes for 120 ms. Each rank's loader takes its entry of `loading`, in seconds."""

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            time.sleep(loading[dist.get_rank()])
            return index

    layers = torch.nn.Sequential(*(cuda_jobs.Layer(slowdown) for _ in range(4)))
    model, batch = (
        torch.nn.parallel.DistributedDataParallel(layers),
        torch.zeros(4, cuda_jobs.WIDTH, device="cuda"),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in torch.utils.data.DataLoader(Data()):
        loss = model(batch).sum()
        if waits == "before backward":
            loss.item()
        loss.backward()
        optimizer.step()
        if waits != "never":
            loss.item()


def causes(summary):
    return [(finding["cause"], finding["ranks"]) for finding in summary["findings"]]


@pytest.mark.parametrize("waits", ["after the step", "before backward"])
def test_a_slow_gpu_is_the_cause_and_not_the_line_that_waits_for_it(job, waits):
    summary = report(job(train, (0, 0), 2, waits)[1])
    assert causes(summary) == [("compute", [1])]
    assert summary["findings"][0]["where"] is None


def test_a_loader_that_leaves_the_gpu_idle_is_the_cause(job):
    summary = report(job(train, (0, 0.1), 1, "after the step")[1])
    assert causes(summary) == [("input", [1])]
    assert summary["findings"][0]["where"].endswith("in __getitem__")


@fake_only
def test_a_loader_that_the_gpus_work_hides_is_no_cause(job):
    summary = report(job(train, (0.04, 0.04))[1])
    phases = summary["steps"]["phases_ms"]
    assert causes(summary) == []
    assert (phases["forward"], phases["backward"], phases["input"]) == pytest.approx((40, 80, 0), abs=10)


@fake_only
@pytest.mark.parametrize(("overlaps", "expected"), [(True, []), (False, [("communication", [0, 1])])])
def test_the_same_traffic_is_a_cause_only_where_it_is_exposed(job, overlaps, expected):
    def program():
        tensor = cuda_jobs.buffer(2**24)
        cuda_jobs.get_ahead()
        for _ in range(16):
            handle = dist.all_reduce(tensor, async_op=True)
            overlaps or handle.wait()
            cuda_jobs.compute(150)
            handle.wait()
        torch.cuda.synchronize()

    summary = report(job(program, FAKE_LINK_GBPS=2)[1])
    assert causes(summary) == expected
    assert summary["steps"]["exposed_comm_ms"] == pytest.approx(0 if overlaps else 67, abs=10)


@fake_only
def test_a_group_with_a_slow_link_is_named_with_its_hosts(job):
    def program():
        mesh = dist.device_mesh.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        gradients, activations = cuda_jobs.buffer(2**24), cuda_jobs.buffer(2**10)
        os.environ["FAKE_LINK_GBPS"] = "6" if dist.get_rank() % 2 else "2"
        cuda_jobs.get_ahead()
        for _ in range(16):
            cuda_jobs.compute(100)
            dist.all_reduce(activations, group=mesh.get_group("tp"))
            dist.all_reduce(gradients, group=mesh.get_group("dp"))
        torch.cuda.synchronize()

    summary = report(job(program, size=4)[1])
    assert (causes(summary)[0], summary["stragglers"]["ranks"]) == (("link", [0, 2]), [])
    assert summary["findings"][0]["lost_share"] == pytest.approx((67 - 22) / 167, abs=0.05)
    assert socket.gethostname() in summary["findings"][0]["advice"]
    assert [row["label"] for row in summary["groups"]] == ["dp", "tp", "world"]


def test_a_step_in_a_captured_graph_is_timed_as_it_is_replayed_with_no_process_group(fresh_ranks, tmp_path):
    def program():
        import rankwise.comm

        weight = torch.ones(4, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)

        def step(ms):
            cuda_jobs.compute(ms)
            weight.sum().backward()
            optimizer.step()

        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(12):
                step(100)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step(0)
        for _ in range(40):
            graph.replay()
            cuda_jobs.compute(10)  # the fake driver's replays take no time
        torch.cuda.synchronize()
        rankwise.comm.configure(log_dir=tmp_path / "next")  # these processes are killed, and do not exit

    fresh_ranks(1, RANKWISE_LOG_DIR=tmp_path / "logs").run(program)
    summary = report(tmp_path / "logs")
    assert (summary["steps"]["count"], summary["findings"], summary["stragglers"]) == (52, [], None)
    assert 8 < summary["steps"]["avg_step_ms"] < 25
    assert summary["time_s"]["start_up"] > 1.1
