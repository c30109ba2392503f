"""All-reduce on 2 ranks over each installed backend, beside its peers in the same processes.

    python benchmarks/backends.py            latency at 4 KB, 1 MB and 16 MB, and the ratios between them
    python benchmarks/backends.py --demo     the demo's time per step on each backend

DeepSpeed's shared-memory kernel is measured too where DeepSpeed and a C++ compiler are installed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

SIZES = {"4 KB": (4 << 10, 100), "1 MB": (1 << 20, 40), "16 MB": (16 << 20, 8)}  # bytes, calls in a round
ROUNDS = 15
RATIOS = [
    ("gloo", "shm"),
    ("DeepSpeed", "shm"),
    ("DeepSpeed", "inference_all_reduce"),
    ("shm", "local add"),
    ("mpi", "bare mpi4py"),
    ("gloo", "mpi"),
    ("gloo", "ccl"),
]


def installed():
    from rankwise.comm.backends._installed import availability

    return [backend.name for backend in availability() if backend.available]


def contenders(backends):
    """For each, a function that takes a tensor and returns the call to time."""
    import torch

    import rankwise.comm as dist

    def through(group):
        return lambda tensor: lambda: dist.all_reduce(tensor, group=group)

    dist.init_distributed("gloo", verbose=False)
    found = {"gloo": through(None)}
    found |= {name: through(dist.new_group(backend=f"rankwise_{name}")) for name in backends}
    found["inference_all_reduce"] = lambda tensor: lambda: dist.inference_all_reduce(tensor)
    if "mpi" in backends:
        from mpi4py import MPI

        def bare(tensor):
            array = tensor.numpy()
            return lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)

        found["bare mpi4py"] = bare
    if find_spec("deepspeed"):
        os.environ["LOCAL_SIZE"] = "2"  # its launcher's variable, without which the kernel is not set up
        import deepspeed.comm

        deepspeed.comm.init_distributed("gloo", verbose=False)
        if deepspeed.comm.comm.cdb.shm_comm_op is not None:
            dist.barrier()  # all have mapped its files, which it never removes
            for file in Path("/dev/shm").glob(f"deepspeed_*_{os.environ['MASTER_PORT']}_*"):
                file.unlink(missing_ok=True)
            found["DeepSpeed"] = lambda tensor: lambda: deepspeed.comm.inference_all_reduce(tensor)

    def add(tensor):
        other = torch.zeros_like(tensor)
        return lambda: tensor.add_(other)

    return found | {"local add": add}


def measure(backends):
    import torch

    import rankwise.comm as dist

    found = contenders(backends)
    for name, make in found.items():
        make(tensor := torch.full((1 << 18,), dist.get_rank() + 1.0))()
        assert name == "local add" or tensor.eq(3).all(), f"{name} gave a wrong sum"
    medians = {name: [] for name in found}
    for nbytes, calls in SIZES.values():
        tensor, times = torch.zeros(nbytes // 4), {name: [] for name in found}
        for _ in range(ROUNDS):  # the contenders take turns, so that a slow spell falls on all of them
            for name, make in found.items():
                call = make(tensor)
                dist.barrier()
                call(), call()
                for _ in range(calls):
                    start = time.perf_counter()
                    call()
                    times[name].append((time.perf_counter() - start) * 1e6)
        for name in found:
            medians[name].append(statistics.median(times[name]))
    if dist.get_rank() == 0:
        print(f"{'All-reduce, microseconds':<36}" + "".join(f"{size:>10}" for size in SIZES))
        for name, row in medians.items():
            print(f"{name:<36}" + "".join(f"{value:>10.1f}" for value in row))
        print("Ratio of times")
        for first, second in RATIOS:
            if first in medians and second in medians:
                ratios = (a / b for a, b in zip(medians[first], medians[second], strict=True))
                print(f"{f'{first} / {second}':<36}" + "".join(f"{ratio:>10.2f}" for ratio in ratios))


def demo_step_ms(backend, strategy):
    """The median time between the starts of steps on rank 0, from the demo's own log."""
    from rankwise.logging import load

    with tempfile.TemporaryDirectory() as logs:
        command = ["demo", "--backend", backend, "--strategy", strategy, "--steps", "40", "--log-dir", logs]
        done = subprocess.run([sys.executable, "-m", "rankwise", *command, "--json"], capture_output=True)
        assert done.returncode == 0, done.stderr
        records, starts = load(logs), {}
    for rank, step, start in zip(records["rank"], records["step"], records["start"], strict=True):
        if rank == 0 and step >= 10:
            starts.setdefault(step, start)
    times = list(starts.values())
    return statistics.median(b - a for a, b in pairwise(times)) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--demo", nargs="*", metavar="BACKEND", help="time the demo (default: every backend)")
    parser.add_argument("--as-rank", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank is not None:
        return measure(args.as_rank)
    if args.demo is not None:
        for backend in args.demo or ["gloo", *installed()]:
            times = (f"{strategy} {demo_step_ms(backend, strategy):6.1f} ms" for strategy in ("ddp", "fsdp"))
            print(f"{backend:<6}", *times, sep="  ", flush=True)
        return 0
    from rankwise.cli._ranks import start_ranks

    backends = installed()
    os.chdir(Path(__file__).parent)
    os.environ["OMP_NUM_THREADS"] = "1"
    starter = "mpi" if "mpi" in backends else None
    return start_ranks(Path(__file__).stem, ["--as-rank", *backends], ranks=2, backend=starter)


if __name__ == "__main__":
    sys.exit(main())
