"""The `rankwise` command. A subcommand is a module with `main(argv) -> int`, imported only when run."""

import contextlib
import errno
import importlib
import os
import sys
from collections.abc import Sequence

from rankwise import __version__
from rankwise._common.errors import RankwiseError
from rankwise._common.words import suggest
from rankwise.accelerator import AcceleratorError

__all__: list[str] = []

_COMMANDS = {
    "demo": "train a small language model on several ranks and print its communication",
    "run": "start a script on one host or many",
    "report": "name the slow rank or explain the hang, from a folder of logs",
    "compare": "say whether a change made the job faster, from the logs of two runs",
    "watch": "follow a running job, and say when it hangs or slows down",
    "doctor": "show what is installed, found and chosen, and why",
    "bench": "measure latency and bandwidth, or find the slow device or host",
}


def _usage() -> str:
    commands = "\n".join(f"  {name:<9}{purpose}" for name, purpose in _COMMANDS.items())
    return f"usage: rankwise COMMAND [arguments]\n\n{commands}\n\nEach command explains itself with --help."


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    _fill_standard_streams()
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Python would complain again when it flushes at exit.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:  # the reader left early, as `| head` does
            return 141
        with contextlib.suppress(OSError):
            print(
                f"rankwise: Cannot write {error.filename or 'the output'}: {error.strerror}.", file=sys.stderr
            )
        return 1
    return status


def _fill_standard_streams() -> None:
    """Open /dev/null on any closed standard stream, or the next file or socket would get its descriptor."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r", errors="backslashreplace", closefd=False))


def _dispatch(argv: Sequence[str] | None) -> int:
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help", "--version"):
        print(f"rankwise {__version__}" if command == "--version" else _usage())
        return 0
    if command not in _COMMANDS:
        complaint = f"rankwise: {command!r} is not a command. {suggest(command, _COMMANDS)}"
        print(complaint if command else _usage(), file=sys.stderr)
        return 2
    try:
        status: int = importlib.import_module(f"rankwise.cli._{command}").main(arguments)
    except (RankwiseError, AcceleratorError) as error:
        print(f"rankwise {command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
