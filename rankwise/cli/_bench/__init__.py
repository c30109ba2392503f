"""`rankwise bench`: latency and bandwidth by message size, or the health of each device and link."""

import os
import sys

from rankwise._common.errors import InputError
from rankwise.cli._bench.options import parse
from rankwise.cli._ranks import start_ranks

_MAX_RANKS = 256


def main(argv: list[str]) -> int:
    options = parse(argv)
    if options.ranks is None and _is_a_rank():
        from rankwise.cli._bench.rank import run

        return run(options)
    ranks = _default_ranks() if options.ranks is None else options.ranks
    if options.ranks is None and ranks == 1 and not options.health:
        alone = "This host has one device, so there is no link to measure"
        if options.op == "send":
            raise InputError(f"{alone}. Start `rankwise bench` on several hosts, under a launcher.")
        print(f"rankwise bench: {alone}: the times are those of calls that move nothing.", file=sys.stderr)
    fewest = 2 if options.op == "send" else 1
    if not fewest <= ranks <= _MAX_RANKS:
        raise InputError(f"--ranks must be from {fewest} to {_MAX_RANKS} for {options.op}, not {ranks}.")
    return start_ranks("rankwise.cli._bench.rank", argv, ranks=ranks, backend=options.backend)


def _is_a_rank() -> bool:
    from rankwise.comm._bootstrap.discovery import discover

    return discover(os.environ).launcher is not None


def _default_ranks() -> int:
    from rankwise.accelerator._selection import accelerator_for_launching

    return accelerator_for_launching()._slots() or 2
