"""The collectives, which take DeepSpeed's arguments and torch's. Each names its call and hands it to torch.

All of them take `prof` (log this call whatever the filter), `log_name` (its row in the log) and `debug`
(add the caller to that name). With `async_op=True` they return a handle to `wait()` on, and otherwise None.
Roots and peers are ranks of the whole job, whatever the group. Where the group's backend lacks a dtype or a
reduction, `reducing` and `moving` put a fallback in the place of torch's function. `guarded` then does the
same for a view, or for a tensor that an earlier call is still using.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup, ReduceOp

from rankwise._common.errors import InputError
from rankwise.comm import _torch
from rankwise.comm._bootstrap.groups import is_outsider
from rankwise.comm._ops import in_flight, store_barrier
from rankwise.comm._ops.arguments import either, in_job, with_option
from rankwise.comm._ops.calling import Debug, call, check_rank
from rankwise.comm._ops.fallbacks import traced_all_reduce, traced_reduce_scatter
from rankwise.comm._ops.guard import guarded, plain_copy
from rankwise.comm._ops.handle import conclude
from rankwise.comm._ops.routing import (
    exchanging,
    exchanging_single,
    flattened,
    is_gloo,
    moving,
    outside_the_graph,
    reducing,
    scattering,
    torch_op,
    whole_group,
)
from rankwise.comm.backends import fast_all_reduce

Group = ProcessGroup | None
Op = ReduceOp | ReduceOp.RedOpType
Function = Callable[..., Any]
Handle = Any
"""A `torch.distributed.Work` from an asynchronous call, None from any other."""

# One parameter to a line would hide the one line of each function that differs.
# fmt: off


def all_reduce(tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False,
               prof: bool = False, log_name: str | None = None, debug: Debug = None, *,
               config: object = None) -> Handle:
    """Replace `tensor` on every rank with its reduction over the group."""
    op = torch_op(op)
    function = reducing(dist.all_reduce, tensor, op, group, None if async_op else traced_all_reduce)
    if config is not None:
        function = with_option(function, "config", config)
    function = guarded(function, group, async_op, tensor, traced=True)
    return call("all_reduce", prof, log_name, debug, function, tensor, op, group, async_op)


def inference_all_reduce(tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False,
                         prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """`all_reduce`, by the path with the least latency."""
    op = torch_op(op)
    if not (async_op or is_dynamo_compiling()):
        if in_flight.unordered:
            in_flight.await_unordered(in_flight.tensors_in(tensor), [])
        if call("all_reduce", prof, log_name, debug, fast_all_reduce, tensor, op, group):
            return None
    return all_reduce(tensor, op, group, async_op, prof, log_name, debug)


def all_reduce_coalesced(tensors: Sequence[Tensor], op: Op = ReduceOp.SUM, group: Group = None,
                         async_op: bool = False, prof: bool = False, log_name: str | None = None,
                         debug: Debug = None, *, config: object = None) -> Handle:
    """`all_reduce` of several tensors in one call."""
    listed, op = [tensors] if isinstance(tensors, Tensor) else list(tensors), torch_op(op)
    choices = [reducing(dist.all_reduce, tensor, op, group) for tensor in listed]
    function = guarded(_coalesced(dist.all_reduce, choices, config), group, async_op, listed)
    return call("all_reduce", prof, log_name, debug, function, listed, [op] * len(listed), group, async_op)


def reduce(tensor: Tensor, dst: int | None = None, op: Op = ReduceOp.SUM, group: Group = None,
           async_op: bool = False, prof: bool = False, log_name: str | None = None, debug: Debug = None, *,
           group_dst: int | None = None, config: object = None) -> Handle:
    """Replace `tensor` on rank `dst` with its reduction over the group."""
    check_rank("reduce", "dst", dst := in_job("reduce", "dst", dst, group_dst, group, prof), group)
    function = _with(reducing(dist.reduce, tensor, op := torch_op(op), group), config)
    if dst == dist.get_rank():
        function = guarded(function, group, async_op, tensor)
    else:
        function = guarded(_sparing_input(function, tensor, group), group, async_op, None, tensor, writes=1)
    return call("reduce", prof, log_name, debug, function, tensor, dst, op, group, async_op)


def broadcast(tensor: Tensor, src: int | None = None, group: Group = None, async_op: bool = False,
              prof: bool = False, log_name: str | None = None, debug: Debug = None, *,
              group_src: int | None = None, config: object = None) -> Handle:
    """Copy rank `src`'s `tensor` into everyone's."""
    check_rank("broadcast", "src", src := in_job("broadcast", "src", src, group_src, group, prof), group)
    function = _with(moving(dist.broadcast, tensor, group), config)
    receiving = guarded(function, group, async_op, tensor)
    if receiving is not function and src == dist.get_rank():
        function = guarded(function, group, async_op, None, tensor, writes=1)
    else:
        function = receiving
    return call("broadcast", prof, log_name, debug, function, tensor, src, group, async_op)


def broadcast_object_list(object_list: list[Any], src: int | None = None, group: Group = None,
                          device: torch.device | None = None, prof: bool = False,
                          log_name: str | None = None, debug: Debug = None, *, group_src: int | None = None,
                          weights_only: bool = False) -> None:
    """Replace the items of `object_list` with those of rank `src`, by default 0. They travel pickled."""
    src = in_job("broadcast_object_list", "src", src, group_src, group, prof) or 0
    check_rank("broadcast_object_list", "src", src, group)
    function = _with(dist.broadcast_object_list, weights_only or None, "weights_only")
    call("broadcast_object_list", prof, log_name, debug, function, object_list, src, group, device)


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False,
               prof: bool = False, log_name: str | None = None, debug: Debug = None, *,
               config: object = None) -> Handle:
    """Fill `tensor_list` with every rank's `tensor`."""
    function = _with(moving(dist.all_gather, tensor, group), config)
    function = guarded(function, group, async_op, tensor_list, tensor, traced=True)
    return call("all_gather", prof, log_name, debug, function, tensor_list, tensor, group, async_op)


