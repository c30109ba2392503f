"""The collectives, with DeepSpeed's signatures. Each names its call for the logger and hands it to torch.

All of them take `prof` (log this call whatever the filter), `log_name` (its row in the log) and `debug`
(add the caller to that name). With `async_op=True` they return a handle to `wait()` on, and otherwise None.
Roots and peers are ranks of the whole job, whatever the group. Where the group's backend lacks a dtype or a
reduction, `reducing` and `moving` put a fallback in the place of torch's function.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from rankwise._common.errors import InputError
from rankwise.comm import _torch
from rankwise.comm._bootstrap.groups import is_outsider
from rankwise.comm._ops import store_barrier
from rankwise.comm._ops.calling import Debug, call, check_rank
from rankwise.comm._ops.fallbacks import conclude
from rankwise.comm._ops.routing import (
    exchanging,
    exchanging_single,
    flattened,
    moving,
    reducing,
    scattering,
    torch_op,
)
from rankwise.comm.backends import fast_all_reduce

Group = ProcessGroup | None
Op = ReduceOp | ReduceOp.RedOpType
Handle = Any
"""A `torch.distributed.Work` from an asynchronous call, None from any other."""

# One parameter to a line would hide the one line of each function that differs.
# fmt: off


def all_reduce(tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False,
               prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """Replace `tensor` on every rank with its reduction over the group."""
    function = reducing(dist.all_reduce, tensor, op, group)
    return call("all_reduce", prof, log_name, debug, function, tensor, op, group, async_op)


def inference_all_reduce(tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False,
                         prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """`all_reduce`, by the path with the least latency."""
    op = torch_op(op)
    if not async_op and call("all_reduce", prof, log_name, debug, fast_all_reduce, tensor, op, group):
        return None
    return all_reduce(tensor, op, group, async_op, prof, log_name, debug)


def all_reduce_coalesced(tensors: Sequence[Tensor], op: Op = ReduceOp.SUM, group: Group = None,
                         async_op: bool = False, prof: bool = False, log_name: str | None = None,
                         debug: Debug = None) -> Handle:
    """`all_reduce` of several tensors in one call."""
    listed, op = [tensors] if isinstance(tensors, Tensor) else tensors, torch_op(op)
    choices = [(reducing(dist.all_reduce, tensor, op, group), tensor, op) for tensor in listed]
    return call("all_reduce", prof, log_name, debug, _coalesced, dist.all_reduce, choices, group, async_op)


def reduce(tensor: Tensor, dst: int, op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False,
           prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """Replace `tensor` on rank `dst` with its reduction over the group."""
    check_rank("reduce", "dst", dst, group)
    function = reducing(dist.reduce, tensor, op, group)
    return call("reduce", prof, log_name, debug, function, tensor, dst, op, group, async_op)


def broadcast(tensor: Tensor, src: int, group: Group = None, async_op: bool = False,
              prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """Copy rank `src`'s `tensor` into everyone's."""
    check_rank("broadcast", "src", src, group)
    function = moving(dist.broadcast, tensor, group)
    return call("broadcast", prof, log_name, debug, function, tensor, src, group, async_op)


def broadcast_object_list(object_list: list[Any], src: int, group: Group = None,
                          device: torch.device | None = None, prof: bool = False,
                          log_name: str | None = None, debug: Debug = None) -> None:
    """Replace the items of `object_list` with rank `src`'s, which travel pickled."""
    check_rank("broadcast_object_list", "src", src, group)
    call("broadcast_object_list", prof, log_name, debug,
         dist.broadcast_object_list, object_list, src, group, device)


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False,
               prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """Fill `tensor_list` with every rank's `tensor`."""
    function = moving(dist.all_gather, tensor, group)
    return call("all_gather", prof, log_name, debug, function, tensor_list, tensor, group, async_op)


def all_gather_object(object_list: list[Any], obj: object, group: Group = None,
                      prof: bool = False, log_name: str | None = None, debug: Debug = None) -> None:
    """Fill `object_list` with every rank's `obj`, which travels pickled."""
    call("all_gather_object", prof, log_name, debug, dist.all_gather_object, object_list, obj, group)


