"""The CPU. The base class knows this device type, since a plugin may have it too."""

from rankwise.accelerator._interface.accelerator import Accelerator


class CpuAccelerator(Accelerator):
    name = "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"
