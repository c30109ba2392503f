"""Work that is shared unevenly among a pipeline's stages, and waiting that no one rank explains."""

from collections.abc import Iterator

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.claim import Claim, placed
from rankwise.logging._analysis.findings.rules.work import SIZES
from rankwise.logging._analysis.findings.series import Series
from rankwise.logging._analysis.ledger.ledger import WORK, Ledger, Rows
from rankwise.logging._model.profile import Values

_CORRELATED = 0.5


def heavy_stages(ledger: Ledger) -> Iterator[Claim]:
    """A stage's work does not go away, so its cost is what sharing the work out evenly would save."""
    stages = list(ledger.sets_of(ledger.layout.stage))
    for team in ledger.sets_of(ledger.layout.team):
        own = [stage for stage in stages if ledger.is_pipelined(stage[0]) and stage[0] in team]
        if len(own) < 2:
            continue
        means = np.array([ledger.sum_of(WORK)[stage].mean(axis=0) for stage in own])
        work = Series.of(ledger, means).steady @ ledger.steps
        usual, top = np.quantile(work, 0.5, method="lower"), work.max()
        heavy = work >= max(usual * thresholds.UNEQUAL_RATIO, (usual + top) / 2, 1)
        heavy &= np.quantile(means - np.quantile(means, 0.5, axis=0, method="lower"), 0.25, axis=1) > 0
        if heavy.any():
            # A rank that has no peer and no phases may just be slow, and then its extra time would go away.
            may_be_slow = len(own) == len(team) and ledger.phases is None
            per_step = ((work - usual) * heavy if may_be_slow else work - work.mean()) / ledger.steps.sum()
            cut = np.sum(
                [placed(ledger, stage, ns * ledger.steps) for stage, ns in zip(own, per_step, strict=True)],
                axis=0,
            )
            rows = np.concatenate([stage for stage, is_heavy in zip(own, heavy, strict=True) if is_heavy])
            ratio = float(top / usual) if usual > top / 100 else None
            yield Claim("stage", "compute", cut, rows, "peers", thresholds.PEER_SHARE, ratio=ratio)


def unexplained_waiting(ledger: Ledger) -> Iterator[Claim]:
    """Each step waits for its last rank. Only if the batches differ is that known to be more than jitter.

    In a pipeline, bubbles are waiting by design, and the replay tells how much even work would save.
    """
    stages = list(ledger.sets_of(ledger.layout.stage))
    for team in ledger.sets_of(ledger.layout.team):
        cut = np.zeros_like(ledger.busy)
        for stage in (own for own in stages if own[0] in team):
            cut[stage] = ledger.busy[stage] - ledger.busy[stage].mean(axis=0)
        is_pipeline, lost = ledger.is_pipelined(team[0]), cut.max(axis=0)
        slack = None if is_pipeline else np.maximum(ledger.ns["waiting"][team].min(axis=0), 0)
        stalls = np.argsort(lost)[1 - thresholds.MIN_REPEATS :]  # too few to be a pattern
        cut[:, stalls] *= np.minimum(np.median(lost) / np.maximum(lost[stalls], 1), 1) if len(lost) > 4 else 1
        if label := _differing_data(ledger, team, cut):
            yield Claim(
                "imbalance",
                "compute",
                cut,
                team,
                "in turn",
                thresholds.FINDING_SHARE,
                slack=slack,
                label=label,
            )
        else:
            yield Claim("unknown", "compute", cut, team, "in turn", thresholds.NOISE_SHARE, slack=slack)


def _differing_data(ledger: Ledger, team: Rows, late: Values) -> str:
    """The gauge that rises and falls with the lateness, or `stages` if those are late together."""
    for name in SIZES:
        sizes = ledger.gauges[name][team]
        if (has := sizes.any(axis=1)).sum() > 1:
            beyond = sizes[has] - sizes[has].mean(axis=0)
            differs = (
                np.ptp(sizes[has], axis=0).sum()
                > (thresholds.UNEQUAL_RATIO - 1) * sizes[has].mean(axis=0).sum()
            )
            if differs and _correlation(_centred(beyond), _centred(late[team[has]])) >= _CORRELATED:
                return name
    pipelines = [own for own in ledger.sets_of(ledger.layout.pipeline) if len(own) > 1 and own[0] in team]
    firsts, lasts = (_centred(late[[own[end] for own in pipelines]]) for end in (0, -1))
    return "stages" if pipelines and _correlation(firsts, lasts) >= _CORRELATED else ""


def _centred(values: Values) -> Values:
    centred: Values = values - values.mean(axis=1, keepdims=True)
    return centred


def _correlation(first: Values, second: Values) -> float:
    return float((first * second).sum() / max(np.sqrt((first**2).sum() * (second**2).sum()), 1))
