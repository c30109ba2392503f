"""Facts about a process: where it is in its code, what is ending it, and whether it still lives."""

import contextlib
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path

from rankwise._stacks import current_frames

_MAX_FRAMES = 64
_OUR_WRAPPERS = os.path.join(os.path.dirname(__file__), "comm", "")
_LOCAL_FILE_SYSTEMS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def main_stack() -> tuple[str, ...]:
    frame = current_frames().get(threading.main_thread().ident or 0)
    return _lines(traceback.extract_stack(frame, _MAX_FRAMES)) if frame else ()


def uncaught_exception() -> BaseException | None:
    """The exception that is ending the program, when asked at exit."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def fatal_exception() -> tuple[tuple[str, ...], str]:
    """The stack and text of the exception that is ending the process, if one is."""
    error = uncaught_exception() or sys.exc_info()[1]
    if error is None or isinstance(error, SystemExit):
        return (), ""
    text = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    return _lines(traceback.extract_tb(error.__traceback__, -_MAX_FRAMES)), text[:300]


def reraise_if_from_signal(error: BaseException) -> None:
    """A signal's handler runs wherever the main thread is. What it raises there is the program's."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def _code_of(handler: object) -> object:
    """Of a function, a method, a `functools.partial` or a callable object."""
    function = getattr(handler, "func", handler)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _lines(frames: Iterable[traceback.FrameSummary]) -> tuple[str, ...]:
    frames = [frame for frame in frames if not frame.filename.startswith(_OUR_WRAPPERS)]
    lines = (f"{f.filename}:{f.lineno} in {f.name}" + (f": {f.line[:200]}" if f.line else "") for f in frames)
    return tuple(line.encode(errors="backslashreplace").decode() for line in lines)


def describe() -> dict[str, object]:
    import psutil

    return {"pid": os.getpid(), "began": psutil.Process().create_time(), "space": pid_space()}


def is_alive(pid: int, began: float, space: str) -> bool | None:
    """Whether a described process still runs; None if it is not one that this process could see."""
    import psutil

    if space != pid_space():
        return None
    try:
        return abs(psutil.Process(pid).create_time() - began) < 2 and not has_ended(pid)
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None


def has_ended(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pid_space() -> str:
    """Equal for processes that know each other by id and can share memory: one host, boot and container."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")
    return " ".join(parts)


def is_local(folder: Path) -> bool:
    import psutil

    folder = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(mounts[::-1], key=lambda m: len(m.mountpoint)).fstype in _LOCAL_FILE_SYSTEMS
