"""The threads behind asynchronous calls. They are daemons, so one stuck in a backend cannot hold up exit."""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

from rankwise._common.background import start_thread, stay_unlisted

_MOST_IDLE = 4  # a polled receive takes a thread while it waits, and there may be thousands at once


class Executable(Protocol):
    done: bool

    def execute(self) -> None: ...


class ThreadPool:
    """Threads that start when needed and are reused. An `ordered` pool has one, so tasks run in order."""

    def __init__(self, *, ordered: bool = False) -> None:
        self._ordered = ordered
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: dict[int, threading.Event] = {}
        """By id, each with the event of its end."""
        self._idle = 0
        self._spawn_lock = threading.Lock()

    def run(self, task: Callable[[], object]) -> None:
        with self._spawn_lock:
            self._tasks.put(task)
            if self._idle:
                self._idle -= 1
            elif not (self._ordered and self._threads):
                ended = threading.Event()
                self._threads[start_thread(self._serve, ended)] = ended

    def is_current(self) -> bool:
        return threading.get_ident() in self._threads

    def stop(self) -> None:
        """Let the threads finish their tasks and end. One that is stuck is left behind after a second."""
        with self._spawn_lock:
            threads, self._threads, self._idle = self._threads, {}, 0
            for _ in threads:
                self._tasks.put(None)
        deadline = time.monotonic() + 1
        for thread, ended in threads.items():
            if thread != threading.get_ident():
                ended.wait(max(0, deadline - time.monotonic()))

    def _serve(self, ended: threading.Event) -> None:
        with self._spawn_lock:  # until this thread is in `_threads`
            pass
        while (task := self._tasks.get()) is not None:
            task()
            del task  # or its tensors would live until the next one
            stay_unlisted()
            if not self._ordered and self._retires():
                break
        ended.set()

    def _retires(self) -> bool:
        """Whether this thread, which has finished a task, should end instead of waiting for another."""
        with self._spawn_lock:
            if not self.is_current():
                return False  # `stop` has queued its end
            if self._idle < _MOST_IDLE:
                self._idle += 1
                return False
            del self._threads[threading.get_ident()]
            return True


class SerialExecutor:
    """Runs collectives one at a time, in the order of their calls. Whoever holds `lock` may run one."""

    def __init__(self) -> None:
        self.queue: deque[Executable] = deque()
        self.lock = threading.Lock()
        self.thread = ThreadPool(ordered=True)
        self.stuck: str | None = None  # the error of a failed call that is still running

    def submit(self, call: Executable) -> None:
        self.queue.append(call)
        self.thread.run(self._advance)

    def run_up_to(self, call: Executable) -> None:
        """If the executor is idle, run the queue up to `call` on this thread, which saves two wake-ups."""
        if self.lock.acquire(blocking=False):
            try:
                while self.queue and not call.done:
                    self.queue.popleft().execute()
            finally:
                self.lock.release()

    def _advance(self) -> None:
        with self.lock:
            if self.queue:
                self.queue.popleft().execute()
                self.stuck = None
