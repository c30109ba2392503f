"""Running a worker's threads: in this process if there is only one, and otherwise in a process each."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from rankwise.accelerator import get_accelerator
from rankwise.accelerator._selection import accelerator_for
from rankwise.analyzer._distributed.progress import Report
from rankwise.analyzer._map import serialization
from rankwise.analyzer._map.hooks import map_thread
from rankwise.analyzer._model.errors import AnalysisError, ErrorInfo, samples
from rankwise.analyzer._model.scores import Scores
from rankwise.analyzer._model.spec import AnalysisSpec

_POLL_SECONDS, _START_POLL_SECONDS = 0.05, 0.005
# A forked child can inherit a lock that another thread held, and then never returns from fork(). On some
# releases of Python 3.10 and 3.11 one of gloo's threads is enough (python/cpython#112275).
_FORK_SECONDS, _FORK_TRIES = 10.0, 3
# The errors of torch and the drivers when a forked process uses a device that its parent had initialized.
_BAD_FORK = re.compile(r"in (a )?forked subprocess|error: initialization error")


def map_threads(spec: AnalysisSpec, threads: Sequence[int], report: Report) -> list[Scores]:
    """The scores of each of this worker's given threads."""
    if spec.threads == 1:
        return [map_thread(spec, 0, report)]
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    warn = logging.getLogger("rankwise").warning
    for _ in range(_FORK_TRIES):
        try:
            return _map_in_parallel(spec, threads, report, method)
        except _StuckFork:
            warn("rankwise: a forked process did not start within %g s, and was ended.", _FORK_SECONDS)
        except _BadFork:
            warn(
                "rankwise: a forked process cannot use the device, so the map starts again in spawned ones. "
                "Call multiprocessing.set_start_method('spawn') first to save that step."
            )
            return _map_in_parallel(spec, threads, report, "spawn")
    raise AnalysisError(
        f"Forked processes were stuck before they started, {_FORK_TRIES} times over, so nothing was written. "
        "Call multiprocessing.set_start_method('spawn') first, or use num_threads=1."
    )


class _BadFork(Exception):
    """A forked process tried to use a device."""


class _StuckFork(Exception):
    """A forked process never returned from fork()."""


def _map_in_parallel(spec: AnalysisSpec, threads: Sequence[int], report: Report, method: str) -> list[Scores]:
    shards = spec.shards(spec.worker)
    busy = [thread for thread in threads if shards[thread] or spec.hooks]
    with tempfile.TemporaryDirectory(prefix="rankwise-map-") as scratch, contextlib.ExitStack() as cleanup:
        files = {thread: Path(scratch, str(thread)) for thread in busy}
        if method == "fork":
            time.sleep(_START_POLL_SECONDS)  # stuck forks are rare once the last collective's thread is idle
        else:
            serialization.pack(spec, files.values(), method)
        processes = [cleanup.enter_context(_MapProcess(spec, t, file, method)) for t, file in files.items()]
        if method == "fork":
            _await_start(processes)
        running = processes
        while running:
            wait([process.pipe for process in running], _POLL_SECONDS)
            running = [process for process in running if not process.has_finished()]
            report(sum(process.done.value for process in processes))
        cleanup.close()  # so that the processes' memory is free before their scores are loaded
        return [_load(files[thread]) if thread in files else {} for thread in threads]


class _MapProcess:
    """The process of one thread. A pool would not do: it can neither kill a task nor say which one died.

    `file` brings the spec to a process that is not forked, and takes the scores back. The pipe carries only
    the outcome: None, or an `ErrorInfo`.
    """

    def __init__(self, spec: AnalysisSpec, thread: int, file: Path, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self._shard, self._method = spec.shards(spec.worker)[thread], method
        self.started, self.done = context.RawValue("b"), context.RawValue("q")
        self.pipe, theirs = context.Pipe(duplex=False)
        inherited, device = (spec, None) if method == "fork" else (None, _device())
        arguments = inherited, thread, device, file, theirs, self.started, self.done
        self.process = context.Process(target=_run, args=arguments)
        with theirs:
            self.process.start()

    def __enter__(self) -> "_MapProcess":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.process.kill()
        self.process.join()
        self.pipe.close()

    def has_finished(self) -> bool:
        """Whether the scores are in the file. Raises if the process failed or died."""
        alive = self.process.is_alive()  # checked first, since it may send its outcome and exit at any time
        if not self.pipe.poll():
            if alive:
                return False
            raise self._died()
        try:
            failure = self.pipe.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if failure is not None:
            bad_fork = self._method == "fork" and _BAD_FORK.search(failure.message)
            raise _BadFork if bad_fork else failure.exception()
        return True

    def _died(self) -> AnalysisError:
        self.process.join()
        code, hint = self.process.exitcode, ""
        end = f"exited with status {code}"
        if code < 0:
            end = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL:
            hint = " If memory ran out, lower num_threads or batch_size."
        elif not self.started.value and (method := self._method) != "fork":
            hint = f" With the {method} start method, the script needs an `if __name__ == '__main__':` guard."
        task = f" while it mapped {samples(self._shard)}" if self.started.value else ""
        return AnalysisError(f"A worker process {end}{task}, so nothing was written.{hint}")


def _await_start(processes: Sequence[_MapProcess]) -> None:
    """Counts polls instead of reading the clock, so that a suspended job is not taken for a stuck one."""
    for _ in range(round(_FORK_SECONDS / _START_POLL_SECONDS)):
        if all(each.started.value or not each.process.is_alive() for each in processes):
            return
        time.sleep(_START_POLL_SECONDS)
    raise _StuckFork


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _device() -> tuple[str, int] | None:
    accelerator = get_accelerator()
    if accelerator.name == "cpu" or not accelerator.is_available():
        return None
    return accelerator.name, accelerator.current_device()


def _run(
    spec: AnalysisSpec | None, thread: int, device: Any, file: Path, pipe: Connection, started: Any, done: Any
) -> None:
    """The body of a map process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and kills this process
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the script's handler
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and other processes use the cores
    threading.Thread(target=_exit_with_parent, args=(file.parent,), daemon=True).start()
    started.value = True
    try:
        if device is not None:  # lazily, since most metrics never initialize the device
            accelerator = accelerator_for(device[0])
            accelerator.lazy_call(lambda: accelerator.set_device(device[1]))
        spec = spec or serialization.unpack(file, multiprocessing.get_start_method())
        scores = map_thread(spec, thread, lambda count: setattr(done, "value", count))
        with file.open("wb") as stream:
            pickle.dump(scores, stream, pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        pipe.send(ErrorInfo.of(error))
    else:
        pipe.send(None)


def _exit_with_parent(scratch: Path) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)
