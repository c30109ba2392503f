"""The process group of the mpi, ccl and shm backends: torch's methods, under all their names."""

# torch's stubs give each method several overloads, which one signature here serves.
# mypy: disable-error-code="override, assignment"

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise._capture._torch import sparse_bytes
from rankwise._common.errors import InputError
from rankwise.comm._reduction import SUM, Reduction, reduction_for
from rankwise.comm._session.logger import observer, tracker
from rankwise.comm.backends._interface.rendezvous import Rendezvous
from rankwise.comm.backends._interface.staging import Staging, usable_in_place
from rankwise.comm.backends._interface.transport import Transport
from rankwise.comm.backends._process_group import point_to_point
from rankwise.comm.backends._process_group.collectives import Collective, Tensors, split_counts
from rankwise.comm.backends._scheduling.scheduler import Scheduler
from rankwise.comm.backends._scheduling.watchdog import watchdog
from rankwise.comm.backends._scheduling.work import Batch, Work
from rankwise.comm.backends._torch import GroupBase

_FINISHED = Batch([])


def create(backend: str, module: Any, options: Any) -> "HostGroup":
    """Make a group on the transport that `module` defines. Only the group's members call this."""
    ranks = options.global_ranks_in_group or range(options.group_size)
    module.require()
    rendezvous = Rendezvous(options.store, options.group_rank, ranks, options.timeout.total_seconds())
    group = HostGroup(backend, rendezvous, module.connect(rendezvous))
    try:
        group.scheduler.submit("Joining the group", group.transport.connect, [], None).wait()
        rendezvous.exchange(None)
    except BaseException:
        group.abort()
        raise
    return group


