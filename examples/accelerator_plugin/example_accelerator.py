"""A complete accelerator. It uses the CPU, so that it can be tried anywhere: see docs/plugins.md."""

from rankwise.accelerator import Accelerator


class ExampleAccelerator(Accelerator):
    name = "cpu"  # torch's device type, such as "npu"

    def communication_backend_name(self) -> str:
        return "gloo"
