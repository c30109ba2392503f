"""What an NVIDIA GPU says of itself, read through NVML, which creates no CUDA context."""

import contextlib
import functools
import os
import threading
import time
from typing import Any

from rankwise.accelerator._common.readings import Figures, available, percent, reasons_in, started

# The bits of NVML's throttle reasons that slow a busy GPU down.
_REASONS = {0x04: "power", 0x60: "temperature", 0x88: "hardware", 0x02: "clock limit"}
_UNITS = {
    "utilization": "GRAPHICS_UTIL",
    "tensor_core_share": "ANY_TENSOR_UTIL",
    "float32_share": "FP32_UTIL",
}
_LEAST_SECONDS = 0.1  # between two samples of the GPM counters
_RECENT_SECONDS = 2


class Gpu:
    def __init__(self, nvml: Any, name: str | int) -> None:
        """A MIG instance has no clock or temperature, so it is replaced by the GPU that holds it."""
        self._nvml, self._is_whole, self._lock = nvml, True, threading.Lock()
        self._samples: list[Any] = []
        self._sampled, self._shares = 0.0, Figures()
        if isinstance(name, int):
            self._handle = nvml.nvmlDeviceGetHandleByIndex(name)
            return
        if not name.startswith("MIG-"):  # CUDA leaves out the prefix by which NVML tells the two apart
            with contextlib.suppress(nvml.NVMLError):
                self._handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{name}")
                return
        instance = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{name.removeprefix('MIG-')}")
        self._handle, self._is_whole = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance), False

    def sensors(self, is_open: bool) -> Figures:
        """`is_open` says whether this process is among the GPU's."""
        nvml, handle = self._nvml, self._handle
        found = available(
            clock_mhz=lambda: float(nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)),
            max_clock_mhz=lambda: float(nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)),
            temperature_c=lambda: float(nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU)),
            throttled=lambda: reasons_in(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle), _REASONS),
        )
        if self._is_whole:  # the other instances of a GPU take nothing from this one
            found |= available(
                utilization=lambda: percent(nvml.nvmlDeviceGetUtilizationRates(handle).gpu),
                other_processes=lambda: max(
                    len(nvml.nvmlDeviceGetComputeRunningProcesses(handle)) - is_open, 0
                ),
            )
            found |= available(others_utilization=self._others) if found.get("other_processes") else {}
            found |= available(units=self._units).get("units", {})
        return found

    def _others(self) -> float:
        """In a container, NVML's ids may not be ours. The busiest process is then taken for this one."""
        nvml, since = self._nvml, int((time.time() - _RECENT_SECONDS) * 1e6)
        samples = nvml.nvmlDeviceGetProcessUtilization(self._handle, since)
        latest = {own.pid: own.smUtil for own in sorted(samples, key=lambda own: own.timeStamp)}
        return percent(sum(latest.values()) - latest.get(os.getpid(), max(latest.values())))

    def _units(self) -> Figures:
        """From Hopper on, GPM counters give each unit's busy share between two samples, with no profiler."""
        nvml = self._nvml
        if time.monotonic() - self._sampled < _LEAST_SECONDS or not self._lock.acquire(blocking=False):
            return self._shares
        try:
            self._samples = self._samples or [nvml.nvmlGpmSampleAlloc() for _ in range(2)]
            nvml.nvmlGpmSampleGet(self._handle, self._samples[1])
            before, after = self._samples
            self._samples, is_first, self._sampled = [after, before], not self._sampled, time.monotonic()
            self._shares = {} if is_first else self._between(before, after)
            return self._shares
        finally:
            self._lock.release()

    def _between(self, before: Any, after: Any) -> Figures:
        nvml = self._nvml
        request = nvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(_UNITS)
        request.sample1, request.sample2 = before, after
        for place, name in enumerate(_UNITS.values()):
            request.metrics[place].metricId = getattr(nvml, f"NVML_GPM_METRIC_{name}")
        nvml.nvmlGpmMetricsGet(request)
        metrics = zip(_UNITS, request.metrics, strict=False)
        return {key: percent(own.value) for key, own in metrics if not own.nvmlReturn}


@functools.cache
def gpu(name: str | int) -> Gpu | None:
    """By its UUID, or its index in NVML's order. None without nvidia-ml-py or the driver."""
    return (nvml := started("pynvml", "nvmlInit")) and Gpu(nvml, name)
