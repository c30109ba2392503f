"""Communication between ranks. It stands in for `deepspeed.comm` and for `torch.distributed`."""

import typing as _typing

import torch.distributed as _torch_distributed
from torch.distributed import ReduceOp

from rankwise.accelerator._torch import require_supported_torch as _require_supported_torch
from rankwise.comm import backends
from rankwise.comm._bootstrap.discovery import (
    get_local_rank_from_launcher,
    get_world_rank_from_launcher,
    get_world_size_from_launcher,
)
from rankwise.comm._bootstrap.groups import (
    get_all_ranks_from_group,
    get_global_rank,
    get_local_rank,
    get_rank,
    get_world_group,
    get_world_size,
    initialize_mesh_device,
    new_group,
)
from rankwise.comm._bootstrap.startup import (
    destroy_process_group,
    get_backend,
    init_distributed,
    is_available,
    is_initialized,
)
from rankwise.comm._ops.collectives import (
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    all_gather_object,
    all_gather_single,
    all_reduce,
    all_reduce_coalesced,
    all_to_all,
    all_to_all_single,
    allgather_fn,
    barrier,
    broadcast,
    broadcast_object_list,
    gather,
    inference_all_reduce,
    monitored_barrier,
    reduce,
    reduce_scatter,
    reduce_scatter_fn,
    reduce_scatter_single,
    reduce_scatter_tensor,
    scatter,
)
from rankwise.comm._ops.point_to_point import P2POp, batch_isend_irecv, irecv, isend, recv, send
from rankwise.comm._ops.probes import (
    has_all_gather_into_tensor,
    has_all_reduce_coalesced,
    has_coalescing_manager,
    has_reduce_scatter_tensor,
)
from rankwise.comm._session import logger
from rankwise.comm._session.logger import (
    comms_logger,
    configure,
    get_comm_operation_count,
    get_logged_comm_ops,
    has_comm_data,
    label,
    log_summary,
    reset_log,
    step,
)

__all__ = [
    "P2POp",
    "ReduceOp",
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all",
    "all_to_all_single",
    "allgather_fn",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "comms_logger",
    "configure",
    "destroy_process_group",
    "gather",
    "get_all_ranks_from_group",
    "get_backend",
    "get_comm_operation_count",
    "get_global_rank",
    "get_local_rank",
    "get_local_rank_from_launcher",
    "get_logged_comm_ops",
    "get_rank",
    "get_world_group",
    "get_world_rank_from_launcher",
    "get_world_size",
    "get_world_size_from_launcher",
    "has_all_gather_into_tensor",
    "has_all_reduce_coalesced",
    "has_coalescing_manager",
    "has_comm_data",
    "has_reduce_scatter_tensor",
    "inference_all_reduce",
    "init_distributed",
    "initialize_mesh_device",
    "irecv",
    "is_available",
    "is_initialized",
    "isend",
    "label",
    "log_summary",
    "monitored_barrier",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_fn",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "reset_log",
    "scatter",
    "send",
    "step",
]

_require_supported_torch()
backends.register()
logger.follow_environment()


def __getattr__(name: str) -> _typing.Any:
    """Any other public name of `torch.distributed`."""
    if name.startswith("_") or not hasattr(_torch_distributed, name):
        raise AttributeError(f"Neither rankwise.comm nor torch.distributed has a public name {name!r}.")
    return getattr(_torch_distributed, name)
