"""The checks that any accelerator or backend must pass. Here too is `sim`, the simulated device."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankwise.testing._accelerator_checks import check_accelerator
    from rankwise.testing._backend_checks import check_backend

__all__ = ["check_accelerator", "check_backend"]

# Loaded on demand: choosing sim imports this package, and may happen while `rankwise.comm` is importing.
_HOMES = {"check_accelerator": "_accelerator_checks", "check_backend": "_backend_checks"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
