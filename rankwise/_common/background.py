"""One thread that runs a process's periodic tasks, and that the program does not see."""

import _thread
import math
import threading
from collections.abc import Callable
from time import monotonic, sleep

from rankwise._common.wakeup import Wakeup

Task = Callable[[], float]
"""It returns the seconds until it should run again, or infinity, and does not raise."""

_STUCK_SECONDS = _STOP_SECONDS = 1.0


def start_thread(function: Callable[..., object], *args: object) -> int:
    """Start a daemon that `threading.enumerate()` does not list, since some programs join those it does."""
    return _thread.start_new_thread(function, args)


def stay_unlisted() -> None:
    """On such a thread, after code that may have listed it by calling `current_thread()`, as logging does."""
    threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]


def _waits_for_gil() -> bool:
    began = monotonic()
    sleep(0.001)
    return monotonic() - began > _STUCK_SECONDS


class Background:
    """The thread starts with the first task.

    A task that blocks, as on a disk that does not answer, must not keep the others from releasing the
    program's tensors. So it keeps its thread, and a new one takes over the rest.
    """

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        """A child has neither the thread nor the parent's tasks."""
        self._due: dict[Task, float] = {}
        self._running: set[Task] = set()
        self._wakeup = Wakeup()
        self._alive: _thread.LockType | None = None
        """Held by the current thread for as long as it lives."""
        self._replace_at = 0.0
        self._starting = threading.Lock()
        self.sign_of_life: Task = lambda: math.inf
        """One system call, which replaces the tasks while C code keeps taking the GIL for seconds."""

    def schedule(self, task: Task, seconds: float = 0.0) -> None:
        """Run the task within about this time. It never runs twice at once."""
        now = monotonic()
        if now + seconds < self._due.get(task, math.inf):
            self._due[task] = now + seconds
            self._wakeup.set()
        if now > self._replace_at and self._starting.acquire(blocking=False):
            try:
                self._replace_at, self._alive = math.inf, threading.Lock()
                self._alive.acquire()
                start_thread(self._run, self._alive)
            except RuntimeError:  # the process can start no thread just now
                self._replace_at, self._alive = now + _STUCK_SECONDS, None
            finally:
                self._starting.release()

    def stop(self) -> None:
        """For good. A daemon thread that is inside torch while Python shuts down can abort the process."""
        self._starting.acquire(timeout=_STOP_SECONDS)
        alive, self._alive, self._replace_at = self._alive, None, math.inf
        if alive is not None:
            self._wakeup.set()
            alive.acquire(timeout=_STOP_SECONDS)

    def _run(self, alive: _thread.LockType) -> None:
        while self._alive is alive:
            due = {task: at for task, at in self._due.copy().items() if task not in self._running}
            task = min(due, key=due.__getitem__, default=None)
            if task is None or (pause := due[task] - monotonic()) > 0:
                self._wakeup.wait(None if task is None else min(pause, 3600))
            else:
                # A task gives the GIL up dozens of times, and would wait that long to get it back each time.
                while pause < -_STUCK_SECONDS and self._alive is alive and _waits_for_gil():
                    if self.sign_of_life not in self._running:
                        self._run_task(self.sign_of_life, alive)
                if self._alive is alive:
                    self._run_task(task, alive)
        alive.release()

    def _run_task(self, task: Task, alive: _thread.LockType) -> None:
        self._running.add(task)
        self._due.pop(task, None)
        self._replace_at = monotonic() + _STUCK_SECONDS
        at = task() + monotonic()
        stay_unlisted()
        self._running.discard(task)
        if at < self._due.get(task, math.inf):
            self._due[task] = at
        if self._alive is alive:
            self._replace_at = math.inf
        else:
            self._wakeup.set()
