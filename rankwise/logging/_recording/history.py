"""Keeps a rank's ledger of the whole run in bounded memory."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rankwise.logging._model.profile import ACCOUNTS, GAUGES, INTERVAL, Line, Profile, lengths_of, merged
from rankwise.logging._model.records import Table

MAX_ROWS = 512
RECENT_STEPS = 128
"""So many keep a row each, however long the run."""
MAX_LINES = 96


class History:
    def __init__(self) -> None:
        self._rows: Table = np.empty(0, INTERVAL)
        self._width, self._slices, self._has_steps = 1, 0, False
        self._lines: dict[tuple[str, str, str], Line] = {}

    def add(self, rows: Table, lines: Iterable[Line]) -> None:
        """A row without steps is a part of the step under way or, until one has ended, a slice of time."""
        rows, fresh = np.concatenate([self._rows, rows]), len(self._rows)
        if rows["start_up"][fresh:].any():  # then so was all that came before
            last = int(np.flatnonzero(rows["start_up"])[-1])
            _book_as_start_up(rows[:last])
            rows["index"][:last], self._width, self._lines = rows["index"][last], 1, {}
            fresh = self._slices = 0
        if not self._has_steps and rows["steps"].any():
            first = int(np.flatnonzero(rows["steps"])[0])
            rows["index"][:first], self._width, self._has_steps = rows["index"][first], 1, True
        elif not self._has_steps:
            rows["index"][fresh:] = self._slices + np.arange(len(rows) - fresh)
            self._slices += len(rows) - fresh
        self._rows = merged(rows, self._width, RECENT_STEPS)
        while len(self._rows) > MAX_ROWS:
            self._width *= 2
            self._rows = merged(self._rows, self._width, RECENT_STEPS)
        for line in lines:
            old = self._lines.get(key := (line.account, line.where, line.library))
            self._lines[key] = (
                replace(old, ns=old.ns + line.ns, stops=old.stops + line.stops) if old else line
            )
        if len(self._lines) > 4 * MAX_LINES:
            self._lines = {(line.account, line.where, line.library): line for line in self._hottest()}

    def _hottest(self) -> tuple[Line, ...]:
        return tuple(sorted(self._lines.values(), key=lambda line: -line.ns)[:MAX_LINES])

    def profile(self, on_device: bool = False, **readings: dict[str, float | str]) -> Profile | None:
        return Profile(self._rows, self._hottest(), on_device, **readings) if len(self._rows) else None


def _book_as_start_up(rows: Table) -> None:
    rows["start_up"] = np.maximum(lengths_of(rows) - rows["compile"], 0)
    for name in {*ACCOUNTS, *GAUGES} - {"start_up", "compile", "steps", "calls"}:
        rows[name] = 0
