"""The asynchronous collectives that may still be running, so that a later call on their memory can wait.

Most backends run a group's calls in order, but that does not cover a copy that we make before or after a
call. gloo keeps no order at all: it runs two calls at a time.
"""

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rankwise.comm._memory import Span, overlap, spans
from rankwise.comm._ops.handle import Handle

_MOST_UNCHECKED = 64


@dataclass(eq=False)
class _Call:
    end: Any  # a handle or a future
    group: Any
    written: list[Span]
    read: list[Span]
    on_host: bool
    watcher: object = None

    def has_ended(self) -> bool:
        return bool(self.end.is_completed() if isinstance(self.end, dist.Work) else self.end.done())


unordered: dict[_Call, None] = {}
"""Calls on gloo and calls with a result to copy back, oldest first. Any later call may have to wait."""

_ordered: dict[weakref.ref[dist.Work], Any] = {}
"""What each other call writes, while the program has its handle. Only a copy of ours has to wait."""


def note_ordered(work: Any, written: Any) -> Any:
    """This is all that an ordinary asynchronous call pays."""
    if work is not None:
        _ordered[weakref.ref(work, _ordered.pop)] = written
    return work


def note_unordered(work: dist.Work, group: Any, written: list[Tensor], read: list[Tensor]) -> dist.Work:
    """Returns the handle for the caller, which is `work` itself wherever that is possible."""
    end: Any = work
    if not isinstance(work, Handle):
        try:
            end = work.get_future()
        except RuntimeError:  # gloo's reduce-scatter has none
            end = work = Handle([work], lambda: None, written)
    call = _Call(end, id(group), spans(written), spans(read), all(t.is_cpu for t in (*written, *read)))
    unordered[call] = None
    # The call is forgotten as soon as it can be, since it keeps its tensors alive.
    forget = weakref.ref(call)
    if isinstance(work, Handle):
        work.on_delivery = lambda: _forget(forget())
    else:
        call.watcher = weakref.ref(work, lambda _: _forget(forget()) if end.done() else None)
    return work


def await_unordered(written: list[Tensor], read: list[Tensor]) -> None:
    """Wait for the calls that write any of these tensors, or that read the written ones."""
    if not unordered:
        return
    calls = list(unordered)
    for call in calls:
        # Asking a device is not allowed while it captures a graph, so that is left until calls pile up.
        with contextlib.suppress(RuntimeError):  # a failure is for whoever waits for that call
            if not ((call.on_host or len(unordered) > _MOST_UNCHECKED) and call.has_ended()):
                break
        _forget(call)
    writes, reads = spans(written), spans(read)
    touched = writes + reads
    for call in calls:
        if call in unordered and (overlap(touched, call.written) or overlap(writes, call.read)):
            _await(call)


def await_ordered(tensors: list[Tensor]) -> None:
    """Wait for the calls that write these tensors. On a GPU only the current stream waits."""
    used = spans(tensors) if _ordered else []
    for reference, written in list(_ordered.items()):
        if overlap(used, spans(tensors_in(written))) and (work := reference()) is not None:
            work.wait()


def await_group(group: Any) -> None:
    """Put the results of the group's calls in place, as programs expect of a barrier."""
    for call in list(unordered):
        if call.group == id(group):
            _await(call)


def tensors_in(argument: Any) -> list[Tensor]:
    """The tensors in an argument of a collective: itself, those of a list, or none."""
    items = argument if isinstance(argument, list | tuple) else [argument]
    return [item for item in items if isinstance(item, Tensor)]


def _await(call: _Call) -> None:
    try:
        call.end.wait()
    finally:
        _forget(call)


def _forget(call: _Call | None) -> None:
    if call is not None:
        unordered.pop(call, None)
