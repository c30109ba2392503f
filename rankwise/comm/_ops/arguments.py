"""Lets a function with DeepSpeed's signature take torch's arguments too."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from rankwise._common.errors import InputError
from rankwise.comm._bootstrap.groups import get_all_ranks_from_group, is_outsider

_Value = TypeVar("_Value")


def either(function: str, names: tuple[str, str], ours: _Value | None, torchs: _Value | None) -> _Value:
    """The argument that DeepSpeed and torch have different `names` for."""
    if torchs is None and ours is not None:
        return ours
    if ours is None and torchs is not None:
        return torchs
    found = "neither" if ours is None else "both"
    raise TypeError(f"{function}() needs one of {names[0]}= and {names[1]}=, but got {found}.")


def in_job(function: str, role: str, rank: int | None, in_group: int | None, group: Any, prof: Any) -> Any:
    """A root or peer as a rank of the whole job, from `src` or `group_src`. None if neither was given.

    As a positional argument, torch's `group_src` has the place of `prof`, which is never a number.
    """
    if rank is None and in_group is None and type(prof) is int:
        in_group = prof
    if in_group is None:
        return rank
    if rank is not None:
        raise InputError(f"{function}() got both {role}={rank} and group_{role}={in_group}: pass one.")
    if is_outsider(group):
        return in_group  # the call will do nothing
    members = get_all_ranks_from_group(group)
    if not 0 <= in_group < len(members):
        raise InputError(
            f"{function}() got group_{role}={in_group}, but the group's ranks are 0 to {len(members) - 1}."
        )
    return members[in_group]


def with_option(chosen: Callable[..., Any], name: str, value: object) -> Callable[..., Any]:
    """`chosen`, with a keyword that only newer versions of torch have."""
    if isinstance(chosen, partial):
        raise InputError(
            f"{name}= cannot be applied, since the backend lacks this dtype or reduction and the call is "
            "made another way. Leave it out."
        )
    if name not in inspect.signature(chosen).parameters:
        raise InputError(
            f"torch {torch.__version__} has no {name}= for {chosen.__name__}(). Drop it, or upgrade torch."
        )
    return lambda *args: chosen(*args, **{name: value})
