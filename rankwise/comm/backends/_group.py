"""The process group of the mpi, ccl and shm backends: torch's methods, in each of their spellings."""

# torch's stubs give each method several overloads, which one signature here serves.
# mypy: disable-error-code="override, assignment"

import importlib
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise._errors import InputError
from rankwise.comm._session.logger import observer, tracker
from rankwise.comm._torch import sparse_bytes
from rankwise.comm.backends import _messages, _operations
from rankwise.comm.backends._calls import Calls
from rankwise.comm.backends._meeting import Meeting
from rankwise.comm.backends._operations import Step, Tensors, in_turn, one_each, split_counts
from rankwise.comm.backends._reduction import SUM, Reduction, reduction_for
from rankwise.comm.backends._staging import Staging, as_bytes, usable_in_place
from rankwise.comm.backends._torch import GroupBase
from rankwise.comm.backends._transport import Transport
from rankwise.comm.backends._watchdog import watchdog
from rankwise.comm.backends._work import Batch, Work

_FINISHED = Batch([])


def create(backend: str, options: Any) -> "HostGroup":
    """Make one group, from the options that torch hands to a backend. Only its members call this."""
    ranks = options.global_ranks_in_group or range(options.group_size)
    module = importlib.import_module(f"{__package__}._{backend}")
    module.require()
    meeting = Meeting(options.store, options.group_rank, ranks, options.timeout.total_seconds())
    group = HostGroup(backend, meeting, module.connect(meeting))
    try:
        group.calls.submit("Joining the group", group.calls.transport.connect, [], None).wait()
        meeting.exchange(None)
    except BaseException:
        group.abort()
        raise
    return group


