"""Finds out when each call ends and how long it was waited for, without waiting and without a new handle.

It hands each call to the host's timer or a device's, and tells them of the program's waits.
"""

import atexit
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.distributed import ProcessGroup, Work

from rankwise._capture import _torch
from rankwise._capture.calls.device.calls import DeviceCall
from rankwise._capture.calls.device.graphs import Graphs
from rankwise._capture.calls.device.sampled_timer import SampledTimer
from rankwise._capture.calls.device.timer import DeviceTimer
from rankwise._capture.calls.host_timer import MIN_POLL_SECONDS, HostTimer
from rankwise._capture.calls.observer import Observer
from rankwise._capture.calls.pending import Pending, Unwaited, Waitable, storages_of
from rankwise._common.background import Background
from rankwise._common.process import uncaught_exception
from rankwise.accelerator import Accelerator
from rankwise.accelerator._selection import accelerator_for
from rankwise.logging._model.operations import CODES, OPERATIONS, RECV
from rankwise.logging._model.records import Call, Timing

_DRAIN_SECONDS = 1.0
_SAMPLED_DRAIN_SECONDS = 10.0
NOT_TIMED = "some calls are not timed"


@dataclass(eq=False)
class Batch:
    """The calls so far of a batch that is open, as in `batch_isend_irecv`."""

    calls: list[Call] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    on_device: DeviceCall | None = None


class WaitGroup(list[Pending]):
    """Calls that one wait covers."""

    def begin_wait(self, alone: bool = True) -> None:
        for pending in self:
            pending.begin_wait(alone and len(self) == 1)

    def end_wait(self, error: BaseException | None = None) -> None:
        for pending in self:
            pending.end_wait(error)


@dataclass(eq=False)
class Stall:
    """A wait that does not say which calls it is for. Those that end during it were exposed."""

    host: HostTimer | None
    devices: list[DeviceTimer]
    stream: Any = None
    _calls: list[Call] = field(default_factory=list)
    _waits: list[Any] = field(default_factory=list)

    def begin_wait(self, alone: bool = True) -> None:
        self._calls = self.host.begin_stall() if self.host else []
        self._waits = [(timer, wait) for timer in self.devices if (wait := timer.begin_stall(self.stream))]

    def end_wait(self, error: BaseException | None = None) -> None:
        for timer, wait in self._waits:
            timer.end_stall(wait)
        if self.host and self._calls:
            self.host.end_stall(self._calls)


