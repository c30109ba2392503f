"""Tells work from waiting, polling and spinning, by what the system counts and by where the stacks are.

CPU time alone proves nothing: a thread that waits for a hung GPU spins at full speed.
"""

import contextlib
import ctypes
import os
import resource
import sys
import threading
import time
from pathlib import Path

from rankwise._capture.stalls.loops import loop_between
from rankwise._common.stacks import Stack
from rankwise.logging._model.records import Work

_BUSY_SHARE, _HELPERS_SHARE = 0.05, 0.1  # of a core
_THREAD_BYTES = 2**14  # between two samples; more than a loop that prints or reads a flag
_HELPERS_BYTES_PER_SECOND = 2**17
_PAGES_PER_SECOND = 128
_LISTING_NS = 900_000_000


class MainThread:
    """Tells whether the main thread runs Python at all, or is inside one call of C code.

    Python makes a pending call when that thread next runs bytecode. Ours is a function of Python's C API that
    reverses a list of our own, so no code of ours runs on that thread, and no frame is touched.
    """

    def __init__(self) -> None:
        self._pair, self._first_was = [0, 1], -1
        ctypes.pythonapi["Py_IncRef"](ctypes.py_object(self._pair))  # the call may outlive this object

    def has_run(self) -> bool:
        """Since this was last asked."""
        if (first := self._pair[0]) == self._first_was:
            return False
        add, reverse = ctypes.pythonapi["Py_AddPendingCall"], ctypes.pythonapi["PyList_Reverse"]
        self._first_was = -1 if add(reverse, ctypes.py_object(self._pair)) else first
        return True


class ThreadProgress:
    """Compares each sample of one thread with the one before."""

    def __init__(self, thread: threading.Thread, main: MainThread) -> None:
        self._main = main if thread is threading.main_thread() else None
        self._id = os.getpid() if self._main else thread.native_id or 0  # a fork leaves `native_id` as it was
        self._before: tuple[int, int, int, Stack] | None = None
        self.is_busy = self.moves = False
        """Whether it uses a core; and whether it may be at work, though nothing proves that."""

    def sample(self, stack: Stack) -> Work:
        now, folder = time.perf_counter_ns(), Path(f"/proc/self/task/{self._id}")
        try:  # Linux's id for the thread's CPU clock. `pthread_getcpuclockid` crashes on a dead thread.
            used = (
                time.clock_gettime_ns(~self._id << 3 | 6)
                if sys.platform == "linux"
                else time.process_time_ns()
            )
        except OSError:
            return ""
        runs_python, transferred = self._main and self._main.has_run(), _bytes_transferred(folder)
        before, self._before = self._before, (now, used, transferred, stack)
        if before is None:
            return ""
        then, used_then, transferred_then, stack_then = before
        woke, is_in_place = used != used_then, stack == stack_then
        self.moves = self.is_busy = used - used_then > _BUSY_SHARE * (now - then)
        if transferred - transferred_then > _THREAD_BYTES or (
            woke and is_in_place and not runs_python and _is_inside_a_file(folder)
        ):
            return "files"
        if is_in_place and not (runs_python if self._main else woke and not self.is_busy):
            return ""
        if (loop := loop_between(stack_then, stack)) is None:
            return "" if is_in_place else "python"
        self.moves |= loop.assigns
        return "python" if loop.iterates or (self.is_busy and loop.computes) else ""


class Helpers:
    """Native threads and child processes, which may work while Python waits, as a compiler's do."""

    def __init__(self) -> None:
        self.seen_at = self._began = time.perf_counter_ns()
        self._counts, self.move = _counts(), False

    def sample(self) -> Work:
        """Listing processes is slow, so it gets rarer for as long as they do nothing."""
        now, self.move = time.perf_counter_ns(), False
        if now - self.seen_at < max((now - self._began) / 10, _LISTING_NS):
            return ""
        earlier, self._counts, rates = self._counts, _counts(), dict[str, float]()
        for key, count in self._counts.items():
            rates[key[0]] = rates.get(key[0], 0) + (count - earlier.get(key, 0)) * 1e9 / (now - self.seen_at)
        self.seen_at, self.move = now, rates["threads"] > _HELPERS_SHARE
        work: Work = ""
        if rates["children"] > _HELPERS_SHARE:
            work = "children"
        elif rates["bytes"] > _HELPERS_BYTES_PER_SECOND:
            work = "files"
        elif self.move and rates["pages"] > _PAGES_PER_SECOND:  # code that only spins takes no new memory
            work = "native"
        self._began = now if work else self._began
        return work


def _counts() -> dict[tuple[str, int], float]:
    """By kind and process, without this thread. A process includes the children that it has reaped."""
    import psutil

    own, reaped = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    counts = {
        ("threads", 0): time.process_time() - time.thread_time(),
        ("pages", 0): own.ru_minflt - resource.getrusage(getattr(resource, "RUSAGE_THREAD", 0)).ru_minflt,
        ("children", 0): reaped.ru_utime + reaped.ru_stime,
        ("bytes", 0): _bytes_transferred(Path("/proc/self")) - _bytes_transferred(Path("/proc/thread-self")),
    }
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            counts["children", child.pid] = sum(child.cpu_times()[:4])
            counts["bytes", child.pid] = _bytes_transferred(Path(f"/proc/{child.pid}"))
    return counts


def _bytes_transferred(task: Path) -> int:
    try:
        return sum(map(int, (task / "io").read_bytes().split()[1:4:2]))
    except OSError:
        return 0


def _is_inside_a_file(task: Path) -> bool:
    """Whether it is in a system call on a file or pipe. A long `write` or `fsync` wakes for each part."""
    try:
        descriptor = int((task / "syscall").read_bytes().split()[1], 16)
        name = os.readlink(f"/proc/self/fd/{descriptor}")
    except (OSError, IndexError, ValueError):
        return False
    return descriptor > 2 and name.startswith(("/", "pipe:")) and not name.startswith("/dev/")
