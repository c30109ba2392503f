"""Shares Python's one descriptor for notices of signals between the logger and the backends' watchdog.

Python writes there the number of each signal for which the program has a handler, even while the main thread
is in C code. An event loop that has set a descriptor of its own keeps it.
"""

import contextlib
import os
import signal
from dataclasses import dataclass


@dataclass
class _Notices:
    _log: int = -1
    _listener: int = -1

    def log_to(self, descriptor: int) -> None:
        self._log = descriptor
        if self._listener < 0:
            self._replace(-1, descriptor)

    def listen_on(self, descriptor: int) -> None:
        """The listener must give what it reads to `pass_on`. With -1 it stops listening."""
        old = self._listener if self._listener >= 0 else self._log
        if self._replace(old, descriptor if descriptor >= 0 else self._log) or descriptor < 0:
            self._listener = descriptor

    def pass_on(self, numbers: bytes) -> None:
        with contextlib.suppress(OSError):  # nothing is logged
            os.write(self._log, numbers)

    @staticmethod
    def _replace(old: int, new: int) -> bool:
        with contextlib.suppress(ValueError, OSError):  # off the main thread
            if (found := signal.set_wakeup_fd(new, warn_on_full_buffer=False)) in (old, -1):
                return True
            signal.set_wakeup_fd(found)
        return False


notices = _Notices()
