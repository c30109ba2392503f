"""Push and pop for `torch.profiler`'s ranges, which torch offers only as a context."""

import threading

from torch.profiler import record_function


class _Ranges(threading.local):
    def __init__(self) -> None:
        self._open: list[record_function] = []

    def push(self, name: str) -> None:
        self._open.append(record_function(name).__enter__())

    def pop(self) -> None:
        if self._open:
            self._open.pop().__exit__(None, None, None)


RANGES = _Ranges()
