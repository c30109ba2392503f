"""What the probes share about the thread that trains."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from rankwise._capture.calls.device.timer import DeviceTimer
from rankwise.logging._recording.step_builder import StepBuilder


@dataclass
class Training:
    thread: threading.Thread = field(default_factory=threading.main_thread)
    """The main thread, or the one that steps the optimizer."""
    timer: DeviceTimer | None = None
    """Of the device that it trains on."""
    has_one_device: bool = True
    """False if the model is spread over several, of which one idles while another computes."""
    worker_line: str | None = None
    """While a batch is awaited from worker processes, which are not sampled: their dataset's function."""
    on_step: list[Callable[[int], bool | None]] = field(default_factory=list)
    """Called on the training thread as a step ends, with the number of the next.

    One that has held the thread up returns True, and that time is then left out of the ledger.
    """
    builder: StepBuilder = field(default_factory=StepBuilder)
