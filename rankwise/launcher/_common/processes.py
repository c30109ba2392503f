"""What makes sure that no process outlives its job. Processes are found by descent, never by name."""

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
PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # schedulers warn with these, and the job goes on
PATIENCE_AFTER_KILL = 10.0  # a process that is stuck in a driver outlasts even SIGKILL

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}
_MPOL_DEFAULT, _MPOL_BIND = 0, 2
_LIBC = ctypes.CDLL(None)


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True, name="rankwise-launcher")
    thread.start()
    return thread


def allow_open_files(count: int) -> None:
    """Raise the soft limit to that many descriptors if need be. Past the hard limit, opening says so."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 64:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + 64, hard))


def adopt_orphans() -> None:
    """Have descendants whose parents die become this process's children, so that none gets out of sight."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def follow_parent(parent: int, number: int) -> None:
    """Have the kernel send this process a signal when `parent` dies."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def bind_memory(node: int | None) -> bool:
    """Keep this process's memory on one NUMA node, or on any. False where the system forbids it."""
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
    import psutil  # a job that ends cleanly never needs it

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def end_descendants(grace: float) -> None:
    """SIGTERM for whatever is left below this process, then SIGKILL until nothing is."""
    if not _reap():
        return
    signal_descendants(signal.SIGTERM)
    deadline = time.monotonic() + grace
    while _reap() and (now := time.monotonic()) < deadline + PATIENCE_AFTER_KILL:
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
