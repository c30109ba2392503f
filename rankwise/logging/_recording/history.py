"""Keeps the profile of a whole run in bounded memory."""

from collections.abc import Iterable

import numpy as np

from rankwise.logging._model.profile import INTERVAL, Line, Profile, merged
from rankwise.logging._model.records import Table

MAX_ROWS = 512
MAX_LINES = 64


class History:
    def __init__(self) -> None:
        self._rows: Table = np.empty(0, INTERVAL)
        self._width, self._slices = 1, 0
        self._lines: dict[tuple[int, str], Line] = {}

    def add(self, rows: Table, lines: Iterable[Line]) -> None:
        if len(self._rows) and rows["steps"][0] and not self._rows["steps"][0]:  # all so far was start-up
            self._rows, self._width, self._lines = rows[:0], 1, {}
        elif not rows["steps"][0]:
            if len(self._rows) and self._rows["steps"][0]:  # logging has resumed, and no step has ended yet
                return
            rows = rows.copy()
            rows["index"], self._slices = self._slices + np.arange(len(rows)), self._slices + len(rows)
        self._rows = merged(np.concatenate([self._rows, rows]), self._width)
        while len(self._rows) > MAX_ROWS:
            self._width *= 2
            self._rows = merged(self._rows, self._width)
        for line in lines:
            old = self._lines.get(key := (line.phase, line.where), Line(*key, 0))
            self._lines[key] = Line(*key, old.ns + line.ns, old.stops + line.stops)
        if len(self._lines) > 4 * MAX_LINES:
            self._lines = {(line.phase, line.where): line for line in self._hottest()}

    def _hottest(self) -> tuple[Line, ...]:
        return tuple(sorted(self._lines.values(), key=lambda line: -line.ns)[:MAX_LINES])

    def profile(self, on_device: bool, health: dict[str, float | str]) -> Profile | None:
        return (
            Profile(self._rows, self._width, self._hottest(), on_device, health) if len(self._rows) else None
        )
