"""Times a sample of the calls, on a device where timing has a cost and handles tell nothing (Gaudi).

There, recording an event or switching streams makes the host wait for its pipeline of operations, and in lazy
mode it cuts the graph. So calls are timed in bursts, and the rest are only counted. The bursts are chosen by
sequence number, so that all ranks time the same calls. A sample of the steps is timed too, with all of their
calls and phases.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup, Work

from rankwise._capture import _torch
from rankwise._capture.calls.device.budget import times_all_calls
from rankwise._capture.calls.device.calls import DeviceCall
from rankwise._capture.calls.device.clock import Timestamp
from rankwise._capture.calls.device.side_clock import SideClock, joining
from rankwise._capture.calls.device.stalls import BLOCKED_NS, StreamWait
from rankwise._capture.calls.device.timer import MAX_PENDING, POLL_SECONDS, WAIT_EXPECTED_NS, DeviceTimer
from rankwise._capture.calls.pending import flatten
from rankwise._capture.patching import Function, Undo, wrap
from rankwise.accelerator import DeviceReport
from rankwise.logging._model.operations import CODES, RECV, SEND
from rankwise.logging._model.records import Call, Timing

_FIRST_BURST, _BURST = 32, 16
_PERIOD = 127  # a prime, so that the bursts move through the calls of a step
_FIRST_STEPS, _EARLY_STEPS, _EARLY_STEP_PERIOD, _STEP_PERIOD = 6, 100, 23, 97
_MOST_IN_A_STEP = 2048  # a long evaluation may fall into a timed step
_ON_HOST = {CODES["barrier"], CODES["monitored_barrier"]}
_SENDING = {CODES["gather"], CODES["scatter"]}
_QUERIES_PER_AGE, _MAX_QUERY_SECONDS = 64, 0.0005
_NO_TIME = Timestamp(None, 0)


def is_sampled(number: int) -> bool:
    return 0 <= number < _FIRST_BURST or number % _PERIOD < _BURST


def _ends_at_wait(pending: DeviceCall) -> bool:
    """Whether its caller's stream is about to wait for all of it. A sender may wait only for its own part."""
    return pending.blocking and pending.calls[0].op not in _SENDING


