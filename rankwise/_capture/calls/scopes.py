"""What the code around a call says about it: its label, and whether to force it into the log or hide it."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

import rankwise
from rankwise.logging._model.settings import Settings

_NOT_CALLERS = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, rankwise))
_NOT_CALLERS += (contextlib.__file__,)


class Scope(NamedTuple):
    default: str | None = None
    """The name of our function that makes the call."""
    label: str | None = None
    prof: bool = False
    debug: bool | str | None = None
    muted: bool = False
    """Calls are neither numbered nor logged."""

    def within(self, outer: "Scope | None") -> "Scope":
        """What an outer scope says still holds, but the innermost label wins."""
        if outer is None:
            return self
        return Scope(
            outer.default or self.default,
            self.label or outer.label,
            self.prof or outer.prof,
            self.debug or outer.debug,
            self.muted or outer.muted,
        )

    def row_name(self, operation: str, settings: Settings) -> str | None:
        """The name to log a call under, or None if the filter leaves it out."""
        name = self.label or self.default or operation
        if not (settings.prof_all or self.prof or settings.prof_ops & {name, self.default, operation}):
            return None
        if settings.debug or self.debug is True:
            name += f" | [Caller Func: {self.debug if isinstance(self.debug, str) else _caller()}]"
        return name


class Scopes:
    """Each thread's innermost scope."""

    def __init__(self) -> None:
        self._innermost: ContextVar[Scope | None] = ContextVar("rankwise_scope", default=None)
        self.current = self._innermost.get
        self.labels: list[Scope] = []
        """The open `label()` blocks of all threads, for torch's own threads to borrow."""

    def run(self, scope: Scope, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, whose calls `scope` names, forces into the log or hides."""
        token = self._innermost.set(scope.within(self.current()))
        try:
            return function(*args)
        finally:
            self._innermost.reset(token)

    @contextlib.contextmanager
    def label(self, name: str) -> Iterator[None]:
        scope = Scope(label=name).within(self.current())
        token = self._innermost.set(scope)
        self.labels.append(scope)
        try:
            yield
        finally:
            self._innermost.reset(token)
            self.labels.remove(scope)


def _caller() -> str:
    """The nearest function outside rankwise and torch. On a device's backward thread there is none."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_NOT_CALLERS):
        if frame.f_back is None:
            return "backward"
        frame = frame.f_back
    return frame.f_code.co_name
