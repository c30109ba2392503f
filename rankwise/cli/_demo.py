"""`rankwise demo`: a logged training run."""

import argparse
import json
import tempfile
from pathlib import Path

from rankwise._common.errors import InputError
from rankwise._demo.text import read_text
from rankwise.cli._ranks import start_ranks

_MAX_RANKS = 256


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankwise demo",
        description="Train a small language model on several local ranks, and print its communication.",
    )
    add = parser.add_argument
    add("--ranks", type=int, default=2, metavar="N", help="processes to start (default: %(default)s)")
    add("--steps", type=int, default=60, metavar="N", help="training steps (default: %(default)s)")
    add(
        "--text", metavar="FILE", help="text to learn, in any encoding (default: Python's language reference)"
    )
    add("--strategy", choices=("ddp", "fsdp"), default="ddp", type=str.lower, help="(default: %(default)s)")
    add(
        "--backend",
        metavar="NAME",
        help="mpi, ccl, shm or one of torch's (default: the accelerator's library)",
    )
    add("--slow-rank", type=int, metavar="R", help="slow this rank's data loader by 40 ms a step")
    add("--log-dir", metavar="DIR", help="also write logs there, for `rankwise report DIR`")
    add("--json", action="store_true", help="print rank 0's summary and the losses as JSON, and nothing else")
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    if not 1 <= options.ranks <= _MAX_RANKS:
        raise InputError(f"--ranks must be from 1 to {_MAX_RANKS}, not {options.ranks}.")
    if options.steps < 1:
        raise InputError(f"--steps must be 1 or more, not {options.steps}.")
    if options.slow_rank is not None and not 0 <= options.slow_rank < options.ranks:
        raise InputError(f"--slow-rank must be from 0 to {options.ranks - 1}, not {options.slow_rank}.")
    if options.text is not None:
        read_text(Path(options.text))
    if options.log_dir:
        _check_writable(Path(options.log_dir).expanduser())
    return start_ranks(
        "rankwise._demo", [json.dumps(vars(options))], ranks=options.ranks, backend=options.backend
    )


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write logs in --log-dir {folder}: {error.strerror}.") from None
