"""What an AMD GPU says of itself. torch's own functions for this warn where they cannot map its index."""

import functools
from typing import Any

from rankwise.accelerator._common.readings import Figures, available, percent, started

# Counters of the time for which each cause has held the clock down.
_REASONS = {
    "ppt_residency_acc": "power",
    "socket_thm_residency_acc": "temperature",
    "hbm_thm_residency_acc": "temperature",
    "vr_thm_residency_acc": "temperature",
    "prochot_residency_acc": "hardware",
}


class Gpu:
    def __init__(self, smi: Any, address: str) -> None:
        self._smi, self._handle = smi, smi.amdsmi_get_processor_handle_from_bdf(address)
        self._counts: dict[str, int] = {}

    def sensors(self) -> Figures:
        """A figure that the GPU lacks is the string "N/A", which fails to convert."""
        smi, handle = self._smi, self._handle
        clock = available(own=lambda: smi.amdsmi_get_clock_info(handle, smi.AmdSmiClkType.GFX)).get("own", {})
        return available(
            utilization=lambda: percent(smi.amdsmi_get_gpu_activity(handle)["gfx_activity"]),
            clock_mhz=lambda: float(clock.get("clk") or clock["cur_clk"]),
            max_clock_mhz=lambda: float(clock["max_clk"]),
            temperature_c=lambda: float(
                smi.amdsmi_get_temp_metric(
                    handle, smi.AmdSmiTemperatureType.JUNCTION, smi.AmdSmiTemperatureMetric.CURRENT
                )
            ),
            throttled=self._throttled,
            other_processes=self._other_processes,
        )

    def _throttled(self) -> tuple[str, ...] | None:
        metrics, before = self._smi.amdsmi_get_gpu_metrics_info(self._handle), self._counts
        self._counts = {name: metrics[name] for name in _REASONS if isinstance(metrics.get(name), int)}
        grown = (_REASONS[name] for name, count in self._counts.items() if count > before.get(name, count))
        return tuple(dict.fromkeys(grown)) if before else None

    def _other_processes(self) -> int:
        """Processes that have only counted the GPUs are listed too."""
        listed = self._smi.amdsmi_get_gpu_process_list(self._handle)
        return max(sum(own["memory_usage"]["vram_mem"] > 0 for own in listed) - 1, 0)


@functools.cache
def gpu(address: str) -> Gpu | None:
    """By its PCI address. None without amdsmi, which comes with ROCm."""
    return (smi := started("amdsmi", "amdsmi_init")) and Gpu(smi, address)
