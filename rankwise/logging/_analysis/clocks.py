"""Puts every rank's times on one axis, for pictures. The analysis itself never needs this.

Hosts' wall clocks differ and drift, but the ranks of a call leave it together, which gives the difference.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.matching import Match
from rankwise.logging._model.job import Job
from rankwise.logging._model.spans import Times

_CALLS_PER_ESTIMATE = 100


@dataclass(frozen=True)
class _Correction:
    """What to add to a host's times, estimated at some moments and interpolated between them."""

    base: int
    moments: NDArray[np.float64]
    beyond_base: NDArray[np.float64]

    def applied(self, times: Times) -> Times:
        return times + self.base + np.interp(times, self.moments, self.beyond_base).astype(np.int64)


class Timeline:
    """Nanoseconds since the first call in the job's window."""

    def __init__(self, job: Job, matches: list[Match]) -> None:
        self._clock = job.clocks
        self._corrections: dict[tuple[str, int], _Correction] = {}
        ranked = sorted(matches, key=lambda found: (found.channel.is_pair, -found.index.shape[1]))
        for clock in self._clock:
            if clock not in self._corrections:  # nothing ties it to the others but the wall clock
                self._corrections[clock] = _Correction(clock[1], np.zeros(1), np.zeros(1))
                while any(self._extend(job, found) for found in ranked):
                    pass
        self._zero = 0
        firsts = [self.of(at, log.calls["start"][:1]) for at, log in enumerate(job.logs)]
        self._zero = int(min(np.concatenate(firsts), default=0))

    def of(self, position: int, times: Times) -> Times:
        return self._corrections[self._clock[position]].applied(times) - self._zero

    def _extend(self, job: Job, found: Match) -> bool:
        """Align the channel's other clocks to one that is aligned already. False if there are none."""
        rows = {self._clock[member]: row for row, member in enumerate(found.channel.members)}
        aligned = [clock for clock in rows if clock in self._corrections]
        if len(aligned) in (0, len(rows)):
            return False

        def ends(row: int) -> Times:
            times: Times = job.logs[found.channel.members[row]].calls["end"][found.index[row]]
            return times

        reference = self._corrections[aligned[0]].applied(ends(rows[aligned[0]]))
        for clock in rows.keys() - aligned:
            own = ends(rows[clock])
            gaps = reference - own
            chunks = np.array_split(np.argsort(own), min(len(own) // _CALLS_PER_ESTIMATE + 1, 16))
            moments = np.array([np.median(own[chunk]) for chunk in chunks])
            beyond = np.array([np.median(gaps[chunk] - gaps[0]) for chunk in chunks])
            self._corrections[clock] = _Correction(int(gaps[0]), moments, beyond)
        return True
