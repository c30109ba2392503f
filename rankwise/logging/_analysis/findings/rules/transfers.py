"""Time lost to moving data: groups whose links are slow, and transfer that computing does not hide."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.findings.claim import Claim, claim_on, slack_with
from rankwise.logging._analysis.groups import group_rows, label_of
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._analysis.matching import Match
from rankwise.logging._model.records import exposed_from


def exposed_transfer(ledger: Ledger) -> Iterator[Claim]:
    """It must be there in a typical step: rare long transfers are a busy host's scheduling."""
    cut, job = np.maximum(ledger.ns["transfer"], 0), ledger.job
    typical = np.median(np.quantile(cut, 0.5, axis=0, method="lower") / ledger.steps)
    least = max(thresholds.FINDING_SHARE * ledger.step_ns, thresholds.TRANSFER_NS)
    if job.capabilities.exposure and job.capabilities.peers and typical >= least:
        label = group_rows([job.logs[ledger.positions[0]]])[0].label
        claim = claim_on("communication", {"transfer": cut}, slack=slack_with(ledger, cut), label=label)
        yield replace(claim, rows=np.arange(len(cut)))


def slow_links(ledger: Ledger, matches: list[Match], arrivals: Arrivals) -> Iterator[Claim]:
    """Groups are compared if they have one label and move the most bytes in calls of one kind and size."""
    job, row_of = ledger.job, {at: row for row, at in enumerate(ledger.positions)}
    alike: dict[tuple[str, int, int], list[tuple[Match, list[float]]]] = {}
    for found in matches:
        at, group = found.channel.members[0], job.groups[found.channel.group]
        calls, least = job.logs[at].calls[found.index[0]], arrivals.least[job.part(at)][found.index[0]]
        kinds, counts = np.unique(calls["bytes"] * 32 + calls["op"], return_counts=True)
        kind = int(kinds[(kinds // 32 * (counts >= thresholds.MIN_STEPS)).argmax()])
        times = least[(calls["bytes"] * 32 + calls["op"] == kind) & ~np.isnan(least)]
        if not found.channel.is_pair and len(times) >= thresholds.MIN_STEPS:
            key = label_of(group, job.world_size), len(group.ranks), kind
            alike.setdefault(key, []).append((found, np.quantile(times, [0.25, 0.5, 0.75]).tolist()))
    for (label, *_), groups in alike.items():
        _, usual, usual_high = np.quantile([times for _, times in groups], 0.5, axis=0, method="lower")
        cut, ratios = np.zeros_like(ledger.busy), []
        for found, (low, middle, _) in groups:
            if middle >= usual * thresholds.LINK_RATIO and low > usual_high:
                ratios.append(middle / max(usual, 1))
                at, index = found.channel.members[0], found.index[0]
                calls, least = job.logs[at].calls[index], arrivals.least[job.part(at)][index]
                saved = np.nansum(
                    np.minimum(least * (1 - 1 / ratios[-1]), calls["end"] - exposed_from(calls))
                )
                share = saved / max(calls["end"].max() - job.logs[at].calls["start"][max(index[0] - 1, 0)], 1)
                cut[[row_of[at] for at in found.channel.members if at in row_of]] = share * ledger.lengths
        if cut.any():
            rows = np.flatnonzero(cut.any(axis=1))
            yield Claim(
                "link", "transfer", cut, rows, "peers", thresholds.PEER_SHARE, ratio=max(ratios), label=label
            )
