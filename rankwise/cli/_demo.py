"""`rankwise demo`: a logged training run."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from rankwise._common.errors import InputError
from rankwise._demo.text import read_text
from rankwise.accelerator import set_accelerator
from rankwise.accelerator._common.backends import ALIASES
from rankwise.accelerator._common.drivers import why_not_shared
from rankwise.accelerator._common.variable import VARIABLES
from rankwise.accelerator._selection import accelerator_for_launching
from rankwise.cli._ranks import start_ranks

_MAX_RANKS = 256
_MAX_SHARING = 4  # each process's context takes about half a gigabyte of the device's memory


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
    share = _fit_to_devices(options)
    arguments = [json.dumps(vars(options))]
    return start_ranks("rankwise._demo", arguments, ranks=options.ranks, backend=options.backend, share=share)


def _fit_to_devices(options: argparse.Namespace) -> bool:
    """Whether the ranks will share a device. It picks a backend for that, or else moves them to the CPU."""
    accelerator = accelerator_for_launching()
    count = None if accelerator.name == "cpu" else accelerator._slots()
    if not count or count >= options.ranks:
        return False
    own = accelerator.communication_backend_name()
    found = f"This host has {count} {accelerator.name} device{'s' * (count > 1)} for {options.ranks} ranks"
    asked = (options.backend or "torch").strip().lower()
    if asked in (own, ALIASES.get(own)) and own != "gloo":
        raise InputError(f"{found}, and {asked} needs one for each. Leave out --backend, or lower --ranks.")
    too_many = f"at most {_MAX_SHARING} share one" if options.ranks > _MAX_SHARING else ""
    if reason := why_not_shared(accelerator.name) or too_many:
        print(f"rankwise demo: {found}, and {reason}, so they train on the CPU.", file=sys.stderr)
        # torch touches a device that it can see even in a job on the CPU, and loads Gaudi's package unasked.
        accelerator.set_visible_devices_envs(os.environ, [])
        os.environ.update({VARIABLES[0]: "cpu", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
        set_accelerator("cpu")
        return False
    if asked == "torch":
        from rankwise.comm._names import STAGED_GLOO

        # torch's own gloo takes no XPU tensors, and FSDP's waits for it do not show on the device's streams.
        options.backend = "gloo" if (accelerator.name, options.strategy) == ("cuda", "ddp") else STAGED_GLOO
        asked = "gloo"
    print(
        f"rankwise demo: {found}, so they share {'it' if count == 1 else 'the first'}, over {asked}.",
        file=sys.stderr,
    )
    return True


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write logs in --log-dir {folder}: {error.strerror}.") from None
