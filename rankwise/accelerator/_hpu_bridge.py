"""Gaudi's bridge to torch: importing it, and the variables that tell it which card to take at first use."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from rankwise.accelerator._errors import AcceleratorError
from rankwise.accelerator._visible import entries

CARD = "HLS_MODULE_ID"
VISIBLE = "HABANA_VISIBLE_MODULES"
NOT_INSTALLED = "the Habana package habana-torch-plugin (habana_frameworks) is not installed"
INVENTED = {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345", "WORLD_SIZE": "1"}
"""What importing the package writes into the environment, where the launcher set nothing."""

_PACKAGE = "habana_frameworks.torch"


def inherited() -> list[str]:
    """The module ids that this job was given; none if it may use every card."""
    modules = entries(os.environ.get(VISIBLE, ""))
    if not all(module.isdecimal() for module in modules):
        raise AcceleratorError(
            f"{VISIBLE}={os.environ[VISIBLE]!r} is not a list of module ids such as 1,4,5,2"
        )
    return modules


def chosen() -> str:
    """The module id that is set for this process, if one is."""
    return os.environ.get(CARD, "").strip()


def given_by_user(local_rank: int) -> bool:
    """Whether a card is set, other than the one that the import derives from the local rank."""
    card, allowed = chosen(), inherited()
    if card and allowed and card not in allowed:
        raise AcceleratorError(f"{CARD}={card} is not among {VISIBLE}={','.join(allowed)}. Unset {CARD}.")
    derived = allowed[min(local_rank, len(allowed) - 1)] if allowed else str(local_rank)
    return card not in ("", derived)


def load() -> Any:
    """`torch.hpu`. Importing the package also registers the device and hccl."""
    try:
        with _harmless_import():
            importlib.import_module(f"{_PACKAGE}.core")
            return importlib.import_module(f"{_PACKAGE}.hpu")
    except ModuleNotFoundError as error:
        if _PACKAGE.startswith(error.name or "?"):
            raise AcceleratorError(NOT_INSTALLED) from None
        raise


def mark_step() -> None:
    sys.modules[f"{_PACKAGE}.core"].mark_step()


def is_lazy() -> bool:
    """The default mode differs between releases, so the bridge's own answer comes first."""
    internal = sys.modules.get(f"{_PACKAGE}.utils.internal")
    return bool(internal.is_lazy()) if internal else os.environ.get("PT_HPU_LAZY_MODE") != "0"


@contextlib.contextmanager
def _harmless_import() -> Iterator[None]:
    """Around the import of Gaudi's package, which acts on the launcher's variables and adds to them.

    It invents a master and a world size, which would pass for the user's. It also fails unless the local
    rank is a place in the list of modules, so it is shown a card, and the real choice is left to binding.
    """
    absent = [name for name in INVENTED if name not in os.environ]
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", "")
    listed = os.environ.get(VISIBLE, "").split(",")
    out_of_range = VISIBLE in os.environ and local_rank.isdecimal() and int(local_rank) >= len(listed)
    if lent := out_of_range and CARD not in os.environ:
        os.environ[CARD] = listed[0]
    try:
        yield
    finally:
        if lent and len(listed) > 1:
            del os.environ[CARD]
        for name in absent:
            if os.environ.get(name) == INVENTED[name] and (name != "WORLD_SIZE" or "RANK" not in os.environ):
                del os.environ[name]
