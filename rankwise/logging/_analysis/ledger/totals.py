"""The whole time of the average rank, from its process's start to its log's end."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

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


def run_times(logs: Sequence[RankLog]) -> RunTimes | None:
    """None unless the logs have accounts. Time without a core goes back to the account in which it fell."""
    histories = [(log, log.profile.history) for log in logs if log.profile is not None]
    if not histories:
        return None
    edges = _edges(max((rows for _, rows in histories), key=lambda rows: rows["index"][-1]))
    by_rank, training = [], {name: np.zeros(len(edges)) for name in _TRAINING}
    for log, rows in histories:
        columns, own_edges = columns_of(rows), _edges(rows)
        parts = {name: columns[name] + columns.get(NO_CORE.get(name, ""), 0) for name in _PARTS}
        parts["other"] = parts["other"] + columns["gc"]
        for name, sums in training.items():
            before = np.append(0, parts[name][: len(own_edges) - 1].cumsum())
            sums += np.interp(edges, own_edges, before) / 1e9 / len(histories)
        own = {name: float(values.sum()) for name, values in parts.items()}
        in_calls, rest = _since(log, int(rows["begin"][-1] + lengths_of(rows[-1:])[0]))
        own["communication"] += in_calls
        own["other"] += rest
        by_rank.append(list(own.values()))
    seconds = dict(zip(_PARTS, np.array(by_rank).T / 1e9, strict=True))
    means = {name: float(values.mean()) for name, values in seconds.items()}
    pauses = seconds["checkpoint"] + seconds["evaluation"]
    return RunTimes(
        Times(total=sum(means.values()), **means),
        edges,
        training,
        float(min(pauses.max() - pauses.mean(), training["communication"][-1])),
        float(seconds["checkpoint"].max()),
        float(np.mean([(int(rows["begin"][0]) + log.clock_origin) / 1e9 for log, rows in histories])),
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
