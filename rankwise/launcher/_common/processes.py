"""Process control, so that no process outlives its job. Processes are found by ancestry, never by name."""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # schedulers' warnings, which do not end the job
KILL_TIMEOUT = 10.0  # how long to wait after SIGKILL, which a process stuck in a driver can survive

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}
_MPOL_DEFAULT, _MPOL_BIND = 0, 2
_LIBC = ctypes.CDLL(None)


def start_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True, name="rankwise-launcher")
    thread.start()
    return thread


def raise_open_file_limit(count: int) -> None:
    """Make room for `count` more descriptors. If the hard limit forbids it, a later `open` reports that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 64:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + 64, hard))


def become_subreaper() -> None:
    """Make orphaned descendants children of this process, so that they can still be found and ended."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def set_parent_death_signal(parent: int, number: int) -> None:
    """Have the kernel send this process a signal when `parent` dies."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def bind_memory(node: int | None) -> bool:
    """Bind this process's memory to one NUMA node, or unbind it with None. False if that is not allowed."""
    if sys.platform != "linux" or (call := _SET_MEMPOLICY.get(os.uname().machine)) is None:
        return False
    mask = (ctypes.c_ulong * 17)()
    if node is not None:
        mask[node // 64] = 1 << node % 64
    mode = _MPOL_DEFAULT if node is None else _MPOL_BIND
    return bool(_LIBC.syscall(ctypes.c_long(call), ctypes.c_long(mode), mask, ctypes.c_ulong(1025)) == 0)


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def signal_descendants(number: int) -> None:
    import psutil  # imported late, since a job that ends cleanly never needs it

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def terminate_descendants(grace: float) -> None:
    """Send SIGTERM to every descendant, and after `grace` seconds SIGKILL until none is left."""
    if not _reap():
        return
    signal_descendants(signal.SIGTERM)
    deadline = time.monotonic() + grace
    while _reap() and (now := time.monotonic()) < deadline + KILL_TIMEOUT:
        if now >= deadline:
            signal_descendants(signal.SIGKILL)
        time.sleep(0.01)


def _reap() -> bool:
    """Collect the children that have ended, and tell whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
