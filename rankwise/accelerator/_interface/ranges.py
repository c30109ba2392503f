"""Push and pop for `torch.profiler`'s ranges, which torch offers only as a context."""

import threading

from torch.profiler import record_function

from rankwise.accelerator._torch import is_profiling


class Ranges(threading.local):
    def __init__(self) -> None:
        self._open: list[record_function | None] = []

    def push(self, name: str) -> None:
        """A range takes microseconds to open, even when nothing records it."""
        self._open.append(record_function(name).__enter__() if is_profiling() else None)

    def pop(self) -> None:
        if self._open and (last := self._open.pop()) is not None:
            last.__exit__(None, None, None)
