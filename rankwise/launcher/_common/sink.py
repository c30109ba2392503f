"""A file that takes the ranks' output. A full disk neither ends the job nor loses output in silence."""

import contextlib
import os
from collections.abc import Callable

from rankwise._common import words
from rankwise.launcher._common.protocol import write_some

_MAX_BACKLOG = 16 << 20


class Sink:
    """Keeps the latest output that could not be written, and tries again with each write."""

    def __init__(self, fd: int, name: str, warn: Callable[[str], None]) -> None:
        self._fd, self._name, self._warn = fd, name, warn
        self._backlog = bytearray()
        self._dropped = 0
        self._cause = ""

    def write(self, data: bytes = b"") -> None:
        """Raises BrokenPipeError if the reader has gone, and nothing else."""
        self._backlog += data
        try:
            while self._backlog:
                del self._backlog[: write_some(self._fd, self._backlog[: 1 << 18])]
        except BrokenPipeError:
            self._backlog.clear()
            raise
        except OSError as error:
            if not self._cause:
                self._warn(
                    f"Cannot write {self._name}: {error.strerror}. The job goes on, and its latest "
                    f"{words.size(_MAX_BACKLOG)} of output are kept until they can be written."
                )
            self._cause = str(error.strerror)
            excess = max(0, len(self._backlog) - _MAX_BACKLOG)
            self._dropped += excess
            del self._backlog[:excess]

    def finish(self) -> str:
        """What is missing from the file, and where it is instead. Empty if everything was written."""
        with contextlib.suppress(BrokenPipeError):
            self.write()
        if not self._backlog and not self._dropped:
            return ""
        missing = self._dropped + len(self._backlog)
        report = f"{words.size(missing)} could not be written to {self._name}: {self._cause}."
        if self._backlog and (path := _rescue(self._backlog)):
            which = f"The last {words.size(len(self._backlog))} of that" if self._dropped else "That output"
            report += f" {which} is in {path}."
        return report


def _rescue(data: bytearray) -> str:
    """The path of a new private file that holds `data`, or nothing if no temporary folder has room."""
    import tempfile  # imported late, since a clean job never needs it

    path = ""
    try:
        fd, path = tempfile.mkstemp(prefix="rankwise-output-", suffix=".log")
        with open(fd, "wb") as file:
            file.write(data)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        return ""
    return path
