"""The CPU's counterpart of `torch.cuda`: streams, events, a generator and memory figures."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from rankwise.accelerator._common.errors import AcceleratorError
from rankwise.accelerator._common.host_memory import ResidentMemory, free_and_total, total_bytes

if TYPE_CHECKING:
    import torch


def _do_nothing(*arguments: Any, **options: Any) -> None:
    """The host does its work at once, so there is never anything to wait for."""


class Event:
    """A reading of the host's clock. Work on the host has ended by the time that it is recorded."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._nanoseconds: int | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._nanoseconds = time.perf_counter_ns()

    def query(self) -> bool:
        return True

    wait = synchronize = _do_nothing

    def elapsed_time(self, end_event: Event) -> float:
        """Milliseconds from this event to that one."""
        if self._nanoseconds is None or end_event._nanoseconds is None:
            raise AcceleratorError("Call record() on both events before elapsed_time().")
        return (end_event._nanoseconds - self._nanoseconds) / 1e6


class Stream:
    """A queue that is always empty, since the host does its work at once."""

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.priority = priority

    def __enter__(self) -> Stream:
        _ENTERED.streams.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _ENTERED.streams.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    wait_event = wait_stream = synchronize = _do_nothing


_DEFAULT_STREAM = Stream()


class _Entered(threading.local):
    def __init__(self) -> None:
        self.streams = [_DEFAULT_STREAM]


_ENTERED = _Entered()


class HostStreams:
    """The stream functions of a device module, for a device that has one queue."""

    Stream = Stream

    @contextlib.contextmanager
    def stream(self, stream: object) -> Iterator[None]:
        with stream if isinstance(stream, Stream) else contextlib.nullcontext():
            yield

    def current_stream(self, device: object = None) -> object:
        return _ENTERED.streams[-1]

    def default_stream(self, device: object = None) -> object:
        return _DEFAULT_STREAM


class CpuModule(HostStreams):
    """The host is one device that all its ranks share, so every index means the same."""

    Event = Event

    def __init__(self) -> None:
        self._resident = ResidentMemory()

    def is_available(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1

    set_device = synchronize = _do_nothing

    @property
    def default_generator(self) -> torch.Generator:
        import torch  # only here, so that a launcher can ask about the CPU without it

        return torch.default_generator

    @property
    def default_generators(self) -> tuple[torch.Generator]:
        return (self.default_generator,)

    def manual_seed(self, seed: int) -> None:
        self.default_generator.manual_seed(int(seed))

    def initial_seed(self) -> int:
        return self.default_generator.initial_seed()

    def get_rng_state(self, device: object = None) -> torch.Tensor:
        return self.default_generator.get_state()

    def set_rng_state(self, new_state: torch.Tensor, device: object = None) -> None:
        self.default_generator.set_state(new_state)

    def memory_allocated(self, device: object = None) -> int:
        return self._resident.now()

    def max_memory_allocated(self, device: object = None) -> int:
        return self._resident.peak()

    def reset_peak_memory_stats(self, device: object = None) -> None:
        self._resident.reset_peak()

    def get_device_properties(self, device: object = None) -> SimpleNamespace:
        return SimpleNamespace(total_memory=total_bytes())

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        return free_and_total()