def all_gather_object(object_list: list[Any], obj: object, group: Group = None, prof: bool = False,
                      log_name: str | None = None, debug: Debug = None, *,
                      weights_only: bool = False) -> None:
    """Fill `object_list` with every rank's `obj`, which travels pickled."""
    function = _with(dist.all_gather_object, weights_only or None, "weights_only")
    call("all_gather_object", prof, log_name, debug, function, object_list, obj, group)


def all_gather_into_tensor(output_tensor: Tensor, tensor: Tensor | None = None, group: Group = None,
                           async_op: bool = False, prof: bool = False, log_name: str | None = None,
                           debug: Debug = None, *, input_tensor: Tensor | None = None,
                           config: object = None) -> Handle:
    """Fill `output_tensor` with every rank's `tensor`, one after another."""
    tensor = either("all_gather_into_tensor", ("tensor", "input_tensor"), tensor, input_tensor)
    function = _with(moving(_torch.all_gather_single, tensor, group), config)
    return call("all_gather_into_tensor", prof, log_name, debug,
                *_flat(function, output_tensor, tensor, group, async_op), group, async_op)


def all_gather_single(output_tensor: Tensor, input_tensor: Tensor, group: Group = None,
                      async_op: bool = False, prof: bool = False, log_name: str | None = None,
                      debug: Debug = None, *, config: object = None) -> Handle:
    """torch's newer name for `all_gather_into_tensor`, under which it is logged."""
    return all_gather_into_tensor(output_tensor, input_tensor, group, async_op, prof, log_name, debug,
                                  config=config)


