"""Ranks that are slower than their peers: which of them were so at any time in the run, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class _Lateness:
    """How the lateness that the window shows of a rank appears in the history, interval by interval."""

    late: Values
    steady: Values
    """`late` without rare stops, and without the extra time of earlier spells that were far worse."""
    window: int
    """The first interval that the window's figure covers."""
    start: int
    """The first interval with this lateness, which may have begun before the window."""
    covered: NDArray[np.bool_]
    """The intervals from `start` on, except those of the worse spells."""

    @classmethod
    def of(cls, job: Job, histories: Histories, suspect: Suspect, peers: list[int]) -> "_Lateness":
        usual = lower_median(histories.compute[peers])
        late, scale = histories.compute[histories.rows[suspect.position]] - usual, _scale(histories, usual)
        window = histories.first_interval(window_span(job, suspect.position, suspect.since))
        capped, now, intervals = winsorized(late), winsorized((late / scale)[window:]), np.arange(len(late))
        most = np.maximum(now.max() * scale, winsorized(late[window:]).max())
        is_worse = (intervals < window) & (capped > thresholds.WORSE_SPELL_RATIO * most)
        steady = np.where(is_worse, now.mean() * scale, capped)
        # It reaches back as far as the rank was, on the whole, at least half as costly as it is now.
        evidence = steady - (winsorized(histories.lengths) - (capped - steady)) * suspect.share / 2
        start = int(np.cumsum([0, *evidence[:window]]).argmin()) if suspect.from_start else window
        return cls(late, steady, window, start, (intervals >= start) & ~is_worse)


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
    own, lengths = _Lateness.of(job, histories, suspect, peers), histories.lengths
    # Its own rare stops, and the intervals in which it waits for another rank's, are another finding.
    usual = own.covered & (lengths <= thresholds.LONG_STOP_RATIO * winsorized(lengths))
    usual = usual if usual.any() else own.covered
    is_steady = np.median(own.late[usual]) > own.steady[usual].mean() / 4
    found = replace(unexplained, ns_per_step=histories.per_step(own.steady[usual].sum(), usual))
    earlier = histories.span(slice(own.start, None))
    if own.start < own.window and earlier.ns > 1.1 * span.ns:
        now, then = (max(own.steady[n:].sum(), 1) / lengths[n:].sum() for n in (own.window, own.start))
        found = replace(found, span=earlier, share=min(suspect.share * then / now, 1))
    elif earlier.ns > thresholds.COARSE_HISTORY_RATIO * span.ns:
        found = unexplained
    return explain(histories, [at], peers, usual, found, may_stop=not is_steady) or [unexplained]


def in_the_history(
    job: Job, layout: Layout, histories: Histories, blamed: Sequence[Suspect], lasting: bool
) -> Iterator[Slowdown]:
    """Ranks that stop now and then, or that were slow for a part of the run and no longer are.

    With `lasting`, also those that always were: the window has too few steps to show them.
    """
    compute, lengths = histories.compute, histories.lengths
    known = {suspect.position: suspect for suspect in blamed}
    for members in {id(own): own for own in map(layout.peers, histories.rows)}.values():
        members = [member for member in members if member in histories.rows]
        if len(peers := _rows(histories, members)) < 2:
            continue
        usual = lower_median(compute[peers])
        late, scale = compute[peers] - usual, _scale(histories, usual)
        if not lasting:
            # A lasting difference is the window's to judge, so each rank's usual one is taken out.
            ratios, window = late / scale, histories.first_interval(window_span(job, members[0]))
            level = np.minimum(np.quantile(ratios, 0.25, axis=1), np.median(ratios[:, window:], axis=1))
            late -= np.maximum(level, 0)[:, None] * scale
        for index, member in enumerate(members):
            if member in known:  # where its finding reaches, only rare stops are new
                covered = _Lateness.of(job, histories, known[member], peers).covered
                late[index, covered] -= 2 * np.maximum(winsorized(late[index, covered]), 0)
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


def _scale(histories: Histories, usual: Values) -> Values:
    """What a lasting difference grows with: the peers' work or, if they are nearly idle, the interval."""
    return np.maximum(usual, histories.lengths / 10)


def _rows(histories: Histories, positions: list[int]) -> list[int]:
    return [histories.rows[at] for at in positions if at in histories.rows]


def typical(values: Values) -> float:
    return float(lower_median(values))
