"""Apple's GPU, for one process. `torch.mps` has one queue, one device, and its own names for memory."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rankwise.accelerator._common.errors import AcceleratorError
from rankwise.accelerator._common.variable import request
from rankwise.accelerator._interface.accelerator import Accelerator

if TYPE_CHECKING:
    import torch

    from rankwise.accelerator._common.cpu_module import HostStreams

_JOB_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_ONE_PROCESS = "no backend moves mps tensors between ranks"


class MpsAccelerator(Accelerator):
    name = "mps"
    _remedy = "Use a Mac with Apple silicon and the macOS build of torch"
    _for_one_process = True
    _peak_allocated = _peak_reserved = 0  # torch.mps keeps no peaks, so these are of our own readings

    def communication_backend_name(self) -> str:
        return "gloo"

    def communication_device_name(self) -> str:
        return "cpu"

    def _why_passed_over(self) -> str:
        for name in _JOB_SIZES:
            size = os.environ.get(name, "").strip()
            if size.isdecimal():
                return f"this job has {size} ranks ({name}), and {_ONE_PROCESS}" if int(size) > 1 else ""
        return ""

    def _slots(self) -> int | None:
        return super()._slots() if self._requested_by else None  # several ranks will pick cpu

    def bind_device(self, local_rank: int, local_size: int | None) -> None:
        self._require()
        if local_rank or (local_size or 1) > 1 or self._why_passed_over():
            raise AcceleratorError(f"mps is for one process: {_ONE_PROCESS}. Set {request()[0]}=cpu.")

    def _arguments(self, device_index: int | None) -> tuple[int, ...]:
        self.set_device(device_index or 0)
        return ()

    def use_host_timers(self) -> bool:
        return True  # its collectives run on the host, and reading one of its events waits for the GPU

    def resolves_data_dependency(self) -> bool:
        return True

    def default_generator(self, device_index: int) -> torch.Generator:
        from rankwise.accelerator._torch import mps_generator

        self._arguments(device_index)
        return mps_generator()

    def initial_seed(self) -> int:
        return self.default_generator(0).initial_seed()

    @cached_property
    def _streams(self) -> HostStreams:
        from rankwise.accelerator._common.cpu_module import HostStreams

        self._require()
        return HostStreams()

    @property
    def Stream(self) -> Any:
        return self._streams.Stream

    @cached_property
    def Event(self) -> Any:
        class Event(self._module.Event):  # type: ignore[name-defined,misc]
            """Takes the stream that other vendors' events take. There is only one."""

            def record(self, stream: object = None) -> None:
                super().record()

            def wait(self, stream: object = None) -> None:
                super().wait()

        return Event

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        return self._streams.stream(stream)

    def current_stream(self, device_index: int | None = None) -> Any:
        return self._streams.current_stream()

    def default_stream(self, device_index: int | None = None) -> Any:
        return self._streams.default_stream()

    def memory_allocated(self, device_index: int | None = None) -> int:
        used = int(self._call("current_allocated_memory", device_index))
        self._peak_allocated = max(self._peak_allocated, used)
        return used

    def memory_reserved(self, device_index: int | None = None) -> int:
        used = int(self._call("driver_allocated_memory", device_index))
        self._peak_reserved = max(self._peak_reserved, used)
        return used

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return max(self.memory_allocated(device_index), self._peak_allocated)

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        return max(self.memory_reserved(device_index), self._peak_reserved)

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        self._arguments(device_index)
        self._peak_allocated = self._peak_reserved = 0

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self._call("recommended_max_memory", device_index))

    def _reads_host_memory(self) -> bool:
        return True
