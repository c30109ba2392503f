"""Chooses the calls on a device that are timed, since timing a small call costs more than making it.

Every call is counted and numbered. In a run of small collectives that follow each other closely, only the
first and a sample of the rest are timed. The first is where a rank waits for a late one. The sample is chosen
by sequence number, so every rank takes the same one.
"""

import os
from collections import deque

import numpy as np

from rankwise.logging._model.operations import CODES, RECV, SEND
from rankwise.logging._model.records import Call

_SMALL_BYTES = 2**16
_ALWAYS_TIMED = {SEND, RECV, CODES["barrier"], CODES["monitored_barrier"]}
_HOST_GAP_NS, _DEVICE_GAP_NS = 250_000, 500_000
_PAUSE_NS = 1_000_000
_TIMED_AFTER_PAUSE, _ALLOWANCE_NS, _LONGEST_NS = 50, 10**9, 600 * 10**9
_SAMPLES, _OUTLIERS, _REFRESH = 1024, 3, 64
_RATE = 64
_GOLDEN_RATIO = 0x9E3779B9  # as a part of 2**32


def times_all_calls() -> bool:
    return os.environ.get("RANKWISE_TIME_ALL_CALLS", "").strip().lower() in ("1", "true", "yes", "on")


def in_sample(number: int) -> bool:
    """One call in `_RATE`. They are evenly spread, yet fall in step with no period of the program's."""
    return number * _GOLDEN_RATIO % 2**32 < 2**32 // _RATE


class Runs:
    """Tells which calls on one device continue a run."""

    def __init__(self) -> None:
        self._is_off = times_all_calls()
        self._last: Call | None = None

    def end(self) -> None:
        self._last = None

    def is_continued_by(self, call: Call) -> bool:
        """Ask this once for each call."""
        if self._is_off or call.bytes > _SMALL_BYTES or call.op in _ALWAYS_TIMED:
            self._last = None
            return False
        last, self._last = self._last, call
        return last is not None and last.group == call.group and call.issued - last.issued < _HOST_GAP_NS


class Sample:
    """The latest timed calls of one kind that continued a run. Their averages stand for the others."""

    def __init__(self) -> None:
        self.suffices = False
        """False until there are enough, and while the device computes or waits for long between the calls."""
        self._latency = self._exposed = self._count = self._total_gap = self._timed_until = 0
        self._times: deque[tuple[int, int]] = deque(maxlen=_SAMPLES)
        self._gaps: deque[int] = deque([0] * _SAMPLES)

    def add(self, call: Call, span: int, calls: int) -> None:
        """That many calls have ended, over `span` on the device, since the last one that was timed."""
        latency = call.end - call.start
        self._times.append((latency, max(latency - call.lead_us * 1000, 0)))
        self._gaps.append(gap := min(span // calls, _PAUSE_NS))
        self._total_gap += gap - self._gaps.popleft()
        self._count += 1
        # A pause inside a run may be a wait for one rank, which a sample could miss. All ranks see the pause,
        # and time every call for long enough to meet the next, if such pauses take 2% of the time or more.
        usual = calls * self._total_gap // min(self._count, _SAMPLES)
        if (pause := span - usual - usual // 4 - _PAUSE_NS) > 0:
            until = max(self._timed_until, call.end) + _TIMED_AFTER_PAUSE * pause
            self._timed_until = min(until, call.end + _LONGEST_NS)
        if self._count >= _SAMPLES:
            if not self._count % _REFRESH:
                # One hiccup must not be multiplied by the rate. A wait that recurs has others as long as it.
                times = np.sort(np.array(self._times), axis=0)
                means = np.minimum(times, times[-_OUTLIERS - 1]).mean(axis=0)
                self._latency, self._exposed = map(round, means)
            is_dense = self._total_gap < _DEVICE_GAP_NS * _SAMPLES
            self.suffices = is_dense and self._timed_until < call.end + _ALLOWANCE_NS

    def estimate(self, call: Call, not_before: int) -> int:
        """Give a call that was not timed its start and its exposed time, and return its end."""
        call.mark_started(not_before)
        end = call.start + max(self._latency, 1)
        call.mark_wait(end - self._exposed if self._exposed else None)
        return end
