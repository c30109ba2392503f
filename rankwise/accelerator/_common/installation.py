"""Guesses a host's devices from its files, because importing torch would cost a launcher seconds."""

import ctypes
import functools
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rankwise.accelerator._common.visible import entries

# For each kind of torch build: the driver's own file in /dev, and files that may or may not mean a device.
_DRIVER_FILES = {"cuda": ("nvidiactl", "nvmap", "dxg"), "hip": ("kfd", "dxg"), "xpu": ("", "dri", "dxg")}
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@functools.cache
def _version_file() -> dict[str, Any]:
    spec = find_spec("torch")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}


def built_for(toolkit: str) -> bool:
    """Whether torch was built for `cuda`, `hip` or `xpu`."""
    loaded = sys.modules.get("torch.version")
    return bool((_version_file() if loaded is None else vars(loaded)).get(toolkit))


def evident_accelerator(dev: Path = Path("/dev")) -> str | None:
    """What detection will choose for several ranks, plugins aside. None if only torch can tell."""
    from importlib.metadata import entry_points

    extends_torch = any(point.name != "rankwise" for point in entry_points(group="torch.backends"))
    if extends_torch or sys.platform not in ("linux", "darwin") or find_spec("habana_frameworks"):
        return None
    for toolkit, (own, *vague) in _DRIVER_FILES.items():
        if built_for(toolkit):
            if own and (dev / own).exists():
                hidden = any(not entries(os.environ[name]) for name in _GPU_LISTS if name in os.environ)
                return None if hidden else "cuda"
            if any((dev / name).exists() for name in vague) or (toolkit == "cuda" and _has_cuda_driver()):
                return None
    return "cpu"


def _has_cuda_driver() -> bool:
    """On a host with no display, NVIDIA's files in /dev may appear only when a GPU is first used."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
