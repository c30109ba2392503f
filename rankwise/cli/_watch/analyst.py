"""The full analysis, in a process of its own, so that a long one does not delay the news of a hang."""

import multiprocessing
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from rankwise._common.errors import InputError, SetupError
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.summary import Summary
from rankwise.logging._render.trend import Trend, trend_of
from rankwise.logging._storage.follower import Follower
from rankwise.logging._storage.liveness import Liveness


@dataclass(frozen=True)
class Result:
    folder: Path
    summary: Summary
    trend: Trend | None
    is_alive: bool
    """Whether some rank still lives, even if it has stopped writing."""


class Analyst:
    """Analyses the newest run whenever it is asked to, one analysis at a time."""

    def __init__(self, log_dir: Path, stuck_after: float) -> None:
        self.busy = False
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, self._pipe, Follower(log_dir, stuck_after)), daemon=True
        )
        self._process.start()
        theirs.close()

    def begin(self, liveness: Liveness) -> None:
        """`liveness` is that of the process which has been watching the files."""
        self.busy = True
        try:
            self._pipe.send(liveness)
        except OSError:
            raise self._lost() from None

    def wait(self, seconds: float) -> bool:
        """Whether a result is ready within that time."""
        return self._pipe.poll(seconds)

    def take(self) -> tuple[Result | InputError, float]:
        """The result, or why the logs could not be read, and the CPU seconds that it took."""
        self.busy = False
        try:
            answer: tuple[Result | InputError, float] = self._pipe.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join(1)
        self._pipe.close()

    def _lost(self) -> SetupError:
        self._process.join(1)
        advice = " It may have run out of memory." if self._process.exitcode == -signal.SIGKILL else ""
        return SetupError(f"The process that analyses the logs ended with {self._process.exitcode}.{advice}")


def _serve(pipe: Connection, other_end: Connection, follower: Follower) -> None:
    other_end.close()  # so that this process ends with its parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        while True:
            follower.liveness = pipe.recv()
            began = time.process_time()
            pipe.send((_analyse(follower), time.process_time() - began))
    except (EOFError, ConnectionError):
        return


def _analyse(follower: Follower) -> Result | InputError:
    try:
        run = follower.read()
    except InputError as error:
        return error
    except OSError as error:  # the run was removed as it was being read
        return InputError(f"Cannot read {error.filename}: {error.strerror}.")
    summary = summary_of(run, analyse(run.job, run.stuck_after))
    is_alive = any(log.is_alive for log in run.job.logs)
    return Result(run.folder, summary, trend_of(run.job), is_alive)
