"""One run of the launcher, from options to exit status."""

import contextlib
import os
import sys
from collections.abc import Iterator

from rankwise._errors import SetupError
from rankwise.launcher._controller.main import Session
from rankwise.launcher._plan.dry_run import describe
from rankwise.launcher._plan.options import LEVELS, Options
from rankwise.launcher._plan.placement import make_plan


def launch(options: Options) -> int:
    def warn(text: str) -> None:
        if LEVELS.index(options.log_level) <= LEVELS.index("warning"):
            print(f"rankwise run: {text}", file=sys.stderr)

    plan = make_plan(options, warn)
    if options.dry_run:
        for line in describe(plan):
            print(line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
        return 0
    _fill_standard_streams()
    with _pid_file() if options.save_pid else contextlib.nullcontext():
        return Session(plan).run()


def _fill_standard_streams() -> None:
    """If one is closed, as by `<&-`, the next pipe or socket would take its place."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


@contextlib.contextmanager
def _pid_file() -> Iterator[None]:
    path = f"/tmp/{os.getpid()}.deepspeed"  # the place where scripts written for DeepSpeed look
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with open(path, "x") as file:
            file.write(str(os.getpid()))
    except OSError as error:
        raise SetupError(f"--save_pid cannot write {path}: {error.strerror}.") from None
    print(f"rankwise run: process id {os.getpid()}, saved in {path}", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
