"""Intel GPUs, through torch's own `torch.xpu`."""

from __future__ import annotations

import importlib
from functools import cached_property
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from rankwise.accelerator._common.backends import ONECCL
from rankwise.accelerator._common.errors import AcceleratorError, summarize
from rankwise.accelerator._common.installation import built_for
from rankwise.accelerator._common.readings import Figures, available, percent
from rankwise.accelerator._interface.accelerator import Accelerator


def _import_if_built_for_this_torch(distribution: str, module: str) -> str:
    """Import one of Intel's extensions, or say why not. A mismatched one crashes as it is imported."""
    import torch

    try:
        version = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return f"{distribution} is not installed"
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        return f"{distribution} {version} is not imported, since it does not match torch {torch.__version__}"
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        return f"importing {distribution} {version} failed with {summarize(error)}"
    return ""


class XpuAccelerator(Accelerator):
    name = "xpu"
    _remedy = (
        "Install Intel's GPU driver and an XPU build of torch "
        "(pip install torch --index-url https://download.pytorch.org/whl/xpu)"
    )
    _limits = ONECCL

    @cached_property
    def _why_no_ipex(self) -> str:
        return _import_if_built_for_this_torch("intel-extension-for-pytorch", "intel_extension_for_pytorch")

    @cached_property
    def _why_no_ccl(self) -> str:
        self._why_no_ipex  # noqa: B018 (the bindings need it loaded first)
        return _import_if_built_for_this_torch("oneccl-bind-pt", "oneccl_bindings_for_pytorch")

    def _prepare(self) -> None:
        self._why_no_ipex  # noqa: B018 (torch.xpu works without it)

    def _notes(self) -> list[str]:
        return [self._why_no_ipex or "intel-extension-for-pytorch is in use"] if self.is_available() else []

    def _is_installed(self) -> bool:
        return built_for("xpu")

    def _why_no_devices(self) -> str:
        import torch

        if built_for("xpu"):
            return super()._why_no_devices()
        return f"torch {torch.__version__} was built without XPU support"

    def communication_backend_name(self) -> str:
        import torch.distributed

        has_xccl = torch.distributed.is_xccl_available()
        return "xccl" if has_xccl or not self.is_available() or self._why_no_ccl else "ccl"

    def process_group_options(self) -> dict[str, Any]:
        import torch.distributed

        if torch.distributed.is_xccl_available():
            return {"device_id": torch.device(self.current_device_name())}
        if self._why_no_ccl:
            raise AcceleratorError(
                f"No backend can move xpu tensors between ranks: torch {torch.__version__} was built without "
                f"xccl, and {self._why_no_ccl}. {self._remedy}."
            )
        return {}

    def _allow_background_queries(self, device_index: int | None) -> bool:
        return True  # SYCL records a graph queue by queue, and all devices share one context

    def _sensors(self, device_index: int | None) -> Figures:
        """Newer releases of torch read these through pyzes. Some need root, and utilization takes 100 ms."""
        module = self._module
        if not module.is_initialized():
            return {}
        return available(
            utilization=lambda: percent(module.utilization(device_index)),
            clock_mhz=lambda: max(float(module.clock_rate(device_index)), 0) or None,
            temperature_c=lambda: float(module.temperature(device_index)),
        )

    def visible_devices_envs(self) -> list[str]:
        return ["ZE_AFFINITY_MASK"]

    def export_envs(self) -> list[str]:
        return ["CCL", "FI_", "ZE_FLAT_DEVICE_HIERARCHY"]

    def is_fp16_supported(self) -> bool:
        return bool(self._module.get_device_properties(self.current_device()).has_fp16)

    def is_fp64_supported(self) -> bool:
        return bool(self._module.get_device_properties(self.current_device()).has_fp64)

    def is_triton_supported(self) -> bool:
        return self.is_available() and find_spec("triton") is not None
