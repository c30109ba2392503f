"""Keeps a rank's readings of its memory over the whole run, in bounded space."""

from collections import deque
from typing import Any

import numpy as np

from rankwise.logging._model.memory import READING, MemoryLog, Reading

MAX_READINGS = 128
_WORTH_OF_A_STEPS_END = 16


class MemoryHistory:
    def __init__(self) -> None:
        self.fresh: deque[Reading] = deque(maxlen=MAX_READINGS)
        """Any thread may add to it. The methods need the recorder's lock."""
        self.figures: dict[str, Any] = {}
        """The other fields of a `MemoryLog`."""
        self._rows = np.empty(0, READING)

    def gather(self) -> None:
        """Older readings lie further apart, so that growth which began lately still shows."""
        fresh = np.array([self.fresh.popleft() for _ in range(len(self.fresh))], READING)
        rows = np.concatenate([self._rows, fresh])
        rows = rows[np.argsort(rows["at"], kind="stable")]
        while len(rows) > MAX_READINGS:
            at = rows["at"]
            loss = (at[2:] - at[:-2]) / np.sqrt(at[-1] - at[1:-1] + 1)
            loss *= np.where(rows["ends_step"][1:-1], _WORTH_OF_A_STEPS_END, 1)
            rows = np.delete(rows, loss.argmin() + 1)
        self._rows = rows

    def log(self, since: int) -> MemoryLog | None:
        """With the readings from then on, or else the last one."""
        self.gather()
        if not len(rows := self._rows):
            return None
        return MemoryLog(rows[rows["at"] >= min(since, rows["at"][-1])], **self.figures)
