"""Sending and receiving between two ranks. `prof`, `log_name` and `debug` are as for the collectives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup, Work

from rankwise.comm._memory import require_writable
from rankwise.comm._ops import in_flight
from rankwise.comm._ops.arguments import in_job
from rankwise.comm._ops.calling import Debug, call, check_rank
from rankwise.comm._ops.guard import guarded, is_plain, needs_copy, plain_copy
from rankwise.comm._ops.handle import Handle, writable
from rankwise.comm._ops.routing import for_batch, moving

Group = ProcessGroup | None

# fmt: off


def send(tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, prof: bool = False,
         log_name: str | None = None, debug: Debug = None, *, group_dst: int | None = None) -> None:
    """Send `tensor` to rank `dst` of the whole job."""
    check_rank("send", "dst", dst := in_job("send", "dst", dst, group_dst, group, prof), group, other=True)
    function = guarded(moving(dist.send, tensor, group, None), group, False, None, tensor, writes=1)
    call("send", prof, log_name, debug, function, tensor, dst, group, tag)


def isend(tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, prof: bool = False,
          log_name: str | None = None, debug: Debug = None, *, group_dst: int | None = None) -> Any:
    """Start a `send`, and return a handle to `wait()` on."""
    check_rank("isend", "dst", dst := in_job("isend", "dst", dst, group_dst, group, prof), group)
    function = guarded(moving(dist.isend, tensor, group, None), group, False, None, tensor, writes=1)
    return call("isend", prof, log_name, debug, function, tensor, dst, group, tag)


def recv(tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, prof: bool = False,
         log_name: str | None = None, debug: Debug = None, *, group_src: int | None = None) -> int:
    """Fill `tensor` from rank `src` of the whole job, or from any rank, and return the sender's rank."""
    if (src := in_job("recv", "src", src, group_src, group, prof)) is not None:
        check_rank("recv", "src", src, group, other=True)
    function = guarded(moving(dist.recv, tensor, group), group, False, tensor)
    sender: int = call("recv", prof, log_name, debug, function, tensor, src, group, tag)
    return sender


def irecv(tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, prof: bool = False,
          log_name: str | None = None, debug: Debug = None, *, group_src: int | None = None) -> Any:
    """Start a `recv`, and return a handle to `wait()` on."""
    if (src := in_job("irecv", "src", src, group_src, group, prof)) is not None:
        check_rank("irecv", "src", src, group)
    function = guarded(moving(dist.irecv, tensor, group), group, False, tensor)
    return call("irecv", prof, log_name, debug, function, tensor, src, group, tag)


def batch_isend_irecv(p2p_op_list: list[dist.P2POp],
                      prof: bool = False, log_name: str | None = None, debug: Debug = None) -> list[Work]:
    """Start several sends and receives at once, and return the handles to `wait()` on."""
    function = dist.batch_isend_irecv if is_dynamo_compiling() else _batch
    works: list[Work] = call("batch_isend_irecv", prof, log_name, debug, function, p2p_op_list)
    return works

# fmt: on


def _batch(entries: Any) -> Any:
    """What `guarded` does for a single call."""
    if not (isinstance(entries, list) and all(isinstance(entry, dist.P2POp) for entry in entries)):
        return dist.batch_isend_irecv(entries)  # torch will raise a clear error
    if not in_flight.unordered and all(is_plain(entry.tensor) for entry in entries):
        return dist.batch_isend_irecv(entries)
    written, read = ([entry.tensor for entry in entries if entry.op is op] for op in (dist.irecv, dist.isend))
    in_flight.await_unordered(written, read)
    given, copies = list(entries), {}
    for place, entry in enumerate(entries):
        if needs_copy(entry.tensor, entry.group):
            in_flight.await_ordered([entry.tensor])
            given[place], plain = _copy_of(entry), plain_copy(entry.tensor)
            given[place].tensor = for_batch(plain, entry.group)
            if entry.op is dist.irecv:
                require_writable(entry.tensor)
                copies[place] = entry.tensor, plain

    def finish(places: list[int]) -> None:
        for tensor, plain in map(copies.__getitem__, places):
            writable(tensor).copy_(plain)

    works: list[Any] = dist.batch_isend_irecv(given)
    for place, work in enumerate(works):  # there is one for each entry, or one for them all
        if places := [own for own in copies if own == place or len(works) != len(entries)]:
            works[place] = Handle([work], partial(finish, places), [copies[own][0] for own in places])
    return works


def _copy_of(entry: dist.P2POp) -> dist.P2POp:
    return dist.P2POp(entry.op, entry.tensor, entry.peer, entry.group, entry.tag)


_TORCH_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {isend: dist.isend, irecv: dist.irecv}


class P2POp(dist.P2POp):
    """One entry for `batch_isend_irecv`. `op` is `isend` or `irecv`, ours or torch's."""

    def __new__(cls, op: Callable[..., Any], *args: Any, **options: Any) -> "P2POp":
        entry: P2POp = super().__new__(cls, _TORCH_FUNCTIONS.get(op, op), *args, **options)
        return entry

    def __init__(
        self,
        op: Callable[..., Any],
        tensor: Tensor,
        peer: int | None = None,
        group: Group = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if peer is not None:
            check_rank("P2POp", "peer", peer, group)
        data = for_batch(tensor, group) if is_dynamo_compiling() or is_plain(tensor) else tensor
        super().__init__(_TORCH_FUNCTIONS.get(op, op), data, peer, group, tag, group_peer)
