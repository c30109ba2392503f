"""A simulated device: to torch it is as foreign as a GPU, while the CPU's kernels do its arithmetic."""

from __future__ import annotations

from typing import Any

from rankwise.accelerator import Accelerator, AcceleratorError
from rankwise.accelerator._common.backends import GLOO


class SimAccelerator(Accelerator):
    name = "sim"
    _remedy = (
        "Use torch 2.13 or later, and call get_accelerator().device_name() before the first backward pass"
    )
    _compile_backend = "aot_eager"  # inductor has no code generator for it
    _tells_idle = False  # its kernels run on the host
    _limits = GLOO

    def communication_backend_name(self) -> str:
        return "sim"

    def _load(self) -> Any:
        import torch

        if hasattr(torch, "sim"):
            return torch.sim
        from rankwise.testing._sim.install import install, obstacle

        if reason := obstacle():
            raise AcceleratorError(reason)
        return install()

    def device_name(self, device_index: int | None = None) -> str:
        self._loaded  # noqa: B018 (torch must know the name by the time that it is used)
        return super().device_name(device_index)

    def _slots(self) -> None:
        """Every process has a device of its own."""

    def export_envs(self) -> list[str]:
        return ["GLOO"]
