"""A complete accelerator. It uses the CPU, so that it can be tried anywhere: see docs/plugins.md."""

import psutil

from rankwise.accelerator import Accelerator, DeviceReport, Limits


class ExampleAccelerator(Accelerator):
    name = "cpu"  # torch's device type, such as "npu"

    def communication_backend_name(self) -> str:
        return "gloo"

    # The rest is optional.

    def bind_device(self, local_rank: int, local_size: int | None) -> None:
        self.set_device(local_rank)  # a vendor's own set-up for this rank goes here

    def process_group_options(self) -> dict[str, object]:
        return {}  # such as `device_id` or `pg_options`

    def communication_device_name(self) -> str:
        return "cpu"  # gloo takes host tensors

    def device_report(self, device_index: int | None = None) -> DeviceReport:
        # A vendor's management library goes here. Leave out what it cannot tell.
        return DeviceReport(utilization=psutil.cpu_percent() / 100, throttled=())

    def backend_limits(self, backend: str) -> Limits | None:
        limits = super().backend_limits(backend)
        # As if gloo had no AVG. rankwise.comm then sums and divides.
        return limits._replace(ops=limits.ops - {"AVG"}) if backend == "gloo" and limits else limits
