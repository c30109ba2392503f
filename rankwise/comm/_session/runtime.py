"""The logger's link to the running job: it switches capture and log files, and carries exchanges."""

import atexit
import contextlib
import multiprocessing.util
import os
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch.distributed as dist

from rankwise._capture import _torch
from rankwise._capture.calls.completion import CompletionTracker
from rankwise._capture.calls.kernels import Capture
from rankwise._capture.calls.observer import Observer
from rankwise._capture.calls.scopes import Scope
from rankwise._capture.steps.phases import NOT_SPLIT
from rankwise._capture.steps.profiler import Profiler
from rankwise.accelerator import AcceleratorError, get_accelerator
from rankwise.comm._names import backend_of
from rankwise.comm._session import exchange, workers
from rankwise.logging._model.records import Call, Identity
from rankwise.logging._model.runtime import Answer
from rankwise.logging._model.settings import Settings
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._render.verbose import print_call
from rankwise.logging._storage.format import new_run_name
from rankwise.logging._storage.start_up import start_up_log
from rankwise.logging._storage.writer import LogWriter


class TorchRuntime:
    """Implements `rankwise.logging`'s `Runtime` on torch.distributed."""

    def __init__(self, recorder: Recorder) -> None:
        self.observer = Observer(recorder)
        self._recorder = recorder
        self.tracker = CompletionTracker(self.observer)
        self._capture = Capture(self.tracker)
        self.profiler = Profiler(recorder, self.tracker)
        self._settings = Settings()
        self._lock = threading.RLock()
        self._writer: LogWriter | None = None
        self._ended: LogWriter | None = None
        """That of the last job, which says where the process is if it does not exit."""
        self._helper_of = _parents_run()
        self._is_starting = False
        self._identity = Identity(host=socket.gethostname())
        self._hooked_in: int | None = None
        self._watching_world = False
        atexit.register(self._at_exit)  # early, so that it runs after those of the backends and the program
        os.register_at_fork(after_in_child=self._after_fork)

    def follow(self, settings: Settings) -> None:
        with self._lock:
            self._settings = settings
            if settings.enabled:
                self._watch_world()
                self._capture.install()
            if settings.log_dir is not None:
                os.environ.setdefault(workers.VARIABLE, "")  # adding one later could crash a backend's thread
            self.observer.follow(settings)
            if not settings.enabled:
                self._capture.remove()
            self._refresh()

    def identity(self) -> Identity:
        """This process's place in the job, or in the last one if that has ended."""
        if dist.is_initialized():
            rank, size = dist.get_rank(), dist.get_world_size()
            self._identity = Identity(rank, size, socket.gethostname(), _accelerator_name(), backend_of(None))
        return self._identity

    @contextlib.contextmanager
    def starting(self, rank: int, world_size: int) -> Iterator[None]:
        """Around the wait for the other ranks, so that a report can tell who has not come."""
        log_dir = self._settings.log_dir if self._settings.enabled else None
        if log_dir is None or self._is_starting or dist.is_initialized() or not 0 <= rank < world_size:
            yield
            return
        self._is_starting = True
        try:
            self._close_ended()
            with start_up_log(log_dir, Identity(rank, world_size, socket.gethostname()), self._helper_of):
                yield
        finally:
            self._is_starting = False

    def poll(self) -> None:
        self.tracker.poll()
        self.profiler.build()

    def has_peers(self) -> bool:
        return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"

    def rendezvous(self) -> list[int] | None:
        _, world, _ = self.observer.register(dist.group.WORLD)  # type: ignore[arg-type]
        counts = world.collectives, self._recorder.step
        absent = exchange.rendezvous(str(counts) if self.observer.active and any(counts) else "")
        if absent is None:
            exchange.catch_up()
        return absent

    def exchange(self, payload: bytes, combine: Callable[[list[bytes]], Answer]) -> tuple[bytes, bytes]:
        answer: tuple[bytes, bytes] = self.observer.scopes.run(
            Scope(muted=True), exchange.exchange, payload, combine
        )
        return answer

    def _watch_world(self) -> None:
        if not self._watching_world:
            self._watching_world = True
            try:
                _torch.on_world_change(self._on_world_change)
            except Exception as error:
                self.observer.warn_once(
                    "log files are written only if logging starts after the job has", error
                )
            try:
                _torch.around_start_up(self.starting)
                _torch.on_loader_worker(workers.watch)
                _torch.on_spawned_failure(self._end_writer)
            except Exception as error:
                self.observer.warn_once("some hangs will not be explained", error)

    def _on_world_change(self) -> None:
        with self._lock:
            if not dist.is_initialized():
                self.tracker.drain()
                self.profiler.stop()
                self._end_writer()
                self.observer.retire_groups()
                _torch.let_gloo_release_calls()
            self._refresh()

    def _refresh(self) -> None:
        """Bring the log file and the verbose lines into line with the settings and the job."""
        settings, observer = self._settings, self.observer
        try:
            wanted = settings.enabled and settings.prof_all and dist.is_initialized()
            (self.profiler.start if wanted else self.profiler.stop)()
        except Exception as error:
            observer.warn_once(NOT_SPLIT, error)
        try:
            if self._writer is not None and self._writer.log_dir != settings.log_dir:
                self._close_writer()
            if not (settings.enabled and dist.is_initialized()):
                return
            self._hook_exit()
            observer.on_finish = self._print if settings.verbose and dist.get_rank() == 0 else None
            observer.register(dist.group.WORLD)  # type: ignore[arg-type]
            identity = self.identity()
            if settings.log_dir is not None and self._writer is None:
                self._close_ended()
                self._writer = writer = LogWriter(
                    settings.log_dir, _run_name(), self._recorder, identity, settings.window,
                    observer.callers, self._helper_of,
                )  # fmt: skip
                os.environ[workers.VARIABLE] = str(writer.stacks_path)
                observer.on_start, observer.on_change = writer.note_start, writer.flush_now
        except Exception as error:
            observer.warn_once("no log file is written", error)

    def _print(self, call: Call) -> None:
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # standard output is closed or in use
            print_call(call, self._recorder)

    def _hook_exit(self) -> None:
        """A rank that multiprocessing forked leaves without running atexit's functions."""
        if self._hooked_in != os.getpid() and multiprocessing.parent_process() is not None:
            self._hooked_in = os.getpid()
            multiprocessing.util.Finalize(None, self._at_exit, (False,), exitpriority=0)

    def _at_exit(self, is_last: bool = True) -> None:
        """After multiprocessing's handlers, a rank still waits for its threads and children."""
        try:
            self.tracker.stop()
            self.profiler.stop()
        finally:
            if not is_last:
                self._end_writer()
            elif writer := self._release_writer() or self._ended:
                writer.close(at_exit=True)

    def _release_writer(self) -> LogWriter | None:
        writer, self._writer = self._writer, None
        self.observer.on_start = self.observer.on_change = None
        if writer is not None:
            os.environ[workers.VARIABLE] = ""
        return writer

    def _end_writer(self, error: BaseException | None = None) -> None:
        self._ended = self._release_writer() or self._ended
        if self._ended is not None:
            self._ended.end(error)

    def _close_writer(self) -> None:
        if writer := self._release_writer():
            writer.close()

    def _close_ended(self) -> None:
        writer, self._ended = self._ended, None
        if writer is not None:
            writer.close()

    def _after_fork(self) -> None:
        """A child, such as a data loader's worker, has neither the parent's threads nor its files."""
        self._lock, self._writer, self._ended = threading.RLock(), None, None
        self._helper_of, self._is_starting = _parents_run(), False
        self.observer.on_start = self.observer.on_change = None
        self.tracker.after_fork()
        self.profiler.after_fork()
        self._recorder.after_fork()


def _parents_run() -> str:
    """The run of the rank that started this process, if one did, as `dcp.async_save` starts its helper."""
    return Path(os.environ.get(workers.VARIABLE, "")).parent.name


def _accelerator_name() -> str | None:
    try:
        return get_accelerator().device_name()
    except AcceleratorError:
        return None


def _run_name() -> str:
    """A name that all ranks of this run share: the first to ask leaves its own in the job's store."""
    proposal = new_run_name()
    # torchrun's store outlives a restart, and a script that it starts may run several programs.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    try:
        store = _torch.store(f"run/{attempt}")
        turn = store.add(f"opened/{dist.get_rank()}", 1)
        return store.compare_set(f"name/{turn}", "", proposal).decode() or proposal
    except RuntimeError:  # the store's host has already gone, or the backend is torch's fake one
        return proposal
