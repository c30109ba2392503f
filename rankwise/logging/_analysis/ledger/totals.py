"""The whole time of the average rank, from its process's start to its log's end."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from rankwise.logging._model.profile import NO_CORE, Values, columns_of, lengths_of
from rankwise.logging._model.records import RankLog, Table, exposed_from
from rankwise.logging._model.spans import covered
from rankwise.logging._model.summary import Times

_PARTS = [own.name for own in fields(Times) if own.name not in ("total", "repeated", "down")]
_TRAINING = "input", "forward", "backward", "optimizer", "communication", "other"


@dataclass(frozen=True)
class RunTimes:
    """Of one run. All times are the average rank's seconds."""

    times: Times
    edges: Values
    """Steps' numbers, from the first to the one after the last that ended."""
    training: dict[str, Values]
    """For each account of a training step, its time in the steps before each edge."""
    held_s: float
    """The part of their communication in which ranks waited for another that saved or evaluated."""
    checkpoint_s: float
    """Of the rank that spent the most on them."""
    began: float
    """In seconds since 1970."""

    def training_from(self, step: float) -> dict[str, float]:
        """By account, the time in that step and all later ones."""
        return {
            name: float(sums[-1] - np.interp(step, self.edges, sums)) for name, sums in self.training.items()
        }

    def useful_before(self, step: float) -> float:
        """The time that went into training in the steps before that one."""
        whole = sum(self.training_from(0).values())
        return (whole - sum(self.training_from(step).values())) * (1 - self.held_s / max(whole, 1e-9))

    @property
    def goodput(self) -> float | None:
        has_steps = len(self.edges) > 1 and self.times.total > 0
        return min(self.useful_before(self.edges[-1]) / self.times.total, 1) if has_steps else None


class RankTimes(NamedTuple):
    """One rank's part of `RunTimes`, in seconds."""

    edges: Values
    training: Values
    """The accounts of a training step, by the edges."""
    parts: list[float]
    began: float


def rank_times(log: RankLog) -> RankTimes | None:
    """None unless the log has accounts. Time without a core goes back to the account in which it fell."""
    if log.profile is None:
        return None
    rows = log.profile.history
    columns, edges = columns_of(rows), _edges(rows)
    parts = {name: columns[name] + columns.get(NO_CORE.get(name, ""), 0) for name in _PARTS}
    parts["other"] = parts["other"] + columns["gc"]
    training = np.zeros((len(_TRAINING), len(edges)))
    training[:, 1:] = np.cumsum([parts[name][: len(edges) - 1] for name in _TRAINING], axis=1) / 1e9
    own = {name: float(values.sum()) for name, values in parts.items()}
    in_calls, rest = _since(log, int(rows["begin"][-1] + lengths_of(rows[-1:])[0]))
    own["communication"] += in_calls
    own["other"] += rest
    began = (int(rows["begin"][0]) + log.clock_origin) / 1e9
    return RankTimes(edges, training, [ns / 1e9 for ns in own.values()], began)


def run_times(by_rank: Iterable[RankTimes | None]) -> RunTimes | None:
    if not (ranks := [own for own in by_rank if own]):
        return None
    edges = max((own.edges for own in ranks), key=lambda own: own[-1])
    alike: dict[bytes, Values] = {}  # most ranks have the same edges
    for own in ranks:
        alike[own.edges.tobytes()] = alike.get(own.edges.tobytes(), 0) + own.training
    training = {
        name: np.sum([np.interp(edges, np.frombuffer(at), sums[row]) for at, sums in alike.items()], axis=0)
        / len(ranks)
        for row, name in enumerate(_TRAINING)
    }
    seconds = dict(zip(_PARTS, np.array([own.parts for own in ranks]).T, strict=True))
    means = {name: float(values.mean()) for name, values in seconds.items()}
    pauses = seconds["checkpoint"] + seconds["evaluation"]
    return RunTimes(
        Times(total=sum(means.values()), **means),
        edges,
        training,
        float(min(pauses.max() - pauses.mean(), training["communication"][-1])),
        float(seconds["checkpoint"].max()),
        float(np.mean([own.began for own in ranks])),
    )


def _edges(rows: Table) -> Values:
    """Of the rows up to the last in which a step ended."""
    count = int(np.flatnonzero(rows["steps"]).max(initial=-1)) + 1
    index, steps = rows["index"][:count], rows["steps"][:count]
    return np.append(index, index[-1] + max(float(steps[-1]), 1) if count else 0.0)


def _since(log: RankLog, end: int) -> tuple[int, int]:
    """The time after the last row of a rank that runs, hangs or was killed: in calls, and outside them."""
    if log.status == "exited" or log.stage != "job" or log.resumed_at > end or log.taken_at <= end:
        return 0, 0
    calls, is_open = log.calls, (log.calls["end"] == 0) & (log.calls["queued"] == 0)
    begins = np.where(is_open, calls["start"] + calls["lead_us"].astype(np.int64) * 1000, exposed_from(calls))
    held = int(
        np.ptp(covered(begins, np.where(is_open, log.taken_at, calls["end"]), np.array([end, log.taken_at])))
    )
    return held, log.taken_at - end - held
