"""Finds out when an asynchronous call ends, without waiting for it and without replacing its handle.

Most handles have a future, whose callback tells. gloo's for send, receive and reduce-scatter have none:
those calls end when their caller's wait returns. So do a device's sends, receives and batches.
"""

import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import ProcessGroup, Work

from rankwise.accelerator._selection import accelerator_for
from rankwise.comm import _torch
from rankwise.comm._device_clock import DeviceClock, Mark
from rankwise.comm._observer import Observer, timing_after
from rankwise.logging._operations import RECV, SEND
from rankwise.logging._records import GROUP, LEAD_US, NEVER, OP, PEER, START, Call, Timing

Started = list[tuple[Call, Mark | None]]


@dataclass(eq=False, slots=True)
class _Awaited:
    """A call or a batch that ends with a wait: on its handle, or on its output by `wait_tensor`."""

    calls: Started
    storage_id: int | None
    handle: "weakref.ref[Work]"


class Endings:
    def __init__(self, observer: Observer) -> None:
        self.batches: dict[int, Started] = {}
        """The calls so far of each open batch, by the id of its group."""
        self._observer = observer
        self._clocks: dict[torch.device, DeviceClock | None] = {}
        self._futures: dict[int, tuple[Call, Mark | None, Any]] = {}
        self._futureless: set[tuple[int, int, bool]] = set()
        self._by_handle: dict[int, _Awaited] = {}
        self._by_storage: dict[int, _Awaited] = {}
        self._newest = threading.local()

    def mark_start(self, device: torch.device) -> Mark | None:
        """The start of a call on a device; None if the host's clock is right for that device."""
        if device not in self._clocks:
            accelerator = accelerator_for(device.type)
            on_host = accelerator.use_host_timers()
            self._clocks[device] = None if on_host else DeviceClock(accelerator, device.index, self._observer)
        clock = self._clocks[device]
        return None if clock is None else clock.start()

    def end(self, call: Call, mark: Mark | None, timing: int) -> None:
        """The call has ended on the host; on a device, it will have when the current stream gets here."""
        if mark is None or timing in (Timing.FAILED, Timing.UNTIMED):
            self._observer.finish(call, timing)
        else:
            mark.clock.stop(call, mark)

    def follow(self, call: Call, mark: Mark | None, work: Work | None, outputs: Any) -> None:
        """Arrange to hear of the end of a call that is under way."""
        if work is None or (mark is not None and mark.event is None):
            # There is no handle inside a batch opened from C++, and nothing runs while a graph is captured.
            self._observer.finish(call, Timing.UNTIMED)
            return
        kind = call[GROUP], call[OP], mark is None
        # A stream of ours that waited for a receive posted ahead could hold up the send which it needs.
        if kind not in self._futureless and (mark is None or call[OP] not in (SEND, RECV)):
            try:
                future = work.get_future()
            except RuntimeError:
                self._futureless.add(kind)
            else:
                self._follow_future(call, mark, future)
                return
        self._await([(call, mark)], work, outputs)

    def _follow_future(self, call: Call, mark: Mark | None, future: Any) -> None:
        done = future.done()
        if done and mark is not None:
            mark.clock.stop_behind(call, mark, future)
            return
        self._futures[key := id(call)] = call, mark, future
        if done:
            self._on_future(key)
        else:
            future.add_done_callback(lambda _: self._on_future(key))

    def _on_future(self, key: int) -> None:
        if (entry := self._futures.pop(key, None)) is not None:
            call, mark, future = entry
            try:
                future.value()
            except Exception:
                self._observer.finish(call, Timing.FAILED)
            else:
                self.end(call, mark, Timing.FUTURE)

    def settle(self, *, background: bool = False) -> None:
        """Record the ends that have come about but have not been noticed yet. It never waits."""
        for key, (_, mark, future) in self._futures.copy().items():
            if mark is None and future.done():  # its callback is still waiting for the interpreter's lock
                self._on_future(key)
        for clock in self._clocks.copy().values():
            if clock is not None:
                clock.settle(background=background)

    def drain(self, seconds: float) -> None:
        """Let callbacks run while Python is still there for them: one that comes later aborts the process."""
        deadline = time.monotonic() + seconds
        while self._futures and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(0.001)  # the library's thread needs the lock once more, to drop the callback

    def after_fork(self) -> None:
        """In a child, the threads that would complete these do not exist, and the device cannot be asked."""
        self._futures, self._clocks = {}, {}

    # Calls that end with a wait

    def _await(self, calls: Started, work: Work, outputs: Any) -> None:
        output = outputs[0] if isinstance(outputs, list) and outputs else outputs
        plain = type(output) is torch.Tensor and not output.is_sparse
        for call, _ in calls:
            call[LEAD_US] = NEVER
        key = id(work)
        handle = weakref.ref(work, lambda _: self._on_handle_dropped(key))
        self._by_handle[key] = _Awaited(calls, _torch.storage_id(output) if plain else None, handle)
        # While this object lives, it is the one that torch hands to the caller.
        self._newest.handle = work

    def _on_handle_dropped(self, key: int) -> None:
        if (awaited := self._by_handle.pop(key, None)) is None:
            return
        storage = awaited.storage_id if _torch.functional_calls_in_flight() else None
        if storage is None or self._by_storage.setdefault(storage, awaited) is not awaited:
            self._end_all(awaited.calls, Timing.UNTIMED)

    def _waited(self, awaited: _Awaited, wait: Callable[[], Any], work: Work | None) -> Any:
        for call, mark in awaited.calls:
            # The host cannot tell how much a device has computed since a send that it waits for late.
            if mark is None or call[OP] != SEND:
                call[LEAD_US] = min((time.perf_counter_ns() - call[START]) // 1000, NEVER - 1)
        try:
            result = wait()
        except BaseException as error:
            self._end_all(awaited.calls, timing_after(error))
            raise
        try:
            call = awaited.calls[0][0]
            if work is not None and call[OP] == RECV and call[PEER] < 0:
                self._observer.resolve_source(call, _torch.source_rank(work))
        except Exception as error:
            self._observer.trouble("the sender of some receives is not logged", error)
        self._end_all(awaited.calls, Timing.WAIT)
        return result

    def _end_all(self, calls: Started, timing: int) -> None:
        for call, mark in calls:
            self.end(call, mark, timing)

    def watch_waits(self) -> Callable[[], None]:
        """See `Work.wait` and `wait_tensor`, until the returned function is called."""
        endings, original, descriptor = self, Work.wait, vars(Work)["wait"]
        operator = _torch.Operator("_c10d_functional", "wait_tensor")
        note_wait, by_handle = self._observer.note_wait, self._by_handle

        # pybind11 knows by the names `wait` and `self` that this is not an override to call back.
        def wait(self: Work, *args: Any, **options: Any) -> Any:
            note_wait()
            awaited = by_handle.pop(id(self), None)
            if awaited is None:
                return original(self, *args, **options)
            endings._newest.handle = None
            return endings._waited(awaited, lambda: original(self, *args, **options), self)

        def wait_tensor(keyset: Any, tensor: torch.Tensor) -> Any:
            note_wait()
            awaited = self._take_by_storage(tensor)
            if awaited is None:
                return operator.redispatch(keyset & operator.below, tensor)
            return self._waited(awaited, lambda: operator.redispatch(keyset & operator.below, tensor), None)

        def stop() -> None:
            remove_kernel()
            Work.wait = descriptor  # type: ignore[method-assign]
            for table in (self._by_handle, self._by_storage):
                while table:
                    self._end_all(table.popitem()[1].calls, Timing.UNTIMED)
            self._newest.handle = None

        _torch.hide_from_compiler(wait)
        remove_kernel = operator.intercept(wait_tensor)
        Work.wait = wait  # type: ignore[method-assign]
        return stop

    def _take_by_storage(self, tensor: torch.Tensor) -> _Awaited | None:
        try:
            self._newest.handle = None  # if C++ alone holds the work, this files it under its storage
            return self._by_storage.pop(_torch.storage_id(tensor), None) if self._by_storage else None
        except Exception as error:
            self._observer.trouble("some calls are not timed", error)
            return None

    # Calls that run as one batch, as in `batch_isend_irecv`

    def watch_batches(self) -> Callable[[], None]:
        """See a group open and close a batch, until the returned function is called.

        A call inside is only queued, and its handle, if it gets one, says nothing of its end.
        """
        endings, batches = self, self.batches
        descriptors = {name: vars(ProcessGroup)[name] for name in _torch.BATCH_METHODS}
        begin, close = (getattr(ProcessGroup, name) for name in descriptors)

        def _start_coalescing(self: ProcessGroup, *args: Any, **options: Any) -> None:
            begin(self, *args, **options)
            endings._end_all(batches.get(id(self), []), Timing.UNTIMED)  # an exception left it open
            batches[id(self)] = []

        def _end_coalescing(self: ProcessGroup, *args: Any, **options: Any) -> Any:
            calls = batches.pop(id(self), [])
            try:
                work = close(self, *args, **options)
            except BaseException:
                endings._end_all(calls, Timing.FAILED)
                raise
            if calls:
                endings._follow_batch(calls, work)
            return work

        def stop() -> None:
            for name, descriptor in descriptors.items():
                setattr(ProcessGroup, name, descriptor)
            while batches:
                self._end_all(batches.popitem()[1], Timing.UNTIMED)

        for name, replacement in zip(descriptors, (_start_coalescing, _end_coalescing), strict=True):
            _torch.hide_from_compiler(replacement)
            setattr(ProcessGroup, name, replacement)
        return stop

    def _follow_batch(self, calls: Started, work: Work | None) -> None:
        try:
            if work is None:  # a synchronous batch
                self._end_all(calls, Timing.HOST)
            else:  # not by its future: XCCL leaves that a null pointer
                self._await(calls, work, None)
        except Exception as error:
            self._observer.trouble("some calls are not timed", error)
            self._end_all(calls, Timing.UNTIMED)
