"""Ranks that are slower than their peers: which of them were so at any time in the run, and why."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.causes.histories import Chosen, Histories, Values, costliest_run
from rankwise.logging._analysis.causes.slowdown import Slowdown, Span
from rankwise.logging._analysis.stages import Layout
from rankwise.logging._analysis.stragglers.lateness import Suspect, lower_median, winsorized
from rankwise.logging._model.job import Job
from rankwise.logging._model.summary import Cause


def window_span(job: Job, position: int, since: int = 0) -> Span:
    log = job.logs[position]
    calls = log.calls[min(int(np.searchsorted(log.calls["start"], since)), len(log.calls) - 1) :]
    last = min(int(calls["step"][-1]), log.first_step + log.steps - 1)
    steps = (int(calls["step"][0]), last) if log.steps else None
    return Span(steps, max(float(calls["end"].max() - calls["start"][0]), 1))


def of_straggler(
    job: Job, layout: Layout, histories: Histories | None, suspect: Suspect, step_ns: float | None
) -> list[Slowdown]:
    """The causes of a rank that the window shows to be slow."""
    at, is_gc = suspect.position, suspect.gc_share >= thresholds.GC_MAJORITY
    span = replace(window_span(job, at, suspect.since), began_later=not suspect.from_start)
    unexplained = Slowdown("gc" if is_gc else "unknown", [at], suspect.share, span, "peers")
    unexplained = replace(unexplained, ns_per_step=step_ns and step_ns * suspect.share)
    if histories is None or at not in histories.rows or len(peers := _rows(histories, layout.peers(at))) < 2:
        return [unexplained]
    late = histories.compute[histories.rows[at]] - lower_median(histories.compute[peers])
    steady, lengths = winsorized(late), winsorized(histories.lengths)
    chosen = slice(costliest_run(steady - lengths * suspect.share / 2).start, None)
    if suspect.from_start:  # of the window, so the history may know of an earlier beginning
        earlier = histories.span(chosen)
        span = earlier if earlier.ns > 1.1 * span.ns else span
    # Its own rare stops, and the intervals in which it waits for another rank's, are another finding.
    usual = histories.lengths <= thresholds.LONG_STOP_RATIO * lengths
    usual[: chosen.start * span.began_later] = False
    is_steady = np.median(late[usual]) > steady[usual].mean() / 4 if usual.any() else False
    found = replace(unexplained, span=span, ns_per_step=histories.per_step(steady[usual].sum(), usual))
    return explain(histories, [at], peers, usual, found, may_stop=not is_steady) or [unexplained]


def in_the_history(
    layout: Layout, histories: Histories, known: set[int], lasting: bool
) -> Iterator[Slowdown]:
    """Ranks that stop now and then, or that were slow for a part of the run and no longer are.

    With `lasting`, also those that always were: the window has too few steps to show them.
    """
    compute, lengths = histories.compute, histories.lengths
    for members in {id(own): own for own in map(layout.peers, histories.rows)}.values():
        members = [member for member in members if member in histories.rows]
        if len(peers := _rows(histories, members)) < 2:
            continue
        # A lasting difference is the window's to judge, so each rank's usual one is taken out.
        late = compute[peers] - lower_median(compute[peers])
        if not lasting:
            late -= np.maximum(np.quantile(late / lengths, 0.25, axis=1, keepdims=True), 0) * lengths
        rows = [index for index, member in enumerate(members) if member in known]
        late[rows] -= 2 * np.maximum(winsorized(late[rows]), 0)  # of those, only rare stops are new
        noise = lower_median(np.quantile(np.abs(late), 0.75, axis=1))
        is_late = late >= np.maximum(
            thresholds.EPISODE_LATE_SHARE * lengths, thresholds.EPISODE_OVER_NOISE * noise
        )
        # Lateness costs only while the others are blocked.
        waited = histories.columns["communication"][peers].max(axis=0)
        lost = np.minimum(late, waited) * is_late
        costs = lost.sum(axis=1)
        least = max(histories.least_cost(lengths.sum()), thresholds.EPISODE_OVER_NOISE * lower_median(costs))
        mostly_late = is_late.sum(axis=1) >= max(thresholds.MIN_STEPS, len(lengths) / 2)
        is_steady = lasting & mostly_late & (costs >= thresholds.MIN_TOTAL_NS)
        for index in np.flatnonzero((costs >= least) | is_steady).tolist():
            yield from _episode(histories, members[index], peers, lost[index])


def _episode(histories: Histories, at: int, peers: list[int], lost: Values) -> list[Slowdown]:
    """`lost` is what the rank cost in each interval. A spell that holds most of that is named."""
    is_late, cost = lost > 0, float(lost.sum())
    run = costliest_run(lost - cost / len(lost))
    is_spell = is_late[run].sum() >= max(histories.least_intervals, (run.stop - run.start) / 2)
    chosen = run if is_spell and lost[run].sum() >= thresholds.EPISODE_SPELL_SHARE * cost else slice(None)
    span = histories.span(chosen)
    share = cost / (histories.lengths.sum() if span.has_ended else span.ns)
    found = Slowdown("unknown", [at], min(share, 1), span, "peers", histories.per_step(cost, chosen))
    return explain(histories, [at], peers, is_late, found) or [found]


def explain(
    histories: Histories,
    positions: list[int],
    peers: list[int],
    chosen: Chosen,
    found: Slowdown,
    may_stop: bool = True,
) -> list[Slowdown]:
    """`found`, divided among the causes on which these ranks spent more time than their peers."""
    rows, causes = _rows(histories, positions), histories.causes(chosen)
    others = [row for row in peers if row not in rows]
    if not rows or not others:
        return []
    own = {name: float(values[rows].mean()) for name, values in causes.items()}
    usual = {name: float(lower_median(values[others])) for name, values in causes.items()}
    has_more = usual["batches"] and own["batches"] >= usual["batches"] * thresholds.BATCHES_RATIO + 1
    if has_more and found.cause != "stage":
        # The extra batches are shared out, and do not go away.
        share = found.share * len(others) / (len(rows) + len(others))
        return [replace(found, cause="imbalance", share=share, ratio=own["batches"] / usual["batches"])]
    extra = growth(own, usual)
    is_in_forward = extra["forward"] > thresholds.UNSAMPLED_FORWARD_SHARE * extra["compute"]
    slowdowns = []
    for cause, part in divide(extra, histories.on_device).items():
        if cause == "compute" and is_in_forward and not histories.profiles[rows[0]].lines:
            cause = "unknown"  # without samples, a forward pass cannot be told from the code around it
        where = histories.hottest(cause, rows, others)
        stops = histories.stops(rows[0], where) if cause == "code" and may_stop else None
        ns = found.ns_per_step and found.ns_per_step * part
        slowdowns.append(
            replace(found, cause=cause, share=found.share * part, ns_per_step=ns, where=where, stops=stops)
        )
        if stops:  # they are counted over the whole run
            span = histories.span(slice(None))
            slowdowns[-1] = replace(slowdowns[-1], span=span, share=min(stops.count * stops.ns / span.ns, 1))
    return slowdowns


def growth(now: dict[str, float], usual: dict[str, float]) -> dict[str, float]:
    """The extra time of each cause. Waiting for a core that only grows with the work counts as work."""
    extra = {name: now[name] - usual[name] for name in now}
    more_work = max(extra["busy"] - extra["cpu"], 0)
    extra["cpu"] -= more_work * usual["cpu"] / max(usual["busy"] - usual["cpu"], 1)
    return extra


def divide(extra: dict[str, float], on_device: bool) -> dict[Cause, float]:
    """The part of some extra time that each cause has. Minor causes are left out."""
    phases: dict[Cause, float] = {"input": extra["input"], "compute": extra["compute"], "code": extra["code"]}
    phases = {cause: ns for cause, ns in phases.items() if ns > 0}
    if (total := extra["busy"]) <= 0 or not phases:
        return {}
    parts: dict[Cause, float] = {}
    overlays: tuple[Cause, ...] = ("gc", "cpu")
    for cause in overlays:
        # A device hides the host's pauses while it has work, so they count only if they match the delay.
        part = extra[cause] / total
        matches = 1 / thresholds.DEVICE_PAUSE_RATIO <= part <= thresholds.DEVICE_PAUSE_RATIO
        if matches if on_device else part >= thresholds.MINOR_CAUSE_RATIO:
            parts[cause] = min(part, 1 - sum(parts.values()))
    rest = 1 - sum(parts.values())
    parts |= {cause: rest * ns / sum(phases.values()) for cause, ns in phases.items()}
    major = {cause: part for cause, part in parts.items() if part >= thresholds.MINOR_CAUSE_RATIO}
    return {cause: part / sum(major.values()) for cause, part in major.items()}


def _rows(histories: Histories, positions: list[int]) -> list[int]:
    return [histories.rows[at] for at in positions if at in histories.rows]


def typical(values: Values) -> float:
    return float(lower_median(values))
