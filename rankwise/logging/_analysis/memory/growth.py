"""Tells memory that keeps growing from memory that varies, or that has filled up and levelled off."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rankwise.logging._model.records import RankLog

Place = Literal["host", "workers", "device"]
_COLUMNS: dict[Place, str] = {"host": "own", "workers": "workers", "device": "device"}

_LEAST_BYTES = 8 * 2**20
_LEAST_STEPS, _WARMUP_STEPS = 12, 4
_LEAST_READINGS: dict[Place, int] = {"host": 7, "workers": 7, "device": 3}
"""A device's figure is exact. The host's includes whatever its allocators have not given back."""
_STARTS = 0, 0.25, 0.5, 0.75, 0.875  # shares of the readings, since growth may have begun late
_PARTS = 16
_LEAST_LATE_SHARE = 0.33  # of the growth, in the second half of its steps
_LONGEST_PAUSE = 0.35  # of the steps, between two parts of the growth


@dataclass(frozen=True)
class Growth:
    place: Place
    per_step: float
    per_second: float
    since_step: int
    seconds: float
    """For how long it has been seen."""
    total: int
    level: int
    """These two are bytes: those gained, and those held by now."""


Trends = dict[Place, Growth | None]
"""For each place that has enough readings to tell, its growth if there is one."""


def comparable(log: RankLog) -> NDArray[Any]:
    """The readings at the ends of steps, after warmup."""
    assert log.memory is not None
    rows = log.memory.readings
    kept: NDArray[Any] = rows[(rows["ends_step"] == 1) & (rows["step"] >= log.first_step + _WARMUP_STEPS)]
    return kept[np.diff(kept["step"], prepend=-1) > 0]


def _are_enough(rows: NDArray[Any], place: Place) -> bool:
    return len(rows) >= _LEAST_READINGS[place] and np.ptp(rows["step"]) >= _LEAST_STEPS


def trends_of(log: RankLog) -> Trends:
    if log.memory is None:
        return {}
    rows = comparable(log)
    return {place: _growth(rows, place) for place in _COLUMNS if _are_enough(rows, place)}


def growths_of(log: RankLog) -> dict[Place, Growth]:
    """Each place in which the rank's memory was still growing at its last steps."""
    return {place: found for place, found in trends_of(log).items() if found}


def _growth(rows: NDArray[Any], place: Place) -> Growth | None:
    sizes = rows[_COLUMNS[place]]
    if np.ptp(sizes) < _LEAST_BYTES:
        return None
    # One high reading is no growth, and nor is memory that was given back later.
    width = 1 if len(sizes) < 12 else 3
    lows = sliding_window_view(np.pad(sizes, (width - 1, 0), "edge"), width).min(axis=1)
    floor = np.minimum.accumulate(lows[::-1])[::-1]
    for start in sorted({int(share * len(rows)) for share in _STARTS}):
        gain = floor[-1] - floor[start]
        first = start + int(np.searchsorted(floor[start:], floor[start] + gain / (4 * _PARTS), "right")) - 1
        # Workers that start anew in each epoch grow within each, but never beyond the last epoch's size.
        if min(gain, floor[-1] - lows[: first + 1].max()) < _LEAST_BYTES:
            continue
        own = rows[first:]
        if _are_enough(own, place) and _is_steady(own["step"], floor[first:]):
            rates = (_slope(own[axis], sizes[first:]) for axis in ("step", "at"))
            seconds, since = float(np.ptp(own["at"]) / 1e9), int(own["step"][0])
            found = Growth(place, next(rates), next(rates) * 1e9, since, seconds, int(gain), int(sizes[-1]))
            return found if min(found.per_step, found.per_second) > 0 else None
    return None


def _is_steady(steps: NDArray[Any], floor: NDArray[Any]) -> bool:
    """Whether the growth came in many parts, and the last of them took no longer than the others."""
    levels = floor[0] + (floor[-1] - floor[0]) * np.arange(1, _PARTS) / _PARTS
    after = np.searchsorted(floor, levels)
    share = (levels - floor[after - 1]) / (floor[after] - floor[after - 1])
    reached = steps[after - 1] + share * (steps[after] - steps[after - 1])
    *pauses, last = np.diff([steps[0], *reached, steps[-1]]) / np.ptp(steps)
    # The last reading alone must not hold most of it, unless the readings are that far apart.
    gains, gaps = np.diff(floor) / np.ptp(floor), np.diff(steps) / np.ptp(steps)
    is_one_jump = (gains > np.maximum(0.4, 2 * gaps)).any()
    is_recent = last <= max(2.5 / _PARTS, 1.25 * float(np.sort(pauses)[-3]))
    second_half = 1 - (np.interp((steps[0] + steps[-1]) / 2, steps, floor) - floor[0]) / np.ptp(floor)
    return bool(
        is_recent and second_half >= _LEAST_LATE_SHARE and max(pauses) <= _LONGEST_PAUSE and not is_one_jump
    )


def _slope(axis: NDArray[Any], sizes: NDArray[Any]) -> float:
    """The median over pairs that lie half of the readings apart, which a few odd ones do not move."""
    half = len(sizes) // 2
    return float(np.median((sizes[half:] - sizes[:-half]) / np.maximum(axis[half:] - axis[:-half], 1)))
