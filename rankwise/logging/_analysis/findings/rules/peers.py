"""A rank against the ranks that do the same work."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.claim import Claim, cause_of, extent, main_rows, placed
from rankwise.logging._analysis.findings.rules.work import divided, size_ratio
from rankwise.logging._analysis.findings.series import Series, noise_of, spells
from rankwise.logging._analysis.ledger.ledger import WORK, Ledger, Rows
from rankwise.logging._model.profile import Values

_LEAST_SHARES = {
    ("input",): thresholds.PEER_SHARE,
    ("gc",): thresholds.PEER_SHARE,
    ("cpu",): thresholds.NOISE_SHARE,
    WORK: thresholds.PEER_SHARE,
}
_TIMES_THE_JITTER = 2


def slow_ranks(ledger: Ledger) -> Iterator[Claim]:
    for accounts, least_share in _LEAST_SHARES.items():
        ns = ledger.sum_of(accounts)
        for stage in ledger.sets_of(ledger.layout.stage):
            if len(stage) > 1 and ns[stage].any():
                yield from _in_stage(ledger, stage, accounts, Series.of(ledger, ns[stage]), least_share)


def _in_stage(
    ledger: Ledger, stage: Rows, accounts: tuple[str, ...], series: Series, least_share: float
) -> Iterator[Claim]:
    """Where step times vary, small lasting differences are common too, and must be larger."""
    usual, excess = _against_the_usual(ledger, series.steady)
    jitter = float(series.jitter[usual].mean())
    least_share = float(
        np.clip(
            _TIMES_THE_JITTER * jitter / ledger.step_ns,
            least_share,
            max(least_share, thresholds.FINDING_SHARE),
        )
    )
    least = least_share * float(np.median(ledger.lengths / ledger.steps - excess.max(axis=0).clip(0)))
    least = max(least, thresholds.STEP_NS / 4)
    sums = np.cumsum(np.pad(excess - least / 2, ((0, 0), (1, 0))), axis=1)
    is_candidate = (sums - np.minimum.accumulate(sums, axis=1)).max(
        axis=1
    ) > least + thresholds.DEVIATIONS * jitter

    raw = series.steady + series.stops / ledger.steps
    found: dict[tuple[bool, ...], tuple[list[slice], Values]] = {}
    for row in np.flatnonzero(is_candidate).tolist():
        left = excess[row].copy()
        peer = next((own for own in usual.tolist() if own != row), row - 1)
        for span, base in spells(left, least, noise_of(raw[row] - raw[peer]), len(stage)):
            began_later, has_ended = extent(ledger, span)
            span = slice(span.start * began_later, span.stop if has_ended else len(left))
            own = left[span] - base
            # Once mended it would still vary as its peers do.
            kept = (
                min(np.sqrt(2) * series.steady[usual[0]][span].std() / max(own.std(), 1), 1) if jitter else 0
            )
            own -= (own - np.average(own, weights=ledger.steps[span])) * kept
            spans, cut = found.setdefault((began_later, has_ended, base > 0), ([], np.zeros_like(excess)))
            spans.append(span)
            cut[row, span] += own * ledger.steps[span]
            left[span] -= own

    for spans, cut in found.values():
        span = slice(min(own.start for own in spans), max(own.stop for own in spans))
        rows, whole = stage[main_rows(cut.sum(axis=1))], placed(ledger, stage, cut)
        peers = (
            np.setdiff1d(stage[usual], rows)
            if len(np.setdiff1d(stage[usual], rows))
            else np.setdiff1d(stage, rows)
        )
        claim = Claim(cause_of(accounts[0]), accounts[0], whole, rows, "peers", _LEAST_SHARES[accounts], span)
        if accounts != WORK:
            yield claim
        elif len(peers) and (unequal := size_ratio(ledger, (rows, span), (peers, span))):
            # The extra batches are shared out, and do not go away.
            whole[stage] -= whole[stage].mean(axis=0)
            yield Claim(
                "imbalance",
                "compute",
                whole,
                rows,
                "peers",
                claim.least_share,
                span,
                ratio=unequal[1],
                label=unequal[0],
            )
        else:
            yield from divided(ledger, claim, partial(_beyond, peers if len(peers) else stage, span))


def _beyond(peers: Rows, span: slice, ns: Values) -> Values:
    excess: Values = (ns - ns[peers].mean(axis=0))[:, span]
    return excess


def _against_the_usual(ledger: Ledger, steady: Values) -> tuple[Rows, Values]:
    """The usual ranks are the middling ones or, where most are far slower than a few, those few."""
    count, recent = len(steady), steady[:, -max(len(ledger.steps) // 10, thresholds.MIN_REPEATS) :]
    order, few, middle = np.argsort(steady @ ledger.steps), max(count // 8, 1), (count + 1) // 2
    gap = max(own[order[middle - 1]].mean() - own[order[:few]].mean() for own in (steady, recent))
    usual = order[:few] if gap >= thresholds.FINDING_SHARE * ledger.step_ns else order[count // 4 : middle]
    excess = steady - steady[usual].mean(axis=0)
    if len(usual) == 1:  # it may have had a slow spell of its own
        excess[usual] = steady[usual] - steady[order[int(usual[0] == order[0])]]
    return usual, excess