class HostGroup(GroupBase):
    """A group whose tensors travel through host memory. Collectives run in the order of their calls."""

    stages_through_host = True

    def __init__(self, backend: str, rendezvous: Rendezvous, transport: Transport) -> None:
        super().__init__(f"rankwise_{backend}", rendezvous.store, rendezvous.rank, rendezvous.size)
        self.scheduler, self.transport, self._size = Scheduler(transport), transport, rendezvous.size
        self._batch: list[Work] | None = None
        watchdog.watch(self.scheduler)

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        tensors = _listed(tensors)
        tensor, reduction, scheduler = tensors[0], _reduction(opts), self.scheduler
        # Fast path: a blocking all-reduce of one host tensor needs no staging and no other thread.
        is_simple = len(tensors) == 1 and not getattr(opts, "asyncOp", True)
        if is_simple and usable_in_place(tensor, reduction) and scheduler.acquire_inline():
            active = observer.active
            record = tracker.begin("all_reduce", self, tensor.nbytes, tensor.dtype) if active else None
            task = self.transport.agree_and_reduce
            scheduler.run_inline("all_reduce", record, task, tensor.data, reduction)
            return _FINISHED
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        call = Collective(self.transport).all_reduce(tensors, _reduction(opts))
        return self._start("all_reduce", opts, call, tensors, tensors)

    def reduce(self, tensors: Any, opts: Any, op: Any = None) -> dist.Work:
        (tensor,), root = _listed(tensors), self._root(opts)
        call = Collective(self.transport).reduce(tensor, _reduction(opts if op is None else op), root)
        return self._start("reduce", opts, call, [tensor], [tensor], root)

    def broadcast(self, tensors: Any, opts: Any = 0) -> dist.Work:
        (tensor,), root = _listed(tensors), self._root(opts)
        call = Collective(self.transport).broadcast(tensor, root)
        return self._start("broadcast", opts, call, [tensor], [tensor], root)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        (tensor,), outputs = _listed(inputs), self._one_per_rank(_inner(outputs))
        call = Collective(self.transport).all_gather(outputs, tensor)
        return self._start("all_gather", opts, call, [tensor], outputs)

    def allgather_coalesced(self, outputs: Any, inputs: Tensors, opts: Any = None) -> dist.Work:
        """`outputs` has a list for each rank, with an item for each input."""
        call = Collective(self.transport)
        for column, tensor in zip(zip(*self._one_per_rank(outputs), strict=True), inputs, strict=True):
            call.all_gather(column, tensor)
        return self._start("all_gather", opts, call, inputs, [tensor for row in outputs for tensor in row])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        call = Collective(self.transport)
        for output, tensor in zip(outputs, inputs, strict=True):
            call.all_gather([output], tensor)
        return self._start("all_gather_into_tensor", opts, call, inputs, outputs)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        (output,), inputs = _listed(outputs), self._one_per_rank(_inner(inputs))
        call = Collective(self.transport).reduce_scatter(output, inputs, _reduction(opts))
        return self._start("reduce_scatter", opts, call, inputs, [output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        call, reduction = Collective(self.transport), _reduction(opts)
        for output, tensor in zip(outs, inputs, strict=True):
            call.reduce_scatter(output, [tensor], reduction)
        return self._start("reduce_scatter_tensor", opts, call, inputs, outs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        out_counts, counts = ([t.numel() for t in self._one_per_rank(side)] for side in (outputs, inputs))
        call = Collective(self.transport).all_to_all(outputs, out_counts, inputs, counts)
        return self._start("all_to_all", opts, call, inputs, outputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_splits: list[int], splits: list[int], opts: Any = None
    ) -> dist.Work:
        counts = split_counts(tensor, splits, self._size)
        out_counts = split_counts(output, out_splits, self._size)
        call = Collective(self.transport).all_to_all([output], out_counts, [tensor], counts)
        return self._start("all_to_all_single", opts, call, [tensor], [output])

    def gather(self, outputs: Any, inputs: Any, opts: Any = 0) -> dist.Work:
        (tensor,), root = _listed(inputs), self._root(opts)
        outputs = self._one_per_rank(_inner(outputs)) if root == self.transport.rank else []
        call = Collective(self.transport).gather(outputs, tensor, root)
        return self._start("gather", opts, call, [tensor], outputs, root)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = 0) -> dist.Work:
        root = self._root(opts)
        outputs = [output] if root == self.transport.rank else []
        call = Collective(self.transport).gather(outputs, tensor, root)
        return self._start("gather", opts, call, [tensor], outputs, root)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = 0) -> dist.Work:
        (tensor,), root = _listed(outputs), self._root(opts)
        inputs = self._one_per_rank(_inner(inputs)) if root == self.transport.rank else []
        call = Collective(self.transport).scatter(tensor, inputs, root)
        return self._start("scatter", opts, call, [tensor], [tensor], root)

    def barrier(self, opts: Any = None) -> dist.Work:
        seconds = getattr(opts, "timeout", opts or timedelta()).total_seconds()

        def step() -> None:
            self.transport.own_timeout = seconds if seconds > 0 else None  # torch's "not set" is negative
            self.transport.barrier()
            self.transport.own_timeout = None

        return self._start("barrier", opts, Collective(self.transport).add(step), [], [])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        record = tracker.begin("monitored_barrier", self, 0, None) if observer.active else None
        seconds = self.transport.timeout if timeout is None else timeout.total_seconds()
        try:
            point_to_point.monitored_barrier(self.scheduler, seconds, wait_all_ranks)
        finally:
            if record is not None:
                tracker.end(record, failed=self.transport.failure is not None)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        return self._transfer("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        return self._transfer("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        return self._transfer("recv", tensors, None, tag)

    # Their other names, in one version of torch or another.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def set_timeout(self, timeout: timedelta) -> None:
        self.transport.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        # While an exception propagates, peers may never join the calls in flight, so they are not awaited.
        watchdog.close(self.scheduler, drain=sys.exc_info()[0] is None)

    def abort(self) -> None:
        watchdog.close(self.scheduler, drain=False)

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._batch = self._batch, None
        return Batch(works or [])

    def _start(
        self, op: str, opts: Any, call: Collective, counted: Tensors, results: Tensors, root: int = -1
    ) -> dist.Work:
        """Run a blocking collective on this thread if none is queued ahead of it. Otherwise queue it."""
        blocking = not getattr(opts, "asyncOp", True)
        record = self._begin(op, counted, root, 0, blocking) if observer.active else None
        if blocking and self.scheduler.acquire_inline():
            self.scheduler.run_inline(op, record, call.run)
            return _FINISHED
        return self._batched(self.scheduler.submit(op, call.run, list(results), record))

    def _transfer(self, op: str, tensors: Tensors, peer: int | None, tag: int) -> dist.Work:
        point_to_point.check(self.transport, op, peer, tag)
        if len(tensors) != 1:
            raise InputError(f"{op} takes one tensor, but got {len(tensors)}.")
        staging = Staging()
        # A receive's buffer is filled too, so that a short message leaves the rest of the tensor as it was.
        data = staging.part(tensors[0], read=True, write=op == "recv")
        self.scheduler.await_writers(tensors)
        staging.fill()
        logged_peer = -1 if peer is None else peer
        record = self._begin(op, tensors, logged_peer, tag, False) if observer.active else None
        work = point_to_point.post(self.scheduler, op, data, peer, tag, staging, list(tensors), record)
        return self._batched(work)

    def _begin(self, op: str, tensors: Tensors, peer: int, tag: int, blocking: bool) -> Any:
        nbytes = sum(sparse_bytes(tensor) if tensor.is_sparse else tensor.nbytes for tensor in tensors)
        dtype = tensors[0].dtype if tensors else None
        return tracker.begin(op, self, nbytes, dtype, peer, tag, blocking=blocking)

    def _batched(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _one_per_rank(self, tensors: Tensors) -> Tensors:
        if (found := len(tensors)) != self._size:
            raise InputError(
                f"Expected a list of {self._size} tensors, one for each rank of the group, but got {found}."
            )
        return tensors

    def _root(self, opts: Any) -> int:
        root: int = getattr(opts, "rootRank", opts)
        if not 0 <= root < self._size:
            raise InputError(f"The root is {root}, but the group's ranks are 0 to {self._size - 1}.")
        return root


# torch's methods also have short forms: a tensor for a list of one, and a root or reduction for the options.


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _inner(lists: Any) -> Tensors:
    return lists[0] if lists and not isinstance(lists[0], Tensor) else lists  # type: ignore[no-any-return]


def _reduction(opts: Any) -> Reduction:
    op = getattr(opts, "reduceOp", opts)
    return SUM if op is None or isinstance(op, int) else reduction_for(op)
