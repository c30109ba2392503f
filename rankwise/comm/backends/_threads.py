"""The threads behind asynchronous calls. They are daemons, so one stuck in a library cannot hold up exit."""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol


class Job(Protocol):
    done: bool

    def execute(self) -> None: ...


class Crew:
    """Threads that start when needed and are then reused. An `ordered` crew has one, so tasks run in turn."""

    def __init__(self, name: str, *, ordered: bool = False) -> None:
        self._name, self._ordered = name, ordered
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._hiring = threading.Lock()

    def run(self, task: Callable[[], object]) -> None:
        with self._hiring:
            self._tasks.put(task)
            if not (self._threads if self._ordered else self._idle.acquire(blocking=False)):
                self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
                self._threads[-1].start()

    def is_current(self) -> bool:
        return threading.current_thread() in self._threads

    def stop(self) -> None:
        """Let the threads finish their tasks and end. One that is stuck is left behind after a second."""
        with self._hiring:
            threads, self._threads, self._idle = self._threads, [], threading.Semaphore(0)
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
            if not self._ordered:
                self._idle.release()


class Lane:
    """Runs collectives one at a time, in the order of their calls. Whoever holds `turn` may run one."""

    def __init__(self, name: str) -> None:
        self.queue: deque[Job] = deque()
        self.turn = threading.Lock()
        self.crew = Crew(name, ordered=True)
        self.jammed: str | None = None  # why the running job was given up, if it cannot be stopped

    def submit(self, job: Job) -> None:
        self.queue.append(job)
        self.crew.run(self._advance)

    def hurry(self, job: Job) -> None:
        """Run everything up to `job` on this thread if the lane's has not begun. It saves two wake-ups."""
        if self.turn.acquire(blocking=False):
            try:
                while self.queue and not job.done:
                    self.queue.popleft().execute()
            finally:
                self.turn.release()

    def _advance(self) -> None:
        with self.turn:
            if self.queue:
                self.queue.popleft().execute()
                self.jammed = None
