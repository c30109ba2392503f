"""What all of our collectives do around torch's: name the call for the logger, and explain two mistakes."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from rankwise._capture.calls.scopes import Scope
from rankwise._common.errors import InputError, RankwiseError
from rankwise.comm._bootstrap.groups import check_peer, require_membership, require_start
from rankwise.comm._ops.agreement import CHECKED, checked
from rankwise.comm._session.logger import observer
from rankwise.comm.backends import fast_all_reduce, gloo_checks
from rankwise.logging._model.operations import CODES

Debug = bool | str | None
"""True adds the caller to this call's name. A string stands for the caller when `debug` is configured."""

_passed: set[tuple[int, int, bool]] = set()


def call(
    name: str, prof: bool, log_name: str | None, debug: Debug, function: Callable[..., Any], *args: Any
) -> Any:
    """`function(*args)`, logged as `log_name` or else `name`. A compiled graph keeps no names."""
    try:
        if is_dynamo_compiling():
            return function(*args)
        if gloo_checks and name in CHECKED and function is not fast_all_reduce:
            is_ours = getattr(args[-2], "stages_through_host", False)  # and so compares for itself
            function = function if is_ours else partial(checked, name, function)
        if not observer.active:
            return function(*args)
        if name in CODES and not (prof or log_name or debug):
            return function(*args)  # the logger's own choice of name is already right
        label = str(log_name) if log_name else None
        return observer.scopes.run(Scope(name, label, prof, debug), function, *args)
    except (ValueError, RuntimeError) as error:
        if not isinstance(error, RankwiseError):
            _explain(name, error)
        raise


def check_rank(function: str, role: str, rank: Any, group: Any, other: bool = False) -> None:
    """Refuse a root or peer outside the group, and with `other`, this process itself. A pass is cached."""
    compiling = is_dynamo_compiling()
    whole = dist.group.WORLD if group is None and not compiling else group
    if not compiling and type(rank) is int and (id(whole), rank, other) in _passed:
        return
    if rank is None:
        raise InputError(f"{function}() needs {role}=, a rank of the whole job, or group_{role}=.")
    check_peer(function, role, rank, group)
    if other and rank == dist.get_rank():
        raise InputError(f"{function}() got {role}={rank}, this process's own rank, and would wait for ever.")
    if not compiling and type(rank) is int and isinstance(whole, dist.ProcessGroup):
        _passed.add(key := (id(whole), rank, other))
        weakref.finalize(whole, _passed.discard, key)  # the next group may get its id


def _explain(name: str, error: Exception) -> None:
    try:
        require_start(name)
        if "group -100" in str(error).lower():
            require_membership(name, -100)  # type: ignore[arg-type]
    except RankwiseError as clearer:
        raise clearer from None
