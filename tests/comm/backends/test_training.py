"""DDP, FSDP2 and DTensor over each backend, against one process that sees all of the data."""

import json
from functools import cache

import pytest
import torch
from torch import nn

import rankwise.comm as dist
from support import backend_jobs


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def trained(module, rows, batch=None):
    """The parameters after three steps on these rows of each batch."""
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for step in range(3):
        generator = torch.Generator().manual_seed(step)
        data = batch(generator) if batch else torch.randn(12, 5, generator=generator)
        optimizer.zero_grad()
        module(data[rows]).square().mean().backward()
        optimizer.step()
    return [getattr(weight, "full_tensor", weight.detach)().detach() for weight in module.parameters()]


def own_rows():
    return slice(dist.get_rank(), None, dist.get_world_size())


def sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    module = model()
    for part in (module[0], module[2], module):
        fully_shard(part, mesh=mesh)
    return module


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_training_matches_one_process(job, backend, size, strategy):
    def train():
        if strategy == "fsdp":
            return trained(sharded(dist.initialize_mesh_device((size,), ("data",))), own_rows())
        return trained(nn.parallel.DistributedDataParallel(model(), bucket_cap_mb=1e-4), own_rows())

    for weights in job(backend, size).run(train):
        torch.testing.assert_close(weights, trained(model(), slice(None)))


def test_ddp_sums_sparse_gradients(job, backend):
    def embedding():
        torch.manual_seed(0)
        return nn.Embedding(9, 2, sparse=True)

    def tokens(generator):
        return torch.randint(9, (12,), generator=generator)

    def train():
        return trained(nn.parallel.DistributedDataParallel(embedding()), own_rows(), tokens)

    for weights in job(backend, 2).run(train):
        torch.testing.assert_close(weights, trained(embedding(), slice(None), tokens))


@pytest.mark.parametrize("backend", ["shm", pytest.param("mpi", marks=backend_jobs.thorough), "ccl"])
def test_dtensor_and_hybrid_sharding_work_on_a_two_by_two_mesh(backend):
    def exercise():
        from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

        backend_jobs.start(backend)
        mesh = dist.initialize_mesh_device((2, 2), ("replicas", "shards"))
        left = distribute_tensor(torch.arange(20.0).view(5, 4), mesh, [Shard(0), Shard(1)])
        right = distribute_tensor(torch.arange(12.0).view(4, 3), mesh, [Replicate(), Shard(0)])
        product = left @ right
        assert Partial() in product.placements
        return product.redistribute(mesh, [Shard(1), Shard(0)]).full_tensor(), trained(
            sharded(mesh), own_rows()
        )

    ranks = backend_jobs.unstarted(backend, 4)
    try:
        results = ranks.run(exercise, timeout=180)
    finally:
        ranks.close()
    for product, weights in results:
        assert torch.equal(product, torch.arange(20.0).view(5, 4) @ torch.arange(12.0).view(4, 3))
        torch.testing.assert_close(weights, trained(model(), slice(None)))


def test_a_devices_tensors_are_staged_through_the_host(fresh_ranks):
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("The simulated device needs a newer torch.")

    def exercise():
        backend_jobs.start("shm")
        rank = dist.get_rank()
        total, gathered = torch.tensor([rank + 1.0]).to("sim"), torch.zeros(2).to("sim")
        dist.all_gather_into_tensor(gathered, total, async_op=True).wait()
        dist.all_reduce(total)
        module = nn.parallel.DistributedDataParallel(model().to("sim"))
        weights = trained(module, own_rows(), lambda seeded: torch.randn(12, 5, generator=seeded).to("sim"))
        return total.device.type, total.item(), gathered.cpu().tolist(), [weight.cpu() for weight in weights]

    for *facts, weights in fresh_ranks(2, DS_ACCELERATOR="sim").run(exercise):
        assert facts == ["sim", 3, [1, 2]]
        torch.testing.assert_close(weights, trained(model(), slice(None)))


@cache
def demo(backend, strategy, ranks):
    done = backend_jobs.rankwise(
        "demo", "--backend", backend, "--strategy", strategy, "--ranks", ranks, "--steps", 5, "--json"
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["metadata"]["backend"] == backend
    return result["losses"], {
        (op, size): row["count"] for op, rows in result["summary"].items() for size, row in rows.items()
    }


@backend_jobs.thorough
@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("fsdp", 3)])
def test_the_demo_gives_gloos_losses_and_call_counts(backend, strategy, ranks):
    (losses, counts), (gloo_losses, gloo_counts) = (
        demo(backend, strategy, ranks),
        demo("gloo", strategy, ranks),
    )
    assert losses == pytest.approx(gloo_losses, rel=1e-4)
    assert counts == gloo_counts
