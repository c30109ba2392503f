"""What a device says of itself."""

from collections.abc import Mapping
from dataclasses import dataclass

THROTTLE_REASONS = "power", "temperature", "hardware", "clock limit"


@dataclass(frozen=True, kw_only=True)
class DeviceReport:
    """What `Accelerator.device_report()` gives. A figure that the vendor cannot give is None.

    Shares run from 0 to 1, and cover the recent past. Counters are totals of this process's.

    Attributes:
        utilization: The share of the time in which the device ran any process's work.
        tensor_core_share: How busy its matrix units were.
        float32_share: How busy its ordinary float32 units were.
        float32_flops: Its peak rate in float32 products, if torch's settings keep those off its matrix units.
        clock_mhz: Its clock.
        max_clock_mhz: The highest that its clock can be.
        temperature_c: Its temperature.
        throttled: What holds its clock down: any of `power`, `temperature`, `hardware` and `clock limit`.
        other_processes: How many other processes have it open.
        others_utilization: The part of `utilization` that was theirs.
        device_frees: How often the allocator has given memory back to the driver.
        allocator_retries: How often it found no memory, made room and tried again.
        syncs: About how often the host has waited to read a value from the device.
        graph_compiles: How many graphs the device's own compiler has compiled.
        graph_compile_seconds: How long that took.
        cpu_fallbacks: For each operator that the device lacks, how often it has run on the CPU instead.
    """

    utilization: float | None = None
    tensor_core_share: float | None = None
    float32_share: float | None = None
    float32_flops: float | None = None
    clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    temperature_c: float | None = None
    throttled: tuple[str, ...] | None = None
    other_processes: int | None = None
    others_utilization: float | None = None
    device_frees: int | None = None
    allocator_retries: int | None = None
    syncs: int | None = None
    graph_compiles: int | None = None
    graph_compile_seconds: float | None = None
    cpu_fallbacks: Mapping[str, int] | None = None
