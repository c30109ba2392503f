"""The handle of one call: torch's `Work`, with a future that completes whether or not anyone waits."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm._session.logger import tracker
from rankwise.comm.backends._interface.transport import PeerLostError
from rankwise.comm.backends._scheduling.executors import ThreadPool

# Does the call's communication. A receive returns its sender.
Task = Callable[[], Any]
Peers = list[int] | None  # the ranks that could complete a transfer; None for a collective


class Owner(Protocol):
    """What a call needs from its group's scheduler."""

    pending: dict["Work", None]
    callback_thread: ThreadPool

    def advance(self, work: "Work", *, here: bool) -> None: ...

    def fail(self, op: str, cause: BaseException | str) -> None: ...

    def lose_peer(self, work: "Work", reason: str) -> None: ...


class Work(dist.Work):
    """A call that has been made. It ends once: by running, or by being failed from another thread."""

    def __init__(
        self, owner: Owner, op: str, task: Task, results: list[Tensor], record: Any, peers: Peers
    ) -> None:
        super().__init__()
        self.op = op
        self.peers = peers
        self.done = False
        self.awaited = False
        self.started: float | None = None
        self.rounds_without_peer = 0  # counted by the watchdog
        self._scheduler, self._results, self._record = owner, results, record
        self._task: Task | None = task
        self._source: int | None = None
        self._error: str | None = None
        self._trigger: torch.futures.Future[None] | None = None
        self._future: Any = None
        self._state = threading.Lock()
        self._running = threading.Lock()
        self._running.acquire()

    def claim(self) -> bool:
        """Whether this thread is the first to start the transfer, and so must execute it."""
        with self._state:
            free = self.started is None and not self.done
            if free:
                self.started = time.monotonic()
            return free

    def execute(self) -> None:
        task = self._task
        if task is None:
            return
        self.started = time.monotonic()
        try:
            source = task()
        except PeerLostError as error:
            self._scheduler.lose_peer(self, str(error))
        except BaseException as error:
            self._scheduler.fail(self.op, error)
            if not isinstance(error, Exception):
                raise
        else:
            self.finish(None, source if self.op == "recv" else None)

    def finish(self, error: str | None, source: int | None = None) -> None:
        with self._state:
            if self.done:
                return
            self._error, self._source, self._task = error, source, None
            if self._record is not None:
                tracker.end(self._record, failed=error is not None, source=source, queued=True)
            if self._trigger is not None:
                self._scheduler.callback_thread.run(self._resolve)
            self.done = True
        self._scheduler.pending.pop(self, None)
        self._running.release()

    def disown(self, error: str) -> None:
        """`finish` for a forked child, where a lock may be held by a thread that no longer exists."""
        self._error, self._task, self.done = error, None, True

    def join(self, seconds: float | None = None) -> bool:
        """Wait for the call to succeed or fail. False if it has done neither within `seconds`."""
        if not self.done:
            self.awaited = True
            if self._record is not None:
                self._record.mark_wait(time.perf_counter_ns())
            try:
                self._scheduler.advance(self, here=seconds is None)
                if self._running.acquire(timeout=-1 if seconds is None else seconds):
                    self._running.release()
            except KeyboardInterrupt as interrupt:
                self._scheduler.fail(self.op, interrupt)
                raise
        return self.done

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.join(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(f"{self.op} had not ended after the {timeout} given to wait().")
        self._outcome()
        if self._future is not None and not self._scheduler.callback_thread.is_current():
            self._future.wait()
        return True

    def get_future(self) -> Any:
        if self._scheduler.callback_thread.is_current():
            self.join()  # a callback may block on this future, which its own thread would have to resolve
        with self._state:
            if self._future is None:
                trigger: torch.futures.Future[None] = torch.futures.Future()
                # Raise in a callback, since C++ would treat the value of `set_exception` as a result.
                self._future = trigger.then(lambda _: self._outcome())
                self._trigger = trigger
                if self.done:
                    self._resolve()
        self._scheduler.advance(self, here=False)
        return self._future

    def is_completed(self) -> bool:
        self._scheduler.advance(self, here=False)
        return self.done and (self._future is None or self._future.done())

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return None if self._error is None else dist.DistBackendError(self._error)

    def result(self) -> list[Tensor]:
        return self._results

    def source_rank(self) -> int:
        return -1 if self._source is None else self._source

    _source_rank = source_rank

    def _resolve(self) -> None:
        trigger, self._trigger = self._trigger, None
        if trigger is not None:
            trigger.set_result(None)

    def _outcome(self) -> list[Tensor]:
        if self._error is not None:
            raise dist.DistBackendError(self._error)
        return self._results


class Batch(dist.Work):
    """Several calls, awaited as one. A blocking call returns an empty batch: nothing is left to do."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            work.wait(timeout)
        return True

    def is_completed(self) -> bool:
        return sum(work.is_completed() for work in self._works) == len(self._works)

    def get_future(self) -> Any:
        futures = torch.futures.collect_all([work.get_future() for work in self._works])
        return futures.then(lambda done: [tensor for future in done.value() for tensor in future.value()])
