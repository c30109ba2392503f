"""Fills a job's ledger from each rank's own, and from the calls, which tell waiting from transfer."""

import numpy as np

from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.ledger.axes import Axis, axis_of
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._analysis.matching import Match
from rankwise.logging._analysis.stages import Layout
from rankwise.logging._analysis.steps import as_phases, is_cut, is_sample, ordinals
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import ACCOUNTS, GAUGES, IDLE, NO_CORE, Values, columns_of, lengths_of
from rankwise.logging._model.records import RankLog, Table, Timing, exposed_from
from rankwise.logging._model.spans import Times, covered, disjoint

_COLUMNS = ACCOUNTS + GAUGES
_SUMS = {
    "compute": ("forward", "backward", "optimizer"),
    "cpu": tuple(NO_CORE.values()),
    **{name: (name,) for name in ("input", "other", "evaluation", "checkpoint", "compile", "gc")},
}
_BURST = 16


def ledger_of(job: Job, layout: Layout, matches: list[Match], arrivals: Arrivals) -> Ledger | None:
    """None if the ranks have too few steps in common."""
    if (axis := axis_of(job, matches)) is None:
        return None
    shape = len(axis.positions), len(axis.numbers) - 1
    recorded, from_calls = np.zeros((len(_COLUMNS), *shape)), np.zeros((5, *shape))
    for row, at in enumerate(axis.positions):
        recorded[:, row] = _recorded(job.logs[at], axis.moments[row])
        from_calls[:, row] = _from_calls(job, arrivals, at, axis.moments[row].astype(np.int64))
    columns, (held, waiting, collecting, early, in_window) = (
        dict(zip(_COLUMNS, recorded, strict=True)),
        from_calls,
    )
    ns = {name: np.sum([columns[own] for own in parts], axis=0) for name, parts in _SUMS.items()}
    ns["idle"] = np.sum([columns[IDLE[name]] for name in _SUMS["compute"]], axis=0)
    ns["compute"] -= ns["idle"]
    in_calls, ns["unknown"] = columns["communication"], np.zeros(shape)
    if not axis.by_step:
        in_calls = np.where(in_window, held, in_calls)
        _fill(ns, np.diff(axis.moments) - in_calls, collecting)
    transfer = np.minimum(held - waiting, in_calls)
    if not (is_seen := in_window.min(axis=0) > 0).all():
        before = _usual_transfer(job, layout, arrivals, axis, in_calls, held.sum(axis=1), waiting.sum(axis=1))
        transfer = np.where(is_seen, transfer, before)
    ns["waiting"] = (in_calls - transfer) * job.capabilities.peers
    ns["transfer"] = in_calls - ns["waiting"]

    columns["hidden_waiting"] = np.clip(early - waiting, 0, ns["transfer"].clip(0))

    steps, kept = _steps(axis, columns)
    phases = None if ns["unknown"].any() else as_phases(columns)
    for table in () if kept.all() else (ns, columns, phases or {}):
        table |= {name: values[:, kept] for name, values in table.items()}
    edges, gauges = np.append(kept, True), {name: columns[name] for name in (*GAUGES, "hidden_waiting")}
    numbers = axis.numbers[edges] if axis.counts_steps else None
    return Ledger(
        job, layout, axis.positions, ns, gauges, phases, steps[kept], numbers, axis.moments[:, edges]
    )


def _steps(axis: Axis, columns: dict[str, Values]) -> tuple[Values, np.ndarray]:
    """While logging is off, steps may be numbered that are not recorded."""
    steps = np.rint(columns["steps"].max(axis=0)) if axis.by_step else np.diff(axis.numbers)
    return steps, steps > 0


def _recorded(log: RankLog, moments: Values) -> Values:
    """Each moment lies a part of the way through one of the rank's own rows."""
    if log.profile is None:
        return np.zeros((len(_COLUMNS), len(moments) - 1))
    rows = log.profile.history
    own = np.array([*columns_of(rows).values()])
    ends = np.append(rows["begin"], rows["begin"][-1] + lengths_of(rows[-1:]))
    place = np.interp(moments, np.maximum.accumulate(ends), np.arange(len(ends)))
    index = np.minimum(place.astype(int), len(rows) - 1)
    sums: Values = np.maximum(np.diff(own.cumsum(axis=1)[:, index] - own[:, index] * (index + 1 - place)), 0)
    return sums


