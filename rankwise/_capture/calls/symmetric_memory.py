"""Sees the collectives of torch's symmetric memory, which are kernels and never reach a process group.

Asynchronous tensor parallelism waits for its peers in such barriers. Each is logged as a blocking call of the
group that the memory was shared in, under a name that begins with `symm_mem.`.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rankwise._capture import _torch
from rankwise._capture.calls.completion import NOT_TIMED, CompletionTracker
from rankwise._capture.calls.device.calls import DeviceCall
from rankwise._capture.calls.operators import SYMMETRIC
from rankwise._capture.calls.scopes import Scope
from rankwise._capture.patching import Function, Undo, wrap
from rankwise.logging._model.operations import CODES, OPERATIONS
from rankwise.logging._model.records import Timing

_Where = tuple[str | None, torch.device, torch.Tensor | None]
"""A call's group by name, if that is known; its device; and its input, if it has one."""


def _prepare(tracker: CompletionTracker, op: int, where: _Where) -> DeviceCall | None:
    (name, device, tensor), observer = where, tracker.observer
    if name is None or (tensor is not None and _torch.is_fake(tensor)):
        return None
    if (timer := tracker.timer_for(device)) is None:
        return None
    group = _torch.group_named(name)
    nbytes, dtype = (0, None) if tensor is None else (tensor.nbytes, tensor.dtype)
    start = tracker.graphs.defer if timer.is_capturing() else observer.start
    if (call := start(op, group, nbytes, dtype, -1, 0, OPERATIONS[op].uneven, True, False)) is None:
        return None
    try:
        return timer.prepare_kernel(call, group)
    except BaseException:
        observer.finish(call, Timing.UNTIMED)
        raise


def _logged(
    tracker: CompletionTracker, name: str, op: str, function: Function, locate: Callable[..., _Where]
) -> Function:
    """`function`, which queues a collective on the current stream. `locate` takes the same arguments."""
    observer, scope = tracker.observer, Scope(default=f"symm_mem.{name}")

    def run(*args: Any, **options: Any) -> Any:
        pending = None
        try:
            if observer.active:
                pending = observer.scopes.run(scope, _prepare, tracker, CODES[op], locate(*args))
        except Exception as error:
            observer.warn_once("some calls on symmetric memory are not logged", error)
        if pending is None:
            return function(*args, **options)
        try:
            result = function(*args, **options)
        except BaseException as error:
            observer.refused(pending.calls[0], error)
            raise
        try:
            tracker.follow_on_device(pending, None, None)
        except Exception as error:
            observer.finish(pending.calls[0], Timing.UNTIMED)
            observer.warn_once(NOT_TIMED, error)
        return result

    return run


def intercept(tracker: CompletionTracker, name: str) -> Undo:
    """One of the operators in `SYMMETRIC`."""
    operator = _torch.Operator("symm_mem", name)
    group_at = operator.arguments.index("group_name")
    input_at = operator.arguments.index("local_input") if "local_input" in operator.arguments else 0

    def redispatch(keyset: Any, *args: Any, **options: Any) -> Any:
        return operator.redispatch(keyset & operator.below, *args, **options)

    def locate(_: Any, *args: Any) -> _Where:
        return args[group_at], args[input_at].device, args[input_at]

    return operator.intercept(_logged(tracker, name, SYMMETRIC[name], redispatch, locate))


def wrap_barrier(tracker: CompletionTracker) -> Undo:
    """An older torch's handles do not name their group, so it is noted as the memory is made and shared."""
    by_address: dict[int, str] = {}
    by_handle: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()

    def allocate(original: Function) -> Function:
        def empty_strided_p2p(*args: Any, **options: Any) -> Any:
            tensor = original(*args, **options)
            by_address.pop(tensor.data_ptr(), None)
            if name := options.get("group_name", args[4] if len(args) > 4 else None):
                by_address[tensor.data_ptr()] = name
            return tensor

        return empty_strided_p2p

    def share(original: Function) -> Function:
        def rendezvous(tensor: Any, group_name: str | None = None) -> Any:
            if (handle := original(tensor, group_name)) is not None:
                by_handle[handle] = group_name or by_address.get(tensor.data_ptr())
            return handle

        return rendezvous

    def locate(handle: Any, *_: Any) -> _Where:
        return handle.group_name if is_named else by_handle.get(handle), handle.device, None

    def barrier(original: Function) -> Function:
        return _logged(tracker, "barrier", "barrier", original, locate)

    kind = _torch.symmetric_memory_class()
    is_named = hasattr(kind, "group_name")
    naming = [] if is_named else [(kind, "empty_strided_p2p", allocate), (kind, "rendezvous", share)]
    return wrap((kind, "barrier", barrier), *naming)


def installers(tracker: CompletionTracker) -> dict[str, Callable[[], Undo]]:
    """The functions that install each wrapper, by what it sees. Nothing if torch has no symmetric memory."""
    if _torch.symmetric_memory_class() is None:
        return {}
    names = sorted(_torch.operator_names("symm_mem") & SYMMETRIC.keys())
    operators = {f"symm_mem::{name}": partial(intercept, tracker, name) for name in names}
    return {"symmetric memory's barriers": partial(wrap_barrier, tracker), **operators}
