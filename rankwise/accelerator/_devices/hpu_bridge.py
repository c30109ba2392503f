"""Gaudi's bridge to torch: importing it, and the variables that tell it which card to take at first use."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

from rankwise.accelerator._common.errors import AcceleratorError
from rankwise.accelerator._common.planted import DEFAULTS
from rankwise.accelerator._common.visible import entries

CARD = "HLS_MODULE_ID"
VISIBLE = "HABANA_VISIBLE_MODULES"
NOT_INSTALLED = "the Habana package habana-torch-plugin (habana_frameworks) is not installed"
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


def poses_as_cuda() -> bool:
    """Whether Intel's GPU migration toolkit maps `torch.cuda` to the card."""
    if f"{_PACKAGE}.gpu_migration" in sys.modules:
        return True
    wanted = os.environ.get("PT_HPU_GPU_MIGRATION", "").strip().lower() in ("1", "true")
    return wanted and importlib.util.find_spec("habana_frameworks") is not None


def core() -> Any:
    return sys.modules[f"{_PACKAGE}.core"]


def metric(name: str) -> dict[str, Any]:
    """One of the totals that the bridge keeps from its import on."""
    metrics = sys.modules.get(f"{_PACKAGE}.hpu.metrics") or sys.modules[f"{_PACKAGE}.hpu"].metrics
    return dict(metrics.metric_global(name).stats())


def is_lazy() -> bool:
    """The default mode differs between releases, so the bridge's own answer comes first."""
    internal = sys.modules.get(f"{_PACKAGE}.utils.internal")
    return bool(internal.is_lazy()) if internal else os.environ.get("PT_HPU_LAZY_MODE") != "0"


@contextlib.contextmanager
def _harmless_import() -> Iterator[None]:
    """Undo two side effects of importing Gaudi's package.

    It sets a default master and world size, which would be mistaken for the user's. It also fails if the
    local rank is past the end of the list of modules, so a card is set until the import ends.
    """
    absent = [name for name in DEFAULTS if name not in os.environ]
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", "")
    listed = os.environ.get(VISIBLE, "").split(",")
    out_of_range = VISIBLE in os.environ and local_rank.isdecimal() and int(local_rank) >= len(listed)
    if temporary := out_of_range and CARD not in os.environ:
        os.environ[CARD] = listed[0]
    try:
        yield
    finally:
        if temporary and len(listed) > 1:
            del os.environ[CARD]
        for name in absent:
            if os.environ.get(name) == DEFAULTS[name] and (name != "WORLD_SIZE" or "RANK" not in os.environ):
                del os.environ[name]
