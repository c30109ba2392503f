"""What logging adds to one all-reduce, in time and in memory, beside DeepSpeed where it is installed.

    python benchmarks/logging_cost.py [time | memory | flat]

Calls go to torch's `fake` backend, which does nothing, so all that is measured is the layer above it.
"""

import gc
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
import torch
import torch.distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

import rankwise.comm
from rankwise.logging._model.settings import DEFAULT_WINDOW

HAS_PEER = importlib.util.find_spec("deepspeed") is not None
ROUNDS, CALLS = 11, 20_000
TENSOR = torch.ones(4)


def start(library):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    comm = importlib.import_module(f"{library}.comm")
    comm.init_distributed()
    return comm


def microseconds(all_reduce, calls=CALLS):
    began = time.perf_counter()
    for _ in range(calls):
        all_reduce(TENSOR)
    return (time.perf_counter() - began) / calls * 1e6


def time_per_call():
    ours, samples = start("rankwise"), {}
    peer = start("deepspeed") if HAS_PEER else None

    def sample(name, comm, **settings):
        bare = microseconds(torch.distributed.all_reduce)
        comm.configure(**settings)
        samples.setdefault(name, []).append(microseconds(comm.all_reduce) - bare)
        samples.setdefault("torch alone", []).append(bare)
        comm.configure(enabled=False)
        comm.reset_log()

    def sample_all(**with_files):
        for _ in range(ROUNDS):
            sample(f"rankwise, on{', with files' * bool(with_files)}", ours, enabled=True, **with_files)
            if not with_files:
                sample("rankwise, off", ours, enabled=False)
            if peer:
                sample(f"DeepSpeed, {'on' if with_files else 'off'}", peer, enabled=bool(with_files))

    with tempfile.TemporaryDirectory() as folder:
        sample_all()
        sample_all(log_dir=folder)
        torch.distributed.destroy_process_group()
    medians = {name: statistics.median(values) for name, values in samples.items()}
    print(f"torch alone takes {medians.pop('torch alone'):.1f} µs. Added to that, median of {ROUNDS} rounds:")
    for name, added in sorted(medians.items()):
        theirs = medians.get(f"DeepSpeed, {name.split(', ')[1]}") if name.startswith("rankwise") else None
        print(f"  {name:<26}{added:6.1f} µs" + (f"   {added / theirs:.2f} of DeepSpeed's" if theirs else ""))


def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def growth(library, calls, parts=1):
    comm = start(library)
    comm.configure(enabled=True)
    microseconds(comm.all_reduce, 2 * DEFAULT_WINDOW)
    before = megabytes()
    for part in range(1, parts + 1):
        microseconds(comm.all_reduce, calls // parts)
        print(
            f"{library:<10} {megabytes() - before:+6.1f} MB after {part * calls // parts:,} more calls",
            flush=True,
        )
    assert comm.get_comm_operation_count() == 2 * DEFAULT_WINDOW + calls


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["time"]:
            time_per_call()
        case ["memory"]:
            for library in ["rankwise"] + ["deepspeed"] * HAS_PEER:
                subprocess.run([sys.executable, __file__, "memory", library], check=True)
        case ["memory", library]:
            growth(library, 500_000)
        case ["flat"]:
            growth(rankwise.__name__, 10_000_000, parts=5)
        case _:
            sys.exit(__doc__)
