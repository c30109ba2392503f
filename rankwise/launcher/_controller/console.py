"""The controller's standard output and error, shared by all ranks and the launcher's own notices."""

import collections
import contextlib
import functools
import os
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator

from rankwise.launcher._common.processes import start_thread
from rankwise.launcher._common.protocol import write_all
from rankwise.launcher._common.sink import Sink
from rankwise.launcher._controller.line_merger import SHOW_AFTER, LineMerger
from rankwise.launcher._plan.options import Options

_NAMES = {1: "standard output", 2: "standard error"}


class Console:
    """Writes block while the reader is slow. `notify()` never blocks, so the controller stays responsive."""

    def __init__(self, options: Options, world_size: int, on_reader_gone: Callable[[], None]) -> None:
        self._options, self._on_reader_gone = options, on_reader_gone
        self._width = len(str(world_size - 1))
        # When both streams lead to one place, a rank gets one pipe for both, which keeps their order.
        fds = (2,) if os.path.samestat(os.fstat(1), os.fstat(2)) else (1, 2)
        self._mergers = {fd: LineMerger(functools.partial(self._emit, fd), os.isatty(fd)) for fd in fds}
        warn = functools.partial(self.notify, "critical")
        self._sinks = {fd: Sink(fd, _NAMES[fd], warn) for fd in fds if not os.isatty(fd)}
        self.lost_output = False
        self._notices: collections.deque[bytes] = collections.deque()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        sys.stdout.flush()
        start_thread(self._tick)

    def streams(self) -> list[tuple[int, tuple[int, int] | None]]:
        """Each stream's descriptor and, for a terminal, the rows and columns left beside the prefix."""
        windows = {fd: os.get_terminal_size(fd) for fd in self._mergers if os.isatty(fd)}
        margin = len(self._prefix(0))
        sizes = {fd: (size.lines, max(0, size.columns - margin)) for fd, size in windows.items()}
        return [(fd, sizes.get(fd)) for fd in self._mergers]

    def write(self, rank: int, stream: int, data: bytes) -> None:
        with self._lock:
            self._write_notices()
            self._mergers[stream].write(rank, data, time.monotonic(), self._prefix(rank), eager=rank == 0)

    def write_from_tool(self, pid: int, data: bytes) -> None:
        with self._lock:
            self._mergers[2].write(("tool", pid), data, time.monotonic())

    def notify(self, level: str, text: str) -> None:
        if self._options.logs(level):
            self._notices.append(f"rankwise run: {text}\n".encode(errors="backslashreplace"))

    def close(self, report: str, timeout: float | None) -> None:
        """Write what is left, then `report`. With a `timeout`, give up on a reader that has stalled."""
        self._closed.set()
        start_thread(self._finish, report).join(timeout)

    def _finish(self, report: str) -> None:
        with self._lock:
            for fd, merger in self._mergers.items():
                self._write_notices()
                loss = self._loss(1) if fd == 2 else ""
                merger.close(end_line=fd == 2 and bool(report or loss))
            self._emit(2, (loss + report).encode(errors="backslashreplace"))
            self._emit(2, self._loss(2).encode(errors="backslashreplace"))

    def _loss(self, fd: int) -> str:
        if fd not in self._sinks or not (loss := self._sinks[fd].finish()):
            return ""
        self.lost_output = True
        return f"rankwise run: {loss}\n"

    def _prefix(self, rank: int) -> bytes:
        return f"[rank {rank:>{self._width}}] ".encode() if self._options.prefix_output else b""

    def _tick(self) -> None:
        while not self._closed.wait(SHOW_AFTER / 2):
            with self._lock:
                self._write_notices()
                for fd, merger in self._mergers.items():
                    merger.tick(time.monotonic())
                    self._emit(fd, b"")  # a disk that was full may have room again

    def _write_notices(self) -> None:
        while self._notices:
            self._mergers[2].write("launcher", self._notices.popleft(), time.monotonic())

    def _emit(self, fd: int, data: bytes) -> None:
        try:
            self._sinks[fd].write(data) if fd in self._sinks else write_all(fd, data)
        except BrokenPipeError:
            self._on_reader_gone()
        except OSError:
            pass  # a terminal that hung up is no reason to end the training


def say(text: str) -> None:
    """A notice outside the life of a console. A full disk must not keep the job from starting."""
    with contextlib.suppress(OSError):
        write_all(2, f"rankwise run: {text}\n".encode(errors="backslashreplace"))


@contextlib.contextmanager
def terminal_restored() -> Iterator[None]:
    """Restore the terminal's modes, since a rank stopped at a debugger's prompt leaves echo turned off."""
    modes = termios.tcgetattr(0) if may_read_input() and os.isatty(0) else None
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            if modes is not None and may_read_input() and termios.tcgetattr(0) != modes:
                termios.tcsetattr(0, termios.TCSADRAIN, modes)


def may_read_input() -> bool:
    """False in a shell's background job, which would be suspended if it used the terminal."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True
