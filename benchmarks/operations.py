"""Every operation on 2 ranks over each installed backend, against torch's own call on gloo.

    python benchmarks/operations.py [OPERATION ...]

All run in the same two processes and take turns. A figure is a median time against gloo's: lower is better.
"""

import os
import statistics
import sys
import time
from pathlib import Path

SIZES = {"256 B": (256, 30, 9), "200 KB": (200_000, 10, 9), "48 MB": (48_000_000, 1, 5)}  # calls, rounds


def operations(nbytes):
    """Each takes the module to call and a group."""
    import torch

    rank = torch.distributed.get_rank()
    whole, other, part = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4), torch.zeros(nbytes // 8)
    parts, more = ([part.clone(), part.clone()] for _ in range(2))
    on_root = None if rank else parts

    def there_and_back(dist, group):
        for function in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
            function(whole, 1 - rank, group)

    def swap(dist, group):
        entries = [
            dist.P2POp(dist.isend, whole, 1 - rank, group),
            dist.P2POp(dist.irecv, other, 1 - rank, group),
        ]
        for work in dist.batch_isend_irecv(entries):
            work.wait()

    return {
        "all_reduce": lambda dist, group: dist.all_reduce(whole, group=group),
        "all_reduce, async": lambda dist, group: dist.all_reduce(whole, group=group, async_op=True).wait(),
        "all_reduce, MAX": lambda dist, group: dist.all_reduce(whole, dist.ReduceOp.MAX, group),
        "reduce": lambda dist, group: dist.reduce(whole, 0, group=group),
        "reduce_scatter_tensor": lambda dist, group: dist.reduce_scatter_tensor(part, whole, group=group),
        "broadcast": lambda dist, group: dist.broadcast(whole, 0, group),
        "all_gather_into_tensor": lambda dist, group: dist.all_gather_into_tensor(whole, part, group),
        "all_gather": lambda dist, group: dist.all_gather(parts, part, group),
        "all_to_all_single": lambda dist, group: dist.all_to_all_single(other, whole, group=group),
        "all_to_all": lambda dist, group: dist.all_to_all(parts, more, group),
        "gather": lambda dist, group: dist.gather(part, on_root, 0, group),
        "scatter": lambda dist, group: dist.scatter(part, on_root, 0, group),
        "send and recv": there_and_back,
        "batch_isend_irecv": swap,
    }


def measure(backends, wanted):
    import warnings

    import torch

    import rankwise.comm

    warnings.simplefilter("ignore", FutureWarning)
    rankwise.comm.init_distributed("gloo", verbose=False)
    contenders = {"torch": (torch.distributed, None), "gloo": (rankwise.comm, None)}
    for name in backends:
        contenders[name] = rankwise.comm, rankwise.comm.new_group(backend=f"rankwise_{name}")
    rows = {}
    for nbytes, calls, rounds in SIZES.values():
        for operation, call in operations(nbytes).items():
            if wanted and operation not in wanted:
                continue
            times = {name: [] for name in contenders}
            for _ in range(rounds + 1):
                for name, (dist, group) in contenders.items():
                    rankwise.comm.inference_all_reduce(torch.zeros(1))
                    start = time.perf_counter()
                    for _ in range(calls):
                        call(dist, group)
                    slower = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
                    rankwise.comm.inference_all_reduce(slower, rankwise.comm.ReduceOp.MAX)
                    times[name].append(slower.item() / calls)
            bare, *others = (statistics.median(own[1:]) for own in times.values())
            rows.setdefault(operation, []).append(
                f"{bare * 1e6:8.0f}" + "".join(f"{own / bare:6.2f}" for own in others)
            )
    if torch.distributed.get_rank() == 0:
        names = f"{'µs':>8}" + "".join(f"{name:>6}" for name in ("gloo", *backends))
        print(f"{'':<24}" + "".join(f"{size:>{len(names)}}" for size in SIZES))
        for operation, cells in {"": [names] * len(SIZES), **rows}.items():
            print(f"{operation:<24}" + "".join(cells))


def main():
    from rankwise.cli._ranks import start_ranks
    from rankwise.comm.backends._installed import availability

    backends = [backend.name for backend in availability() if backend.available]
    if sys.argv[1:2] == ["--as-rank"]:
        return measure(backends, sys.argv[2:])
    os.chdir(Path(__file__).parent)
    os.environ["OMP_NUM_THREADS"] = "1"
    starter = "mpi" if "mpi" in backends else None
    return start_ranks(Path(__file__).stem, ["--as-rank", *sys.argv[1:]], ranks=2, backend=starter)


if __name__ == "__main__":
    sys.exit(main())
