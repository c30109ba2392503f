"""Every function of torch that capture replaces is replaced here, and put back only if it is still ours."""

import contextlib
from collections.abc import Callable
from typing import Any

from rankwise._capture import _torch

Function = Callable[..., Any]
Undo = Callable[[], None]

_buried: dict[tuple[Any, str, str], tuple[Function, Function, Any]] = {}
"""Our wrappers that another library has wrapped in its turn, each with the function that it replaced."""


def wrap(*targets: tuple[Any, str, Callable[[Function], Function]], recursively: bool = True) -> Undo:
    """Replace each `owner.name` by what its function makes of the original: all of them, or none.

    A wrapper that cannot be taken out stays, and is used again the next time. So it must pass calls on while
    logging is off. With `recursively`, torch.compile also skips whatever the wrapper calls.
    """
    with contextlib.ExitStack() as undo:
        for owner, name, make_wrapper in targets:
            key, current = (owner, name, make_wrapper.__qualname__), getattr(owner, name)
            patch = _buried.pop(key, None)
            if patch is None or patch[1] is current:  # the other library may have restored torch's own
                patch = make_wrapper(current), current, vars(owner).get(name)
                _torch.hide_from_compiler(patch[0], recursively)
                is_static = isinstance(patch[2], staticmethod)
                setattr(owner, name, staticmethod(patch[0]) if is_static else patch[0])
            undo.callback(_restore, key, patch)
        return undo.pop_all().close


def leave_out_this_frame(error: Exception) -> None:
    """A wrapper's frame in the traceback of the program's own error would make us the suspect."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


_torch.never_compile(leave_out_this_frame, recursively=True)


def _restore(key: tuple[Any, str, str], patch: tuple[Function, Function, Any]) -> None:
    (owner, name, _), (wrapper, _, own) = key, patch
    if getattr(owner, name, None) is not wrapper:
        _buried[key] = patch
    elif own is None:  # it was inherited
        delattr(owner, name)
    else:
        setattr(owner, name, own)
