"""The log of a rank that waits in `init_process_group`. Until the ranks have met, they share no run."""

import contextlib
import dataclasses
import math
import os
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from rankwise._common import process
from rankwise._common.background import Background
from rankwise._common.stacks import stacks_of
from rankwise.logging._model.records import Identity
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._storage.format import encode_state
from rankwise.logging._storage.writer import TIMEOUT_SECONDS, replace_file

_FIRST_SECONDS = 0.3  # a quicker start writes nothing
_MAX_PAUSE_SECONDS = 1.8  # under the silence that counts as death
_BUSY_SHARE = 0.05  # of a core


def _mark(host: str, pid: int) -> str:
    return f"{zlib.crc32(f'{host} {pid}'.encode()):08x}"


class _Siblings:
    """The ranks on this host that have yet to come. They have no log, so a waiting rank looks at them."""

    def __init__(self, log_dir: Path, host: str) -> None:
        self._log_dir, self._host, self._seen_at, self._worked_at = log_dir, host, 0, 0
        self._used: dict[int, float] = {}

    def worked_at(self) -> int:
        """When a process with this one's parent and program, or a child of that, last used a core."""
        import psutil

        now, earlier, self._used = time.perf_counter_ns(), self._used, {}
        with contextlib.suppress(psutil.Error, OSError):
            program, waiting = (
                psutil.Process().cmdline()[:2],
                {name[-13:-5] for name in os.listdir(self._log_dir)},
            )
            for own in psutil.Process(os.getppid()).children():
                if _mark(self._host, own.pid) not in waiting and own.cmdline()[:2] == program:
                    self._used[own.pid] = sum(
                        sum(part.cpu_times()[:4]) for part in (own, *own.children(True))
                    )
        spent = (used - earlier.get(pid, used) for pid, used in self._used.items())
        if max(spent, default=0) * 1e9 > _BUSY_SHARE * (now - self._seen_at):
            self._worked_at = now
        self._seen_at = now
        return self._worked_at


@contextlib.contextmanager
def start_up_log(
    log_dir: Path, identity: Identity, helper_of: str, background: Background | None = None
) -> Iterator[None]:
    """Keeps a file in the log folder while the block runs, and leaves it there unless the block succeeds."""
    caller, recorder, opened_at = threading.current_thread(), Recorder(1), time.time_ns()
    accumulator, done = recorder.open_accumulator(), threading.Event()
    failure: list[tuple[tuple[str, ...], str]] = []
    path = log_dir / f"starting-rank{identity.rank}-{_mark(identity.host, os.getpid())}.json"
    siblings, waited_ns, written_at = _Siblings(log_dir, identity.host), 0, accumulator.since

    def write() -> None:
        nonlocal waited_ns, written_at
        log = recorder.snapshot(accumulator, identity)
        # A longer gap is time in which the process was suspended.
        waited_ns += min(log.taken_at - written_at, int(_MAX_PAUSE_SECONDS * 1.5e9))
        written_at = log.taken_at
        stack, error = failure[0] if failure else (process.lines_of(stacks_of([caller])[caller]), "")
        log = dataclasses.replace(
            log,
            still_ns=waited_ns,
            worked_at=siblings.worked_at() if waited_ns > 1e9 and not failure else 0,
            stage="starting",
            status="exited" if failure else "running",
            stack=stack,
            error=error,
        )
        about = {"process": process.describe(), "script": process.script(), "helper_of": helper_of}
        log_dir.mkdir(parents=True, exist_ok=True)
        replace_file(path, encode_state(log, opened_at=opened_at, restarts=process.restart_count(), **about))

    def poll() -> float:
        is_over = done.is_set()
        with contextlib.suppress(Exception):  # the run's own writer will say if the folder is unusable
            path.unlink() if is_over and not failure else write()
        if is_over:
            written.set()
        waited = (time.time_ns() - opened_at) / 1e9
        return math.inf if is_over else min(max(waited / 2, _FIRST_SECONDS), _MAX_PAUSE_SECONDS)

    background, written = background or Background(), threading.Event()
    background.schedule(poll, _FIRST_SECONDS)
    try:
        yield
    except BaseException as error:
        failure.append(process.fatal_exception(error))
        raise
    finally:
        done.set()
        background.schedule(poll)
        written.wait(TIMEOUT_SECONDS)
