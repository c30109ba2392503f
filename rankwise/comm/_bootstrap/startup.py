"""Starting and stopping a job: find the rank, bind the device, start the backend."""

import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankwise._common.errors import InputError, RankwiseError, SetupError
from rankwise._common.words import suggest
from rankwise.accelerator import get_accelerator
from rankwise.accelerator._common.backends import ALIASES, REGISTERED_BY_VENDORS
from rankwise.accelerator._selection import SELECTOR
from rankwise.comm import _torch, backends
from rankwise.comm._bootstrap.discovery import Placement, discover, find_master
from rankwise.comm._bootstrap.groups import get_world_group, require_membership
from rankwise.comm._bootstrap.launchers import number
from rankwise.comm._bootstrap.rendezvous import job_store
from rankwise.comm._names import OUR_NAMES, STAGED_GLOO, TORCH_NAMES, backend_of
from rankwise.comm._session.logger import configure, starting
from rankwise.comm._store import HashStore
from rankwise.comm.backends._installed import torch_availability


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta = timedelta(minutes=30),
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
    *,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> None:
    """Join the job that the launcher started, or make a job of one rank. A running job is adopted.

    Args:
        dist_backend: `torch` or None (the accelerator's backend), `mpi`, `ccl`, `shm`, or a name of torch's.
        auto_mpi_discovery: Whether an MPI launcher's variables may give the rank.
        distributed_port: The master's port, if `MASTER_PORT` is not set.
        verbose: Say on standard error, on rank 0, what was started.
        timeout: How long a call may wait for other ranks.
        init_method: A rendezvous URL for torch, in place of `MASTER_ADDR` and `MASTER_PORT`.
        dist_init_required: False to demand that the job is running already.
        rank: This process's rank, in place of the launcher's.
        world_size: The number of ranks, in place of the launcher's.
        config: A DeepSpeed config (a dict, a path or base64), whose `comms_logger` block sets up logging.
    """
    if config is not None:
        configure(config)
    if dist.is_initialized():
        _adopt(dist_backend, auto_mpi_discovery)
        return
    if dist_init_required is False:
        raise SetupError(
            "dist_init_required=False, but no job is running: leave it out, or start torch's first."
        )
    if not isinstance(timeout, timedelta):
        raise InputError(f"init_distributed() got timeout={timeout!r}; expected a datetime.timedelta.")
    accelerator = get_accelerator()
    backend = require_backend(dist_backend)
    placement = _placed(auto_mpi_discovery, rank, world_size)
    accelerator.bind_device(placement.local_rank, placement.local_size)

    options: dict[str, Any] = {"rank": placement.rank, "world_size": placement.world_size, "timeout": timeout}
    if backend == accelerator.communication_backend_name():
        options |= accelerator.process_group_options()
    if ":" not in backend and backend.lower() not in dist.Backend.backend_list:
        raise SetupError(
            f"The {accelerator.name} accelerator's communication_backend_name() is {backend!r}, which torch "
            "does not know. Register it with Backend.register_backend(), or name gloo, mpi, ccl or shm."
        )
    with starting(placement.rank, placement.world_size):
        if init_method is not None:
            options["init_method"] = init_method
        elif placement.world_size == 1:
            options["store"] = HashStore()  # no port, so that any number of such jobs can run at once
        else:
            address, port = find_master(placement, default_port=distributed_port)
            os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
            options["store"] = job_store(address, port, placement, timeout, wait=backend not in OUR_NAMES)
        dist.init_process_group(backend, **options)
        if backend == "gloo" and init_method is None and 1 < placement.world_size == placement.local_size:
            backends.check_gloo_calls(options["store"], timeout.total_seconds())
    # Scripts read these after start-up, whichever launcher there was.
    os.environ.update(
        RANK=str(placement.rank), WORLD_SIZE=str(placement.world_size), LOCAL_RANK=str(placement.local_rank)
    )
    if verbose and placement.rank == 0:
        ranks = f"{placement.world_size} rank{'s' if placement.world_size > 1 else ''}"
        why = f" ({passed_over})" if (passed_over := SELECTOR.choice().passed_over) else ""
        print(f"rankwise: {ranks} on {accelerator.device_name()} over {get_backend()}{why}", file=sys.stderr)


