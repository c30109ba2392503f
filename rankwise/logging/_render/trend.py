"""Step time over a whole run, as a few figures and a line of bars."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.steps import steady_rows
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import lengths_of

_RECENT_ROWS = 5


@dataclass(frozen=True)
class Trend:
    steps: NDArray[np.float64]
    """How many steps each row of a rank's history holds."""
    total_ms: NDArray[np.float64]
    last_step: int

    @property
    def recent_ms(self) -> float:
        return float(self.total_ms[-_RECENT_ROWS:].sum() / self.steps[-_RECENT_ROWS:].sum())

    def means(self, count: int) -> list[float]:
        """The mean step time in each of at most `count` equal stretches of the run."""
        firsts = np.unique(
            np.searchsorted(np.cumsum(self.steps), np.arange(count) * self.steps.sum() / count, "right")
        )
        return list(np.add.reduceat(self.total_ms, firsts) / np.add.reduceat(self.steps, firsts))


def trend_of(job: Job) -> Trend | None:
    """Ranks keep in step with each other, so the first that has a history speaks for the job."""
    for rows in map(steady_rows, job.logs):
        if len(rows):
            total = lengths_of(rows) / 1e6
            return Trend(rows["steps"].astype(np.float64), total, int(rows["index"][-1] + rows["steps"][-1]))
    return None
