"""The promises that every backend keeps, checked on a running job."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from rankwise import comm
from rankwise.accelerator import get_accelerator
from rankwise.testing import _backend_checks_values as values

_MILLION = 1_000_000


def check_backend() -> None:
    """Compare the backend's results with values computed without it. Call it on every rank of a job.

    Raises:
        AssertionError: On every rank, naming the first call that gave a wrong result.
    """
    comm.init_distributed(verbose=False)
    size = comm.get_world_size()
    world = _Trial(comm.get_world_group(), (0, 1, _MILLION))
    for check in _CHECKS:
        check(world)
        _agree(world.faults)
    # Without rank 0, so that ranks in the group differ from ranks in the job.
    members = list(range(min(1, size - 1), size))
    group, faults = comm.new_group(members), []
    if comm.get_rank() in members:
        part = _Trial(group, (1003,), dtypes=[torch.float32])
        for check in _CHECKS:
            check(part)
        faults = part.faults
    _agree(faults)
    comm.destroy_process_group(group)


def _agree(faults: list[str]) -> None:
    reports: list[list[str]] = [[]] * comm.get_world_size()
    comm.all_gather_object(reports, faults[:1])
    for report in [*reports, faults]:
        if report:
            raise AssertionError(f"The {comm.get_backend()} backend broke a promise: {report[0]}")


class _Trial:
    """One group under test. A wrong result is noted, not raised, so that the ranks stay in step."""

    def __init__(
        self, group: ProcessGroup, counts: Sequence[int], dtypes: list[torch.dtype] | None = None
    ) -> None:
        accelerator = get_accelerator()
        self.group, self.counts = group, counts
        self.rank, self.size = comm.get_rank(group), comm.get_world_size(group)
        self.members = comm.get_all_ranks_from_group(group)
        self.device = accelerator.communication_device_name()
        self.ours = getattr(group, "stages_through_host", False)
        # Device backends have no tags, no receive from any rank and no bitwise reductions.
        self.on_host = self.ours or comm.get_backend(group) == "gloo"
        floats = {
            torch.float64: accelerator.is_fp64_supported(),
            torch.float16: accelerator.is_fp16_supported(),
            torch.bfloat16: accelerator.is_bf16_supported(),
        }
        self.dtypes = dtypes or [
            *(torch.float32, torch.int64, torch.int32, torch.int8, torch.uint8),
            *(dtype for dtype, supported in floats.items() if supported or self.device == "cpu"),
            *((torch.int16, torch.bool) if self.ours else ()),
        ]
        self.faults: list[str] = []
        self._case = ""

    def cases(self) -> Iterator[tuple[int, torch.dtype]]:
        for count, dtype in product(self.counts, self.dtypes):
            self._case = f" of {count} elements of {dtype}"
            yield count, dtype
        self._case = ""

    def message(self, sender: int, receiver: int, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return values.message(sender, receiver, count, dtype).to(self.device)

    def blank(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full((count,), 113, device="cpu").to(dtype).to(self.device)

    def expect(
        self, call: str, found: Tensor | Sequence[Tensor], *wanted: Tensor, rounded: bool = False
    ) -> None:
        got = found.cpu() if isinstance(found, Tensor) else torch.cat([part.cpu() for part in found])
        due = wanted[0].cpu() if len(wanted) == 1 else torch.cat([part.cpu() for part in wanted])
        if torch.equal(got, due):
            return
        slack = 4 * torch.finfo(due.dtype).eps if rounded and due.is_floating_point() else 0
        wrong = ~torch.isclose(got, due, rtol=slack, atol=slack) if slack else got != due
        if wrong.any():
            place = int(wrong.nonzero()[0])
            self.faults.append(
                f"{call}{self._case} among ranks {self.members} gave {got[place].item()} at element "
                f"{place} on rank {self.members[self.rank]}, where {due[place].item()} is right."
            )


def _offered(trial: _Trial, op: str, dtype: torch.dtype) -> bool:
    if op in values.BITWISE:
        return trial.on_host and not dtype.is_floating_point
    return op != "AVG" or dtype.is_floating_point or (trial.ours and dtype is not torch.bool)


def _reductions(t: _Trial) -> None:
    for count, dtype in t.cases():
        for name in (name for name in values.REDUCTIONS if _offered(t, name, dtype)):
            op, rounded, share = getattr(comm.ReduceOp, name), name == "AVG", -(-count // t.size)
            own = values.operand(name, t.rank, t.size, share * t.size, dtype).to(t.device)
            whole = values.result(name, t.size, 0, share * t.size, dtype)
            part = whole[t.rank * share :][:share]

            comm.all_reduce(data := own[:count].clone(), op, t.group)
            t.expect(f"all_reduce with {name}", data, whole[:count], rounded=rounded)
            comm.reduce(data := own[:count].clone(), t.members[-1], op, t.group)
            if t.rank == t.size - 1:
                t.expect(f"reduce with {name}", data, whole[:count], rounded=rounded)
            comm.reduce_scatter_tensor(out := t.blank(share, dtype), own, op, t.group)
            t.expect(f"reduce_scatter_tensor with {name}", out, part, rounded=rounded)
            if count == _MILLION and name != "SUM":
                continue  # the calls below differ from those above in form, not in arithmetic
            comm.reduce_scatter(out := t.blank(share, dtype), list(own.view(t.size, share)), op, t.group)
            t.expect(f"reduce_scatter with {name}", out, part, rounded=rounded)
            comm.all_reduce_coalesced(pair := [own[:count].clone(), own[:1].clone()], op, t.group)
            t.expect(f"all_reduce_coalesced with {name}", pair, whole[:count], whole[:1], rounded=rounded)
            comm.inference_all_reduce(data := own[:count].clone(), op, t.group)
            t.expect(f"inference_all_reduce with {name}", data, whole[:count], rounded=rounded)


def _wide_sums(t: _Trial) -> None:
    """A backend that sums through a narrower type loses the last bit of these."""
    for dtype, large in {torch.int64: 2**53, torch.int32: 2**24, torch.float64: 2**40}.items():
        if dtype in t.dtypes:
            data = torch.tensor([1 if t.rank else large + 1], dtype=dtype, device="cpu").to(t.device)
            comm.all_reduce(data, group=t.group)
            wanted = torch.tensor([large + t.size], dtype=dtype, device="cpu")
            t.expect(f"A sum of large {dtype}", data, wanted)


def _copies(t: _Trial) -> None:
    everyone, root = range(t.size), t.size - 1
    for count, dtype in t.cases():
        data = t.message(t.rank, 0, count, dtype)
        comm.broadcast(data, t.members[root], t.group)
        t.expect("broadcast", data, t.message(root, 0, count, dtype))

        share = -(-count // t.size)
        own = t.message(t.rank, 0, share, dtype)
        parts = [t.message(peer, 0, share, dtype) for peer in everyone]
        comm.all_gather(outs := [t.blank(share, dtype) for _ in everyone], own, t.group)
        t.expect("all_gather", outs, *parts)
        comm.all_gather_into_tensor(out := t.blank(share * t.size, dtype), own, t.group)
        t.expect("all_gather_into_tensor", out, *parts)
        comm.all_gather_coalesced(outs := [t.blank(share * t.size, dtype) for _ in "ab"], [own, own], t.group)
        t.expect("all_gather_coalesced", outs, *parts, *parts)

        outs = [t.blank(share, dtype) for _ in everyone]
        comm.gather(own, outs if t.rank == root else None, t.members[root], t.group)
        if t.rank == root:
            t.expect("gather", outs, *parts)
        out = t.blank(share, dtype)
        comm.scatter(out, parts if t.rank == root else None, t.members[root], t.group)
        t.expect("scatter", out, own)


def _exchanges(t: _Trial) -> None:
    everyone = range(t.size)
    for count, dtype in t.cases():
        share = -(-count // t.size)
        outgoing = [t.message(t.rank, peer, share, dtype) for peer in everyone]
        incoming = [t.message(peer, t.rank, share, dtype) for peer in everyone]
        comm.all_to_all(outs := [t.blank(share, dtype) for _ in everyone], outgoing, t.group)
        t.expect("all_to_all", outs, *incoming)
        comm.all_to_all_single(out := t.blank(share * t.size, dtype), torch.cat(outgoing), group=t.group)
        t.expect("all_to_all_single", out, *incoming)

        outgoing = [t.message(t.rank, peer, share * ((t.rank + 2 * peer) % 3), dtype) for peer in everyone]
        incoming = [t.message(peer, t.rank, share * ((peer + 2 * t.rank) % 3), dtype) for peer in everyone]
        sizes, out_sizes = list(map(len, outgoing)), list(map(len, incoming))
        comm.all_to_all(outs := [t.blank(size, dtype) for size in out_sizes], outgoing, t.group)
        t.expect("all_to_all with unequal parts", outs, *incoming)
        out = t.blank(sum(out_sizes), dtype)
        comm.all_to_all_single(out, torch.cat(outgoing), out_sizes, sizes, t.group)
        t.expect("all_to_all_single with uneven splits", out, *incoming)


def _messages(t: _Trial) -> None:
    if t.size == 1:
        return
    before, after = (t.rank - 1) % t.size, (t.rank + 1) % t.size
    source, destination = t.members[before], t.members[after]
    for count, dtype in t.cases():
        data, wanted = t.message(t.rank, after, count, dtype), t.message(before, t.rank, count, dtype)
        out = t.blank(count, dtype)
        for sending in (True, False) if t.rank == 0 else (False, True):
            comm.send(data, destination, t.group) if sending else comm.recv(out, source, t.group)
        t.expect("send and recv", out, wanted)
        out = t.blank(count, dtype)
        batch: list[Any] = [
            comm.P2POp(comm.isend, data, destination, t.group),
            comm.P2POp(comm.irecv, out, source, t.group),
        ]
        for work in comm.batch_isend_irecv(batch):
            work.wait()
        t.expect("batch_isend_irecv", out, wanted)
    if t.on_host:
        works = [comm.isend(t.message(t.rank, tag, 9), destination, t.group, tag) for tag in (1, 2, 3)]
        for tag in (3, 1):
            comm.irecv(out := t.blank(9), source, t.group, tag).wait()
            t.expect(f"irecv with tag {tag}", out, t.message(before, tag, 9))
        sender = comm.recv(out := t.blank(9), None, t.group, 2)
        t.expect("recv from any rank", out, t.message(before, 2, 9))
        t.expect("recv's return value", torch.tensor([sender]), torch.tensor([source]))
        for work in works:
            work.wait()


def _asynchronous(t: _Trial) -> None:
    """Forty calls of four kinds are in flight at once, and are awaited last first."""
    calls = []
    for number in range(40):
        count, root = 1 + number * 701, number % t.size
        if number % 4 == 0:
            out, wanted = t.message(t.rank, number, count), [t.message(root, number, count)]
            work = comm.broadcast(out, t.members[root], t.group, async_op=True)
        elif number % 4 == 1:
            out, wanted = t.blank(count * t.size), [t.message(peer, number, count) for peer in range(t.size)]
            work = comm.all_gather_into_tensor(out, t.message(t.rank, number, count), t.group, async_op=True)
        elif number % 4 == 2:
            out, wanted = t.blank(count), [values.result("SUM", t.size, t.rank * count, count, torch.float32)]
            data = values.operand("SUM", t.rank, t.size, count * t.size, torch.float32).to(t.device)
            work = comm.reduce_scatter_tensor(out, data, group=t.group, async_op=True)
        else:
            out = values.operand("SUM", t.rank, t.size, count, torch.float32).to(t.device)
            wanted = [values.result("SUM", t.size, 0, count, torch.float32)]
            work = comm.all_reduce(out, group=t.group, async_op=True)
        calls.append((number, work, out, wanted))
    for number, work, out, wanted in reversed(calls):
        work.wait()
        t.expect(f"Asynchronous call {number}", out, *wanted)


def _objects_and_barriers(t: _Trial) -> None:
    found: list[object] = [None] * t.size
    comm.all_gather_object(found, {"rank": "x" * t.rank}, t.group)
    box = [("from", t.rank)]
    comm.broadcast_object_list(box, t.members[-1], t.group)
    if found != [{"rank": "x" * peer} for peer in range(t.size)] or box != [("from", t.size - 1)]:
        t.faults.append(f"all_gather_object gave {found} and broadcast_object_list {box}.")
    comm.barrier(t.group)
    comm.barrier(t.group, async_op=True).wait()
    if t.on_host:
        comm.monitored_barrier(t.group)


_CHECKS: tuple[Callable[[_Trial], None], ...] = (
    _reductions,
    _wide_sums,
    _copies,
    _exchanges,
    _messages,
    _asynchronous,
    _objects_and_barriers,
)
