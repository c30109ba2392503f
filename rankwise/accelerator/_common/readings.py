"""Reading a vendor's library, which may be absent, and any of whose figures may be unsupported."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

Figures = dict[str, Any]
"""Fields of a `DeviceReport`."""


@functools.cache
def started(module: str, init: str) -> Any:
    """The library, or None without it or its driver. It is never shut down: the program may use it too."""
    with contextlib.suppress(Exception):
        library = importlib.import_module(module)
        getattr(library, init)()
        return library
    return None


def available(**readers: Callable[[], Any]) -> Figures:
    """What each gives, unless it raises or gives None."""
    found = {}
    for name, read in readers.items():
        with contextlib.suppress(Exception):  # each vendor has its own classes of errors
            if (value := read()) is not None:
                found[name] = value
    return found


def percent(value: float) -> float:
    if not value >= 0:  # not a number
        raise ValueError(value)
    return min(value / 100, 1.0)


def reasons_in(bits: int, reasons: dict[int, str]) -> tuple[str, ...]:
    return tuple(reason for mask, reason in reasons.items() if bits & mask)
