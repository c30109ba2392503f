"""Ranks and groups of a running job."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankwise._common import words
from rankwise._common.errors import InputError, SetupError
from rankwise.accelerator import get_accelerator
from rankwise.comm._bootstrap.discovery import get_local_rank_from_launcher
from rankwise.comm._names import TORCH_NAMES

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def require_start(function: str) -> None:
    if not dist.is_initialized():
        raise SetupError(f"{function}() needs a running job: call rankwise.comm.init_distributed() first.")


def is_outsider(group: ProcessGroup | None) -> bool:
    """Whether `group` is what `new_group` returns to the ranks that it leaves out."""
    return isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER


def require_membership(function: str, group: ProcessGroup | None) -> None:
    require_start(function)
    if is_outsider(group):
        raise InputError(f"{function}() was called on rank {dist.get_rank()}, which is not in the group.")


def check_peer(function: str, role: str, rank: int, group: ProcessGroup | None) -> None:
    """Refuse a root or peer outside the group, which some backends answer with a crash or a hang."""
    require_start(function)
    if group is None:
        if isinstance(rank, int) and 0 <= rank < dist.get_world_size():
            return
    elif is_outsider(group):
        return
    members = dist.get_process_group_ranks(group or get_world_group())
    if rank not in members:
        raise InputError(
            f"{function}() got {role}={rank!r}, but the group holds {words.ranks(members)} "
            "(counted in the whole job): pass one of those."
        )


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's rank in `group` (by default the whole job), or -1 if it is not a member."""
    require_start("get_rank")
    return dist.get_rank(group)


def get_world_size(group: ProcessGroup | None = None) -> int:
    """The number of ranks in `group` (by default the whole job), or -1 if this process is not a member."""
    require_start("get_world_size")
    return dist.get_world_size(group)


def get_local_rank() -> int:
    """This process's rank among those on its host."""
    require_start("get_local_rank")
    return get_local_rank_from_launcher()


def get_world_group() -> ProcessGroup:
    """The group of all ranks."""
    require_start("get_world_group")
    world: ProcessGroup = dist.group.WORLD  # type: ignore[assignment]
    return world


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: torch.device | None = None,
    sort_ranks: bool = True,
    **options: Any,
) -> ProcessGroup:
    """A group of the given ranks. Every rank of the job must call this, in the same order.

    Further arguments are those of `torch.distributed.new_group`.
    """
    require_start("new_group")
    if ranks is not None:
        ranks = list(ranks)
        for rank in ranks:
            check_peer("new_group", "rank", rank, None)
        if len(set(ranks)) < len(ranks):
            raise InputError(f"new_group() got {ranks}, which names a rank twice: name each once.")
    if not sort_ranks:
        options["sort_ranks"] = False  # older versions of torch lack it
    name = None if backend is None else TORCH_NAMES.get(backend, backend)
    # Only what was asked for is passed on: Gaudi's bridge replaces this function by one that takes less.
    asked = {"timeout": timeout, "backend": name, "pg_options": pg_options, "group_desc": group_desc}
    asked |= {"device_id": device_id, "use_local_synchronization": use_local_synchronization or None}
    options |= {key: value for key, value in asked.items() if value is not None}
    group: ProcessGroup = dist.new_group(ranks, **options)
    return group


def get_all_ranks_from_group(group: ProcessGroup | None = None) -> list[int]:
    """The members of `group`, as ranks of the whole job."""
    require_membership("get_all_ranks_from_group", group)
    return dist.get_process_group_ranks(group or get_world_group())


def get_global_rank(group: ProcessGroup | None = None, group_rank: int = 0) -> int:
    """The rank in the whole job of member number `group_rank`."""
    require_membership("get_global_rank", group)
    members = get_all_ranks_from_group(group)
    if not 0 <= group_rank < len(members):
        raise InputError(
            f"get_global_rank() got group_rank={group_rank}, but the group has 0 to {len(members) - 1}."
        )
    return members[group_rank]


def initialize_mesh_device(mesh_shape: Sequence[int], mesh_dim_names: Sequence[str]) -> "DeviceMesh":
    """A device mesh over all ranks, on the accelerator."""
    from torch.distributed.device_mesh import init_device_mesh

    require_start("initialize_mesh_device")
    device_type = torch.device(get_accelerator().communication_device_name()).type
    return init_device_mesh(device_type, tuple(mesh_shape), mesh_dim_names=tuple(mesh_dim_names))
