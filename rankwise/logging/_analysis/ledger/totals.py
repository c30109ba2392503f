"""The whole time of the average rank, from its process's start to its log's end."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from rankwise.logging._model.profile import NO_CORE, columns_of, lengths_of
from rankwise.logging._model.records import RankLog, exposed_from
from rankwise.logging._model.spans import covered
from rankwise.logging._model.summary import Times

_PARTS = [own.name for own in fields(Times) if own.name not in ("total", "repeated", "down")]


def times_of(logs: Sequence[RankLog]) -> Times | None:
    """None unless the logs have accounts. Time without a core goes back to the account in which it fell."""
    by_rank = []
    for log in logs:
        if log.profile is not None:
            rows = log.profile.history
            sums = {name: float(values.sum()) for name, values in columns_of(rows).items()}
            own = {name: sums[name] + sums.get(NO_CORE.get(name, ""), 0) for name in _PARTS}
            in_calls, rest = _since(log, int(rows["begin"][-1] + lengths_of(rows[-1:])[0]))
            own["communication"] += in_calls
            own["other"] += sums["gc"] + rest
            by_rank.append(list(own.values()))
    if not by_rank:
        return None
    seconds = np.mean(by_rank, axis=0) / 1e9
    return Times(total=float(seconds.sum()), **dict(zip(_PARTS, seconds.tolist(), strict=True)))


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
