"""The threads behind asynchronous calls. They are daemons, so one stuck in a backend cannot hold up exit."""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

_MOST_IDLE = 4  # a polled receive takes a thread while it waits, and there may be thousands at once


class Executable(Protocol):
    done: bool

    def execute(self) -> None: ...


class ThreadPool:
    """Threads that start when needed and are reused. An `ordered` pool has one, so tasks run in order."""

    def __init__(self, name: str, *, ordered: bool = False) -> None:
        self._name, self._ordered = name, ordered
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._spawn_lock = threading.Lock()

    def run(self, task: Callable[[], object]) -> None:
        with self._spawn_lock:
            self._tasks.put(task)
            if self._idle:
                self._idle -= 1
            elif not (self._ordered and self._threads):
                self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
                self._threads[-1].start()

    def is_current(self) -> bool:
        return threading.current_thread() in self._threads

    def stop(self) -> None:
        """Let the threads finish their tasks and end. One that is stuck is left behind after a second."""
        with self._spawn_lock:
            threads, self._threads, self._idle = self._threads, [], 0
            for _ in threads:
                self._tasks.put(None)
        deadline = time.monotonic() + 1
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            del task  # or its tensors would live until the next one
            if not self._ordered and self._retires():
                return

    def _retires(self) -> bool:
        """Whether this thread, which has finished a task, should end instead of waiting for another."""
        with self._spawn_lock:
            if not self.is_current():
                return False  # `stop` has queued its end
            if self._idle < _MOST_IDLE:
                self._idle += 1
                return False
            self._threads.remove(threading.current_thread())
            return True


class SerialExecutor:
    """Runs collectives one at a time, in the order of their calls. Whoever holds `lock` may run one."""

    def __init__(self, name: str) -> None:
        self.queue: deque[Executable] = deque()
        self.lock = threading.Lock()
        self.thread = ThreadPool(name, ordered=True)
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
