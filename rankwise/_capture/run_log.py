"""Opens and closes a process's log files as its jobs begin and end."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise._capture import _torch, lifecycle
from rankwise._capture.calls.observer import Observer
from rankwise._capture.resuming import note_resuming
from rankwise._capture.signals import SignalMarks
from rankwise._capture.stalls import workers
from rankwise._common import error_kinds, process
from rankwise._common.background import Background
from rankwise.logging._model.records import Identity
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._storage.format import new_run_name
from rankwise.logging._storage.start_up import start_up_log
from rankwise.logging._storage.writer import Locate, LogWriter


class RunLog:
    def __init__(
        self, recorder: Recorder, observer: Observer, background: Background, locate: Locate
    ) -> None:
        self._recorder, self._observer, self._background = recorder, observer, background
        self._locate, self._signals, self._has_hooks = locate, SignalMarks(), False
        recorder.on_fault = self._note_device_error
        if os.environ.get("RANKWISE_LOG_DIR"):  # a program may load its checkpoint before its job begins
            self._install_hooks(is_early=True)
        self.after_fork()

    def after_fork(self) -> None:
        """A child, such as a data loader's worker, has none of its parent's files."""
        self.writer: LogWriter | None = None
        self._ended: LogWriter | None = None
        """That of the last job, which says where the process is if it does not exit."""
        self._helper_of = Path(os.environ.get(workers.VARIABLE, "")).parent.name
        """The run of the rank that started this process, as `dcp.async_save` starts its helper."""
        self._is_starting = False
        self._has_error = False
        self._observer.on_start = self._observer.on_change = None
        self._recorder.on_news = lambda: None
        self._signals.lead_to(None)

    def _install_hooks(self, *, is_early: bool = False) -> None:
        if not self._has_hooks:
            self._has_hooks = True
            try:
                lifecycle.on_fatal_exception(self._note_error)
                note_resuming(self._recorder, is_early=is_early)
            except Exception as error:
                self._observer.warn_once("some failures and restarts will not be explained", error)

    @contextlib.contextmanager
    def starting(self, log_dir: Path | None, rank: int, world_size: int) -> Iterator[None]:
        """Around the wait for the other ranks, so that a report can tell who has not come."""
        if log_dir is None or self._is_starting or dist.is_initialized() or not 0 <= rank < world_size:
            yield
            return
        self._is_starting = True
        try:
            self.close()
            identity = Identity(rank, world_size, socket.gethostname())
            with start_up_log(log_dir, identity, self._helper_of, self._background):
                yield
        finally:
            self._is_starting = False

    def open(self, log_dir: Path, identity: Identity, window: int) -> None:
        self.close()
        name = _shared_run_name() if dist.is_initialized() else new_run_name()
        self._has_error = False
        self._install_hooks()
        try:
            self._signals.install()
        except Exception as error:
            self._observer.warn_once("the first rank to die may not be known", error)
        about = self._background, self._locate, self._helper_of, self._signals.lead_to
        self.writer = writer = LogWriter(log_dir, name, self._recorder, identity, window, *about)
        self._recorder.on_news = writer.flush_now
        os.environ[workers.VARIABLE] = str(writer.stacks_path)
        self._observer.on_start, self._observer.on_change = writer.note_start, writer.flush_now

    def _note_error(self, error: BaseException) -> None:
        try:
            self._note_device_error(error)
            if self.writer is not None and (fatal := process.fatal_exception(error))[1]:
                self._has_error = True
                self.writer.note_error(*fatal)
        except Exception as own:
            self._observer.warn_once("the exception that ends this rank may not be logged", own)

    def _note_device_error(self, error: BaseException) -> None:
        """One that ruins the device. NCCL's watchdog aborts the process as soon as it meets it too."""
        if self.writer is not None and not self._has_error and isinstance(error, RuntimeError):
            text = str(error)
            if found := error_kinds.FAULTY_KERNEL.search(text) or error_kinds.FAULTY_DEVICE.search(text):
                self._has_error = True
                self.writer.note_error((), f"a device error: {found[0]}")

    def end(self, error: BaseException | None = None) -> None:
        """The job is over, though the process may live on."""
        self._release()
        if self._ended is not None:
            self._ended.end(error)

    def close(self, *, at_exit: bool = False) -> None:
        self._release()
        writer, self._ended = self._ended, None
        if writer is not None:
            writer.close(at_exit=at_exit)
        self._signals.lead_to(None)

    def _release(self) -> None:
        self._observer.on_start = self._observer.on_change = None
        self._recorder.on_news = lambda: None
        if self.writer is not None:
            try:
                self._recorder.before_end()
            except Exception as error:
                self._observer.warn_once("the last readings of memory are missing", error)
            self._ended, self.writer, os.environ[workers.VARIABLE] = self.writer, None, ""


def _shared_run_name() -> str:
    try:
        store = _torch.store(f"run/{dist.get_world_size()}")
        outlives_restarts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "") * outlives_restarts
        return agree_on_name(
            store, dist.get_rank(), process.describe(), int(restarts) if restarts.isdecimal() else 0
        )
    except RuntimeError:  # the store's host has already gone, or the backend is torch's fake one
        return new_run_name()


def agree_on_name(store: Any, rank: int, own: dict[str, Any], restarts: int) -> str:
    """A name that all ranks of this run share: the first to ask leaves its own, and none waits.

    torchrun's store outlives a restart, and its count of restarts differs between hosts, since each counts
    only its own failures. So a new attempt begins when a process finds its rank taken by another. `own`
    describes this process.
    """

    def first(key: str, value: str) -> str:
        return str(store.compare_set(key, "", value).decode()) or value

    proposal, mark = new_run_name(), repr(own)
    attempt = first("attempt", proposal)
    # A rank that failed before it got here last time finds its place free. Only then do clocks matter.
    store.add(f"seen/{rank}/{restarts}", 1)
    has_missed_one = restarts and not store.add(f"seen/{rank}/{restarts - 1}", 0)
    if (has_missed_one and attempt < new_run_name(own["began"])) or first(f"{attempt}/{rank}", mark) != mark:
        attempt = store.compare_set("attempt", attempt, proposal).decode()
        first(f"{attempt}/{rank}", mark)
    turn = store.add(f"{attempt}/{rank}/opened", 1)  # a process may start several groups
    return first(f"{attempt}/name/{turn}", proposal)
