"""Measures the time that Python spends collecting garbage."""

import contextlib
import gc
from collections import deque
from functools import partial
from itertools import accumulate
from time import perf_counter_ns

from rankwise.logging._model.records import NEVER


class GcClock:
    """Runs from its making until `stop()`.

    Its callback is put together from built-ins, and runs no bytecode. A signal that arrives during a
    collection is handled at the next bytecode, and Python discards what is raised inside such a callback:
    an ordinary function would swallow Ctrl-C.
    """

    def __init__(self) -> None:
        self._starts, self._stops = deque([0], maxlen=1), deque([0], maxlen=1)
        self._taken, self._taken_at = 0, perf_counter_ns()
        # Python calls it with a phase's name, so it reads the attribute of that name, which adds up the time.
        phases = {"start": _summing_times(self._starts), "stop": _summing_times(self._stops)}
        self._callback = partial(getattr, type("Phases", (), phases)())
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)

    def take_microseconds(self) -> int:
        """Since this was last called."""
        spent = self._stops[0] - self._starts[0] - self._taken
        if spent <= 0:  # none, or another thread is in the middle of one
            return 0
        began, self._taken_at = self._taken_at, perf_counter_ns()
        self._taken += spent
        # More than has elapsed is the end of a collection that began before this clock did.
        return min(spent // 1000, NEVER) if spent <= self._taken_at - began else 0


def _summing_times(total: deque[int]) -> property:
    return property(partial(next, map(total.append, accumulate(iter(perf_counter_ns, None)))))
