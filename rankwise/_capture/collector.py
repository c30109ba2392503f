"""Measures the time that Python spends collecting garbage.

The collector calls `callback(phase, info)`, with the phase "start" or "stop". That callback must not be a
Python function. A signal that arrives during a collection is handled in the next Python code to run, and the
collector discards whatever its callback raises, so such a function would swallow Ctrl-C. The callback is
therefore the built-in `getattr`, applied to an object whose `start` and `stop` properties note the time.
"""

import contextlib
import gc
from collections import deque
from functools import partial, wraps
from time import perf_counter_ns
from typing import Any

from rankwise._capture.patching import Function, Undo, wrap
from rankwise._capture.probe import Probe

_MAX_COLLECTIONS = 2**15  # between two readings; earlier ones are not counted


def _property_that_notes_the_time(times: deque[int]) -> property:
    clock_readings = iter(perf_counter_ns, None)
    return property(partial(next, map(times.append, clock_readings)))


class Collector(Probe):
    loss = "garbage collection is not timed"

    def __init__(self) -> None:
        self._starts: deque[int] = deque(maxlen=_MAX_COLLECTIONS)
        self._stops: deque[int] = deque(maxlen=_MAX_COLLECTIONS)
        self._total = self.asked_ns = 0
        """The second is the time in the program's own calls of `gc.collect()`."""
        self._unwrap: Undo = lambda: None

        class Phases:
            start = _property_that_notes_the_time(self._starts)
            stop = _property_that_notes_the_time(self._stops)

        self._callback = partial(getattr, Phases())

    def start(self) -> None:
        gc.callbacks.append(self._callback)
        self._unwrap = wrap((gc, "collect", self._timed))

    def _timed(self, original: Function) -> Function:
        @wraps(original)
        def collect(*args: Any, **options: Any) -> Any:
            began = perf_counter_ns()
            found = original(*args, **options)
            self.asked_ns += perf_counter_ns() - began
            return found

        return collect

    def stop(self) -> None:
        self._unwrap()
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)

    def totals(self) -> tuple[int, int]:
        return self.total_ns(), self.asked_ns

    def total_ns(self) -> int:
        while self._stops:
            with contextlib.suppress(IndexError):  # another thread is reading too
                stop, start = self._stops.popleft(), None
                while self._starts and self._starts[0] <= stop:
                    start = self._starts.popleft()
                self._total += stop - (start or stop)  # a collection that began before `start()` has no start
        return self._total
