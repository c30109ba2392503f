"""Measures the time that Python spends collecting garbage.

The collector calls `callback(phase, info)`, with the phase "start" or "stop". That callback must not be a
Python function. A signal that arrives during a collection is handled in the next Python code to run, and the
collector discards whatever its callback raises, so such a function would swallow Ctrl-C. The callback is
therefore the built-in `getattr`, applied to an object whose `start` and `stop` properties note the time.
"""

import contextlib
import gc
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import Any

from rankwise._capture.probe import Probe

_MAX_COLLECTIONS = 2**15  # between two readings; earlier ones are not counted
_DUE = 0.98  # of the threshold: a few objects may be freed between a collection's falling due and its start


def _property_that_notes(notes: deque[Any], *readers: Callable[[], Any]) -> property:
    readings = zip(*(iter(read, None) for read in readers), strict=True)
    return property(partial(next, map(notes.append, readings)))


class Collector(Probe):
    loss = "garbage collection is not timed"

    def __init__(self) -> None:
        self._starts: deque[Any] = deque(maxlen=_MAX_COLLECTIONS)
        self._stops: deque[Any] = deque(maxlen=_MAX_COLLECTIONS)
        self._total = self._asked = 0

        class Phases:
            start = _property_that_notes(
                self._starts, perf_counter_ns, gc.isenabled, gc.get_count, gc.get_threshold
            )
            stop = _property_that_notes(self._stops, perf_counter_ns)

        self._callback = partial(getattr, Phases())

    def start(self) -> None:
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)

    def totals(self) -> tuple[int, int]:
        """In all collections, and in those that were not due, for which the program must have asked."""
        return self.total_ns(), self._asked

    def total_ns(self) -> int:
        while self._stops:
            with contextlib.suppress(IndexError):  # another thread is reading too
                # A collection that began before `start()` has no start.
                start, was_due = (stop := self._stops.popleft()[0]), True
                while self._starts and self._starts[0][0] <= stop:
                    start, is_enabled, counts, thresholds = self._starts.popleft()
                    was_due = is_enabled and counts[0] > thresholds[0] * _DUE > 0
                self._total += stop - start
                self._asked += (stop - start) * (not was_due)
        return self._total
