"""The session: it owns a process's recorder, probes, log files and background thread.

A job begins when the process joins a process group or, without one, when it first trains. Until then nothing
runs in the background and no file is written, since launchers and workers import torch too.
"""

import atexit
import contextlib
import functools
import math
import multiprocessing.util
import os
import socket
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from rankwise._capture import _torch, lifecycle
from rankwise._capture.calls.completion import CompletionTracker
from rankwise._capture.calls.kernels import CallProbe
from rankwise._capture.calls.observer import Observer
from rankwise._capture.collector import Collector
from rankwise._capture.device import DeviceProbe
from rankwise._capture.facts import Facts
from rankwise._capture.memory import MemoryProbe
from rankwise._capture.probe import Probe
from rankwise._capture.profiling import Profiling
from rankwise._capture.run_log import RunLog
from rankwise._capture.sampler import Sampler
from rankwise._capture.stalls import workers
from rankwise._capture.stalls.watcher import Watcher
from rankwise._capture.steps.probe import StepProbe
from rankwise._capture.training import Training
from rankwise._common.background import Background
from rankwise.accelerator import AcceleratorError, get_accelerator
from rankwise.logging._model.records import Call, Identity
from rankwise.logging._model.settings import DEFAULT_WINDOW, Settings
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._render.verbose import print_call


