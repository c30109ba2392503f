"""For each operation of `rankwise bench`: its tensors at one size, the call, and the result that is due."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rankwise import comm
from rankwise.testing import _backend_checks_values as values

DTYPE = torch.float32
# The rest move a part for each rank, so their size is rounded down to a multiple of the number of ranks.
_WHOLE = ("all_reduce", "inference_all_reduce", "reduce", "broadcast", "send", "barrier")


@dataclass(frozen=True)
class Case:
    """After one `call`, `outputs` end to end must equal `expected`. `count` is the whole array's length."""

    count: int
    call: Callable[[], object]
    outputs: list[Tensor]
    expected: list[Tensor]

    def wrong(self) -> int:
        if not self.outputs:
            return 0
        return int((torch.cat([output.cpu() for output in self.outputs]) != torch.cat(self.expected)).sum())


def prepare(op: str, count: int, device: str) -> Case:
    """`op` on an array of about `count` elements. Rank 0 is the root."""
    rank, size = comm.get_rank(), comm.get_world_size()
    share = count if op in _WHOLE else count // size
    count = count if op in _WHOLE else share * size
    function, at_root = getattr(comm, op), rank == 0
    out = torch.full((share,), -1, dtype=DTYPE).to(device)

    def message(sender: int, receiver: int = 0) -> Tensor:
        return values.message(sender, receiver, share, DTYPE)

    if op == "barrier":
        return Case(0, function, [], [])
    if op == "broadcast":
        data = message(rank).to(device)
        return Case(count, partial(function, data, 0), [data], [message(0)])
    if op == "send":  # round a ring, as nccl-tests' sendrecv does
        before, after, data = (rank - 1) % size, (rank + 1) % size, message(rank).to(device)
        batch = [comm.P2POp(comm.isend, data, after), comm.P2POp(comm.irecv, out, before)]
        return Case(
            count, lambda: [w.wait() for w in comm.batch_isend_irecv([*batch])], [out], [message(before)]
        )
    if "reduce" in op:
        data = values.operand("SUM", rank, size, count, DTYPE).to(device)
        total = [values.result("SUM", size, 0 if op in _WHOLE else rank * share, share, DTYPE)]
        if op == "reduce":
            return Case(count, partial(function, data, 0), [data] * at_root, total)
        if op in _WHOLE:
            return Case(count, partial(function, data), [data], total)
        inputs = list(data.view(size, share)) if op == "reduce_scatter" else data
        return Case(count, partial(function, out, inputs), [out], total)

    whole = torch.full((count,), -1, dtype=DTYPE).to(device)
    parts = list(whole.view(size, share))
    if op == "scatter":
        rows = [message(0, peer).to(device) for peer in range(size)] if at_root else None
        return Case(count, partial(function, out, rows, 0), [out], [message(0, rank)])
    if "gather" in op:
        data, everyones = message(rank).to(device), [message(peer) for peer in range(size)]
        if op == "gather":
            return Case(
                count, partial(function, data, parts if at_root else None, 0), [whole] * at_root, everyones
            )
        return Case(
            count, partial(function, parts if op == "all_gather" else whole, data), [whole], everyones
        )
    data = torch.cat([message(rank, peer) for peer in range(size)]).to(device)
    sides = (parts, list(data.view(size, share))) if op == "all_to_all" else (whole, data)
    return Case(count, partial(function, *sides), [whole], [message(peer, rank) for peer in range(size)])