class HostGroup(GroupBase):
    """A group whose tensors travel through host memory. Collectives run in the order of their calls."""

    stages_through_host = True

    def __init__(self, backend: str, meeting: Meeting, transport: Transport) -> None:
        super().__init__(f"rankwise_{backend}", meeting.store, meeting.rank, meeting.size)
        self.calls, self._link, self._size = Calls(transport), transport, meeting.size
        self._batch: list[Work] | None = None
        watchdog.watch(self.calls)

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:
        tensors = _listed(tensors)
        tensor, reduction, calls = tensors[0], _reduction(opts), self.calls
        # The call that is made most, and whose latency matters most, skips staging when there is none to do.
        blocking = not getattr(opts, "asyncOp", True)
        if blocking and len(tensors) == 1 and usable_in_place(tensor, reduction) and calls.take_turn():
            record = (
                tracker.begin("all_reduce", self, tensor.nbytes, tensor.dtype) if observer.active else None
            )
            calls.run_in_turn("all_reduce", record, self._link.all_reduce, tensor.data, reduction)
            return _FINISHED
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        step = _operations.all_reduce(self._link, staging := Staging(), tensors, _reduction(opts))
        return self._start("all_reduce", opts, step, staging, tensors, tensors)

    def reduce(self, tensors: Any, opts: Any, op: Any = None) -> dist.Work:
        (tensor,), root = _listed(tensors), self._root(opts)
        reduction = _reduction(opts if op is None else op)
        step = _operations.reduce(self._link, staging := Staging(), tensor, reduction, root)
        return self._start("reduce", opts, step, staging, [tensor], [tensor], root)

    def broadcast(self, tensors: Any, opts: Any = 0) -> dist.Work:
        (tensor,), root = _listed(tensors), self._root(opts)
        step = _operations.broadcast(self._link, staging := Staging(), tensor, root)
        return self._start("broadcast", opts, step, staging, [tensor], [tensor], root)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        (tensor,), outputs = _listed(inputs), one_each(_inner(outputs), self._size)
        step = _operations.all_gather(self._link, staging := Staging(), outputs, tensor)
        return self._start("all_gather", opts, step, staging, [tensor], outputs)

    def allgather_coalesced(self, outputs: Any, inputs: Tensors, opts: Any = None) -> dist.Work:
        """`outputs` has a list for each rank, with an item for each input."""
        staging, columns = Staging(), zip(*one_each(outputs, self._size), strict=True)
        steps = [
            _operations.all_gather(self._link, staging, *pair) for pair in zip(columns, inputs, strict=True)
        ]
        return self._start(
            "all_gather", opts, in_turn(steps), staging, inputs, [t for row in outputs for t in row]
        )

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        staging, pairs = Staging(), zip(outputs, inputs, strict=True)
        steps = [_operations.all_gather(self._link, staging, [output], tensor) for output, tensor in pairs]
        return self._start("all_gather_into_tensor", opts, in_turn(steps), staging, inputs, outputs)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> dist.Work:
        (output,), inputs = _listed(outputs), one_each(_inner(inputs), self._size)
        step = _operations.reduce_scatter(self._link, staging := Staging(), output, inputs, _reduction(opts))
        return self._start("reduce_scatter", opts, step, staging, inputs, [output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        staging, pairs, reduction = Staging(), zip(outputs, inputs, strict=True), _reduction(opts)
        steps = [
            _operations.reduce_scatter(self._link, staging, out, [tensor], reduction) for out, tensor in pairs
        ]
        return self._start("reduce_scatter_tensor", opts, in_turn(steps), staging, inputs, outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        out_counts, counts = ([t.numel() for t in one_each(side, self._size)] for side in (outputs, inputs))
        step = _operations.all_to_all(self._link, staging := Staging(), outputs, out_counts, inputs, counts)
        return self._start("all_to_all", opts, step, staging, inputs, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        out_splits: Sequence[int],
        splits: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        staging, counts = Staging(), split_counts(tensor, splits, self._size)
        out_counts = split_counts(output, out_splits, self._size)
        step = _operations.all_to_all(self._link, staging, [output], out_counts, [tensor], counts)
        return self._start("all_to_all_single", opts, step, staging, [tensor], [output])

    def gather(self, outputs: Any, inputs: Any, opts: Any = 0) -> dist.Work:
        (tensor,), root = _listed(inputs), self._root(opts)
        outputs = one_each(_inner(outputs), self._size) if root == self._link.rank else []
        step = _operations.gather(self._link, staging := Staging(), outputs, tensor, root)
        return self._start("gather", opts, step, staging, [tensor], outputs, root)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = 0) -> dist.Work:
        root = self._root(opts)
        outputs = [output] if root == self._link.rank else []
        step = _operations.gather(self._link, staging := Staging(), outputs, tensor, root)
        return self._start("gather", opts, step, staging, [tensor], outputs, root)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = 0) -> dist.Work:
        (tensor,), root = _listed(outputs), self._root(opts)
        inputs = one_each(_inner(inputs), self._size) if root == self._link.rank else []
        step = _operations.scatter(self._link, staging := Staging(), tensor, inputs, root)
        return self._start("scatter", opts, step, staging, [tensor], [tensor], root)

    def barrier(self, opts: Any = None) -> dist.Work:
        seconds = getattr(opts, "timeout", opts or timedelta()).total_seconds()

        def step() -> None:
            self._link.own_timeout = seconds if seconds > 0 else None  # torch's "not set" is negative
            self._link.barrier()
            self._link.own_timeout = None

        return self._start("barrier", opts, step, Staging(), [], [])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        record = tracker.begin("monitored_barrier", self, 0, None) if observer.active else None
        seconds = self._link.timeout if timeout is None else timeout.total_seconds()
        try:
            _messages.monitored_barrier(self.calls, seconds, wait_all_ranks)
        finally:
            if record is not None:
                tracker.end(record, failed=self._link.failure is not None)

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
        self._link.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        # In a `finally` that an exception is passing through, the calls in flight may never end.
        watchdog.close(self.calls, drain=sys.exc_info()[0] is None)

    def abort(self) -> None:
        watchdog.close(self.calls, drain=False)

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._batch = self._batch, None
        return Batch(works or [])

    def _start(
        self,
        op: str,
        opts: Any,
        step: Step,
        staging: Staging,
        counted: Tensors,
        results: Tensors,
        root: int = -1,
    ) -> dist.Work:
        """Run a collective here if it blocks and none is ahead of it, and otherwise queue it."""
        blocking = not getattr(opts, "asyncOp", True)
        record = self._begin(op, counted, root, 0, blocking) if observer.active else None

        if blocking and self.calls.take_turn():
            self.calls.run_in_turn(op, record, staging.run, step)
            return _FINISHED
        return self._batched(self.calls.submit(op, lambda: staging.run(step), list(results), record))

    def _transfer(self, op: str, tensors: Tensors, peer: int | None, tag: int) -> dist.Work:
        _messages.check(self._link, op, peer, tag)
        staging = Staging()
        data = as_bytes(staging.read(tensors) if op == "send" else staging.write(tensors))
        record = (
            self._begin(op, tensors, -1 if peer is None else peer, tag, False) if observer.active else None
        )
        return self._batched(_messages.post(self.calls, op, data, peer, tag, staging, list(tensors), record))

    def _begin(self, op: str, tensors: Tensors, peer: int, tag: int, blocking: bool) -> Any:
        nbytes = sum(sparse_bytes(tensor) if tensor.is_sparse else tensor.nbytes for tensor in tensors)
        return tracker.begin(
            op, self, nbytes, tensors[0].dtype if tensors else None, peer, tag, blocking=blocking
        )

    def _batched(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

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