class SampledTimer(DeviceTimer):
    clock: SideClock
    _end_lag_ns = 200_000  # the event is behind a small kernel, which reads the result

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._unfollowed: set[int] = set()
        """The groups whose last call may still be running, with no event behind it."""
        self._in_backward: list[DeviceCall] = []
        self._message: DeviceCall | None = None
        self._closed = self._times_phases = self._has_launched = False
        self._asked, self._times_all = (0, 0), times_all_calls()
        self._launcher = self._accelerator._graph_launcher()

    def _make_clock(self) -> SideClock:
        return SideClock(self._accelerator)

    def times_step(self, step: int) -> bool:
        """Two at a time, since the first only finds out how far the device is behind the host."""
        period = _EARLY_STEP_PERIOD if step < _EARLY_STEPS else _STEP_PERIOD
        self._asked = step, self._asked[1] * (step == self._asked[0]) + 1
        is_due = step > 0 and (step < _FIRST_STEPS or step % period < 2)
        return is_due and self._asked[1] <= _MOST_IN_A_STEP

    def mark(self) -> Timestamp | None:
        """In lazy mode an event would cut the graph, so it is recorded only where the program has cut it."""
        if self._closed or (self._launcher and not self._has_launched) or self.is_capturing():
            return None
        self._times_phases = True
        return self.clock.stamp(self.current_stream()) if self._has_origin() else None

    def prepare(self, call: Call, group: ProcessGroup, blocking: bool, batched: bool) -> DeviceCall:
        """A call that is not to be timed gets its outcome here, and is finished once it has been issued."""
        self._give_up_message()
        channel = self._channel((call.group, 0), group)  # the backend has one queue for each group
        pending = DeviceCall(self, channel, [call], None, _NO_TIME, blocking, outcome=Timing.UNTIMED)
        if call.op in _ON_HOST:
            pending.outcome = Timing.HOST
        # In a batch, the device marks a tensor as ready before it has been sent or received.
        elif self._is_wanted(call) and not batched and self._can_time():
            self.clock.note_stream(stream := self.current_stream())
            if self._can_find_end(pending) and self._has_origin():
                pending.stream, pending.outcome = stream, None
                pending.ready = self.clock.stamp(stream)
                pending.may_be_queued = call.group in self._unfollowed
        return pending

    def _is_wanted(self, call: Call) -> bool:
        return (
            self._times_all or is_sampled(call.number) or (self._times_phases and self.times_step(call.step))
        )

    def _can_time(self) -> bool:
        return not self._closed and self.pending < MAX_PENDING

    def _can_find_end(self, pending: DeviceCall) -> bool:
        is_message = pending.calls[0].op in (SEND, RECV)
        return is_message or _ends_at_wait(pending) or self.clock.reserve_reader(pending.channel)

    def _give_up_message(self) -> None:
        """A message is timed only by a wait that follows it at once, as in `send()` and `recv()`.

        One that is posted long before its peer comes would block the reader's hardware queue until then.
        """
        message, self._message = self._message, None
        if message is not None and (message.wait is None or message.outcome is not None):
            message.outcome = Timing.UNTIMED
            self._unfollowed.add(message.calls[0].group)
            self._release(message)

    def _has_origin(self) -> bool:
        if not self.pending and self._polling.acquire(timeout=POLL_SECONDS):
            try:
                self.clock.renew_origin()
            finally:
                self._polling.release()
        return self.clock.has_origin

    def follow(self, pending: DeviceCall, work: Work | None, outputs: Any) -> float:
        call, tensors = pending.calls[0], []
        if pending.outcome is None:
            # A root's own part is a local copy. Among the last three is the last that crosses the wire.
            tensors = [tensor for tensor in flatten(outputs) if tensor.numel()][-3:]
        if tensors or (pending.blocking and pending.outcome == Timing.UNTIMED):
            self._unfollowed.discard(call.group)
        elif not pending.blocking:
            self._unfollowed.add(call.group)
        if not tensors:
            pending.outcome = Timing.UNTIMED if pending.outcome is None else pending.outcome
            self._observer.finish(call, pending.outcome)
            return math.inf
        if call.op in (SEND, RECV):
            self._message = pending
        elif _ends_at_wait(pending):
            if work is not None:
                with joining():
                    work.wait()  # as the caller is about to. It makes the stream wait, and not the host.
            pending.done = self.clock.stamp(pending.stream)
        else:
            pending.done = self.clock.stamp_after(tensors)
        self._track(pending, work, outputs)
        if not pending.blocking and pending.done is not None and _torch.backward_pass() >= 0:
            self._in_backward.append(pending)
        return POLL_SECONDS

    def begin_stall(self, stream: Any = None) -> StreamWait | None:
        """Only waits between streams are measured. A future is complete from the start."""
        return None if stream is None or self._closed else super().begin_stall(stream)

    def note_backward_end(self) -> None:
        """No stream waits for DDP's calls. Whatever reads a gradient does, and that is what comes next."""
        calls, self._in_backward = self._in_backward, []
        if running := [pending for pending in calls if pending.work is not None]:
            super().note_backward_end()
            computing = self.stalls.computing
            idle_from = self.clock.stamp(computing)
            self.stalls.open.extend(StreamWait(computing, idle_from, pending.done) for pending in running)

    def _try_to_finish(self, pending: DeviceCall) -> bool:
        ready, end = pending.ready.at, pending.done.at if pending.done else None
        if pending.done is None:  # a message
            wait, age = pending.wait, time.perf_counter_ns() - pending.calls[0].issued
            if age > WAIT_EXPECTED_NS if wait is None else wait.ended is not None and not wait.blocked:
                pending.outcome = Timing.UNTIMED
        elif ready is not None and end is not None:
            # A call waits only for its own tensors, so it may end before the computing ahead of it does.
            # A sender's part may go from a copy, and then the read of its tensor has not waited at all.
            least = BLOCKED_NS if pending.blocking or pending.calls[0].op in _SENDING else 0
            if end - max(ready, pending.channel.free_from) <= least:
                pending.outcome = Timing.UNTIMED
        return super()._try_to_finish(pending)

    def wrap(self, around_launch: Callable[[bool], None]) -> Undo:
        """Follow the program's use of streams, events and graphs, so that ours never get in its way."""

        def launching(original: Function) -> Function:
            def mark_step(*args: Any, **options: Any) -> Any:
                around_launch(False)
                result = original(*args, **options)
                self._has_launched = True
                try:
                    around_launch(True)
                finally:
                    self._has_launched = False
                return result

            return mark_step

        def entering(original: Function) -> Function:
            def set_stream(stream: Any) -> Any:
                if stream is not None:
                    self.clock.note_stream(stream)
                return original(stream)

            return set_stream

        # The bridge holds its lock on all events for the whole of this wait, and a query keeps the GIL while
        # it waits for that lock. Our next poll would stop every Python thread, so queries do the waiting.
        def waiting(original: Function) -> Function:
            def synchronize(event: Any) -> Any:
                began = time.monotonic()
                while not self._closed and not event.query():
                    time.sleep(min((time.monotonic() - began) / _QUERIES_PER_AGE, _MAX_QUERY_SECONDS))
                return original(event)

            return synchronize

        device, launches = self._accelerator, [(*self._launcher, launching)] if self._launcher else []
        return wrap(
            (device._module, "set_stream", entering), (device.Event, "synchronize", waiting), *launches
        )

    def poll(self, *, background: bool) -> float:
        return math.inf if self._closed else super().poll(background=background)

    def sensors(self) -> DeviceReport:
        return DeviceReport() if self._closed else super().sensors()

    def drain(self, deadline: float) -> None:
        """Wait for the timed calls. The backend is about to wait for them too, as it shuts down."""
        while self.poll(background=False) < math.inf and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 10)

    def close(self) -> None:
        """The device is about to be released, after which no event may be touched."""
        self._closed = True
        with self._polling:  # a poll on another thread ends first
            self.release_works()