def _adopt(dist_backend: str | None, use_mpi: bool) -> None:
    """Take over a job that is running: say if it is not on the backend asked for, and bind the device."""
    running = get_backend()
    if dist_backend is not None:
        asked = torch_name(dist_backend)
        if OUR_NAMES.get(asked, asked) not in (running, dist.get_backend()) and dist.get_rank() == 0:
            logging.getLogger("rankwise").warning(
                "rankwise: dist_backend=%r has no effect, since the job already runs over %s. "
                "To change that, call init_distributed() before anything else starts it.",
                dist_backend,
                running,
            )
    accelerator = get_accelerator()
    module = getattr(torch, accelerator.name, None)
    # A program that has touched its device has chosen it. So has one that named it to torch.
    if getattr(module, "is_initialized", lambda: True)() or get_world_group().bound_device_id is not None:
        return
    try:
        placement = discover(use_mpi=use_mpi)
    except RankwiseError:
        return  # torch needed no local rank, so the program has its own way to choose
    if placement.launcher is not None and accelerator.is_available():
        accelerator.bind_device(placement.local_rank, placement.local_size)


def require_backend(dist_backend: str | None) -> str:
    """`torch_name`, for a backend that is installed. Otherwise the error gives `rankwise doctor`'s reason."""
    name, own = torch_name(dist_backend), get_accelerator().communication_backend_name()
    backends.require(name)
    # The accelerator's own backend may be registered only when the device is bound.
    for part in {pair.rpartition(":")[2] for pair in name.split(",")} - {own}:
        if not (found := torch_availability(part)).available:
            raise SetupError(f"The {part} backend cannot start: {found.reason}. Use {own}, or install it.")
    return name


def torch_name(dist_backend: str | None) -> str:
    """What torch calls the backend that a user has asked for."""
    name = "torch" if dist_backend is None else str(dist_backend).strip().lower()
    accelerator = get_accelerator()
    own = accelerator.communication_backend_name()
    if name in ("torch", own, ALIASES.get(own)):
        if own in TORCH_NAMES and not torch_availability(own).available:
            return TORCH_NAMES[own]  # a plugin may name one of ours
        on_device = own == "gloo" and accelerator.name != "cpu"
        return STAGED_GLOO if on_device and accelerator.communication_device_name() == "cpu" else own
    choices = {"torch", *REGISTERED_BY_VENDORS, *TORCH_NAMES, *dist.Backend.backend_list}
    choices -= {"undefined", *OUR_NAMES}
    if name not in choices and name not in OUR_NAMES and ":" not in name:
        raise InputError(f"dist_backend={dist_backend!r} is not a backend. {suggest(name, choices)}")
    return TORCH_NAMES.get(name, name)


def _placed(use_mpi: bool, rank: int, world_size: int) -> Placement:
    try:
        found = discover(use_mpi=use_mpi)
    except SetupError:
        if rank < 0 or world_size < 0:
            raise
        found = discover({})  # the caller has said what the variables leave out
    placement = replace(
        found,
        rank=found.rank if rank < 0 else rank,
        world_size=found.world_size if world_size < 0 else world_size,
    )
    if placement.rank >= placement.world_size:
        raise InputError(
            f"init_distributed() got rank {placement.rank} in a job of {placement.world_size}: "
            "pass a world_size that is above the rank."
        )
    if found.launcher is None and placement.world_size > 1:
        given = number(os.environ, "LOCAL_RANK")
        placement = replace(placement, local_rank=placement.rank if given is None else given, local_size=None)
    return placement


def is_initialized() -> bool:
    """Whether a job is running, whoever started it."""
    return dist.is_initialized()


def is_available() -> bool:
    """Whether this build of torch can communicate at all."""
    return dist.is_available()


def get_backend(group: ProcessGroup | None = None) -> str:
    """The name of the backend that carries `group` (by default the whole job)."""
    require_membership("get_backend", group)
    return backend_of(group)


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """End one group, or by default the whole job. With no job running, nothing happens."""
    if dist.is_initialized():
        dist.destroy_process_group(group)
        _torch.let_gloo_release_calls()