class Session:
    """`backend_name` gives the name by which users know the default group's backend."""

    def __init__(self, backend_name: Callable[[], str]) -> None:
        self.recorder, self._background, collector = Recorder(DEFAULT_WINDOW), Background(), Collector()
        self.observer = Observer(self.recorder, collector.total_ns)
        self.tracker = CompletionTracker(self.observer, self._background)
        training = Training()
        self.steps = StepProbe(training, self.recorder, self.tracker, collector.totals, self._on_training)
        self._watcher = watcher = Watcher(self.recorder, self.observer.callers)
        self._log = RunLog(self.recorder, self.observer, self._background, watcher.locate)
        # Each probe, and when it runs. With a filter, the calls that are left out would look like computing.
        self._probes: dict[Probe, Callable[[Settings], bool]] = {
            CallProbe(self.tracker): lambda _: True,
            collector: lambda _: True,
            self.steps: lambda settings: settings.prof_all,
            Facts(self.recorder): lambda settings: settings.prof_all,
            Sampler(training, collector.total_ns): lambda settings: settings.prof_all,
            DeviceProbe(training, self.recorder, self.observer.warn_once): lambda settings: settings.prof_all,
            MemoryProbe(training, self.recorder): lambda _: True,
            Profiling(training, self.recorder, self._log): lambda settings: settings.log_dir is not None,
            watcher: lambda settings: settings.log_dir is not None,
        }
        self._polls = {probe: functools.partial(self._poll, probe) for probe in self._probes}
        self._started: set[Probe] = set()
        self._settings, self._backend_name = Settings(), backend_name
        self._lock = threading.RLock()
        self._identity = Identity(host=socket.gethostname())
        self._is_alone = self._had_group = self._has_hooks = False
        self._hooked_in: int | None = None
        atexit.register(self._at_exit)  # early, so that it runs after those of the backends and the program
        os.register_at_fork(after_in_child=self._after_fork)

    def follow(self, settings: Settings) -> None:
        with self._lock:
            if settings.log_dir != self._settings.log_dir:
                self._had_group = False
                self.steps.build()
                self._log.close()
            if settings.log_dir is not None:
                os.environ.setdefault(workers.VARIABLE, "")  # adding one later could crash a backend's thread
            self._settings = settings
            if settings.enabled:
                self._install_hooks()
            self.observer.follow(settings)
            for probe, is_wanted in self._probes.items():
                self._switch(probe, settings.enabled and is_wanted(settings))
            self._refresh()

    def identity(self) -> Identity:
        """This process's place in the job, or in the last one if that has ended."""
        if dist.is_initialized():
            place = dist.get_rank(), dist.get_world_size(), socket.gethostname()
            self._identity = Identity(*place, _accelerator_name(), self._backend_name())
        return self._identity

    def starting(self, rank: int, world_size: int) -> contextlib.AbstractContextManager[None]:
        return self._log.starting(
            self._settings.log_dir if self._settings.enabled else None, rank, world_size
        )

    def poll(self) -> None:
        """Bring the recorder up to date, without waiting for anything."""
        self.tracker.poll()
        self.steps.build()

    # Probes

    def _switch(self, probe: Probe, on: bool) -> None:
        if on != (probe in self._started):
            self._started ^= {probe}
            try:
                probe.start() if on else probe.stop()
            except Exception as error:
                self.observer.warn_once(probe.loss, error)

    def _poll(self, probe: Probe) -> float:
        try:
            return probe.poll() if probe in self._started else math.inf
        except Exception as error:
            self.observer.warn_once(probe.loss, error)
            return math.inf

    # Jobs

    def _install_hooks(self) -> None:
        if not self._has_hooks:
            self._has_hooks = True
            try:
                lifecycle.on_world_change(self._on_world_change)
            except Exception as error:
                self.observer.warn_once("ranks are logged only if logging starts after the job has", error)
            try:
                lifecycle.around_start_up(self.starting)
                lifecycle.on_new_timeout(self.observer.register)
                lifecycle.on_loader_worker(workers.WorkerWatcher().watch)
                lifecycle.on_spawned_failure(self._end_job)
            except Exception as error:
                self.observer.warn_once("some hangs will not be explained", error)

    def _on_training(self, device: str | None) -> None:
        """What a process does after its group has ended is no new job: its log would hide the group's."""
        if not (self._is_alone or self._had_group or torch.utils.data.get_worker_info()):
            with self._lock:
                self._is_alone, self._identity = True, Identity(0, 1, socket.gethostname(), device)
                self._refresh()

    def _on_world_change(self) -> None:
        with self._lock:
            if not dist.is_initialized():
                self.tracker.drain()
                self._end_job()
                self.observer.retire_groups()
                _torch.let_gloo_release_calls()
            elif self._is_alone:
                self._log.close()
            self._is_alone, self._had_group = False, True
            self._refresh()

    def _end_job(self, error: BaseException | None = None) -> None:
        self.steps.build(final=True)
        self._log.end(error)

    def _refresh(self) -> None:
        """Bring the polls, the log files and the verbose lines into line with the settings and the job."""
        settings, has_group = self._settings, dist.is_initialized()
        if not (settings.enabled and (has_group or self._is_alone)):
            return
        try:
            self._hook_exit()
            identity = self.identity()
            self.observer.on_finish = self._print if settings.verbose and identity.rank == 0 else None
            if has_group:
                self._had_group = True
                self.observer.register(dist.group.WORLD)  # type: ignore[arg-type]
            if settings.log_dir is not None and self._log.writer is None:
                self._watcher.begin_job()
                self._log.open(settings.log_dir, identity, settings.window)
        except Exception as error:
            self.observer.warn_once("no log file is written", error)
        for poll in self._polls.values():  # only now, so that the log gets what has been marked so far
            self._background.schedule(poll)

    def _print(self, call: Call) -> None:
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # standard output is closed or in use
            print_call(call, self.recorder)

    # The process

    def _hook_exit(self) -> None:
        """A rank that multiprocessing forked leaves without running atexit's functions."""
        if self._hooked_in != os.getpid() and multiprocessing.parent_process() is not None:
            self._hooked_in = os.getpid()
            multiprocessing.util.Finalize(None, self._at_exit, (False,), exitpriority=0)

    def _at_exit(self, is_last: bool = True) -> None:
        """After multiprocessing's handlers, a rank still waits for its threads and children."""
        try:
            self.tracker.stop()
            self.steps.build(final=True)
            self._switch(self.steps, on=False)
        finally:
            if is_last:
                self._log.close(at_exit=True)
                self._background.stop()
            else:
                self._log.end()

    def _after_fork(self) -> None:
        self._lock, self._is_alone, self._had_group = threading.RLock(), False, dist.is_initialized()
        self._background.after_fork()
        self.recorder.after_fork()
        self._log.after_fork()
        for probe in self._probes:
            probe.after_fork()


def _accelerator_name() -> str | None:
    try:
        return get_accelerator().device_name()
    except AcceleratorError:
        return None
