"""Gives a backend only tensors that it handles rightly: contiguous ones that no other call is still using.

gloo treats any tensor as contiguous, and so reads and overwrites the neighbours of a view. NCCL refuses most
views, and moves a transposed one in the order of its memory. An ordinary call passes through untouched.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rankwise.comm import _torch
from rankwise.comm._memory import overlap, require_writable, spans
from rankwise.comm._ops import in_flight
from rankwise.comm._ops.fallbacks import refuse_if_coalescing
from rankwise.comm._ops.handle import Handle, writable
from rankwise.comm._ops.in_flight import note_ordered, tensors_in, unordered
from rankwise.comm._ops.routing import is_gloo, outside_the_graph, whole_group

Function = Callable[..., Any]


def guarded(
    function: Function,
    group: Any,
    async_op: bool,
    written: Any,
    read: Any = None,
    writes: int = 0,
    traced: bool = False,
) -> Function:
    """`function`, or what must be called with its arguments instead. A `partial` is taken for a fallback.

    `written` and `read` are tensors or lists, and are among its first two arguments: `written` at `writes`.
    A point-to-point call passes `async_op=False`, since a later call that waited for it could deadlock.
    `traced` says that the compiler replaces the call with a functional one, which is right for any view.
    """
    if is_dynamo_compiling():
        tensors = tensors_in(written) + tensors_in(read)
        if not async_op and (traced or all(tensor.is_contiguous() for tensor in tensors)):
            return function
        return outside_the_graph(guarded, function, group, async_op, written, read, writes)
    if not unordered and type(function) is not partial and (written is None or is_plain(written)):
        # A blocking call asks for its backend only if its input and output could overlap on the host.
        if not async_op and (read is None or (not getattr(read, "is_cpu", True) and is_plain(read))):
            return function
        if (read is None or is_plain(read)) and not is_gloo(group, read if written is None else written):
            return (lambda *args: note_ordered(function(*args), written)) if async_op else function
    return partial(_with_care, function, whole_group(group), async_op, writes)


def is_plain(argument: Any) -> bool:
    """Whether a tensor's memory holds exactly its values, in order. For a list, whether each one's does."""
    try:
        if not argument.is_contiguous() or argument.is_neg():
            return False
        return not (argument.dtype.is_complex and argument.is_conj())
    except AttributeError:
        return not isinstance(argument, list | tuple) or all(map(is_plain, argument))
    except RuntimeError:  # a compressed sparse layout
        return False


def plain_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def needs_copy(tensor: Tensor, group: Any) -> bool:
    if tensor.layout is not torch.strided or is_plain(tensor):
        return False
    # Our own backends take any view, but torch refuses a conjugate before they see it.
    return tensor.is_conj() or not getattr(group, "stages_through_host", False)


def _with_care(function: Function, group: Any, async_op: bool, writes: int, *args: Any) -> Any:
    if is_dynamo_compiling():  # after a graph break, the compiler tries each function that is called
        return torch.compiler.disable(_with_care)(function, group, async_op, writes, *args)
    written, read = tensors_in(args[writes]), tensors_in(args[1 - writes])
    tensors = written + read
    if not (tensors and isinstance(group, dist.ProcessGroup)):
        return function(*args)  # torch will raise a clear error
    on_gloo = is_gloo(group, tensors[0])
    in_flight.await_unordered(written, read)
    outputs = [tensor for tensor in written if needs_copy(tensor, group)]
    # gloo fills an output while it still reads the input.
    taken = spans(written) if on_gloo and read else []
    inputs = [tensor for tensor in read if needs_copy(tensor, group) or overlap(taken, spans([tensor]))]
    if _torch.is_coalescing(group):
        if outputs or not all(map(is_plain, inputs)):
            refuse_if_coalescing(group)
        return function(*args)
    for tensor in outputs:
        require_writable(tensor)
    if outputs or inputs or type(function) is partial:
        in_flight.await_ordered(tensors)
    # An output is copied in too, so that what the call does not fill stays as it was.
    copies = {id(tensor): plain_copy(tensor) for tensor in outputs}
    given = list(args)
    given[writes] = _replaced(args[writes], copies)
    given[1 - writes] = _replaced(args[1 - writes], {id(tensor): plain_copy(tensor) for tensor in inputs})
    result = function(*given)

    def finish() -> None:
        for tensor in outputs:
            writable(tensor).copy_(copies[id(tensor)])

    if not isinstance(result, dist.Work):
        if outputs:
            with torch.inference_mode():
                finish()
        return result
    work = Handle([result], finish, written) if outputs else result
    if not async_op:
        return work
    if on_gloo or isinstance(work, Handle):
        return in_flight.note_unordered(work, group, written, read)
    return note_ordered(work, written)


def _replaced(argument: Any, copies: dict[int, Tensor]) -> Any:
    if copies and isinstance(argument, list | tuple):
        return [copies.get(id(item), item) for item in argument]
    return copies.get(id(argument), argument)
