"""Sending and receiving between two ranks. `prof`, `log_name` and `debug` are as for the collectives."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from rankwise.comm._ops.calling import Debug, call, check_rank
from rankwise.comm._ops.routing import for_batch, moving

Group = ProcessGroup | None

# fmt: off


def send(tensor: Tensor, dst: int, group: Group = None, tag: int = 0,
         prof: bool = False, log_name: str | None = None, debug: Debug = None) -> None:
    """Send `tensor` to rank `dst` of the whole job."""
    check_rank("send", "dst", dst, group, other=True)
    call("send", prof, log_name, debug, moving(dist.send, tensor, group, None), tensor, dst, group, tag)


def isend(tensor: Tensor, dst: int, group: Group = None, tag: int = 0,
          prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Any:
    """Start a `send`, and return a handle to `wait()` on."""
    check_rank("isend", "dst", dst, group)
    return call("isend", prof, log_name, debug,
                moving(dist.isend, tensor, group, None), tensor, dst, group, tag)


def recv(tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0,
         prof: bool = False, log_name: str | None = None, debug: Debug = None) -> int:
    """Fill `tensor` from rank `src` of the whole job, or from any rank, and return the sender's rank."""
    if src is not None:
        check_rank("recv", "src", src, group, other=True)
    sender: int = call("recv", prof, log_name, debug,
                       moving(dist.recv, tensor, group), tensor, src, group, tag)
    return sender


def irecv(tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0,
          prof: bool = False, log_name: str | None = None, debug: Debug = None) -> Any:
    """Start a `recv`, and return a handle to `wait()` on."""
    if src is not None:
        check_rank("irecv", "src", src, group)
    return call("irecv", prof, log_name, debug, moving(dist.irecv, tensor, group), tensor, src, group, tag)


def batch_isend_irecv(p2p_op_list: list[dist.P2POp],
                      prof: bool = False, log_name: str | None = None, debug: Debug = None) -> list[Work]:
    """Start several sends and receives at once, and return the handles to `wait()` on."""
    works: list[Work] = call("batch_isend_irecv", prof, log_name, debug, dist.batch_isend_irecv, p2p_op_list)
    return works

# fmt: on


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
        super().__init__(_TORCH_FUNCTIONS.get(op, op), for_batch(tensor, group), peer, group, tag, group_peer)
