"""An NVIDIA GPU's clock, temperature and throttling, read through NVML, which creates no CUDA context."""

import contextlib
import functools
import importlib
from typing import Any

# The bits of NVML's throttle reasons that slow a busy GPU down.
_REASONS = {
    0x02: "a clock limit set by the user",
    0x04: "the power cap",
    0x08: "a hardware slowdown",
    0x60: "temperature",
    0x80: "the power brake",
}


@functools.cache
def _library() -> Any:
    """None without nvidia-ml-py or the driver."""
    with contextlib.suppress(Exception):
        pynvml = importlib.import_module("pynvml")
        pynvml.nvmlInit()
        return pynvml
    return None


def _handle(nvml: Any, gpu: str | int) -> Any:
    """A MIG instance has no clock or temperature of its own, so it is replaced by the GPU that holds it."""
    if isinstance(gpu, int):
        return nvml.nvmlDeviceGetHandleByIndex(gpu)
    uuid = gpu.removeprefix("MIG-")
    if uuid == gpu:  # CUDA leaves out the prefix by which NVML tells a GPU from an instance
        with contextlib.suppress(nvml.NVMLError):
            return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}"))


def health(gpu: str | int) -> dict[str, float | str]:
    """The figures that the GPU with this UUID, or this index in NVML's order, can give."""
    if (nvml := _library()) is None:
        return {}
    handle = _handle(nvml, gpu)
    found: dict[str, float | str] = {}
    for key, read, sensor in (
        ("clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
        ("max_clock_mhz", nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM),
        ("temperature_c", nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
    ):
        with contextlib.suppress(nvml.NVMLError):
            found[key] = float(read(handle, sensor))
    with contextlib.suppress(nvml.NVMLError):
        bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        found["throttled"] = ", ".join(reason for mask, reason in _REASONS.items() if bits & mask)
    return found