def allgather_fn(output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False,
                 prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Handle:
    """Another name for `all_gather_into_tensor`."""
    function = moving(_torch.all_gather_single, input_tensor, group)
    return call("allgather_fn", prof, log_name, debug,
                *_flat(function, output_tensor, input_tensor, group, async_op), group, async_op)


def all_gather_coalesced(output_tensors: Sequence[Any] | None = None,
                         input_tensors: Sequence[Tensor] | None = None, group: Group = None,
                         async_op: bool = False, prof: bool = False, log_name: str | None = None,
                         debug: Debug = None, *, output_tensor_lists: Sequence[Any] | None = None,
                         input_tensor_list: Sequence[Tensor] | None = None, config: object = None) -> Handle:
    """`all_gather_into_tensor` of several pairs of tensors in one call.

    As in torch, the outputs may instead be a list for each rank, with a tensor for each input.
    """
    name = "all_gather_coalesced"
    outputs = [*either(name, ("output_tensors", "output_tensor_lists"), output_tensors, output_tensor_lists)]
    inputs = [*either(name, ("input_tensors", "input_tensor_list"), input_tensors, input_tensor_list)]
    by_rank = bool(outputs) and isinstance(outputs[0], list | tuple)
    for row in outputs if by_rank else [outputs]:
        if len(row) != len(inputs):
            raise InputError(f"{name}() got {len(row)} outputs for {len(inputs)} inputs: "
                             "pass one output for each input.")
    if by_rank:
        function: Function = partial(_gather_columns, config)
    else:
        choices = [moving(_torch.all_gather_single, tensor, group) for tensor in inputs]
        function = _coalesced(_torch.all_gather_single, choices, config)
        function = guarded(function, group, async_op, outputs, inputs)
    return call(name, prof, log_name, debug, function, outputs, inputs, group, async_op)


def reduce_scatter(output: Tensor, input_list: list[Tensor], op: Op = ReduceOp.SUM, group: Group = None,
                   async_op: bool = False, prof: bool = False, log_name: str | None = None,
                   debug: Debug = None, *, config: object = None) -> Handle:
    """Give member i the reduction of every rank's `input_list[i]`."""
    function = _with(scattering(dist.reduce_scatter, output, op := torch_op(op), group), config)
    function = guarded(function, group, async_op, output, input_list)
    return call("reduce_scatter", prof, log_name, debug, function, output, input_list, op, group, async_op)


def reduce_scatter_tensor(output_tensor: Tensor | None = None, tensor: Tensor | None = None,
                          op: Op = ReduceOp.SUM, group: Group = None, async_op: bool = False,
                          prof: bool = False, log_name: str | None = None, debug: Debug = None, *,
                          output: Tensor | None = None, input: Tensor | None = None,
                          config: object = None) -> Handle:
    """Give member i the i-th part of the reduction of every rank's `tensor`."""
    output = either("reduce_scatter_tensor", ("output_tensor", "output"), output_tensor, output)
    tensor = either("reduce_scatter_tensor", ("tensor", "input"), tensor, input)
    op, traced = torch_op(op), None if async_op else traced_reduce_scatter
    function = _with(scattering(_torch.reduce_scatter_single, tensor, op, group, traced), config)
    return call("reduce_scatter_tensor", prof, log_name, debug,
                *_flat(function, output, tensor, group, async_op), op, group, async_op)


def reduce_scatter_single(output: Tensor, input: Tensor, op: Op = ReduceOp.SUM, group: Group = None,
                          async_op: bool = False, prof: bool = False, log_name: str | None = None,
                          debug: Debug = None, *, config: object = None) -> Handle:
    """torch's newer name for `reduce_scatter_tensor`, under which it is logged."""
    return reduce_scatter_tensor(output, input, op, group, async_op, prof, log_name, debug, config=config)


def reduce_scatter_fn(output_tensor: Tensor, tensor: Tensor, op: Op = ReduceOp.SUM, group: Group = None,
                      async_op: bool = False, prof: bool = False, log_name: str | None = None,
                      debug: Debug = None) -> Handle:
    """Another name for `reduce_scatter_tensor`."""
    op, traced = torch_op(op), None if async_op else traced_reduce_scatter
    function = scattering(_torch.reduce_scatter_single, tensor, op, group, traced)
    return call("reduce_scatter_fn", prof, log_name, debug,
                *_flat(function, output_tensor, tensor, group, async_op), op, group, async_op)


def all_to_all(output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], group: Group = None,
               async_op: bool = False, prof: bool = False, log_name: str | None = None,
               debug: Debug = None) -> Handle:
    """Send input i to member i, and receive output i from it."""
    function = exchanging(input_tensor_list, group)
    function = guarded(function, group, async_op, output_tensor_list, input_tensor_list)
    return call("all_to_all", prof, log_name, debug,
                function, output_tensor_list, input_tensor_list, group, async_op)


def all_to_all_single(output: Tensor, tensor: Tensor | None = None,
                      output_split_sizes: list[int] | None = None, input_split_sizes: list[int] | None = None,
                      group: Group = None, async_op: bool = False, prof: bool = False,
                      log_name: str | None = None, debug: Debug = None, *, input: Tensor | None = None,
                      config: object = None) -> Handle:
    """`all_to_all` of one tensor, split along its first dimension: evenly, unless sizes are given."""
    tensor = either("all_to_all_single", ("tensor", "input"), tensor, input)
    function = _with(exchanging_single(output, tensor, group), config)
    function = guarded(function, group, async_op, output, tensor, traced=True)
    return call("all_to_all_single", prof, log_name, debug,
                function, output, tensor, output_split_sizes, input_split_sizes, group, async_op)


def gather(tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int | None = None,
           group: Group = None, async_op: bool = False, prof: bool = False, log_name: str | None = None,
           debug: Debug = None, *, group_dst: int | None = None) -> Handle:
    """Fill `gather_list` on rank `dst`, by default 0, with every rank's `tensor`."""
    check_rank("gather", "dst", dst := in_job("gather", "dst", dst, group_dst, group, prof) or 0, group)
    function = moving(dist.gather, tensor, group, writes=1)
    function = guarded(function, group, async_op, gather_list or None, tensor, writes=1)
    return call("gather", prof, log_name, debug, function, tensor, gather_list, dst, group, async_op)


