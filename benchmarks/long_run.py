"""What one rank of a large, long job costs its host and its log folder, over torch's `fake` backend.

python benchmarks/long_run.py [state] [traffic] [groups] [steps]
"""

import gc
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import rankwise.comm


def start(size: int, folder: str | None) -> None:
    rankwise.comm.configure(log_dir=folder)
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())


def rates(seconds: float, work=lambda: time.sleep(0.1)) -> str:
    """Of this process, while it does `work` again and again."""
    process, changes = psutil.Process(), []
    sys.addaudithook(
        lambda event, args: (
            changes.append(event) if event == "os.rename" or (event == "open" and args[2] & 0o100) else None
        )
    )
    began, written, used = time.monotonic(), process.io_counters().write_chars, time.process_time()
    while (elapsed := time.monotonic() - began) < seconds:
        work()
    written, used = process.io_counters().write_chars - written, time.process_time() - used
    files = f"{len(changes)} creates or renames in {seconds:g} s"
    return f"{files}, {written / elapsed / 1e3:.2f} kB/s, {used / elapsed:.1%} of a core"


def idle() -> str:
    """A rank that goes quiet first writes where it is, so the first seconds are left out."""
    return [rates(seconds) for seconds in (5, 10)][-1]


def state(folder: str, size: int) -> None:
    start(size, folder)
    mesh = dist.device_mesh.init_device_mesh("cpu", (size // 8, 4, 2), mesh_dim_names=("dp", "cp", "tp"))
    for group in (None, *mesh.get_all_groups()):
        dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group()
    print(
        f"Among {size:,} ranks, a state is {next(Path(folder).glob('*/rank0.json')).stat().st_size:,} bytes."
    )


def traffic(folder: str, size: int) -> None:
    def step() -> None:
        for elements in range(1, 21):
            dist.all_reduce(torch.ones(elements))
        rankwise.comm.step()
        time.sleep(0.1)

    start(size, folder)
    rates(20, step)
    print(f"Among {size:,} ranks, 200 calls a second: {rates(20, step)}.")
    print(f"Idle: {idle()}.")


def groups(folder: str, logged: bool) -> None:
    start(2048, folder if logged else None)
    before = psutil.Process().memory_info().rss
    for _ in range(3000):
        group = dist.new_group([0, *(torch.randperm(2047)[:1023] + 1).tolist()])
        dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)
    gc.collect()
    grown = (psutil.Process().memory_info().rss - before) / 1e6
    print(
        f"3,000 groups of 1,024 random ranks, logging {'on' if logged else 'off'}: {grown:.1f} MB more."
        f" Then idle: {idle()}."
    )


def steps(folder: str, count: int) -> None:
    start(8, folder)
    tensor = torch.ones(1)
    for step in range(1, count + 1):
        rankwise.comm.step()
        if step % 10 == 0:
            dist.all_reduce(tensor)
        if step in (count // 5, count):
            files = sum(path.stat().st_size for path in Path(folder).glob("*/*"))
            print(
                f"After {step:,} steps: {psutil.Process().memory_info().rss / 1e6:.0f} MB resident, "
                f"{files / 1e6:.2f} MB of files."
            )


if __name__ == "__main__":
    cases = {state: (16, 16384), traffic: (8, 16384), groups: (False, True), steps: (10**7,)}
    for function, arguments in cases.items():
        for argument in arguments if function.__name__ in sys.argv[1:] or not sys.argv[1:] else ():
            with tempfile.TemporaryDirectory() as folder:
                process = multiprocessing.get_context("fork").Process(
                    target=function, args=(folder, argument)
                )
                process.start()
                process.join()
