"""Running the threads of a worker: in this process if it has one, otherwise each in a process of a pool."""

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
from collections.abc import Callable, MutableSequence, Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, ClassVar, cast

import torch

from rankwise.accelerator import get_accelerator
from rankwise.accelerator._selection import accelerator_for
from rankwise.analyzer._distributed.progress import Report
from rankwise.analyzer._map import serialization
from rankwise.analyzer._map.hooks import map_thread
from rankwise.analyzer._model.errors import AnalysisError, ErrorInfo, samples
from rankwise.analyzer._model.scores import Scores
from rankwise.analyzer._model.spec import AnalysisSpec

_POLL_SECONDS, _NAP_SECONDS = 0.05, 0.005
# A child can be born holding the lock of a thread that it lacks, and then never leaves fork(). On some
# releases of Python 3.10 and 3.11 one of gloo's threads is enough (python/cpython#112275).
_FORK_SECONDS, _FORK_TRIES = 10.0, 3
# How torch and the drivers refuse a device that the parent of a forked process had initialized.
_BAD_FORK = re.compile(r"in (a )?forked subprocess|error: initialization error")


def map_threads(spec: AnalysisSpec, threads: Sequence[int], report: Report) -> list[Scores]:
    """The scores of each of these threads of the job's own worker."""
    if spec.threads == 1:
        return [map_thread(spec, 0, report)]
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    warn = logging.getLogger("rankwise").warning
    for _ in range(_FORK_TRIES):
        try:
            return _map_in_pool(spec, threads, report, method)
        except _StuckFork:
            warn("rankwise: a forked process did not start within %g s, and was ended.", _FORK_SECONDS)
        except _BadFork:
            warn(
                "rankwise: a forked process cannot use the device, so the map starts again in spawned ones. "
                "Call multiprocessing.set_start_method('spawn') first to save that step."
            )
            return _map_in_pool(spec, threads, report, "spawn")
    raise AnalysisError(
        f"Forked processes were stuck before they started, {_FORK_TRIES} times over, so nothing was written. "
        "Call multiprocessing.set_start_method('spawn') first, or use num_threads=1."
    )


class _BadFork(Exception):
    """A forked process tried to use a device."""


class _StuckFork(Exception):
    """A forked process never reached its initializer."""


def _map_in_pool(spec: AnalysisSpec, threads: Sequence[int], report: Report, method: str) -> list[Scores]:
    shards = spec.shards(spec.worker)
    busy = [thread for thread in threads if shards[thread] or spec.hooks]
    if not busy:
        return [{} for _ in threads]
    context = multiprocessing.get_context(method)
    done, pids = context.RawArray("q", spec.threads), context.RawArray("q", spec.threads)
    # Jobs and scores travel as files: a pool hangs if a process dies in the middle of a long message.
    with tempfile.TemporaryDirectory(prefix="rankwise-map-") as scratch:
        folder = Path(scratch)
        if method == "fork":
            time.sleep(_NAP_SECONDS)  # stuck forks are rare once the last collective's thread is idle
        else:
            serialization.pack(spec, [folder / f"{thread}.job" for thread in busy], method)
        setup = (spec if method == "fork" else None, folder, done, pids)
        device = None if method == "fork" else _device()
        watched = _Watched(context)
        with futures.ProcessPoolExecutor(
            len(busy), cast(BaseContext, watched), _Process.start, setup
        ) as pool:
            try:
                tasks = [pool.submit(_Process.run, thread, device) for thread in busy]
                if method == "fork":
                    _await_start(watched, folder)
                _await(tasks, watched, lambda: report(sum(done)), method)
            except BrokenProcessPool:
                ended = watched.ended()
                watched.kill()
                pool.shutdown()
                raise _died(ended, dict(zip(pids, shards, strict=True)), method) from None
            except BaseException:
                watched.kill()
                raise
        return [_load(folder / f"{thread}.scores") if thread in busy else {} for thread in threads]


