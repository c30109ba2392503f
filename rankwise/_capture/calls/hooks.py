"""Wraps the functions of torch in which a program waits for its calls, or gathers them into a batch.

Each function here installs some wrappers, and returns the function that takes them out again.
"""

from threading import get_ident
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup, Work

from rankwise._capture import _torch
from rankwise._capture.calls.completion import NOT_TIMED, Batch, CompletionTracker, Stall
from rankwise._capture.calls.device.calls import DeviceCall
from rankwise._capture.calls.host_timer import HostCall
from rankwise._capture.patching import Function, Undo, wrap
from rankwise.accelerator import Accelerator
from rankwise.logging._model.records import Timing


def wrap_handles(tracker: CompletionTracker) -> Undo:
    """`Work.wait`, `Future.wait`, and DDP's broadcast of its buffers."""
    unwaited, host, run = tracker.unwaited, tracker.host, tracker.wait

    # pybind11 knows by a wrapper's name, and by that of `self`, that it is not an override to call back.
    def work_wait(original: Function) -> Function:
        def wait(self: Work, *args: Any, **options: Any) -> Any:
            pending = unwaited.pop(id(self), None)
            if pending is None:
                return original(self, *args, **options)
            observe = tracker.wait_for_receive if pending.calls[0].number < 0 else run
            return observe(pending, original, (self, *args), options)

        return wait

    def work_is_completed(original: Function) -> Function:
        def is_completed(self: Work) -> Any:
            if (
                (done := original(self))
                and isinstance(own := unwaited.get(id(self)), HostCall)
                and own.future
            ):
                host.check(own)
            return done

        return is_completed

    def work_get_future(original: Function) -> Function:
        def get_future(self: Work) -> Any:
            if isinstance(own := unwaited.get(id(self)), DeviceCall) and own.future_blocks:
                return run(own, original, (self,), {})
            return original(self)

        return get_future

    def future_wait(original: Function) -> Function:
        def wait(self: Any) -> Any:
            if get_ident() not in tracker.observer.callers:
                return original(self)
            return run(Stall(host, tracker.devices), original, (self,), {})

        return wait

    def broadcast(original: Function) -> Function:
        return lambda *args, **options: tracker.wait_for_all(original, args, options)

    unwrap = wrap(
        (Work, "wait", work_wait),
        (Work, "is_completed", work_is_completed),
        *[(Work, "get_future", work_get_future)] * _torch.FUTURES_BLOCK_STREAM,
        (_torch.Future, "wait", future_wait),
        (dist, _torch.BROADCAST_BUFFERS, broadcast),
    )

    def undo() -> None:
        unwrap()
        host.give_up_waits()

    return undo


def _wrap_functional_wait(tracker: CompletionTracker, name: str) -> Undo:
    """`wait_tensor` or `wait_tensors`, with which DTensor and compiled code wait."""
    operator = _torch.Operator("_c10d_functional", name)

    def kernel(keyset: Any, tensors: Any) -> Any:
        awaited = None
        try:
            awaited = tracker.take_writers(tensors) if tracker.unwaited else None
        except Exception as error:
            tracker.observer.warn_once(NOT_TIMED, error)
        if not awaited:
            return operator.redispatch(keyset & operator.below, tensors)
        return tracker.wait(awaited, operator.redispatch, (keyset & operator.below, tensors), {})

    return operator.intercept(kernel)


def _wrap_functional_batch(tracker: CompletionTracker, name: str) -> Undo:
    """`batch_p2p_ops` opens and closes a batch in C++, so on a device its calls have no handle to time."""
    operator = _torch.Operator("_c10d_functional", name)

    def kernel(keyset: Any, *args: Any) -> Any:
        key = None
        try:
            if not all(tensor.is_cpu for tensor in args[-2]):
                tracker.batches[key := id(_torch.group_named(args[-1]))] = Batch()
        except Exception as error:
            tracker.observer.warn_once(NOT_TIMED, error)
        try:
            return operator.redispatch(keyset & operator.below, *args)
        finally:
            if key is not None:
                tracker.finish_all(tracker.batches.pop(key, Batch()).calls, Timing.UNTIMED)

    return operator.intercept(kernel)


FUNCTIONAL = {
    "wait_tensor": _wrap_functional_wait,
    "wait_tensors": _wrap_functional_wait,
    "batch_p2p_ops": _wrap_functional_batch,
}


def wrap_streams(tracker: CompletionTracker, accelerator: Accelerator) -> Undo:
    """The ways to wait for a stream. FSDP2 and ZeRO make their calls on side streams, and wait like this."""
    devices, callers = tracker.devices, tracker.observer.callers

    def event_wait(original: Function) -> Function:
        def wait(self: Any, stream: Any = None) -> Any:
            if not devices:
                return original(self, stream)
            stall = Stall(None, devices, accelerator.current_stream() if stream is None else stream)
            return tracker.wait(stall, original, (self, stream), {})

        return wait

    def host_wait(original: Function) -> Function:
        def synchronize(*args: Any, **options: Any) -> Any:
            if not devices or get_ident() not in callers:
                return original(*args, **options)
            return tracker.wait(Stall(None, devices), original, args, options)

        return synchronize

    blocking = [(accelerator.Event, "synchronize"), (accelerator.Stream, "synchronize")]
    blocking += _torch.device_synchronizers(accelerator.name)
    return wrap((accelerator.Event, "wait", event_wait), *((*place, host_wait) for place in blocking))


def wrap_batches(tracker: CompletionTracker) -> Undo:
    """A call inside a batch is only queued, and its handle, if it gets one, says nothing of its end."""
    batches = tracker.batches

    def start(original: Function) -> Function:
        def _start_coalescing(self: ProcessGroup, *args: Any, **options: Any) -> None:
            original(self, *args, **options)
            tracker.finish_all(batches.get(id(self), Batch()).calls, Timing.UNTIMED)  # left open by an error
            batches[id(self)] = Batch()

        return _start_coalescing

    def end(original: Function) -> Function:
        def _end_coalescing(self: ProcessGroup, *args: Any, **options: Any) -> Any:
            batch = batches.pop(id(self), Batch())
            try:
                work = original(self, *args, **options)
            except BaseException:
                tracker.finish_all(batch.calls, Timing.FAILED)
                raise
            try:
                if batch.calls:
                    tracker.follow_batch(batch, work)
            except Exception as error:
                tracker.observer.warn_once(NOT_TIMED, error)
                tracker.finish_all(batch.calls, Timing.UNTIMED)
            return work

        return _end_coalescing

    unwrap = wrap((ProcessGroup, _torch.START_BATCH, start), (ProcessGroup, _torch.END_BATCH, end))

    def undo() -> None:
        unwrap()
        while batches:
            tracker.finish_all(batches.popitem()[1].calls, Timing.UNTIMED)

    return undo
