"""Plain PyTorch programs that hang in known ways. A comment marks each line that a report should name."""

import ctypes
import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

FOREVER = 600
JOBS = {}


def job(size=2, *, starts=True):
    return lambda program: JOBS.update({program.__name__: (program, size, starts)}) or program


def some_calls():
    for _ in range(3):
        dist.all_reduce(torch.ones(4))


@job(3)
def blocked(rank, folder):
    some_calls()
    if rank == 0:
        os.read(os.pipe()[0], 1)  # a read
    while not (folder / "never").exists():
        time.sleep(0.2)  # a poll


@job(1)
def evaluating(rank, folder):
    some_calls()
    for _ in range(5 * FOREVER):
        time.sleep(0.2)  # a batch


@job(3, starts=False)
def late(rank, folder):
    if rank < 2:
        dist.init_process_group("gloo")


@job()
def lingering(rank, folder):
    some_calls()
    dist.destroy_process_group()
    if rank == 0:
        os._exit(0)
    time.sleep(FOREVER)  # an upload


@job()
def validating_alone(rank, folder):
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    )
    model(torch.randn(4, 2)).sum().backward()
    if rank == 0:
        model.eval()(torch.randn(4, 2))  # the validation
    dist.barrier()  # the barrier


def total(tensor):
    dist.all_reduce(tensor)


@job()
def extra_metric(rank, folder):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for step in range(5):
        total(torch.ones(4000))  # the gradients
        total(torch.ones(1))
        if (rank, step) == (0, 3):
            total(torch.ones(1))  # the metric


@job()
def racing(rank, folder):
    def save():
        dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))  # the save

    some_calls()
    if rank == 0:
        threading.Thread(target=save).start()
        time.sleep(FOREVER)
    dist.barrier()  # the race


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        parent = os.getppid()
        while (os.environ["RANK"], index) == ("1", 3) and os.getppid() == parent:
            time.sleep(0.2)  # the sample
        return torch.ones(1)


@job()
def loading(rank, folder):
    for batch in torch.utils.data.DataLoader(Samples(), num_workers=1, multiprocessing_context="fork"):
        dist.all_reduce(batch)


@job()
def holding_the_gil(rank, folder):
    some_calls()
    if rank == 1:
        time.sleep(3)  # just before
        ctypes.PyDLL(None).sleep(FOREVER)  # the C code
    some_calls()


@job(1)
def passing_the_gil(rank, folder):
    some_calls()
    for _ in range(FOREVER):
        ctypes.PyDLL(None).usleep(1_200_000)


@job()
def saving(rank, folder):
    def slow_disk():
        while os.read(out, 4096):
            time.sleep(0.1)

    some_calls()
    if rank == 0:
        out, into = os.pipe()
        threading.Thread(target=slow_disk, daemon=True).start()
        os.write(into, bytes(2**25))  # the checkpoint
    some_calls()


@job()
def over_quota(rank, folder):
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    for _ in range(FOREVER):
        some_calls()
        time.sleep(0.2)


@job(1)
def ending_over_quota(rank, folder):
    while not any(folder.glob("ending_over_quota/*/rank0.json")):
        time.sleep(0.1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    some_calls()
    dist.destroy_process_group()
    os._exit(0)


@job(1, starts=False)
def alone(rank, folder):
    def train():
        optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)])
        for _ in range(3):
            weight.sum().backward()
            optimizer.step()
        threading.Event().wait()  # a lock

    threading.Thread(target=train).start()
    time.sleep(FOREVER)


def spawned(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    some_calls()
    if rank == 1:
        raise KeyError("label")  # the exception
    time.sleep(FOREVER)


@job(1, starts=False)
def spawning(rank, folder):
    torch.multiprocessing.start_processes(spawned, nprocs=2, start_method="fork")


@job(1)
def with_a_helper(rank, folder):
    some_calls()
    helper = "from torch.distributed import *; init_process_group('gloo', None, None, 1, 0, HashStore())"
    subprocess.run([sys.executable, "-c", helper], check=True)


def start(name, folder):
    import rankwise.comm  # noqa: F401 (torch would load it, but the ranks are forked with torch loaded)

    program, _, starts = JOBS[name]
    if starts:
        dist.init_process_group("gloo")
    program(int(os.environ["RANK"]), folder)


def line(comment):
    """`file:number ` of the line that ends in this comment."""
    lines = Path(__file__).read_text().splitlines()
    [number] = [number for number, text in enumerate(lines, 1) if text.endswith(f"  # {comment}")]
    return f"hung_jobs.py:{number} "