class _Watched:
    """A multiprocessing context that remembers its processes, which a pool neither shows nor interrupts."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._processes: list[BaseProcess] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Process(self, **options: Any) -> BaseProcess:
        self._processes.append(self._context.Process(**options))
        return self._processes[-1]

    def ended(self) -> list[BaseProcess]:
        return [process for process in self._processes if process.pid and wait([process.sentinel], 0)]

    def pids(self) -> set[int | None]:
        return {process.pid for process in self._processes}

    def kill(self) -> None:
        for process in self._processes:
            if process.pid:
                process.kill()


def _await_start(watched: _Watched, folder: Path) -> None:
    """Counts naps and not the clock, so that a job which was suspended meanwhile is not taken for stuck."""
    for _ in range(round(_FORK_SECONDS / _NAP_SECONDS)):
        if watched.ended() or all((folder / f"{pid}.started").exists() for pid in watched.pids()):
            return
        time.sleep(_NAP_SECONDS)
    raise _StuckFork


def _await(
    tasks: Sequence["futures.Future[ErrorInfo | None]"],
    watched: _Watched,
    tick: Callable[[], None],
    method: str,
) -> None:
    waiting = set(tasks)
    while waiting:
        ended, waiting = futures.wait(waiting, _POLL_SECONDS, futures.FIRST_COMPLETED)
        for task in sorted(ended, key=tasks.index):
            if failure := task.result():
                bad_fork = method == "fork" and _BAD_FORK.search(failure.message)
                raise _BadFork if bad_fork else failure.exception()
        if watched.ended():  # the pool may overlook the process that it started last
            raise BrokenProcessPool
        tick()


def _died(ended: list[BaseProcess], shards: dict[int | None, range], method: str) -> AnalysisError:
    if len(ended) > 1:  # the pool had begun to stop the others
        ended = [process for process in ended if process.exitcode != -signal.SIGTERM]
    if not ended:
        return AnalysisError("A worker process was killed, so nothing was written.")
    code, shard = ended[0].exitcode or 0, shards.get(ended[0].pid)
    end = (
        f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if code < 0
        else f"exited with status {code}"
    )
    hint = ""
    if code == -signal.SIGKILL:
        hint = " If memory ran out, lower num_threads or batch_size."
    elif shard is None and method != "fork":
        hint = f" With the {method} start method, the script needs an `if __name__ == '__main__':` guard."
    task = "" if shard is None else f" while it mapped {samples(shard)}"
    return AnalysisError(f"A worker process {end}{task}, so nothing was written.{hint}")


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _device() -> tuple[str, int] | None:
    accelerator = get_accelerator()
    if accelerator.name == "cpu" or not accelerator.is_available():
        return None
    return accelerator.name, accelerator.current_device()


class _Process:
    """What runs in a pool's process. The attributes are set only there, as its initializer's state."""

    spec: ClassVar[AnalysisSpec | None]
    folder: ClassVar[Path]
    done: ClassVar[MutableSequence[int]]
    pids: ClassVar[MutableSequence[int]]

    @classmethod
    def start(cls, spec: AnalysisSpec | None, folder: Path, done: Any, pids: Any) -> None:
        cls.spec, cls.folder, cls.done, cls.pids = spec, folder, done, pids
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and stops us
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the script's handler
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and the cores are taken
        threading.Thread(target=cls._end_with_parent, daemon=True).start()
        (folder / f"{os.getpid()}.started").touch()

    @classmethod
    def _end_with_parent(cls) -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            shutil.rmtree(cls.folder, ignore_errors=True)
            os._exit(1)

    @classmethod
    def run(cls, thread: int, device: tuple[str, int] | None) -> ErrorInfo | None:
        def report(count: int) -> None:
            cls.done[thread] = count

        cls.pids[thread] = os.getpid()
        try:
            if device is not None:  # lazily, since most metrics never start the device
                accelerator, index = accelerator_for(device[0]), device[1]
                accelerator.lazy_call(lambda: accelerator.set_device(index))
            spec = cls.spec or serialization.unpack(
                cls.folder / f"{thread}.job", multiprocessing.get_start_method()
            )
            scores = map_thread(spec, thread, report)
            with (cls.folder / f"{thread}.scores").open("wb") as file:
                pickle.dump(scores, file, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            return ErrorInfo.of(error)
        finally:
            cls.pids[thread] = 0
        return None
