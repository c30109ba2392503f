"""The front process's standard output and error, shared by every rank and by the launcher's own notices."""

import collections
import contextlib
import functools
import os
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator

from rankwise.launcher._common.processes import in_background
from rankwise.launcher._common.protocol import write_all
from rankwise.launcher._controller.line_merger import SHOW_AFTER, Screen
from rankwise.launcher._plan.options import LEVELS, Options


class Console:
    """Writing blocks while the reader is slow. `say()` never does, so the job can always be directed."""

    def __init__(self, options: Options, world_size: int, on_reader_gone: Callable[[], None]) -> None:
        self._options, self._on_reader_gone = options, on_reader_gone
        self._width = len(str(world_size - 1))
        # When both streams lead to one place, a rank gets one pipe for both, which keeps their order.
        merged = os.path.samestat(os.fstat(1), os.fstat(2))
        self._screens = {
            fd: Screen(functools.partial(self._emit, fd), os.isatty(fd)) for fd in (1, 2)[merged:]
        }
        self._notices: collections.deque[bytes] = collections.deque()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        sys.stdout.flush()
        in_background(self._keep_time)

    def streams(self) -> list[tuple[int, tuple[int, int] | None]]:
        """Each stream's number, with the rows and columns that are left for a rank if it is a terminal."""
        windows = {fd: os.get_terminal_size(fd) for fd in self._screens if os.isatty(fd)}
        margin = len(self._prefix(0))
        sizes = {fd: (size.lines, max(0, size.columns - margin)) for fd, size in windows.items()}
        return [(fd, sizes.get(fd)) for fd in self._screens]

    def write(self, rank: int, stream: int, data: bytes) -> None:
        with self._lock:
            self._say_notices()
            self._screens[stream].write(rank, data, time.monotonic(), self._prefix(rank), eager=rank == 0)

    def write_aside(self, process: int, data: bytes) -> None:
        """What a starter printed."""
        with self._lock:
            self._screens[2].write(("starter", process), data, time.monotonic())

    def say(self, level: str, text: str) -> None:
        if LEVELS.index(level) >= LEVELS.index(self._options.log_level):
            self._notices.append(f"rankwise run: {text}\n".encode(errors="backslashreplace"))

    def close(self, last_words: str, patience: float = -1) -> None:
        """Write out what is left. With a `patience` in seconds, give up on a reader that has stalled."""
        self._closed.set()
        writer = in_background(self._finish, last_words)
        writer.join(None if patience < 0 else patience)

    def _finish(self, last_words: str) -> None:
        with self._lock:
            self._say_notices()
            for fd, screen in self._screens.items():
                screen.close(end_line=fd == 2 and bool(last_words))
            self._emit(2, last_words.encode(errors="backslashreplace"))

    def _prefix(self, rank: int) -> bytes:
        return f"[rank {rank:>{self._width}}] ".encode() if self._options.prefix_output else b""

    def _keep_time(self) -> None:
        while not self._closed.wait(SHOW_AFTER / 2):
            with self._lock:
                self._say_notices()
                for screen in self._screens.values():
                    screen.tick(time.monotonic())

    def _say_notices(self) -> None:
        while self._notices:
            self._screens[2].write("launcher", self._notices.popleft(), time.monotonic())

    def _emit(self, fd: int, data: bytes) -> None:
        try:
            write_all(fd, data)
        except BrokenPipeError:
            self._on_reader_gone()
        except OSError:
            pass  # a terminal that hung up, or a full disk, is no reason to end the training


@contextlib.contextmanager
def terminal_restored() -> Iterator[None]:
    """A rank that is stopped at a debugger's prompt leaves the terminal without echo."""
    modes = termios.tcgetattr(0) if may_read_input() and os.isatty(0) else None
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            if modes is not None and may_read_input() and termios.tcgetattr(0) != modes:
                termios.tcsetattr(0, termios.TCSADRAIN, modes)


def may_read_input() -> bool:
    """False in a background job, which touching the terminal would suspend."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True
