"""The controller's entry point: it plans the job, and runs it again after a failure if that is allowed."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

from rankwise._common.errors import SetupError
from rankwise.launcher._controller.attempt import Attempt
from rankwise.launcher._controller.console import say
from rankwise.launcher._controller.meeting import HOST_WAIT
from rankwise.launcher._controller.signals import Signals
from rankwise.launcher._plan.dry_run import describe
from rankwise.launcher._plan.options import Options
from rankwise.launcher._plan.placement import Plan, make_plan


def launch(options: Options, log_reader: str) -> int:
    """Plan and run a job, and return its exit status. `log_reader` is the module that diagnoses its logs."""

    def warn(text: str) -> None:
        if options.logs("warning"):
            say(text)

    plan = make_plan(options, warn)
    if options.dry_run:
        for line in describe(plan):
            print(line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
        return 0
    with _pid_file() if options.save_pid else contextlib.nullcontext():
        with Signals() as signals:
            last, status = _run_attempts(plan, log_reader, signals)
        if not signals.stop:
            with contextlib.suppress(KeyboardInterrupt):
                last.explain()
        return status


def _run_attempts(plan: Plan, log_reader: str, signals: Signals) -> tuple[Attempt, int]:
    """The last attempt, and the job's exit status."""
    restarts, most, lost_output = 0, plan.options.max_restarts, False
    while True:
        attempt, status = _run_attempt(plan, restarts, log_reader, signals)
        restarts, lost_output = attempt.restarts, lost_output or attempt.lost_output
        if not status or attempt.is_final:
            return attempt, status or int(lost_output)
        if restarts == most:
            if most:
                say(f"The job failed in all {most + 1} attempts that --max_restarts {most} allows.")
            return attempt, status
        if signals.stop:  # it came after the ranks had ended
            say(f"The job is not restarted, since the launcher got {signals.stop.name}.")
            return attempt, 128 + signals.stop
        restarts += 1
        say(f"Restarting the job: restart {restarts} of {most}.")


def _run_attempt(plan: Plan, restarts: int, log_reader: str, signals: Signals) -> tuple[Attempt, int]:
    """A restart waits for other hosts, since the one that ended the last attempt may be rebooting."""
    deadline, pause = time.monotonic() + HOST_WAIT, 0.5
    while True:
        attempt = Attempt(plan, restarts, signals.new_events(), log_reader)
        try:
            return attempt, attempt.run()
        except SetupError as error:
            if not (plan.remote and restarts) or (left := deadline - time.monotonic()) <= 0:
                raise
            say(f"{error}\nTrying again, for up to {left:.0f} s more.")
        signals.sleep(pause)
        pause = min(2 * pause, 30)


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
    say(f"process id {os.getpid()}, saved in {path}")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
