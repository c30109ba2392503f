"""`inference_all_reduce`'s way round a group's own library: shared memory, when all are on one host."""

import logging
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise._errors import SetupError
from rankwise._process import pid_space
from rankwise.comm._session.logger import observer, tracker
from rankwise.comm.backends import _operations, _torch
from rankwise.comm.backends._calls import Calls
from rankwise.comm.backends._group import HostGroup
from rankwise.comm.backends._installed import require_shm
from rankwise.comm.backends._meeting import Meeting
from rankwise.comm.backends._reduction import reduction_for
from rankwise.comm.backends._staging import ORDINARY_TYPES, Staging, usable_in_place
from rankwise.comm.backends._torch import PrefixStore
from rankwise.comm.backends._watchdog import watchdog

# Each group's shared memory, made at its first use; None where there can be none.
_TWINS: weakref.WeakKeyDictionary[dist.ProcessGroup, Calls | None] = weakref.WeakKeyDictionary()


def all_reduce(tensor: Tensor, op: Any, group: dist.ProcessGroup) -> bool:
    """Whether it was done. Every condition holds on all ranks or on none, so they take the same way."""
    if type(tensor) not in ORDINARY_TYPES or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    try:
        twin = _TWINS[group]
    except KeyError:
        twin = _TWINS[group] = _make_twin(group)
    if twin is None:
        return False
    reduction = reduction_for(op)
    task: Any
    if usable_in_place(tensor, reduction):
        task = twin.transport.all_reduce, tensor.data, reduction
    else:
        staging = Staging()
        task = staging.run, _operations.all_reduce(twin.transport, staging, [tensor], reduction)
    twin.lane.turn.acquire()
    record = tracker.begin("all_reduce", group, tensor.nbytes, tensor.dtype) if observer.active else None
    twin.run_in_turn("inference_all_reduce", record, *task)
    return True


def _make_twin(group: dist.ProcessGroup) -> Calls | None:
    if isinstance(group, HostGroup):
        transport = group.calls.transport
        # These two have shared memory already, or span hosts.
        timeout = None if transport.name in ("shm", "gloo") else transport.timeout
    else:
        timeout = _torch.gloo_timeout(group)
    if timeout is None or group.size() == 1:
        return None
    store = PrefixStore("rankwise-shm", _torch.group_store(group))
    meeting = Meeting(store, group.rank(), dist.get_process_group_ranks(group), timeout)
    if len(set(meeting.exchange(pid_space()))) > 1:
        return None
    try:
        require_shm()
        from rankwise.comm.backends._shm import ShmTransport

        twin = Calls(ShmTransport(meeting, with_gloo=False))
    except SetupError as error:
        if meeting.rank == 0:
            logging.getLogger("rankwise").warning(
                "rankwise: inference_all_reduce runs as all_reduce. %s", error
            )
        return None
    watchdog.keep(twin)
    weakref.finalize(group, watchdog.close, twin, drain=False).atexit = False
    return twin
