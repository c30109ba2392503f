"""Facts about a process: where it is in its code, what is ending it, and whether it still lives."""

import contextlib
import gc
import os
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

from rankwise._common import masking
from rankwise._common.stacks import Position, is_ours, is_users, place

_MAX_FRAMES = 32
_LOCAL_FILE_SYSTEMS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def script() -> str:
    """What Python was asked to run, without its arguments, which may hold secrets."""
    name = "".join(sys.argv[:1])
    name = f"python {name}".strip() if name in ("", "-", "-c") else name.removesuffix("/__main__.py")
    return os.path.basename(name).encode(errors="backslashreplace").decode()


def restart_count() -> int:
    """How often a launcher or a scheduler has started this job again."""
    texts = (os.environ.get(name, "") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return sum(int(text[:9]) for text in texts if text.isdecimal())


def kernel_text(path: str | Path) -> str:
    """A small file under /proc or /sys; empty if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(2**16).decode(errors="replace")
    except OSError:
        return ""


def oom_kills(counter: str) -> int | None:
    """How many processes the kernel has killed for lack of memory, by that file of its own."""
    found = re.search(r"^oom_kill (\d+)$", kernel_text(counter), re.MULTILINE)
    return int(found[1]) if found else None


def age_ns() -> int:
    """How long ago this process began; 0 where the system does not tell. psutil's is up to a second off."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return 0
    age = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return age if 0 < age < time.perf_counter_ns() else 0


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def uncaught_exception() -> BaseException | None:
    """The exception that is ending the program, when asked at exit."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def fatal_exception(error: BaseException | None = None) -> tuple[tuple[str, ...], str]:
    """The stack and text of `error`, or of the exception that is ending the process, if one is."""
    error = error or uncaught_exception() or sys.exc_info()[1]
    while isinstance(error, SystemExit):  # a handler that exits with a failure, as `mp.spawn` has
        error = error.__context__ if error.code else None
    if error is None:
        return (), ""
    entries = list(traceback.walk_tb(error.__traceback__))
    # A SyntaxError's source comes before this line, indented, and any exception's notes come after it.
    text = next(part for part in traceback.format_exception_only(error) if not part.startswith(" "))
    files = filter(is_users, (frame.f_code.co_filename for frame, _ in entries))
    lines = lines_of((frame.f_code, line or 0) for frame, line in entries)
    return lines, masking.error_text(text.strip().partition("\n")[0], files)


def reraise_if_from_signal(error: BaseException) -> None:
    """A signal's handler runs wherever the main thread is. What it raises there is the program's."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def _code_of(handler: object) -> object:
    """Of a function, a method, a `functools.partial` or a callable object."""
    function = getattr(handler, "func", handler)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def lines_of(stack: Iterable[Position | tuple[CodeType, int]]) -> tuple[str, ...]:
    """The innermost frames, and the innermost of the user's, however deep in a library the stack ends."""
    codes = [(entry[0], entry[1]) for entry in stack if not is_ours(entry[0].co_filename)]
    outer = [entry for entry in codes[:-_MAX_FRAMES] if is_users(entry[0].co_filename)]
    lines = []
    for code, line in outer[-_MAX_FRAMES:] + codes[-_MAX_FRAMES:]:
        source = masking.source_line(code.co_filename, line)[:200] if is_users(code.co_filename) else ""
        lines.append(place(code.co_filename, line, code.co_name) + (source and f": {source}"))
    return tuple(lines)


def wait_until_asleep(thread_name: str, seconds: float) -> None:
    """Leave the GIL free until the native threads with this name have nothing to do. Linux only.

    A thread also sleeps while it waits for a lock, so all of them must be seen asleep several times in a row.
    """

    def state(thread: Path) -> bytes:
        try:
            return (thread / "stat").read_bytes().partition(f"({thread_name}) ".encode())[2][:1]
        except OSError:
            return b""

    deadline, times_asleep = time.monotonic() + seconds, 0
    threads = [thread for thread in Path("/proc/self/task").glob("*") if state(thread)]
    while threads and times_asleep < 3 and time.monotonic() < deadline:
        time.sleep(0.001)
        times_asleep = times_asleep + 1 if all(state(thread) in (b"S", b"") for thread in threads) else 0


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


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For code that makes a great many objects and no garbage, which the collector would only slow down."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
