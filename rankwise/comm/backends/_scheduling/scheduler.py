"""One group's calls in flight: their order, their time-outs, and what a failure does to the rest."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rankwise.comm._memory import overlap, spans
from rankwise.comm._session.logger import tracker
from rankwise.comm.backends._interface.transport import Transport
from rankwise.comm.backends._scheduling.executors import SerialExecutor, ThreadPool
from rankwise.comm.backends._scheduling.work import Task, Work

ROUND_SECONDS = 0.25  # between two inspections


@cache
def _shared_executor(_backend: str) -> SerialExecutor:
    return SerialExecutor()


class Scheduler:
    """After one call fails the ranks are out of step, so those in flight and all later ones fail too."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.pending: dict[Work, None] = {}
        # The backend that blocks, oneCCL, is not thread-safe either, so all its groups share one thread.
        polls = transport.collectives_poll
        self.executor = SerialExecutor() if polls else _shared_executor(transport.name)
        # Futures' callbacks have a thread of their own, since they may make calls and wait for them.
        self.callback_thread = ThreadPool(ordered=True)
        self._transfer_pool = ThreadPool()
        self._closed = False

    def acquire_inline(self) -> bool:
        """Whether a blocking collective may run on the caller's thread. If so, `run_inline` must follow."""
        executor = self.executor
        return self.transport.collectives_poll and not executor.queue and executor.lock.acquire(False)

    def run_inline(self, op: str, record: Any, task: Callable[..., object], *args: object) -> None:
        failed = True
        try:
            if self.transport.failure is None:
                task(*args)
                failed = False
        except BaseException as error:
            self.fail(op, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self.executor.lock.release()
            if record is not None:
                tracker.end(record, failed=failed)
        if failed:
            raise dist.DistBackendError(self.transport.failure)

    def submit(
        self, op: str, task: Task, results: list[Tensor], record: Any, peers: list[int] | None = None
    ) -> Work:
        """Queue a collective, or track a transfer that has been posted."""
        work = Work(self, op, task, results, record, peers)
        self.pending[work] = None
        if self.transport.failure is not None:
            work.finish(self.transport.failure)
            raise dist.DistBackendError(self.transport.failure)
        if peers is None:
            self.executor.submit(work)
        return work

    def advance(self, work: Work, *, here: bool) -> None:
        """Make sure that some thread runs `work`: this one, if `here` and the transport allows it."""
        if work.peers is None:
            if here and self.transport.collectives_poll:
                self.executor.run_up_to(work)
        elif work.claim():
            if here and self.transport.transfers_poll:
                work.execute()
            else:
                self._transfer_pool.run(work.execute)

    def await_writers(self, tensors: Sequence[Tensor]) -> None:
        """Wait for the collectives that write `tensors`, before a call that does not go through the queue."""
        if works := [work for work in list(self.pending) if work.peers is None]:
            used = spans(tensors)
            for work in works:
                if overlap(used, spans(work.result())):
                    work.wait()

    def fail(self, op: str, cause: BaseException | str) -> None:
        transport = self.transport
        if transport.failure is None:
            interrupted = isinstance(cause, KeyboardInterrupt)
            reason = "it was interrupted" if interrupted else str(cause) or repr(cause)
            transport.failure = f"{self._describe(op, reason)} The group cannot be used again."
        for work in list(self.pending):
            if work.peers is None and work.started is not None and not transport.collectives_poll:
                self.executor.stuck = transport.failure
            work.finish(transport.failure)

    def lose_peer(self, work: Work, reason: str) -> None:
        """Fail a call whose peer is gone.

        A receive that nobody waits for fails alone. Its peer may simply have finished first, and failing the
        group would discard the messages and results that have already arrived.
        """
        if work.op == "recv" and not work.awaited:
            work.finish(self._describe(work.op, reason))
        else:
            self.fail(work.op, reason)

    def inspect(self) -> None:
        """One round of the watchdog: end the calls that cannot end themselves."""
        transport, now = self.transport, time.monotonic()
        works = list(self.pending)
        for work in works:
            if work.peers is None and self.executor.stuck:
                self.fail(work.op, f"the library is stuck in another group's call ({self.executor.stuck})")
            if work.started is None or work.done or now - work.started < 0.5:
                continue
            if now - work.started > transport.timeout_for(work.peers):
                self.fail(work.op, transport.timed_out(work.peers))
                return
            gone = transport.exited_peers(collective=work.peers is None)
            if gone and set(work.peers or ()) <= set(gone):
                work.rounds_without_peer += 1  # not timed, since this process may have been suspended
                if work.rounds_without_peer * ROUND_SECONDS > transport.grace_seconds:
                    self.lose_peer(work, transport.lost(work.peers or gone))
        # A send that nobody waits for must still be completed, so that its tensor is released.
        sends = [work for work in works if work.op == "send"]
        if sends and all(work.started is None for work in sends):
            self._transfer_pool.run(lambda: self._finish_sends(sends))

    def close(self, *, drain: bool) -> None:
        """Close the group. With `drain`, first finish the calls that peers may be waiting for."""
        if self._closed:
            return
        self._closed = True
        try:
            for work in list(self.pending) if drain else ():
                if work.op != "recv":
                    work.join()
            if drain and self.transport.failure is None and not self.transport.collectives_poll:
                self.submit("Leaving the group", self.transport.disconnect, [], None).join()
        finally:
            clean = self.transport.failure is None and all(work.op == "recv" for work in list(self.pending))
            self.fail("A call", "its group has been destroyed")
            if self.transport.collectives_poll:
                self.executor.thread.stop()
            if self.transport.transfers_poll:
                self._transfer_pool.stop()
            self.transport.close(clean=clean)
            self._transfer_pool.stop()
            self.callback_thread.stop()

    def disown(self) -> None:
        """Fail everything in a forked child, which has the parent's connections but not its threads."""
        self._closed = True
        self.transport.failure = (
            f"A {self.transport.name} group cannot be used in a forked child of the process that made it."
        )
        for work in self.pending:
            work.disown(self.transport.failure)

    def _describe(self, op: str, reason: str) -> str:
        transport = self.transport
        rank = transport.ranks[transport.rank]
        return f"{op} failed on rank {rank} ({transport.name} backend): {reason.rstrip('.')}."

    @staticmethod
    def _finish_sends(sends: list[Work]) -> None:
        for work in filter(Work.claim, sends):
            work.execute()