def _from_calls(job: Job, arrivals: Arrivals, position: int, moments: Times) -> list[Values]:
    """The time held in calls, waiting in them, collecting garbage and ahead of the last rank.

    The last says whether the window has the interval's calls.
    """
    log, spans = job.logs[position], (arrivals.held(job, position), arrivals.waiting(job, position))
    calls = log.calls
    held, waiting = (np.diff(covered(*own, moments)).astype(float) for own in spans)
    if is_sample(calls):
        source, untimed = _stand_ins(calls, ordinals(log))
        for sums, (begins, ends) in zip((held, waiting), (disjoint(*spans[0]), spans[1]), strict=True):
            sums += _binned(calls["start"][untimed], (ends - begins)[source], moments)
    in_window = (not is_cut(log)) | (moments[:-1] >= calls["start"].min(initial=2**62)) & (
        moments[:-1] < calls["end"].max(initial=0)
    )
    others = calls["gc_us"] * 1e3, arrivals.early[job.part(position)].astype(float)
    return [held, waiting, *(_binned(calls["start"], own, moments) for own in others), in_window]


def _binned(times: Times, values: Values | Times, moments: Times) -> Values:
    return np.bincount(np.searchsorted(moments, times), values, len(moments) + 1)[1:-1].astype(float)


def _stand_ins(calls: Table, places: Times) -> tuple[Times, Times]:
    """For each call that has no time, one of its kind from the timed burst before it, and the call itself."""
    kinds = np.unique([calls["group"], calls["op"], calls["peer"], places], axis=1, return_inverse=True)[
        1
    ].ravel()
    sources, targets = [np.arange(0)], [np.arange(0)]
    for own in np.split(order := np.argsort(kinds, kind="stable"), np.flatnonzero(np.diff(kinds[order])) + 1):
        has_time = calls["timing"][own] != Timing.UNTIMED
        timed, untimed = own[has_time], own[~has_time]
        if len(timed):
            back = np.arange(len(untimed)) % min(len(timed), max(_BURST // (places.max() + 1), 2))
            sources.append(timed[np.searchsorted(timed, untimed) - 1 - back])
            targets.append(untimed)
    return np.concatenate(sources), np.concatenate(targets)


def _fill(ns: dict[str, Values], outside_calls: Values, collecting: Values) -> None:
    """Scale the recorded accounts to the time that the calls leave. With none recorded, that is `unknown`."""
    recorded = np.sum(list(ns.values()), axis=0)
    for name in ns:
        ns[name] *= outside_calls / np.maximum(recorded, 1)
    unknown = outside_calls * (recorded < 1)
    ns["gc"] += (collecting := np.clip(collecting, 0, np.maximum(unknown, 0)))
    ns["unknown"] = unknown - collecting


def _usual_transfer(
    job: Job, layout: Layout, arrivals: Arrivals, axis: Axis, in_calls: Values, held: Values, waiting: Values
) -> Values:
    """Before the window, what even the least held rank spent in calls is divided as it is in the window.

    The other ranks' transfers differ from that one's as they do there, since some links may be slower.
    """
    steps, lengths = np.ptp(axis.numbers), np.diff(axis.moments)
    # A part of a pipeline's step says nothing of the rest, which may be all bubbles.
    is_pipelined = np.array([len(layout.pipeline[at]) > 1 for at in axis.positions])
    whole = np.maximum(held, in_calls.sum(axis=1) / steps * is_pipelined)
    least, step_ns = whole.argmin(), lengths[0].sum() / steps
    share = 1 - (waiting + whole - held)[least] / max(whole[least], 1)
    moving = np.zeros(len(held))
    for row, at in enumerate(axis.positions):
        calls = job.logs[at].calls
        ns = np.minimum(arrivals.least[job.part(at)], calls["end"] - exposed_from(calls))
        if (matched := ns >= 0).any():
            moving[row] = ns[matched].sum() / max(np.ptp(calls["end"][matched]), step_ns, 1)
    beyond = (moving - moving[least])[:, None] * lengths
    transfer: Values = np.minimum((in_calls.min(axis=0) * share + beyond).clip(0), in_calls)
    return transfer
