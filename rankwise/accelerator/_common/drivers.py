"""What a host's GPU driver says of its devices, asked without torch so that a launcher starts quickly."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from rankwise.accelerator._common.installation import built_for
from rankwise.accelerator._common.visible import entries

_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    """NVIDIA's management library, which comes with the driver and creates no CUDA context."""
    with contextlib.suppress(OSError, AttributeError):
        if built_for("cuda") and (library := ctypes.CDLL("libnvidia-ml.so.1")).nvmlInit_v2() == 0:
            return library
    return None


def nvidia_gpus() -> int:
    """How many the host has, counted as torch does and before any list of visible ones. 0 if unknown."""
    count, library = ctypes.c_uint(), _nvml()
    return count.value if library and library.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0 else 0


def amd_gpus(nodes: Path = _KFD_NODES, dri: Path = Path("/dev/dri")) -> int:
    """How many `HIP_VISIBLE_DEVICES` can choose from. A container's sysfs lists the whole host's too."""
    count = 0
    for path in nodes.glob("*/properties") if built_for("hip") else ():
        with contextlib.suppress(OSError, KeyError, ValueError):
            node = dict(map(str.split, path.read_text().splitlines()))
            count += node["simd_count"] != "0" and os.access(
                dri / f"renderD{node['drm_render_minor']}", os.W_OK
            )
    outer = os.environ.get("ROCR_VISIBLE_DEVICES")
    return count if outer is None else min(count, len(entries(outer)))


def why_not_shared(accelerator: str) -> str:
    """Why several processes cannot use one device of this type at once. Empty if they can."""
    if accelerator == "hpu":
        return "a Gaudi card serves one process at a time"
    if accelerator not in ("cuda", "xpu"):
        return "it is not known that processes can share one"
    if accelerator == "cuda" and (library := _nvml()):
        gpu, mode = ctypes.c_void_p(), ctypes.c_int()
        for index in range(nvidia_gpus()):
            found = library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(gpu)) == 0
            if found and library.nvmlDeviceGetComputeMode(gpu, ctypes.byref(mode)) == 0 and mode.value:
                return "the GPU's compute mode is exclusive, which allows one process at a time"
    return ""
