"""Plain PyTorch programs that are slow in a known way. They sleep, so that many can run at once."""

import gc
import os
import random
import subprocess
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def nothing(_rank, _step):
    return 0


def on(slow_rank, seconds):
    return lambda rank, _step: seconds * (rank == slow_rank)


def everywhere(seconds):
    return lambda _rank, _step: seconds


def uneven(rank, step):
    return random.Random(f"{rank} {step}").uniform(0, 0.2)


class Data(torch.utils.data.Dataset):
    def __init__(self, steps, delay):
        self.steps, self.delay, self.rank = steps, delay, dist.get_rank()

    def __len__(self):
        return self.steps

    def __getitem__(self, step):
        time.sleep(self.delay(self.rank, step))
        return torch.ones(4)


class Model(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, batch, work):
        work()
        return super().forward(batch).sum()


class Frozen(nn.Module):
    """TorchScript needs its source, which a function that is sent to a rank lacks."""

    def forward(self, x):
        with torch.no_grad():
            y = x.sin()
        return x + y


def save_checkpoint(seconds):
    time.sleep(seconds)


def train(steps=30, base=0.1, loading=nothing, forward=nothing, saving=nothing, workers=0, has_loader=True):
    """Each delay is a function of the rank and the step, in seconds."""
    model, rank = DistributedDataParallel(Model()), dist.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    loader = torch.utils.data.DataLoader(Data(steps, loading), **options)
    for step, batch in enumerate(loader if has_loader else torch.ones(steps, 4)):
        model(batch, lambda: time.sleep(base + forward(rank, step))).backward()  # noqa: B023
        optimizer.step()
        save_checkpoint(saving(rank, step))


def uneven_lengths(steps=30):
    model = DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seconds in (0.02 + uneven(dist.get_rank(), step) for step in range(steps)):
        model(torch.ones(int(1000 * seconds), 4), partial(time.sleep, seconds)).backward()
        optimizer.step()


def train_with(work, steps=25):
    model = DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.ones(4), work).backward()
        optimizer.step()


def collect_garbage():
    def work():
        until = time.monotonic() + 0.2
        while dist.get_rank() == 1 and time.monotonic() < until:
            gc.collect()
        time.sleep(0.05)

    train_with(work, steps=15)


def share_a_core():
    """Rank 1 has the same work as rank 0, and four other processes on its core."""
    cores, others = sorted(os.sched_getaffinity(0)), []
    os.sched_setaffinity(0, {cores[-dist.get_rank()]})
    if dist.get_rank() == 1:
        spin = "import time\nend = time.time() + 60\nwhile time.time() < end: pass"
        others = [subprocess.Popen([sys.executable, "-S", "-c", spin]) for _ in range(4)]

    def work():
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            pass

    try:
        train_with(work, steps=20)
    finally:
        for other in others:
            other.kill()


def run_out_of_batches():
    model = DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for _ in range(20 if dist.get_rank() else 40):
            model(torch.ones(4), lambda: time.sleep(0.1)).backward()
            optimizer.step()


def accumulate(micro_batches=(3, 3), optimizers=1, steps=15):
    model = DistributedDataParallel(Model())
    parts = [list(model.parameters())] if optimizers == 1 else [[own] for own in model.parameters()]
    optimizers = [torch.optim.SGD(part, lr=0.1) for part in parts]
    for _ in range(steps):
        with model.no_sync():
            for _ in range(micro_batches[dist.get_rank()] - 1):
                model(torch.ones(4), lambda: time.sleep(0.05)).backward()
        model(torch.ones(4), lambda: time.sleep(0.05)).backward()
        for optimizer in optimizers:
            optimizer.step()


def infer(loading=nothing, forward=nothing, steps=40):
    model, rank = Model(), dist.get_rank()
    with torch.no_grad():
        for step, batch in enumerate(torch.utils.data.DataLoader(Data(steps, loading))):
            result = model(batch, lambda: time.sleep(0.05 + forward(rank, step)))  # noqa: B023
            dist.all_reduce(result)
            dist.all_reduce(result)


def pipeline(last_stage=0.0, extra=nothing, steps=14):
    """Two stages, of ranks 0 and 1 and of ranks 2 and 3, on a mesh. A step has three micro-batches."""
    mesh, rank = (
        dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp")),
        dist.get_rank(),
    )
    model, tensor = Model(), torch.ones(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        seconds = 0.04 + last_stage * (rank // 2) + extra(rank % 2, step) / 3
        for _ in range(3):
            if rank >= 2:
                dist.recv(tensor, rank - 2, mesh.get_group("pp"))
            model(tensor, lambda: time.sleep(seconds)).backward()  # noqa: B023
            if rank < 2:
                dist.send(tensor, rank + 2, mesh.get_group("pp"))
        dist.all_reduce(model.weight.grad, group=mesh.get_group("dp"))
        optimizer.step()