class CompletionTracker:
    def __init__(self, observer: Observer, background: Background) -> None:
        self.observer = observer
        self.unwaited: Unwaited = {}
        self.batches: dict[int, Batch] = {}
        """By the id of their group."""
        self.host = HostTimer(observer, self.unwaited)
        self.devices: list[DeviceTimer] = []
        self.graphs = Graphs(observer, self.devices)
        self.on_new_device: Callable[[Accelerator], None] = lambda _: None
        self.around_launch: Callable[[bool], None] = lambda _: None
        """Called before and after the program launches a lazy device's graph."""
        self._timers: dict[torch.device, DeviceTimer | None] = {}
        # A future's callback would be more exact than polling, but it needs the GIL. It deadlocks against a
        # group's destructor, which holds the GIL while it joins the backend's threads.
        self._poll_within = partial(background.schedule, self._poll_in_background)
        self._has_stopped = False
        self._waits_for_all: dict[int, WaitGroup] = {}
        self._last_backward = -1
        self.reductions = 0
        """In how many backward passes DDP has reduced gradients."""

    def timer_for(self, device: torch.device) -> DeviceTimer | None:
        """None if the host's clock is right for that device."""
        try:
            return self._timers[device]
        except KeyError:
            accelerator = accelerator_for(device.type)
        if accelerator.use_host_timers():
            return self._timers.setdefault(device, None)
        kind = DeviceTimer if accelerator._handles_track_calls else SampledTimer
        timer = self._timers[device] = kind(
            accelerator, device, self.observer, self.unwaited, self.graphs.capturing, self._poll_within
        )
        self.devices.append(timer)
        self.on_new_device(accelerator)
        if kind is SampledTimer:
            # The vendor's handler, which releases the device, is registered by now. Ours runs before it.
            atexit.register(self._close_sampled)
        return timer

    # Calls that torch has just issued

    def follow_on_host(self, calls: list[Call], work: Work, outputs: Any, *, is_batch: bool = False) -> None:
        pending = self.host.follow(calls, work, outputs, is_batch=is_batch)
        if pending.future is None or not self.host.check(pending):
            self._note_overlap(pending)
        if self.host.running:
            self._poll_within(MIN_POLL_SECONDS)

    def follow_on_device(self, pending: DeviceCall, work: Work | None, outputs: Any) -> None:
        self._poll_within(pending.timer.follow(pending, work, outputs))
        overlaps = not pending.blocking or pending.stream is not pending.timer.stalls.computing
        if pending.future_blocks and _torch.is_called_by_reducer():
            pending.begin_wait()
        if overlaps and pending.outcome is None:
            self._note_overlap(pending)

    def follow_batch(self, batch: Batch, work: Work | None) -> None:
        if (pending := batch.on_device) is not None:
            pending.calls, pending.blocking = batch.calls, pending.blocking or work is None
            self.follow_on_device(pending, work, batch.outputs)
        elif work is not None:
            self.follow_on_host(batch.calls, work, None, is_batch=True)
        else:
            for call in batch.calls:
                call.mark_wait(0)
            self.finish_all(batch.calls, Timing.HOST)

    def finish_all(self, calls: list[Call], timing: Timing) -> None:
        for call in calls:
            self.observer.finish(call, timing)

    # Calls on process groups written in Python, which bypass the dispatcher

    def begin(
        self,
        op: str,
        group: ProcessGroup,
        nbytes: int,
        dtype: torch.dtype | None,
        peer: int = -1,
        tag: int = 0,
        blocking: bool = True,
    ) -> Call | None:
        """Report a call as it is made. Unless the result is None, pass it to `end`."""
        call, observer = None, self.observer
        try:
            if observer.active:
                uneven = OPERATIONS[CODES[op]].uneven
                call = observer.start(CODES[op], group, nbytes, dtype, peer, tag, uneven, blocking, True)
            if call is not None and not blocking:
                self._note_overlap(self.host.follow_own(call))
        except Exception as error:
            observer.warn_once("some calls are not logged", error)
        return call

    def end(self, call: Call, failed: bool = False, source: int | None = None, queued: bool = False) -> None:
        """`queued` says that the call went through the backend's queue, and did not run in its caller."""
        try:
            self.host.running.pop(call, None)
            if source is not None and call.peer < 0:
                self.observer.resolve_source(call, source)
            self.observer.finish(call, Timing.FAILED if failed else Timing.FUTURE if queued else Timing.HOST)
        except Exception as error:
            self.observer.warn_once(NOT_TIMED, error)

    # Waits

    def wait(self, awaited: Waitable, function: Callable[..., Any], args: Any, options: Any) -> Any:
        """Run `function`, the program's own wait, between the two halves of `awaited`."""
        try:
            awaited.begin_wait()
        except Exception as error:
            self.observer.warn_once(NOT_TIMED, error)
        failure: BaseException | None = None
        try:
            return function(*args, **options)
        except BaseException as error:
            failure = error
            raise
        finally:
            try:
                awaited.end_wait(failure)
            except Exception as error:
                self.observer.warn_once(NOT_TIMED, error)
            del failure  # it would form a cycle with this frame, and keep the program's tensors alive

    def wait_for_receive(
        self, pending: Pending, function: Callable[..., Any], args: Any, options: Any
    ) -> Any:
        """`wait`, for a receive from any rank, whose handle names the sender afterwards."""

        def wait_and_resolve() -> Any:
            result = function(*args, **options)
            try:
                if pending.calls[0].op == RECV:
                    self.observer.resolve_source(pending.calls[0], _torch.source_rank(args[0]))
            except Exception as error:
                self.observer.warn_once("the sender of some receives is not logged", error)
            return result

        return self.wait(pending, wait_and_resolve, (), {})

    def wait_for_all(self, function: Callable[..., Any], args: Any, options: Any) -> Any:
        """Run a function that makes calls and waits for each in C++, where no wait can be seen."""
        self._waits_for_all[get_ident()] = made = WaitGroup()
        try:
            return self.wait(made, function, args, options)
        finally:
            self._waits_for_all.pop(get_ident(), None)

    def take_writers(self, tensors: Any) -> WaitGroup:
        """The unwaited calls whose outputs these are. Functional collectives are waited for in this way."""
        self.host.release_handle()  # if C++ alone holds the newest handle, this files it under its outputs
        storages = storages_of(tensors)
        found = [key for key, pending in self.unwaited.copy().items() if pending.writes(storages)]
        return WaitGroup(pending for key in found if (pending := self.unwaited.pop(key, None)) is not None)

    def _note_overlap(self, pending: Pending) -> None:
        if self._waits_for_all and (made := self._waits_for_all.get(get_ident())) is not None:
            made.append(pending)
            pending.begin_wait(alone=False)
        elif (backward := _torch.backward_pass()) >= 0 and backward != self._last_backward:
            self._last_backward = backward
            self.reductions += _torch.is_reducing()
            _torch.after_backward(self._before_gradient_waits)

    def _before_gradient_waits(self) -> None:
        """DDP waits in C++, in an autograd callback that runs after this one and before any queued here."""

        def after() -> None:
            try:
                stall.end_wait()
            except Exception as error:
                self.observer.warn_once(NOT_TIMED, error)

        try:
            for timer in self.devices:
                timer.note_backward_end()
            (stall := Stall(self.host, self.devices)).begin_wait()
            _torch.after_backward(after)
        except Exception as error:
            self.observer.warn_once(NOT_TIMED, error)

    # Polling

    def poll(self, *, background: bool = False) -> float:
        """Finish the calls that have ended, without waiting. Returns the seconds until the next poll."""
        try:
            return min([self.host.poll(), *(timer.poll(background=background) for timer in self.devices)])
        except Exception as error:
            self.observer.warn_once(NOT_TIMED, error)
            return math.inf

    def _poll_in_background(self) -> float:
        return math.inf if self._has_stopped else self.poll(background=True)

    def drain(self) -> None:
        """At the job's end, give calls on the host a moment to end. Those that do not stay unfinished."""
        deadline = time.monotonic() + _DRAIN_SECONDS * (uncaught_exception() is None)
        while self.host.poll() < math.inf and time.monotonic() < deadline:
            time.sleep(MIN_POLL_SECONDS)
        self._drain_sampled()
        self.poll()

    def _drain_sampled(self) -> list[SampledTimer]:
        deadline = time.monotonic() + _SAMPLED_DRAIN_SECONDS * (uncaught_exception() is None)
        timers = [timer for timer in self.devices if isinstance(timer, SampledTimer)]
        for timer in timers:
            timer.drain(deadline)
        return timers

    def _close_sampled(self) -> None:
        for timer in self._drain_sampled():
            timer.close()

    def stop(self) -> None:
        """At exit."""
        self._has_stopped = True
        self.drain()
        for timer in self.devices:
            timer.release_works()
        self.host.running.clear()
        self.unwaited.clear()

    def after_fork(self) -> None:
        """A child has none of the threads that complete the parent's calls, and cannot use its devices."""
        self._timers = {}
        for table in (self.devices, self.unwaited, self.batches, self.host.running):
            table.clear()
