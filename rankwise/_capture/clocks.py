"""Running totals that are read at each boundary of a step: of compiling, and of a thread's use of a core."""

import contextlib
import os
import sys
import threading
import time
import weakref


class CompileClock:
    """torch.compile keeps such a total. Its module is not imported for it, since that takes seconds."""

    def __init__(self) -> None:
        self._total = self._last = 0

    def total_ns(self) -> int:
        spent = getattr(sys.modules.get("torch._dynamo.utils"), "cumulative_time_spent_ns", None)
        if spent:
            own = int(spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0))
            self._total += own - self._last if own >= self._last else own  # the program may reset torch's
            self._last = own
        return self._total


class CoreClock:
    """Of the thread that makes it. Any thread may read it. It stands still where the system does not tell."""

    def __init__(self) -> None:
        self._last = 0, 0
        self._descriptor = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if sys.platform == "linux" else None

    def read(self) -> tuple[int, int]:
        """For how many nanoseconds the thread has waited for a core, and has run."""
        try:
            waited = 0 if self._descriptor is None else int(os.pread(self._descriptor, 99, 0).split()[1])
            self._last = (
                waited,
                time.perf_counter_ns() if self._clock is None else time.clock_gettime_ns(self._clock),
            )
        except (OSError, IndexError, ValueError):  # the thread has ended
            pass
        return self._last
