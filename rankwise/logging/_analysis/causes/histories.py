"""Every rank's history of the whole run, brought to common intervals so that ranks can be compared."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.causes.slowdown import Span, Stops
from rankwise.logging._analysis.steps import calls_per_step, split, warmup_calls, warmup_steps
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import INPUT, OTHER, PHASES, SUMS, Profile

Values = NDArray[np.float64]
Chosen = slice | NDArray[np.bool_]
"""Some of the intervals."""

_MAX_VALUES = 2**20  # of each column, so that a very large job gets coarser intervals
_PHASE_OF = {"input": INPUT, "code": OTHER}


@dataclass(frozen=True)
class Histories:
    rows: dict[int, int]
    """Each log's row in the columns, by its position in the job."""
    profiles: list[Profile]
    columns: dict[str, Values]
    """Ranks by intervals, for each of `SUMS`."""
    edges: Values
    """Where the intervals begin and end: step numbers or, with no steps, shares of the run."""
    has_steps: bool

    @classmethod
    def of(cls, job: Job) -> "Histories | None":
        found = {at: log.profile for at, log in enumerate(job.logs) if log.profile is not None}
        has_steps = any(profile.history["steps"][0] for profile in found.values())
        found = {at: own for at, own in found.items() if bool(own.history["steps"][0]) == has_steps}
        if not found or not (has_steps or all(job.logs[at].calls["end"].any() for at in found)):
            return None
        axes = {at: (_step_axis if has_steps else _time_axis)(job, at, own) for at, own in found.items()}
        # One rank whose log is cut short must not shrink what the rest have in common.
        enough = np.median([last - first for _, first, last in axes.values()]) / 2
        if enough <= 0:
            return None
        axes = {at: axis for at, axis in axes.items() if axis[2] - axis[1] >= enough}
        first, last = max(axis[1] for axis in axes.values()), min(axis[2] for axis in axes.values())
        coarsest = np.unique(axes[max(axes, key=lambda at: found[at].width)][0])
        edges = coarsest[(coarsest >= first) & (coarsest <= last)]
        edges = np.union1d(edges[:: len(edges) * len(axes) // _MAX_VALUES + 1], edges[-1:])
        if len(edges) <= thresholds.MIN_INTERVALS:
            return None
        sums = np.empty((len(SUMS), len(axes), len(edges) - 1))
        for row, (at, (ends, _, _)) in enumerate(axes.items()):
            rows = found[at].history
            own = np.stack([rows[name] for name in SUMS]).astype(float)
            # Each edge lies a part of the way through one of this rank's own rows.
            place = np.interp(edges, ends, np.repeat(np.arange(len(rows) + 1), 2)[1:-1])
            index = np.minimum(place.astype(int), len(rows) - 1)
            sums[:, row] = np.diff(own.cumsum(axis=1)[:, index] - own[:, index] * (index + 1 - place))
            if not has_steps:
                sums[0, row] = sums[SUMS.index("calls"), row] / (calls_per_step(job.logs[at]) or np.inf)
        columns = dict(zip(SUMS, sums, strict=True))
        return cls(
            {at: row for row, at in enumerate(axes)}, [found[at] for at in axes], columns, edges, has_steps
        )

    @property
    def on_device(self) -> bool:
        return any(profile.on_device for profile in self.profiles)

    @cached_property
    def compute(self) -> Values:
        """Each rank's time outside exposed communication."""
        total: Values = np.sum([self.columns[name] for name in PHASES if name != "communication"], axis=0)
        return total

    @cached_property
    def lengths(self) -> Values:
        lengths: Values = np.maximum(np.median(self.compute + self.columns["communication"], axis=0), 1)
        return lengths

    def least_cost(self, whole_ns: float) -> float:
        """What a slow spell must cost to be reported."""
        return max(
            thresholds.EPISODE_MIN_NS,
            min(thresholds.EPISODE_COST_SHARE * whole_ns, thresholds.EPISODE_ENOUGH_NS),
        )

    @cached_property
    def least_intervals(self) -> int:
        """How many intervals make a spell."""
        are_long = np.median(self.lengths) >= thresholds.LONG_INTERVAL_NS
        return 1 if are_long else thresholds.CHANGE_MIN_INTERVALS

    def steps(self, chosen: Chosen) -> float:
        return float(np.median(self.columns["steps"][:, chosen].sum(axis=1)))

    def per_step(self, ns: float, chosen: Chosen) -> float | None:
        return ns / steps if (steps := self.steps(chosen)) else None

    def causes(self, chosen: Chosen) -> dict[str, Values]:
        """Each rank's time in these intervals, by cause. `gc` and `cpu` are also part of the others."""
        sums = split({name: column[:, chosen].sum(axis=1) for name, column in self.columns.items()})
        compute = sums["forward"] + sums["backward"] + sums["optimizer"]
        return {
            **sums,
            "compute": compute,
            "code": sums["other"],
            "busy": compute + sums["other"] + sums["input"],
        }

    def span(self, chosen: Chosen) -> Span:
        first, last = np.arange(len(self.edges) - 1)[chosen][[0, -1]]
        margin = max(thresholds.MIN_INTERVALS, len(self.edges) // 20)
        steps = (int(self.edges[first]), int(self.edges[last + 1]) - 1) if self.has_steps else None
        ns = float(self.lengths[first : last + 1].sum())
        return Span(steps, ns, bool(first >= margin), bool(len(self.edges) - 2 - last >= margin))

    def first_interval(self, latest: Span) -> int:
        """The interval in which a span that reaches to the end of the run begins."""
        if self.has_steps and latest.steps:
            return int(np.searchsorted(self.edges[1:-1], latest.steps[0], side="right"))
        return int(np.searchsorted(np.cumsum(self.lengths)[:-1], self.lengths.sum() - latest.ns))

    def hottest(self, cause: str, rows: Sequence[int], peers: Sequence[int] = ()) -> str | None:
        """The line that has the most samples on these ranks, beyond what it has on their peers.

        None for a cause that has no line. A device's computing has none, since the host runs ahead of it.
        """
        if cause not in _PHASE_OF and (cause != "compute" or self.on_device):
            return None
        phases = {_PHASE_OF[cause]} if cause in _PHASE_OF else set(range(len(PHASES))) - {INPUT, OTHER}
        excess: Counter[str] = Counter()
        for sign, own in ((1, rows[:64]), (-1, peers[:64])):
            for line in (line for row in own for line in self.profiles[row].lines if line.phase in phases):
                excess[line.where] += round(sign * line.ns / len(own))
        return next((where or None for where, ns in excess.most_common(1) if ns > 0), None)

    def stops(self, row: int, where: str | None) -> Stops | None:
        """How often that line held the rank for long, if it did so now and then and not in every step."""
        profile = self.profiles[row]
        line = next(
            (line for line in profile.lines if (line.phase, line.where) == (OTHER, where or "")), None
        )
        steps = float(profile.history["steps"].sum())
        if line is None or not 0 < line.stops < steps / 2:
            return None
        # The lines of one function share a stop, so its length comes from the history.
        compute, count = self.compute[row], self.columns["steps"][row]
        usual = np.quantile(compute / np.maximum(count, 1), 0.25) * count if profile.width == 1 else 0
        beyond = np.sort(compute - usual)[-line.stops :].sum() if profile.width == 1 else line.ns
        return Stops(line.stops, float(beyond) / line.stops, steps / line.stops if line.stops > 1 else None)


def _step_axis(job: Job, position: int, profile: Profile) -> tuple[Values, float, float]:
    """The beginning and end of each row in turn, and the range that counts."""
    log, rows = job.logs[position], profile.history
    ends = np.stack([rows["index"], rows["index"] + rows["steps"]], axis=1).ravel().astype(float)
    return np.maximum.accumulate(ends), max(ends[0], log.first_step + warmup_steps(log)), ends[-1]


def _time_axis(job: Job, position: int, profile: Profile) -> tuple[Values, float, float]:
    """The same for slices of time, from the first call after warmup (0) to the end of the last call (1)."""
    log, rows = job.logs[position], profile.history
    is_whole = log.bins["count"].sum() <= len(log.calls)
    first = log.calls["start"][warmup_calls(log)] if is_whole else rows["begin"][(rows["calls"] > 0).argmax()]
    lengths = sum(rows[name].astype(float) for name in PHASES)
    ends = np.stack([rows["begin"] - first, rows["begin"] - first + lengths], axis=1).ravel()
    ends = np.maximum.accumulate(np.round(ends / max(log.calls["end"].max() - first, 1), 6))
    return np.maximum(ends, 0), max(ends[0], 0), min(ends[-1], 1)


def costliest_run(values: Values) -> slice:
    """The consecutive values with the greatest sum."""
    sums = np.concatenate([[0], np.cumsum(values)])
    end = max(int((sums - np.minimum.accumulate(sums)).argmax()), 1)
    return slice(int(sums[:end].argmin()), end)
