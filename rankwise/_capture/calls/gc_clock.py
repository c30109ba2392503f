"""Measures the time that Python spends collecting garbage.

The collector calls `callback(phase, info)`, with the phase "start" or "stop". That callback must not be a
Python function. A signal that arrives during a collection is handled in the next Python code to run, and the
collector discards whatever its callback raises, so such a function would swallow Ctrl-C. The callback is
therefore the built-in `getattr`, applied to an object whose `start` and `stop` properties note the time.
"""

import contextlib
import gc
from collections import deque
from functools import partial
from time import perf_counter_ns

from rankwise.logging._model.records import NEVER

_MAX_COLLECTIONS = 2**15  # between two calls; earlier ones are not counted


def _property_that_notes_the_time(times: deque[int]) -> property:
    clock_readings = iter(perf_counter_ns, None)
    return property(partial(next, map(times.append, clock_readings)))


class GcClock:
    """Runs from its making until `stop()`."""

    def __init__(self) -> None:
        self._starts: deque[int] = deque(maxlen=_MAX_COLLECTIONS)
        self._stops: deque[int] = deque(maxlen=_MAX_COLLECTIONS)

        class Phases:
            start = _property_that_notes_the_time(self._starts)
            stop = _property_that_notes_the_time(self._stops)

        self._callback = partial(getattr, Phases())
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)

    def take_microseconds(self) -> int:
        """Since this was last called."""
        spent = 0
        while self._stops:
            stop, start = self._stops.popleft(), None
            while self._starts and self._starts[0] <= stop:
                start = self._starts.popleft()
            spent += stop - (start or stop)  # a collection that began before this clock has no start
        return spent and min(spent // 1000, NEVER)
