"""`rankwise bench`: latency and bandwidth by message size."""

import argparse
import os

from rankwise._errors import InputError
from rankwise._words import suggest
from rankwise.cli._ranks import start_ranks

_MAX_RANKS = 256
_OPERATIONS = (
    *("all_reduce", "inference_all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor"),
    *("reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single", "gather", "scatter"),
    *("send", "barrier"),
)
# nccl-tests' spellings, and the other half of a transfer.
_SPELLINGS = {name.replace("_", ""): name for name in _OPERATIONS} | {"sendrecv": "send", "recv": "send"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankwise bench",
        description="Measure a collective's latency and bandwidth by message size, and check its results.",
        epilog="To measure between hosts, start it as the job of a launcher and leave out --ranks: "
        "`srun rankwise bench`, or `rankwise run --hostfile FILE --no_local_rank --module rankwise bench`.",
    )
    add = parser.add_argument
    add("--ranks", type=int, metavar="N", help="processes to start (default: one per device; 2 on the CPU)")
    add("--backend", metavar="NAME", help="mpi, ccl, shm or one of torch's (default: the accelerator's)")
    add("--op", default="all_reduce", metavar="NAME", help=f"{', '.join(_OPERATIONS)} (default: the first)")
    add("--json", action="store_true", help="print the results as JSON, and nothing else")
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    op = _SPELLINGS.get(options.op.strip().lower().replace("_", "").replace("-", ""))
    if op is None:
        raise InputError(f"--op {options.op!r} is not an operation. {suggest(options.op, _OPERATIONS)}")
    if options.ranks is None and _is_a_rank():
        from rankwise.cli._bench_rank import measure

        return measure(op, options.backend, as_json=options.json)
    ranks = _default_ranks() if options.ranks is None else options.ranks
    fewest = 2 if op == "send" else 1
    if not fewest <= ranks <= _MAX_RANKS:
        raise InputError(f"--ranks must be from {fewest} to {_MAX_RANKS} for {op}, not {ranks}.")
    arguments = [op, options.backend or "torch", "json" if options.json else "table"]
    return start_ranks("rankwise.cli._bench_rank", arguments, ranks=ranks, backend=options.backend)


def _is_a_rank() -> bool:
    from rankwise.comm._bootstrap.discovery import discover

    return discover(os.environ).launcher is not None


def _default_ranks() -> int:
    from rankwise.accelerator._selection import accelerator_for_launching

    return accelerator_for_launching()._slots() or 2
