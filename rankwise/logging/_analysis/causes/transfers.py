"""Time lost to moving data: transfer that computing does not hide, and groups whose links are slow."""

from collections.abc import Iterator

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.arrivals import Arrivals, Lengths
from rankwise.logging._analysis.causes.slow_ranks import typical, window_span
from rankwise.logging._analysis.causes.slowdown import Slowdown
from rankwise.logging._analysis.groups import group_rows, label_of
from rankwise.logging._analysis.matching import Match
from rankwise.logging._analysis.steps import warmup_calls
from rankwise.logging._analysis.stragglers.attribution import WaitAttribution
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import Table, exposed_from
from rankwise.logging._model.totals import by_row


def exposed_transfer(
    job: Job, arrivals: Arrivals, attribution: WaitAttribution, step_ns: float | None
) -> Iterator[Slowdown]:
    logs = {at: log for at, log in enumerate(job.logs) if log.calls["end"][warmup_calls(log) :].any()}
    if len(logs) < 2 or step_ns is None or any(log.version == 1 for log in logs.values()):
        return  # format 1 does not say what was exposed
    spans = {at: window_span(job, at, int(log.calls["start"][warmup_calls(log)])) for at, log in logs.items()}
    shares = np.array([attribution.transfer[at] / span.ns for at, span in spans.items()])
    share, at = typical(shares), list(spans)[int(np.argsort(shares)[(len(shares) - 1) // 2])]
    share *= _steady_part(logs[at].calls, arrivals.least[job.part(at)])
    is_long_enough = spans[at].ns >= thresholds.MIN_STEPS * step_ns
    if (
        is_long_enough
        and share >= thresholds.FINDING_SHARE
        and share * step_ns >= thresholds.COMMUNICATION_NS
    ):
        label = group_rows([logs[at]])[0].label
        yield Slowdown(
            "communication", list(logs), min(share, 1), spans[at], "nothing", share * step_ns, label=label
        )


def _steady_part(calls: Table, least: Lengths) -> float:
    """A link takes about as long for each call of one size. Far longer times are a busy host's scheduling."""
    exposed = ~np.isnan(least) & (exposed_from(calls) < calls["end"])
    calls, least = calls[exposed], least[exposed]
    steady = sum(
        np.minimum(least[index], thresholds.STEADY_TRANSFER_RATIO * np.quantile(least[index], 0.25)).sum()
        for _, index in by_row(calls["op"], np.frexp(calls["bytes"])[1])
    )
    return float(steady / max(least.sum(), 1))


def slow_links(job: Job, matches: list[Match], arrivals: Arrivals) -> Iterator[Slowdown]:
    """Groups are compared if they have one label and move the most bytes in calls of one kind and size."""
    alike: dict[tuple[str, int, int, int], list[tuple[Match, list[float]]]] = {}
    for found in matches:
        at, group = found.channel.members[0], job.groups[found.channel.group]
        calls, least = job.logs[at].calls[found.index[0]], arrivals.least[job.part(at)][found.index[0]]
        kinds, counts = np.unique(calls["bytes"] * 32 + calls["op"], return_counts=True)
        kind = int(kinds[(kinds // 32 * (counts >= thresholds.MIN_STEPS)).argmax()])
        times = least[calls["bytes"] * 32 + calls["op"] == kind]
        if not found.channel.is_pair and len(times) >= thresholds.MIN_STEPS:
            key = label_of(group, job.world_size), len(group.ranks), *divmod(kind, 32)
            alike.setdefault(key, []).append((found, np.quantile(times, [0.25, 0.5, 0.75]).tolist()))
    for (label, *_), groups in alike.items():
        _, usual, usual_high = (typical(column) for column in np.array([times for _, times in groups]).T)
        slow = [
            (found, times[1] / max(usual, 1))
            for found, times in groups
            if times[1] >= usual * thresholds.LINK_RATIO and times[0] > usual_high
        ]
        if not slow:
            continue
        worst, ratio = max(slow, key=lambda entry: entry[1])
        at, index = worst.channel.members[0], worst.index[0]
        calls, least = job.logs[at].calls[index], arrivals.least[job.part(at)][index]
        saved = np.minimum(least * (1 - 1 / ratio), calls["end"] - exposed_from(calls))
        span = window_span(job, at, int(calls["start"][0]))
        if (share := float(saved.sum()) / span.ns) >= thresholds.LINK_COST_SHARE:
            positions = sorted({member for found, _ in slow for member in found.channel.members})
            yield Slowdown("link", positions, min(share, 1), span, "peers", ratio=ratio, label=label)
