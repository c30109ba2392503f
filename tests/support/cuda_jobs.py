"""Plain PyTorch programs on CUDA and NCCL, each with a known right answer. None of them imports rankwise.

torchrun --nproc-per-node 2 tests/support/cuda_jobs.py ddp 1.2
"""

import ctypes
import functools
import gc
import json
import os
import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 256
LAYERS = 8
LAYER_MS = 10
AHEAD_MS = 1000


def start(timeout=120, eager=False):
    """With fewer cards than ranks they share one, which NCCL allows if each seems another host."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if torch.cuda.device_count() < size:
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
    device = torch.device("cuda", rank if torch.cuda.device_count() >= size else 0)
    torch.cuda.set_device(device)
    _sleep_units_per_ms()
    dist.init_process_group("nccl", timeout=timedelta(seconds=timeout), device_id=device if eager else None)


def stop():
    torch.cuda.synchronize()
    dist.destroy_process_group()


@functools.cache
def _sleep_units_per_ms():
    """`_sleep` counts clock cycles on a card, and nanoseconds over the fake driver."""
    if hasattr(ctypes.CDLL(None), "fake_contexts"):
        return 1e6
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**8)
    begin.record()
    torch.cuda._sleep(10**8)
    end.record()
    end.synchronize()
    return 10**8 / begin.elapsed_time(end)


def compute(ms):
    torch.cuda._sleep(int(ms * _sleep_units_per_ms()))


def buffer(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def get_ahead():
    """Line the ranks' devices up, and keep them busy while the hosts issue whatever follows."""
    dist.barrier()
    compute(AHEAD_MS)
    dist.all_reduce(buffer(4))


def functional_all_reduce(tensor):
    """In place, as compiled code does it."""
    return torch.ops._c10d_functional.all_reduce_(tensor, "sum", dist.group.WORLD.group_name)


def functional_exchange(tensor):
    rank, name = dist.get_rank(), dist.group.WORLD.group_name
    return torch.ops._c10d_functional.batch_p2p_ops(
        ["isend" if rank else "irecv"], [1 - rank], [0], [tensor], name
    )


def wait_tensors(tensors):
    return torch.ops._c10d_functional.wait_tensors(tensors)


def symmetric_ops():
    from torch.distributed import _symmetric_memory  # noqa: F401 (it defines some of them)

    return torch.ops.symm_mem


class Busy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ms):
        ctx.ms = ms
        compute(ms)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        compute(2 * ctx.ms)
        return gradient, None


class Layer(nn.Linear):
    def __init__(self, slowdown):
        super().__init__(WIDTH, WIDTH, device="cuda")
        self.ms = LAYER_MS * (slowdown if dist.get_rank() == 1 else 1)

    def forward(self, x):
        return Busy.apply(super().forward(x), self.ms)


def _train(model, steps, workers):
    optimizer, times = torch.optim.SGD(model.parameters(), lr=0.1), []
    options = {"multiprocessing_context": "fork"} if workers else {}
    loader = torch.utils.data.DataLoader(
        torch.zeros(4 * steps, WIDTH), 4, num_workers=int(workers), **options
    )
    for _ in range(2):  # so that workers fork after calls too
        for batch in loader:
            began = time.perf_counter()
            loss = model(batch.cuda()).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            times.append(time.perf_counter() - began)
    return {"step_ms": statistics.median(times) * 1e3, "reserved": torch.cuda.max_memory_reserved()}


def ddp(slowdown=1, steps=8, workers=0):
    """Rank 1's GPU takes `slowdown` times as long. A step computes for 240 ms otherwise."""
    layers = nn.Sequential(*(Layer(slowdown) for _ in range(LAYERS)))
    return _train(nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.25), int(steps), workers)


def fsdp(slowdown=1, steps=8, workers=0):
    """The same under FSDP2, which makes blocking calls on side streams."""
    from torch.distributed.fsdp import fully_shard

    layers = nn.Sequential(*(fully_shard(Layer(slowdown)) for _ in range(LAYERS)))
    return _train(fully_shard(layers), int(steps), workers)


def pipeline(slow):
    """Each rank is a stage, and stage `slow` takes half as long again."""
    rank, tensor = dist.get_rank(), buffer(2**24)
    for batch in range(100):
        if rank:
            dist.recv(tensor, rank - 1)
        compute(30 if rank == slow else 20)
        if rank + 1 < dist.get_world_size():
            dist.send(tensor, rank + 1)
        if batch % 10 == 9:
            torch.cuda.synchronize()


def _all_reduces(before_the_last):
    tensor = torch.ones(4, device="cuda")
    for step in range(6):
        if (dist.get_rank(), step) == (1, 5):
            before_the_last()
        dist.all_reduce(tensor)
        tensor[0].item()


def stuck_gpu():
    """A kernel on rank 1 does not end. Every host still issues the next all-reduce."""
    _all_reduces(lambda: compute(200_000))


def absent():
    """Rank 1 never makes its sixth all-reduce."""
    _all_reduces(lambda: time.sleep(200))


def unanswered_send():
    """Rank 0, ahead of its GPU, sends a second message that rank 1 never receives."""
    rank, tensor = dist.get_rank(), buffer(2**24)
    (dist.recv if rank else dist.send)(tensor, 1 - rank)
    compute(50)
    dist.all_reduce(tensor)
    if rank:
        time.sleep(200)
    dist.send(tensor, 1)
    torch.cuda.synchronize()


if __name__ == "__main__":
    gc.freeze()  # a full collection would add a delay that nobody planted
    start()
    result = globals()[sys.argv[1]](*map(float, sys.argv[2:]))
    os.write(1, f"{json.dumps(result)}\n".encode())
    stop()
