"""Causes that all ranks share, which comparing ranks cannot show: present throughout, or since a change."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.causes.histories import Histories, costliest_run
from rankwise.logging._analysis.causes.slow_ranks import divide, growth, typical
from rankwise.logging._analysis.causes.slowdown import Slowdown
from rankwise.logging._model.summary import Cause


def throughout(histories: Histories) -> Iterator[Slowdown]:
    """Time in the loader, in other code, in garbage collection or without a core, which could all be zero."""
    whole = slice(None)
    causes, span, positions = histories.causes(whole), histories.span(whole), np.array(list(histories.rows))
    if histories.steps(whole) < thresholds.MIN_STEPS:
        return
    least: dict[Cause, float] = {"input": thresholds.FINDING_SHARE, "code": thresholds.FINDING_SHARE}
    if not histories.on_device:  # where the host's pauses may be hidden
        least |= {"gc": thresholds.FINDING_SHARE, "cpu": thresholds.ALL_CPU_SHARE}
    for cause, needed in least.items():
        ns = typical(causes[cause])
        rows = np.flatnonzero(causes[cause] >= ns / 2).tolist()
        where, typical_row = histories.hottest(cause, rows), int(np.abs(causes[cause] - ns).argmin())
        stops = histories.stops(typical_row, where) if cause == "code" else None
        if stops:
            ns = min(ns, stops.count * stops.ns)
        elif cause == "code":
            is_the_work = typical(causes["compute"]) < needed * span.ns  # the program does little else
            if where is None or is_the_work:
                continue
            needed = thresholds.STEADY_CODE_SHARE
        if ns >= needed * span.ns and (per_step := ns / histories.steps(whole)) >= thresholds.FINDING_NS:
            yield Slowdown(
                cause, positions[rows].tolist(), min(ns / span.ns, 1), span, "nothing", per_step, where, stops
            )


def since_a_change(histories: Histories) -> Iterator[Slowdown]:
    """A part of the run in which every rank's steps took longer than in the rest."""
    lengths, steps = histories.lengths, np.median(histories.columns["steps"], axis=0)
    if len(lengths) < 2 * thresholds.CHANGE_MIN_INTERVALS or not steps.all():
        return
    logs = np.log(lengths / steps)
    is_coarse = histories.least_intervals == 1
    low, high = np.quantile(logs, [0.05, 1 if is_coarse else 0.95])
    least_ratio = thresholds.LONG_INTERVAL_RATIO if is_coarse else thresholds.CHANGE_RATIO
    # Only the side of the midpoint counts, so that a few long stops do not pass for a change.
    run = costliest_run(np.where(logs > (low + high) / 2, 1.0, -1.0))
    before = np.arange(len(lengths)) < run.start
    inside = run.stop - run.start
    if inside < histories.least_intervals or before.sum() < thresholds.CHANGE_MIN_INTERVALS:
        return
    if np.quantile(logs[run], 0.25) - np.quantile(logs[before], 0.75) < np.log(least_ratio) / 2:
        return
    ratio = float(np.exp(np.median(logs[run]) - np.median(logs[before])))
    span = replace(histories.span(run), began_later=True)
    lost = span.ns * (1 - 1 / ratio)
    whole = lengths.sum() if span.has_ended else span.ns
    if ratio < least_ratio or lost < histories.least_cost(whole):
        return
    usual = logs <= np.median(logs[run]) + np.log(thresholds.LONG_STOP_RATIO)
    during, before = usual & ~before & (np.arange(len(logs)) < run.stop), usual & before
    if not before.any():
        return
    count, lost = histories.steps(during), lost * lengths[during].sum() / span.ns
    now, then, scale = histories.causes(during), histories.causes(before), count / histories.steps(before)
    extra = growth(
        {name: typical(now[name]) for name in now}, {name: typical(then[name]) * scale for name in now}
    )
    # If one rank has slowed, the others wait longer and that one does not.
    transfer = float((now["communication"] - then["communication"] * scale).min())
    parts = {cause: part * extra["busy"] for cause, part in divide(extra, histories.on_device).items()}
    parts["communication"] = transfer if transfer >= lost / 2 else 0
    for cause, ns in parts.items():
        if ns >= lost * thresholds.MINOR_CAUSE_RATIO:
            where, share = histories.hottest(cause, range(len(histories.rows))), min(ns / whole, 1)
            yield Slowdown(cause, list(histories.rows), share, span, "before", ns / count, where, ratio=ratio)
