"""Works out when a device reached each boundary, where only a sample of the steps is timed on it.

A stretch takes the device as long as its like did in the last timed steps, and cannot end before the host has
issued it. So a pause of the host's shows in any step, as far as the device's queue does not hide it.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.profile import Values
from rankwise.logging._model.spans import Times

_KEPT_STEPS = 3


class Estimates:
    def __init__(self) -> None:
        self._timed: defaultdict[str, dict[int, list[tuple[float, float, float]]]] = defaultdict(dict)
        """By account and step, each stretch's length, its time in calls, and the host's lead at its end."""
        self._usual: dict[str, list[float]] = {}
        self._last_estimated, self._at, self._timed_at = -1, 0, 0

    def fill(self, found: dict[str, NDArray[Any]], in_calls: Times) -> tuple[Times, Values]:
        """Each boundary's time, and each stretch's time in calls. `in_calls` is a total up to each boundary.

        The first step after untimed ones only finds out where the device is.
        """
        host, at, calls = found["host"], found["at"].copy(), np.diff(in_calls).astype(float)
        at[0] = self._at = max(at[0], self._at)
        for place in range(1, len(at)):
            account, step, is_timed = found["account"][place], found["step"][place], found["is_timed"][place]
            length, in_call, lead = self._usual.get(account, (0, 0, 0))
            before = self._timed_at
            if is_timed:
                self._timed_at = reached = max(before, at[place])
            else:
                self._last_estimated = step
                reached = host[place] + int(np.clip(self._at + length - host[place], 0, lead))
            at[place] = self._at = max(self._at, reached)
            if step <= self._last_estimated + 1:
                calls[place - 1] = in_call
            else:
                self._learn(account, step, (reached - before, calls[place - 1], reached - host[place]))
        return at, calls

    def _learn(self, account: str, step: int, figures: tuple[float, float, float]) -> None:
        steps = self._timed[account]
        steps.setdefault(step, []).append(figures)
        if len(steps) > _KEPT_STEPS:
            del steps[min(steps)]
        length, in_call, _ = np.median([np.mean(own, axis=0) for own in steps.values()], axis=0)
        self._usual[account] = [length, in_call, max(lead for own in steps.values() for *_, lead in own)]

    def shares(self) -> dict[str, float]:
        """How the device's work divides among the model's phases."""
        lengths = {name: self._usual.get(name, [0])[0] + 1 for name in ("forward", "backward", "optimizer")}
        return {name: length / sum(lengths.values()) for name, length in lengths.items()}
