"""NVIDIA GPUs, and AMD's, which torch's ROCm build presents under the same name."""

from __future__ import annotations

import ctypes
import importlib
import os
from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rankwise.accelerator._common.backends import NCCL
from rankwise.accelerator._common.installation import built_for
from rankwise.accelerator._common.readings import Figures, available
from rankwise.accelerator._common.visible import entries
from rankwise.accelerator._devices import amdsmi, nvml
from rankwise.accelerator._devices.hpu_bridge import poses_as_cuda
from rankwise.accelerator._interface.accelerator import Accelerator

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED, and HIP's value too


def _mig_instances() -> list[str]:
    listed = entries(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    return listed if listed and all(entry.startswith("MIG-") for entry in listed) else []


class CudaAccelerator(Accelerator):
    name = "cuda"
    _remedy = "Install a CUDA or ROCm build of torch (https://pytorch.org/get-started) and the GPU's driver"
    _limits = NCCL

    def communication_backend_name(self) -> str:
        return "nccl"  # RCCL goes by this name too

    def _count(self, module: Any) -> int:
        """`is_available()` would start the driver, after which no forked child can use a GPU."""
        if (instances := _mig_instances()) and built_for("cuda") and not module.is_initialized():
            return len(instances)  # NVML cannot count these, so torch would start the driver to do it
        return int(module.device_count())

    def _why_passed_over(self) -> str:
        return "Gaudi's GPU migration toolkit maps torch.cuda to hpu" if poses_as_cuda() else ""

    def _deserves_notice(self) -> bool:
        return False

    def _is_installed(self) -> bool:
        return built_for("cuda") or built_for("hip") or Path("/dev/nvidiactl").exists()

    def _why_no_devices(self) -> str:
        import torch

        if built_for("cuda") or built_for("hip"):
            return super()._why_no_devices()
        return f"torch {torch.__version__} was built without CUDA or ROCm"

    def visible_devices_envs(self) -> list[str]:
        # HIP's list overrides CUDA's. Both index into ROCR_VISIBLE_DEVICES, so that one is left alone.
        return [*(["HIP_VISIBLE_DEVICES"] if built_for("hip") else []), "CUDA_VISIBLE_DEVICES"]

    def _visible_lists(self) -> dict[str, str]:
        outer = os.environ.get("ROCR_VISIBLE_DEVICES") if built_for("hip") else None
        return super()._visible_lists() | ({} if outer is None else {"ROCR_VISIBLE_DEVICES": outer})

    def export_envs(self) -> list[str]:
        return ["NCCL", "TORCH_NCCL", *(["RCCL"] if built_for("hip") else [])]

    def bind_device(self, local_rank: int, local_size: int | None) -> None:
        instances = _mig_instances()
        if len(instances) > 1 and not self._module.is_initialized():
            # The driver shows a process only the first instance of a GPU, so each rank lists its own alone.
            self._check_enough(len(instances), local_rank, local_size)
            os.environ["CUDA_VISIBLE_DEVICES"] = instances[local_rank]
        super().bind_device(local_rank, local_size)

    def process_group_options(self) -> dict[str, Any]:
        import torch

        return {"device_id": torch.device(self.current_device_name())}  # otherwise barrier() has to guess

    def is_fp16_supported(self) -> bool:
        self._require()
        return True

    is_fp64_supported = is_fp16_supported

    def is_triton_supported(self) -> bool:
        if not self.is_available() or find_spec("triton") is None:
            return False
        return built_for("hip") or self._module.get_device_capability()[0] >= 7

    @cached_property
    def _nvtx(self) -> Any:
        """NVIDIA's own package, if it is installed. torch's bindings have no domains."""
        return importlib.import_module("nvtx") if find_spec("nvtx") else None

    def range_push(self, msg: str, domain: str | None = None, category: str | int | None = None) -> None:
        if domain is not None and self._nvtx:
            self._nvtx.push_range(message=msg, domain=domain, category=category)
        else:
            self._module.nvtx.range_push(msg)
        super().range_push(msg)

    def range_pop(self, domain: str | None = None) -> None:
        super().range_pop()
        if domain is not None and self._nvtx:
            self._nvtx.pop_range(domain=domain)
        else:
            self._module.nvtx.range_pop()

    def _sensors(self, device_index: int | None) -> Figures:
        from rankwise.accelerator._torch import nvml_identity

        is_open = self._module.is_initialized()
        if built_for("hip"):
            own = self._module.get_device_properties(device_index) if is_open else None
            address = own and f"{own.pci_domain_id:04x}:{own.pci_bus_id:02x}:{own.pci_device_id:02x}.0"
            return amd.sensors() if address and (amd := amdsmi.gpu(address)) else {}
        instances = _mig_instances()
        gpu = nvml.gpu(instances[device_index or 0] if instances else nvml_identity(device_index))
        found = gpu.sensors(is_open) if gpu else {}
        return found | available(
            float32_flops=lambda: (is_open and self._float32_flops(device_index, found)) or None
        )

    def _float32_flops(self, device_index: int | None, sensors: Figures) -> float | None:
        """From Ampere on, tensor cores would take float32 products if TF32 were allowed."""
        from rankwise.accelerator._torch import allows_tf32

        gpu = self._module.get_device_properties(device_index)
        if gpu.major < 8 or allows_tf32():
            return None
        lanes = 64 if (gpu.major, gpu.minor) == (8, 0) else 128
        return float(2 * lanes * gpu.multi_processor_count * sensors["max_clock_mhz"] * 1e6)

    def _counters(self, device_index: int | None) -> Figures:
        from rankwise.accelerator._torch import pinned_requests

        counters = super()._counters(device_index)
        return counters and counters | available(syncs=pinned_requests)

    def _stream_finder(self, device_index: int | None) -> Callable[[], Any]:
        from rankwise.accelerator._torch import cuda_stream_finder

        return cuda_stream_finder(self.current_device() if device_index is None else device_index)

    def _timing_event(self, device_index: int | None) -> Any:
        import torch

        return torch.Event(self.device_name(device_index), enable_timing=True)  # faster: it is all C++

    def _capture_probe(self) -> Callable[[], bool]:
        probe: Callable[[], bool] = self._module.is_current_stream_capturing
        return probe

    def _allow_background_queries(self, device_index: int | None) -> bool:
        """By default, querying an event on any thread ruins a capture that another thread has under way."""
        import torch

        if device_index is not None:
            self.set_device(device_index)  # otherwise the first query makes a context on device 0
        try:
            if built_for("hip"):
                bundled = Path(torch.__file__).parent / "lib" / "libamdhip64.so"
                runtime = ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name)
                exchange = runtime.hipThreadExchangeStreamCaptureMode
            else:
                exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
        except (OSError, AttributeError):
            return False
        return bool(exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))) == 0)

    def _queries_ruin_captures(self) -> bool:
        return built_for("hip")  # until February 2026, HIP's queries ignored the thread's capture mode
