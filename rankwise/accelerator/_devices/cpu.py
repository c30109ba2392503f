"""The CPU: one synchronous device, which any number of ranks share."""

from typing import Any

from rankwise.accelerator._interface.accelerator import Accelerator


class CpuAccelerator(Accelerator):
    name = "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"

    def _load(self) -> Any:
        from rankwise.accelerator._devices.cpu_module import CpuModule

        return CpuModule()  # torch.cpu has no timing, generator or memory figures

    def device_name(self, device_index: int | None = None) -> str:
        return "cpu"

    def is_synchronized_device(self) -> bool:
        return True

    def default_generator(self, device_index: int) -> Any:
        return self._module.default_generator

    def bind_device(self, local_rank: int, local_size: int | None) -> None:
        self._require()

    def _slots(self) -> None:
        """There is no limit."""

    def export_envs(self) -> list[str]:
        return ["GLOO"]
