"""The fast path of `inference_all_reduce`: shared memory, whatever the backend, for a group on one host."""

import logging
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise._common.errors import SetupError
from rankwise._common.process import pid_space
from rankwise.comm._reduction import reduction_for
from rankwise.comm._session.logger import observer, tracker
from rankwise.comm._store import PrefixStore
from rankwise.comm.backends import _torch
from rankwise.comm.backends._installed import require_shm
from rankwise.comm.backends._interface.rendezvous import Rendezvous
from rankwise.comm.backends._interface.staging import ORDINARY_TYPES, usable_in_place
from rankwise.comm.backends._process_group.collectives import Collective
from rankwise.comm.backends._process_group.host_group import HostGroup
from rankwise.comm.backends._scheduling.scheduler import Scheduler
from rankwise.comm.backends._scheduling.watchdog import watchdog
from rankwise.comm.backends._transports.shm import ShmTransport

_logger = logging.getLogger("rankwise")
# Each group's shared memory, made at its first use; None where there can be none.
_SCHEDULERS: weakref.WeakKeyDictionary[dist.ProcessGroup, Scheduler | None] = weakref.WeakKeyDictionary()


def all_reduce(tensor: Tensor, op: Any, group: dist.ProcessGroup) -> bool:
    """Returns whether it applied. Each condition holds on all ranks or on none, so all take the same path."""
    if type(tensor) not in ORDINARY_TYPES or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    try:
        scheduler = _SCHEDULERS[group]
    except KeyError:
        scheduler = _SCHEDULERS[group] = _connect(group)
    if scheduler is None:
        return False
    if type(group) is HostGroup:
        group.scheduler.await_writers([tensor])
    reduction = reduction_for(op)
    task: Any
    if usable_in_place(tensor, reduction):
        task = scheduler.transport.agree_and_reduce, tensor.data, reduction
    else:
        task = (Collective(scheduler.transport).all_reduce([tensor], reduction).run,)
    scheduler.executor.lock.acquire()
    record = tracker.begin("all_reduce", group, tensor.nbytes, tensor.dtype) if observer.active else None
    scheduler.run_inline("inference_all_reduce", record, *task)
    return True


def _connect(group: dist.ProcessGroup) -> Scheduler | None:
    if isinstance(group, HostGroup):
        transport = group.transport
        # These two have shared memory already, or span hosts.
        timeout = None if transport.name in ("shm", "gloo") else transport.timeout
    else:
        timeout = _torch.gloo_timeout(group)
    if timeout is None or group.size() == 1:
        return None
    store = PrefixStore("rankwise-shm", _torch.group_store(group))
    rendezvous = Rendezvous(store, group.rank(), dist.get_process_group_ranks(group), timeout)
    if len(set(rendezvous.exchange(pid_space()))) > 1:
        return None
    try:
        require_shm()
        scheduler = Scheduler(ShmTransport(rendezvous))
    except SetupError as error:
        if rendezvous.rank == 0:
            _logger.warning("rankwise: inference_all_reduce runs as all_reduce. %s", error)
        return None
    watchdog.keep(scheduler)
    weakref.finalize(group, watchdog.close, scheduler, drain=False).atexit = False
    return scheduler
