"""The facts that `rankwise doctor` prints, as plain data. Whatever is broken becomes one of the facts."""

import contextlib
import os
import platform
from dataclasses import asdict
from importlib import metadata
from typing import Any

from rankwise import __version__
from rankwise._common.errors import RankwiseError, SetupError
from rankwise.accelerator import Accelerator, AcceleratorError
from rankwise.accelerator._common.backends import REGISTERED_BY_VENDORS
from rankwise.accelerator._common.errors import summarize
from rankwise.accelerator._common.variable import VARIABLES
from rankwise.accelerator._selection import SELECTOR, Finding

_PACKAGES = (
    *("numpy", "triton", "habana-torch-plugin", "intel-extension-for-pytorch", "oneccl-bind-pt"),
    *("oneccl", "impi-rt", "mpi4py", "mpich"),
)
_SETTINGS = (
    *(*VARIABLES, "RANKWISE_LOG_DIR", "ROCR_VISIBLE_DEVICES"),
    *("HLS_MODULE_ID", "PT_HPU_LAZY_MODE", "PT_HPU_GPU_MIGRATION"),
)


def diagnose() -> dict[str, Any]:
    environ = dict(os.environ)  # as the user has it: a vendor's import adds to it
    try:
        import torch
    except Exception as error:
        raise SetupError(
            f"torch cannot be imported: {summarize(error)}. If a vendor's package is at fault, "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps torch from loading it."
        ) from error
    from rankwise.comm._bootstrap.discovery import describe
    from rankwise.comm.backends._installed import availability, clash, torch_availability

    findings = list(SELECTOR.survey())
    choice, problem = _choice()
    lists = [name for _, made, _ in findings if made is not None for name in made.visible_devices_envs()]
    settings = {name: environ[name] for name in (*_SETTINGS, *lists) if name in environ}
    versions = {"rankwise": __version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    backends = map(torch_availability, ("gloo", "nccl", "xccl", *REGISTERED_BY_VENDORS))
    return {
        "versions": versions | _installed() | {"system": platform.platform()},
        "accelerators": [*map(_accelerator, findings), _simulated()],
        "backends": [asdict(found) for found in (*backends, *availability())],
        "variables": settings | describe(environ),
        "placement": _placement(),
        "choice": choice,
        "problems": [text for text in (problem, clash()) if text],
    }


def _installed() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _accelerator(finding: Finding) -> dict[str, Any]:
    name, accelerator, reason = finding
    count = 0
    if accelerator is not None:
        with contextlib.suppress(Exception):  # detection has kept the reason
            count = accelerator.device_count() if accelerator.is_available() else 0
            devices = [f"{count} device{'' if count == 1 else 's'}"] if count else []
            reason = "; ".join(filter(None, [*devices, reason, *accelerator._notes()]))
    return {"name": name, "available": count > 0, "devices": count, "reason": reason}


def _simulated() -> dict[str, Any]:
    import torch

    from rankwise.testing._sim.install import obstacle

    reason = "" if hasattr(torch, "sim") else obstacle()
    usable = f"simulated; chosen only by {VARIABLES[0]}=sim"
    return {"name": "sim", "available": not reason, "devices": int(not reason), "reason": reason or usable}


def _placement() -> str:
    from rankwise.comm._bootstrap.discovery import discover

    try:
        found = discover()
    except RankwiseError as error:
        return str(error)
    if found.launcher is None:
        return "No launcher's rank variables are set, so a program started here is a job of one rank."
    return f"{found.launcher}: rank {found.rank} of {found.world_size}, local rank {found.local_rank}."


def _choice() -> tuple[dict[str, Any], str]:
    """The choice, and what is wrong with it."""
    try:
        name, accelerator, why, _ = SELECTOR.choice()
    except AcceleratorError as error:
        return {"name": None, "backend": None, "available": False, "reason": str(error)}, str(error)
    backend, problem = _try(accelerator)
    return {"name": name, "backend": backend, "available": not problem, "reason": why}, problem


def _try(accelerator: Accelerator) -> tuple[str | None, str]:
    backend = None
    try:
        backend = accelerator.communication_backend_name()
        accelerator._require()
    except AcceleratorError as error:
        return backend, str(error)
    except Exception as error:
        return backend, f"The accelerator failed with {summarize(error)}."
    return backend, ""
