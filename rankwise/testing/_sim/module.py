"""`torch.sim`: streams, events that finish late, memory figures, and a count of the host's waits."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from rankwise.accelerator._common.cpu_module import CpuModule
from rankwise.testing._sim.memory import USAGE, check_index


class Timeline:
    """The device runs `lag` seconds behind the host, until the host waits for it."""

    def __init__(self) -> None:
        self.lag = 0.05
        self.synchronizations = 0
        """How often the host has waited: `synchronize()` of any kind, `item()`, or a copy to the host."""
        self._caught_up = 0.0

    def catch_up(self, moment: float | None = None) -> None:
        self.synchronizations += 1
        self._caught_up = max(self._caught_up, time.perf_counter() if moment is None else moment)

    def has_reached(self, moment: float) -> bool:
        return moment <= max(self._caught_up, time.perf_counter() - self.lag)


TIMELINE = Timeline()


class Event:
    """Refuses what `torch.cuda.Event` refuses."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.enable_timing = enable_timing
        self._moment: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._moment = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        """Kernels run in the order of their calls, so every stream has waited already."""

    def query(self) -> bool:
        return self._moment is None or TIMELINE.has_reached(self._moment)

    def synchronize(self) -> None:
        TIMELINE.catch_up(self._moment or 0.0)

    def elapsed_time(self, end_event: Event) -> float:
        if not (self.enable_timing and end_event.enable_timing):
            raise RuntimeError("Both events must be made with enable_timing=True to be timed.")
        if self._moment is None or end_event._moment is None:
            raise RuntimeError("Both events must be recorded before they are timed.")
        if not (self.query() and end_event.query()):
            raise RuntimeError("Both events must have finished before they are timed: query() them first.")
        return (end_event._moment - self._moment) * 1e3


class Stream(torch.Stream):
    _ids = itertools.count()

    def __new__(cls, device: object = None, priority: int = 0) -> Stream:
        kind = int(torch._C._autograd.DeviceType.PrivateUse1.value)
        return super().__new__(cls, stream_id=next(cls._ids), device_index=0, device_type=kind)

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.priority = priority

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        """Kernels run in the order of their calls."""

    def wait_stream(self, stream: Any) -> None:
        """Kernels run in the order of their calls."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        TIMELINE.catch_up()


class DeviceModule(CpuModule):
    """It shares the host's generator, so that a seeded run gives the numbers that the CPU gives."""

    __name__ = "torch.sim"
    Event: Any = Event
    Stream: Any = Stream
    timeline = TIMELINE
    default_generators = (torch.default_generator,)

    def __init__(self) -> None:
        self._default_stream = Stream()
        self._thread = threading.local()

    def is_initialized(self) -> bool:
        return True

    def _is_in_bad_fork(self) -> bool:
        return False

    def current_device(self) -> int:
        return 0

    def set_device(self, device: Any) -> None:
        check_index(device)

    def device(self, device: Any) -> contextlib.nullcontext[None]:
        check_index(device)
        return contextlib.nullcontext()

    def synchronize(self, device: Any = None) -> None:
        check_index(device)
        TIMELINE.catch_up()

    def default_stream(self, device: Any = None) -> Any:
        return self._default_stream

    def current_stream(self, device: Any = None) -> Any:
        return getattr(self._thread, "stream", self._default_stream)

    def set_stream(self, stream: Any) -> None:
        self._thread.stream = stream or self.current_stream()

    @contextlib.contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        before = self.current_stream()
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(before)

    manual_seed_all = CpuModule.manual_seed

    def set_rng_state(self, new_state: torch.Tensor, device: Any = None) -> None:
        torch.set_rng_state(new_state.cpu())

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def memory_allocated(self, device: Any = None) -> int:
        return USAGE.now

    def max_memory_allocated(self, device: Any = None) -> int:
        return USAGE.peak

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        USAGE.peak = USAGE.now