def scatter(tensor: Tensor, scatter_list: list[Tensor] | None = None, src: int | None = None,
            group: Group = None, async_op: bool = False, prof: bool = False, log_name: str | None = None,
            debug: Debug = None, *, group_src: int | None = None) -> Handle:
    """Fill member i's `tensor` with item i of the `scatter_list` of rank `src`, by default 0."""
    check_rank("scatter", "src", src := in_job("scatter", "src", src, group_src, group, prof) or 0, group)
    function = guarded(moving(dist.scatter, tensor, group), group, async_op, tensor, scatter_list)
    return call("scatter", prof, log_name, debug, function, tensor, scatter_list, src, group, async_op)


def barrier(group: Group = None, async_op: bool = False, device_ids: list[int] | None = None,
            prof: bool = False, log_name: str | None = None, debug: Debug = None, *,
            timeout: timedelta | None = None) -> Handle:
    """Wait until every rank of the group has called this."""
    if isinstance(prof, timedelta):  # torch's fourth argument
        prof, timeout = False, prof
    work = call("barrier", prof, log_name, debug, _with(dist.barrier, timeout, "timeout"),
                group, async_op, device_ids)
    if not (async_op or is_dynamo_compiling()):
        in_flight.await_group(whole_group(group))
    return work


def monitored_barrier(group: Group = None, timeout: timedelta | float | None = None,
                      wait_all_ranks: bool = False, prof: bool = False, log_name: str | None = None,
                      debug: Debug = None) -> None:
    """A barrier that, after `timeout` (seconds, if a number), raises an error that names the absent ranks."""
    call("monitored_barrier", prof, log_name, debug,
         store_barrier.monitored_barrier, group, timeout, wait_all_ranks)

# fmt: on


def _with(function: Function, value: object, name: str = "config") -> Function:
    return function if value is None else with_option(function, name, value)


def _sparing_input(function: Function, tensor: Any, group: Group) -> Function:
    """gloo leaves partial results in the tensor of a rank that is not the root."""
    if is_dynamo_compiling():
        return outside_the_graph(_sparing_input, function, tensor, group)
    if type(function) is partial or not is_gloo(group, tensor):
        return function
    return lambda own, *rest: function(plain_copy(own), *rest)


def _flat(function: Function, output: Any, tensor: Any, group: Group, async_op: bool) -> tuple[Any, Any, Any]:
    """The function and the tensors for a call whose whole may be a stack of its parts, or flat."""
    if getattr(output, "ndim", 0) != getattr(tensor, "ndim", 0):
        output, tensor = flattened(output, tensor)
        if getattr(output, "ndim", 0) != getattr(tensor, "ndim", 0):  # one has yet to be copied
            function = partial(_on_flattened, function)
    return guarded(function, group, async_op, output, tensor, traced=True), output, tensor


def _on_flattened(function: Function, output: Tensor, tensor: Tensor, *rest: Any) -> Handle:
    return function(*flattened(output, tensor), *rest)


def _coalesced(collective: Function, choices: list[Function], config: object) -> Function:
    """A function that makes a call for each item of its two lists, all as a single operation.

    Where one of `choices` is a fallback, or the dtypes differ, they go one by one behind a single handle.
    """
    native = all(function is collective for function in choices)
    functions = [_with(function, config) for function in choices]

    def run(firsts: list[Tensor], seconds: list[Any], group: Group, async_op: bool) -> Handle:
        if not firsts or is_outsider(group):
            return None
        calls = [(f, *flattened(a, b)) for f, a, b in zip(functions, firsts, seconds, strict=True)]
        if len(calls) == 1:  # gloo would copy a lone tensor onto itself, which fails for some strides
            return calls[0][0](*calls[0][1:], group, async_op)
        if not native or any(first.dtype != firsts[0].dtype for first in firsts):
            works = [function(*arguments, group, async_op) for function, *arguments in calls]
            return conclude(works, lambda: None, firsts, async_op)
        with _torch.coalescing(group, async_op) as manager:
            for function, *arguments in calls:
                function(*arguments, group, True)
        return manager.works[0] if manager.works else None

    return run if native else partial(run)


def _gather_columns(
    config: object, rows: list[Sequence[Tensor]], inputs: list[Tensor], group: Group, async_op: bool
) -> Handle:
    columns = [list(column) for column in zip(*rows, strict=True)]
    works = [all_gather(*pair, group, async_op, config=config) for pair in zip(columns, inputs, strict=True)]
    return conclude(works, lambda: None, [tensor for row in rows for tensor in row], async_op)
