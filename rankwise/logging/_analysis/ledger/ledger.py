"""The ledger of a job. Every rule reads it, and every cost is computed from it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.stages import Layout
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import Line, Values

Rows = NDArray[np.intp]

WORK = "compute", "idle", "other", "unknown"
"""Their sum is measured, and samples divide it.

`idle` is the time in the model's phases in which the device had no work. `unknown` is time outside calls
where a log has no phases.
"""
IN_CALLS = "transfer", "waiting"
_LINES_OF = {"compute": ("forward", "backward", "optimizer")}
_MAX_RANKS_READ = 64
_SHARED_CORE_WAIT = 0.002


@dataclass(frozen=True)
class Ledger:
    """The training steps after warmup. Each array has a row for each rank and a column for each interval."""

    job: Job
    layout: Layout
    positions: list[int]
    """Of each row's log in the job. A log that is cut far short has no row."""
    ns: dict[str, Values]
    """By account: `input`, `evaluation`, `checkpoint`, `compile`, `gc`, `cpu`, and those named above."""
    gauges: dict[str, Values]
    phases: dict[str, Values] | None
    """The same time as the summary's six phases, if the logs have them."""
    steps: Values
    """How many each interval holds. Where a program counts none, they are inferred."""
    numbers: Values | None
    """The steps' numbers at the intervals' edges, if the program counts them."""
    moments: Values
    """The same edges on each rank's own clock."""

    def sum_of(self, accounts: Iterable[str]) -> Values:
        total: Values = np.sum([self.ns[name] for name in accounts], axis=0)
        return total

    @cached_property
    def busy(self) -> Values:
        return self.sum_of(name for name in self.ns if name not in IN_CALLS)

    @cached_property
    def lengths(self) -> Values:
        lengths: Values = np.maximum(self.sum_of(self.ns).mean(axis=0), 1)
        return lengths

    @cached_property
    def step_ns(self) -> float:
        """Of a typical step."""
        return float(np.median(self.lengths / self.steps))

    @property
    def is_coarse(self) -> bool:
        return bool(self.steps.max() > 1)

    @cached_property
    def on_device(self) -> bool:
        return any(log.profile and log.profile.on_device for log in self.job.logs)

    @cached_property
    def shares_cores(self) -> bool:
        """Whether it computes on cores that other threads use too. Such cores' speeds differ and drift."""
        return not self.on_device and bool(np.median(self.ns["cpu"] / self.lengths) > _SHARED_CORE_WAIT)

    @cached_property
    def unprofiled(self) -> float:
        """The share of a trace's time that the job would take without the profiler. Thresholds go by that."""
        shares = (self.facts(row).get("profiler_share") for row in range(len(self.positions)))
        return max(1 - float(np.mean([own if isinstance(own, float) else 0 for own in shares])), 0.5)

    def sets_of(self, sets: list[list[int]]) -> Iterator[Rows]:
        """The rows of each of the layout's stages, pipelines or teams."""
        rows: dict[int, list[int]] = {}
        for row, position in enumerate(self.positions):
            rows.setdefault(sets[position][0], []).append(row)
        return (np.array(own) for own in rows.values())

    def is_pipelined(self, row: int) -> bool:
        return len(self.layout.pipeline[self.positions[row]]) > 1

    def ranks_of(self, rows: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted(self.job.logs[self.positions[row]].identity.rank for row in rows))

    def facts(self, row: int) -> dict[str, float | str]:
        profile = self.job.logs[self.positions[row]].profile
        return profile.facts if profile else {}

    def is_mostly(self, account: str, gauge: str, rows: Rows) -> bool:
        """Whether a gauge holds most of these ranks' time in an account."""
        return bool(2 * self.gauges[gauge][rows].sum() > self.ns[account][rows].sum())

    def lines(self, row: int, account: str | None = None) -> list[Line]:
        """A rank's stack samples of the whole run, in one account or in all."""
        profile, names = self.job.logs[self.positions[row]].profile, _LINES_OF.get(account or "", (account,))
        return [line for line in (profile.lines if profile else ()) if not account or line.account in names]

    def hottest(self, account: str, rows: Iterable[int], peers: Iterable[int] = ()) -> str | None:
        """The line that has the most samples on these ranks, beyond what it has on their peers.

        A device's computing has none, since the host runs ahead of it.
        """
        if account == "compute" and self.on_device:
            return None
        excess: Counter[str] = Counter()
        for sign, own in ((1, list(rows)[:_MAX_RANKS_READ]), (-1, list(peers)[:_MAX_RANKS_READ])):
            for line in (line for row in own for line in self.lines(row, account)):
                excess[line.where] += round(sign * line.ns / len(own))
        return next((where or None for where, ns in excess.most_common(1) if ns > 0), None)
