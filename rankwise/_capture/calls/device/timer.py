"""Times calls on an asynchronous device, without changing what the device does.

It only records events on the program's own streams, and reads them once they have fired. It makes no stream
wait, takes no future from the device's backend and never blocks the host.

- A call can begin when its stream reaches it, and the call before it on the same communicator has ended.
- It ends at an event after it: on the caller's stream if it blocks, and otherwise on the backend's stream.
- Where that stream is not known, a wait that blocked gives the end, and one that did not gives only a bound.
- Its exposed time is the part of its run during which the computing stream stood waiting.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Sized
from time import perf_counter_ns as now
from typing import Any

from torch import device as Device
from torch.distributed import ProcessGroup, Work

from rankwise._capture import _torch
from rankwise._capture.calls.device.backend_stream import BackendStream, StreamPool
from rankwise._capture.calls.device.budget import Runs, in_sample
from rankwise._capture.calls.device.calls import Channel, DeviceCall
from rankwise._capture.calls.device.clock import DeviceClock, Timestamp
from rankwise._capture.calls.device.stalls import Stalls, StreamWait
from rankwise._capture.calls.host_timer import MIN_POLL_SECONDS, poll_interval
from rankwise._capture.calls.observer import Observer
from rankwise._capture.calls.pending import Unwaited
from rankwise.accelerator import Accelerator, DeviceReport
from rankwise.accelerator._common.backends import BLOCK_ON_CALLERS_STREAM, USE_POOLED_STREAMS
from rankwise.logging._model.operations import RECV, SEND
from rankwise.logging._model.records import Call, Timing

MAX_PENDING = 8192
POLL_SECONDS = 0.05
_LOCK_SECONDS = 1.0
_ESTIMATED = int(Timing.ESTIMATED)
WAIT_EXPECTED_NS = 10**9  # the caller of a blocking call waits at once, which gives the exact end


class DeviceTimer:
    """The calls on one device."""

    _end_lag_ns = 0
    """How long after a call's true end its event may fire."""

    def __init__(
        self,
        accelerator: Accelerator,
        device: Device,
        observer: Observer,
        unwaited: Unwaited,
        captures: Sized,
        poll_within: Callable[[float], None],
    ) -> None:
        """`captures` are the graphs that any thread is capturing."""
        self._poll_within = poll_within
        self._accelerator, self._device, self._observer = accelerator, device, observer
        self.clock = self._make_clock()
        self.current_stream = accelerator._stream_finder(device.index)
        self.stalls = Stalls(accelerator, device.index, self.clock, self.current_stream())
        self._marked = self._default = self.stalls.computing
        """The stream that the training thread last used."""
        self.trusts_handles = accelerator._handles_track_calls
        self.tells_idle = accelerator._tells_idle and self.trusts_handles
        self.pending = 0
        self.runs, self._has_counted = Runs(), False
        self.is_capturing = accelerator._capture_probe()
        self._pauses_for_captures = accelerator._queries_ruin_captures()
        self._captures = captures
        self._unwaited = unwaited
        self._channels: dict[tuple[int, int], Channel] = {}
        self._pool = StreamPool(lambda: accelerator._pooled_streams(device.index))
        self._last_done: dict[int, Timestamp] = {}
        self._polling = threading.Lock()
        self._polls_in_background: bool | None = None
        self._thread = threading.local()
        # Never freed: destroying an event aborts a forked child, and can hang a stuck process as it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _make_clock(self) -> DeviceClock:
        return DeviceClock(lambda: self._accelerator._timing_event(self._device.index))

    # On the program's threads

    def prepare(self, call: Call, group: ProcessGroup, blocking: bool, batched: bool) -> DeviceCall | None:
        """Just before a call is issued, outside a capture. None if it needs no following."""
        sample = None
        if self.runs.is_continued_by(call) and not batched:
            channel = self._channel((call.group, 0), group)
            sample = channel.samples[call.op, blocking]
            if sample.suffices and not in_sample(call.number) and self._may_skip(channel, blocking):
                call.mark_queued()
                channel.counted.append((call, sample))
                if not self._has_counted:
                    self._has_counted = True
                    self._poll_within(POLL_SECONDS)
                return None
        lane = call.peer + 1 if call.op in (SEND, RECV) and not batched else 0
        if (pending := self._prepare(call, group, blocking, lane, self.current_stream())) is not None:
            pending.sample = sample
        return pending

    def _may_skip(self, channel: Channel, blocking: bool) -> bool:
        """The next timed call must be able to tell its own time from theirs. DDP's buckets are timed."""
        if not (self._polls_in_background and channel.in_order and len(channel.counted) < MAX_PENDING):
            return False
        if not blocking:
            if channel.stream is None or channel.stream.found is None or _torch.backward_pass() >= 0:
                return False
            channel.has_unmarked = True
        return True

    def prepare_kernel(self, call: Call, group: ProcessGroup) -> DeviceCall | None:
        """The same for a collective that is a kernel on the current stream, and runs in its order."""
        self.runs.end()
        stream = self.current_stream()
        return self._prepare(call, group, True, -id(stream), stream)

    def _prepare(
        self, call: Call, group: ProcessGroup, blocking: bool, lane: int, stream: Any
    ) -> DeviceCall | None:
        if self._polls_in_background is False:
            self.poll(background=False)
        if self.pending >= MAX_PENDING:
            self._observer.finish(call, Timing.UNTIMED)
            return None
        channel, previous = self._channel((call.group, lane), group), None
        if channel.has_unmarked:
            channel.has_unmarked = False
            if channel.stream is not None and (theirs := channel.stream.found) is not None:
                previous = self._last_done[id(theirs)] = self.clock.stamp(theirs)
        return DeviceCall(
            self, channel, [call], stream, self.clock.stamp(stream), blocking, previous=previous
        )

    def _channel(self, key: tuple[int, int], group: ProcessGroup) -> Channel:
        channel = self._channels.get(key)
        if channel is None or channel.group() is not group:
            backend, old = _torch.backend_name(group, self._device), channel
            channel = Channel(weakref.ref(group), backend, backend != "gloo")
            if old is not None:
                channel.pending, channel.counted = old.pending, old.counted
            self._channels[key] = channel
        return channel

    def follow(self, pending: DeviceCall, work: Work | None, outputs: Any) -> float:
        """Just after it has been issued. Returns the seconds until the next poll."""
        channel, interval = pending.channel, POLL_SECONDS
        if work is None or (pending.blocking and channel.backend in BLOCK_ON_CALLERS_STREAM):
            pending.done = self.clock.stamp(pending.stream)
        elif not channel.in_order:
            pending.is_complete, interval = _torch.future_probe(work), MIN_POLL_SECONDS
        else:
            pending.is_complete = work.is_completed
            if not pending.blocking:
                self._stamp_end(pending, work)
        self._track(pending, work, outputs)
        return interval

    def _track(self, pending: DeviceCall, work: Work | None, outputs: Any) -> None:
        channel = pending.channel
        if not pending.blocking or pending.stream is not self.stalls.computing:
            channel.overlaps = True
        if pending.blocking and pending.done is not None:
            if channel.overlaps:  # it may wait behind those, and expose them
                self.stalls.open.append(StreamWait(pending.stream, pending.ready, pending.done))
        elif work is not None:
            pending.work, pending.outputs = work, outputs
            self._unwaited[id(work)] = pending
        self.pending += 1
        channel.pending.append(pending)

    def _stamp_end(self, pending: DeviceCall, work: Work) -> None:
        channel = pending.channel
        if (finder := channel.stream) is None:
            pool = self._pool if channel.backend.startswith(USE_POOLED_STREAMS) else StreamPool(list)
            finder = channel.stream = BackendStream(pool, pending.calls[0].group)
        if (stream := finder.found) is not None or (stream := finder.narrow(work)) is not None:
            pending.backend_stream, pending.previous = stream, self._last_done.get(id(stream))
            pending.done = self._last_done[id(stream)] = self.clock.stamp(stream)
        elif work.is_completed():  # so the caller's stream is idle, and an event there fires at once
            pending.done = self.clock.stamp(pending.stream)

    def begin_wait(self, pending: DeviceCall, alone: bool) -> None:
        if pending.blocking:
            pending.wait = StreamWait(pending.stream, pending.ready)
        elif not self.is_capturing():
            stream = self.current_stream()
            pending.wait = StreamWait(stream, self.clock.stamp(stream), pending.done)
        elif pending.done is None:
            pending.outcome = Timing.UNTIMED
        if pending.wait is not None:
            pending.waited_alone = alone
            self.stalls.open.append(pending.wait)
            if not pending.channel.in_order and pending.wait.stream != self.stalls.computing:
                pending.host_wait = self.begin_stall()
        self._release(pending)

    def begin_stall(self, stream: Any = None) -> StreamWait | None:
        """Just before `stream`, or else the host, waits for work that may include calls."""
        computing = self.stalls.computing
        if stream is not None:
            if stream != computing:
                self._pool.users.setdefault(stream.stream_id, None)
                return None
            self.stalls.note_join(computing)
        if not self.pending or self.is_capturing():
            return None
        self.stalls.open.append(wait := StreamWait(computing, self.clock.stamp(computing)))
        return wait

    def end_stall(self, wait: StreamWait) -> None:
        for channel in self._channels.copy().values():
            if not channel.in_order:  # the host has waited for these, and can tell that they ended by now
                self._probe_all(channel)
        wait.after = self.clock.stamp(wait.stream)

    def times_step(self, step: int) -> bool:
        return True

    def mark(self) -> Timestamp | None:
        """A timestamp on the current stream. None if it cannot be recorded, or nothing would read it."""
        self.runs.end()
        if self.is_capturing() or self._polls_in_background is False:
            return None
        self._marked = self.current_stream()
        return self.clock.stamp(self._marked)

    def note_backward_end(self) -> None:
        """Autograd has just joined all streams to the one on which `backward()` was called."""
        if not self.is_capturing():
            self.stalls.note_join(self.current_stream())

    # On any thread

    def poll(self, *, background: bool) -> float:
        """Finish the calls that have ended. Returns the seconds until the next poll."""
        if not (self.pending or self._has_counted or self.clock.has_unread()):
            return math.inf
        if background and not self._may_query():
            return math.inf
        if not self._polling.acquire(timeout=_LOCK_SECONDS):
            return POLL_SECONDS
        try:
            if self._pauses_for_captures and self._captures:
                return POLL_SECONDS
            if background:
                return self._poll(background)
            with self._accelerator.device(self._device.index):
                return POLL_SECONDS if self.is_capturing() else self._poll(background)
        except Exception as error:
            self._observer.warn_once("some calls on the device are not timed", error)
            for channel in self._channels.copy().values():
                self._abandon(channel, Timing.UNTIMED)
            return math.inf
        finally:
            self._polling.release()

    def is_idle(self) -> bool | None:
        """On a background thread: whether the training thread's stream is empty. None if that cannot be told.

        Querying a stream that is being captured would ruin the capture. torch's captures wait for this lock.
        Another library's can be on any stream but the default one, so such a stream is asked first.
        """
        if not (self.tells_idle and self._may_query() and self._polling.acquire(timeout=MIN_POLL_SECONDS)):
            return None
        try:
            stream = self._marked
            if self._captures or (
                stream != self._default and getattr(stream, "is_capturing", lambda: True)()
            ):
                return None
            return bool(stream.query())
        finally:
            self._polling.release()

    def before_capture(self) -> None:
        """The last look at the calls until the capture ends, on a device where a query would ruin it."""
        if self._pauses_for_captures:
            self.poll(background=False)

    def await_queries(self) -> None:
        """Once a capture is marked as begun, this waits for another thread's last queries."""
        if self._polling.acquire(timeout=_LOCK_SECONDS):
            self._polling.release()

    def sensors(self) -> DeviceReport:
        return self._accelerator._report_sensors(self._device.index)

    def counters(self) -> DeviceReport:
        return DeviceReport(**self._accelerator._counters(self._device.index))

    def _may_query(self) -> bool:
        """Each background thread has to be prepared once."""
        if not hasattr(self._thread, "may_query"):
            allowed = self._accelerator._allow_background_queries(self._device.index)
            self._polls_in_background = self._thread.may_query = allowed
        return bool(self._thread.may_query)

    def release_works(self) -> None:
        """At exit, while the backends still exist."""
        for channel in self._channels.copy().values():
            for pending in channel.pending.copy():
                self._release(pending)

    def _poll(self, background: bool) -> float:
        """A call is seen to have ended before the stalls are read, so that none around its end is missed."""
        channels = [(channel, channel.group()) for channel in self._channels.copy().values()]
        for channel, group in channels:
            if channel.pending and not self._has_failed(channel, group):
                self._probe_all(channel)
        self.clock.read(last=self.stalls.computing)
        self.stalls.update()
        interval, self._has_counted = math.inf, False
        for channel, group in channels:
            if (channel.pending or channel.counted) and not self._has_failed(channel, group):
                interval = min(interval, self._advance(channel, background))
        for key, channel in self._channels.copy().items():
            if not (channel.pending or channel.counted) and channel.group() is None:
                del self._channels[key]
        return interval

    def _has_failed(self, channel: Channel, group: ProcessGroup | None) -> bool:
        """An abort ends the stuck kernels, whose events then fire as if the calls had succeeded."""
        if failed := group is not None and channel.in_order and _torch.has_failed(group, self._device):
            self._abandon(channel, Timing.FAILED)
        return failed

    def _abandon(self, channel: Channel, timing: Timing) -> None:
        while channel.pending:
            self._finish(channel.pending.popleft(), timing, now())
        while channel.counted:
            self._observer.finish(channel.counted.popleft()[0], timing)

    def _probe_all(self, channel: Channel) -> None:
        for pending in channel.pending.copy():
            if pending.done is None:
                self._probe(pending)

    def _probe(self, pending: DeviceCall) -> bool | None:
        """Whether the backend says that the call is complete; None if it can no longer be asked."""
        is_complete, group = pending.is_complete, pending.channel.group()
        if is_complete is None or (pending.blocking and now() - pending.calls[0].issued < WAIT_EXPECTED_NS):
            return None
        if group is None:  # a `Work` must not be used once its backend has gone
            pending.outcome = Timing.UNTIMED if pending.done is None else None
            return None
        if complete := is_complete():
            pending.completed_by = now()
            self._release(pending)
        return complete

    def _release(self, pending: DeviceCall) -> None:
        if (work := pending.work) is not None:
            self._unwaited.pop(id(work), None)
        pending.work = pending.outputs = pending.is_complete = None

    def _advance(self, channel: Channel, background: bool) -> float:
        is_next, youngest, began = True, None, now()
        for pending in channel.pending.copy():
            if is_next and channel.counted:
                self._estimate(channel, pending.calls[0].issued)
            if is_next and self._try_to_finish(pending):
                channel.pending.remove(pending)
                continue
            is_next, youngest = not channel.in_order, pending.calls[0]
            for call in pending.calls:
                if pending.wait is not None:
                    call.mark_wait(0)  # so that a hang in it is seen; the true time follows at its end
                if pending.ready.at is not None:
                    call.mark_started(max(pending.ready.at, channel.free_from) + self.clock.offset)
                elif background:  # otherwise the mark could outlast the fact, in a hang
                    call.mark_queued()
        if youngest is None:
            self._estimate(channel, began)
            return math.inf
        return POLL_SECONDS if channel.in_order else poll_interval(youngest.issued)

    def _estimate(self, channel: Channel, before: int) -> None:
        """Finish the counted calls that were issued before then, in a row behind the last timed one."""
        counted, finish = channel.counted, self._observer.finish
        while counted and counted[0][0].issued < before:
            call, sample = counted.popleft()
            if call.end:  # the backend raised as it was made
                continue
            channel.estimated_until = end = sample.estimate(call, channel.estimated_until)
            channel.estimates += 1
            finish(call, _ESTIMATED, end)

    def _try_to_finish(self, pending: DeviceCall) -> bool:
        if pending.outcome is not None:
            self._finish(pending, pending.outcome, now())
            return True
        if (ready := pending.ready.at) is None or (found := self._end_of(pending)) is None:
            return False
        (end, timing), channel, wait = found, pending.channel, pending.wait
        previous = pending.previous.at if pending.previous else None
        start = min(max(ready, channel.free_from, ready if previous is None else previous), end - 1)
        is_bound = timing == Timing.BOUNDED
        if channel.free_by > start + 1 or pending.may_be_queued:  # it may have waited for the call before it
            timing = Timing.BOUNDED
        span, count = end - channel.free_by, channel.estimates + 1
        if channel.in_order:
            channel.free_from, channel.free_by = start if is_bound else end, end

        since: int | None
        if pending.blocking:
            since, stream = ready, pending.stream
        else:
            since, stream = (None, None) if wait is None else (wait.before.at, wait.stream)
        if since is None or since >= end or not self.stalls.counts(stream):
            since = self.stalls.began_before(end - min(self._end_lag_ns, (end - start) // 2))
        elif is_bound and wait is not None and not wait.blocked:
            since = None
        offset = self.clock.offset
        for call in pending.calls:
            call.mark_started(start + offset)
            call.mark_wait(None if since is None else since + offset)
        self._finish(pending, timing, pending.calls[-1].start + end - start)
        channel.estimates, channel.estimated_until = 0, pending.calls[-1].end
        if pending.sample is not None and timing == Timing.DEVICE:
            pending.sample.add(pending.calls[0], span, count)
        return True

    def _end_of(self, pending: DeviceCall) -> tuple[int, Timing] | None:
        """The call's end on the device's clock, or the best bound on it; None if it may still be running."""
        if pending.done is not None:
            if pending.done.at is None:
                return None
            if pending.work is None or pending.backend_stream is None or self._probe(pending) is not False:
                return pending.done.at, Timing.DEVICE
            # The event has fired while the call goes on, so it was on the wrong stream.
            if pending.channel.stream is not None:
                pending.channel.stream.rule_out(pending.backend_stream)
            pending.done = pending.backend_stream = pending.previous = None
        if (wait := pending.wait) is not None and wait.ended is not None:
            is_exact = pending.blocking or (wait.blocked and pending.waited_alone)
            inexact = Timing.BOUNDED if pending.channel.in_order else Timing.WAIT
            return wait.ended, Timing.DEVICE if is_exact else inexact
        if pending.completed_by is not None:
            timing = Timing.BOUNDED if pending.channel.in_order else Timing.FUTURE
            return pending.completed_by - self.clock.offset, timing
        return None

    def _finish(self, pending: DeviceCall, timing: Timing, end: int) -> None:
        self.pending -= 1
        if pending.work is not None:
            self._release(pending)
        for call in pending.calls:
            self._observer.finish(call, timing, max(end, call.start + 1))