def all_gather_into_tensor(output_tensor: Tensor, tensor: Tensor, group: Group = None, async_op: bool = False,
                           prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """Fill `output_tensor` with every rank's `tensor`, one after another."""
    function = moving(_torch.all_gather_single, tensor, group)
    return call("all_gather_into_tensor", prof, log_name, debug,
                function, *flattened(output_tensor, tensor), group, async_op)


def allgather_fn(output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False,
                 prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """Another name for `all_gather_into_tensor`."""
    function = moving(_torch.all_gather_single, input_tensor, group)
    return call("allgather_fn", prof, log_name, debug,
                function, *flattened(output_tensor, input_tensor), group, async_op)


def all_gather_coalesced(output_tensors: Sequence[Tensor], input_tensors: Sequence[Tensor],
                         group: Group = None, async_op: bool = False, prof: bool = False,
                         log_name: str | None = None, debug: Debug = None) -> Handle:
    """`all_gather_into_tensor` of several pairs of tensors in one call."""
    if len(output_tensors) != len(input_tensors):
        raise InputError(f"all_gather_coalesced() got {len(output_tensors)} outputs for "
                         f"{len(input_tensors)} inputs: pass one output for each input.")
    choices = [(moving(_torch.all_gather_single, tensor, group), *flattened(output, tensor))
               for output, tensor in zip(output_tensors, input_tensors, strict=True)]
    return call("all_gather_coalesced", prof, log_name, debug,
                _coalesced, _torch.all_gather_single, choices, group, async_op)


def reduce_scatter(output: Tensor, input_list: list[Tensor], op: Op = ReduceOp.SUM, group: Group = None,
                   async_op: bool = False, prof: bool = False, log_name: str | None = None,
                   debug: Debug = None) -> Handle:
    """Give member i the reduction of every rank's `input_list[i]`."""
    function = scattering(dist.reduce_scatter, output, op, group)
    return call("reduce_scatter", prof, log_name, debug, function, output, input_list, op, group, async_op)


def reduce_scatter_tensor(output_tensor: Tensor, tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None,
                          async_op: bool = False, prof: bool = False, log_name: str | None = None,
                          debug: Debug = None) -> Handle:
    """Give member i the i-th part of the reduction of every rank's `tensor`."""
    function = scattering(_torch.reduce_scatter_single, tensor, op, group)
    return call("reduce_scatter_tensor", prof, log_name, debug,
                function, *flattened(output_tensor, tensor), op, group, async_op)


def reduce_scatter_fn(output_tensor: Tensor, tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None,
                      async_op: bool = False, prof: bool = False, log_name: str | None = None,
                      debug: Debug = None) -> Handle:
    """Another name for `reduce_scatter_tensor`."""
    function = scattering(_torch.reduce_scatter_single, tensor, op, group)
    return call("reduce_scatter_fn", prof, log_name, debug,
                function, *flattened(output_tensor, tensor), op, group, async_op)


def all_to_all(output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], group: Group = None,
               async_op: bool = False, prof: bool = False, log_name: str | None = None,
               debug: Debug = None) -> Handle:
    """Send input i to member i, and receive output i from it."""
    function = exchanging(input_tensor_list, group)
    return call("all_to_all", prof, log_name, debug,
                function, output_tensor_list, input_tensor_list, group, async_op)


def all_to_all_single(output: Tensor, tensor: Tensor, output_split_sizes: list[int] | None = None,
                      input_split_sizes: list[int] | None = None, group: Group = None, async_op: bool = False,
                      prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """`all_to_all` of one tensor, split along its first dimension: evenly, unless sizes are given."""
    function = exchanging_single(output, tensor, group)
    return call("all_to_all_single", prof, log_name, debug,
                function, output, tensor, output_split_sizes, input_split_sizes, group, async_op)


def gather(tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int = 0, group: Group = None,
           async_op: bool = False, prof: bool = False, log_name: str | None = None,
           debug: Debug = None) -> Handle:
    """Fill `gather_list` on rank `dst` with every rank's `tensor`."""
    check_rank("gather", "dst", dst, group)
    function = moving(dist.gather, tensor, group, writes=1)
    return call("gather", prof, log_name, debug, function, tensor, gather_list, dst, group, async_op)


def scatter(tensor: Tensor, scatter_list: list[Tensor] | None = None, src: int = 0, group: Group = None,
            async_op: bool = False, prof: bool = False, log_name: str | None = None,
            debug: Debug = None) -> Handle:
    """Fill member i's `tensor` with item i of rank `src`'s `scatter_list`."""
    check_rank("scatter", "src", src, group)
    function = moving(dist.scatter, tensor, group)
    return call("scatter", prof, log_name, debug, function, tensor, scatter_list, src, group, async_op)


def barrier(group: Group = None, async_op: bool = False, device_ids: list[int] | None = None,
            prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """Wait until every rank of the group has called this."""
    return call("barrier", prof, log_name, debug, dist.barrier, group, async_op, device_ids)


def monitored_barrier(group: Group = None, timeout: timedelta | float | None = None,
                      wait_all_ranks: bool = False, prof: bool = False, log_name: str | None = None,
                      debug: Debug = None) -> None:
    """A barrier that, after `timeout` (seconds, if a number), raises an error that names the absent ranks."""
    call("monitored_barrier", prof, log_name, debug,
         store_barrier.monitored_barrier, group, timeout, wait_all_ranks)

# fmt: on


def _coalesced(
    collective: Callable[..., Any], calls: Sequence[tuple[Any, ...]], group: Group, async_op: bool
) -> Handle:
    """Make several calls of one collective, each a function and its arguments, as a single operation.

    Where one needs a fallback, or the dtypes differ, they go one by one behind a single handle.
    """
    if not calls or is_outsider(group):
        return None
    if any(function is not collective or first.dtype != calls[0][1].dtype for function, first, _ in calls):
        works = [function(*arguments, group, async_op) for function, *arguments in calls]
        return conclude(works, lambda: None, [first for _, first, _ in calls], async_op)
    with _torch.coalescing(group, async_op) as manager:
        for _, *arguments in calls:
            collective(*arguments, group=group, async_op=True)
    return manager.works[0] if manager.works else None
