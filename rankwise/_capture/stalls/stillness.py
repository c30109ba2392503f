"""Tells a thread that is blocked from one that works at the same line, as in a long evaluation."""

import contextlib
import dis
import functools
import sys
import time
import traceback
from types import CodeType, FrameType
from typing import Any

from rankwise._common.stacks import is_users

_POLLING_SHARE, _WORKING_SHARE = 0.02, 0.1  # of a core
_LISTING_NS = 900_000_000


class Stillness:
    """A thread is still if it has not run at all, or has only woken to poll within one call or loop."""

    def __init__(self, native_id: int) -> None:
        # Linux's id for the thread's CPU clock. `pthread_getcpuclockid` crashes on a dead thread.
        self._clock = ~native_id << 3 | 6
        self._moved = self._seen = time.perf_counter_ns()
        self._used = self._own_used = 0
        self._position: object = None

    def sample(self, frame: FrameType) -> int:
        """For how many nanoseconds the thread, whose innermost frame this is, has been still."""
        now, own_used = time.perf_counter_ns(), time.thread_time_ns()
        try:
            used = time.clock_gettime_ns(self._clock) if sys.platform == "linux" else now
        except OSError:
            used = now
        anchor, position = _anchor(frame)
        same_call = anchor is not None and was_seen(anchor) and position == self._position
        polls = same_call and used - self._used < _POLLING_SHARE * (now - self._seen)
        is_exact = own_used != self._own_used  # some sandboxes count CPU time in coarse ticks
        if not (polls or (is_exact and used == self._used)):
            self._moved = now
        self._seen, self._used, self._own_used, self._position = now, used, own_used, position
        return now - self._moved


class Background:
    """Whether native threads or child processes compute while Python waits, as a compiler does."""

    def __init__(self) -> None:
        self._worked = self._seen = time.perf_counter_ns()
        self._used = _cpu_seconds()

    def sample(self) -> int:
        """For how many nanoseconds they have been idle. Listing processes is slow, so it gets rarer."""
        now = time.perf_counter_ns()
        if now - self._seen > max((now - self._worked) / 10, _LISTING_NS):
            used, earlier = _cpu_seconds(), self._used
            spent = sum(seconds - earlier.get(pid, 0) for pid, seconds in used.items())
            if spent * 1e9 > _WORKING_SHARE * (now - self._seen):
                self._worked = now
            self._seen, self._used = now, used
        return self._seen - self._worked


def _cpu_seconds() -> dict[int, float]:
    """Of this process but for this thread, and of each descendant with the children that it has reaped."""
    import psutil

    used = {0: time.process_time() - time.thread_time()}
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            used[child.pid] = sum(child.cpu_times()[:4])
    return used


def was_seen(frame: FrameType) -> bool:
    """Whether this very invocation was passed here before.

    Holding the frame would keep its tensors alive, and its address is used again. So it is marked, with a
    trace function that does nothing and that Python ignores unless a debugger is on.
    """
    if frame.f_trace is None:
        frame.f_trace = _mark
        return False
    return frame.f_trace is _mark


def _mark(*_: Any) -> None:
    return None


def _anchor(innermost: FrameType) -> tuple[FrameType | None, object]:
    """The frame that lasts for as long as the user's code makes no progress, and that code's position."""
    callee = None
    for frame, _ in traceback.walk_stack(innermost):
        if is_users(frame.f_code.co_filename):
            loop = _polling_loop(frame.f_code, frame.f_lasti)
            return (callee, frame.f_lasti) if loop is None else (frame, loop)
        callee = frame
    return None, None


@functools.lru_cache(64)
def _polling_loop(code: CodeType, offset: int) -> range | None:
    """The loop around an instruction, if it assigns nothing: `while not os.path.exists(path): sleep(1)`."""
    steps = list(dis.get_instructions(code))
    jumps = [step for step in steps if step.opcode in (*dis.hasjrel, *dis.hasjabs)]
    loops = [range(jump.argval, jump.offset + 1) for jump in jumps if jump.argval <= offset <= jump.offset]
    loop = min(loops, key=len, default=None)
    assigns = loop and any(step.offset in loop and step.opname.startswith("STORE_") for step in steps)
    return None if assigns else loop
