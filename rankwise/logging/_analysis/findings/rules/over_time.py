"""Now against before: steps that stand out from their neighbours, and every rank's slowing down."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.claim import Claim, cause_of, main_rows, placed
from rankwise.logging._analysis.findings.rules.work import divided, size_ratio
from rankwise.logging._analysis.findings.series import Series, noise_of, smooth, spells
from rankwise.logging._analysis.ledger.ledger import WORK, Ledger, Rows
from rankwise.logging._analysis.steps import is_sample
from rankwise.logging._model.profile import Values

_BY_CHANCE = 0.01
_ALONE_RATIO = 5
_LEAST_INTERVALS = 5


def stops(ledger: Ledger) -> Iterator[Claim]:
    """Computing that all ranks do in some steps is the program's design, and in turn it is their jitter."""
    everyone = np.arange(len(ledger.positions))
    if is_sample(ledger.job.logs[0].calls):  # single steps are then estimates
        return
    for accounts in (("input",), WORK):
        cut = (series := Series.of(ledger, ledger.sum_of(accounts))).stops
        if ledger.on_device and accounts != WORK:
            # A loader that is always slow shows for longer after a sync, when the device has no work queued.
            is_slow = series.steady >= thresholds.PEER_SHARE * ledger.step_ns
            cut = cut * ~(is_slow & (cut < ledger.step_ns))
        claim = Claim("input", "input", cut, everyone, "nothing", thresholds.FINDING_SHARE, is_stops=True)
        for own in divided(ledger, claim, partial(_in_stops, ledger, cut)) if accounts == WORK else [claim]:
            is_alone = _are_alone(ledger, own.cut)
            peaks = main_rows(own.cut.max(axis=0))
            if ledger.numbers is not None and ledger.steps[peaks].min() > 1 and np.ptp(peaks) < len(peaks):
                own = replace(
                    own, span=slice(peaks[0], peaks[-1] + 1), is_stops=False
                )  # a spell, in merged rows
            elif (
                own.account in ("compute", "idle", "unknown")
                or is_alone[main_rows(own.cut.sum(axis=1))].all()
            ):
                share = own.least_share if own.least_share > claim.least_share else thresholds.PEER_SHARE / 2
                own = replace(own, cut=own.cut * is_alone[:, None], against="peers", least_share=share)
            if own.cut.any():
                yield replace(own, rows=main_rows(own.cut.sum(axis=1)))


def _are_alone(ledger: Ledger, stops: Values) -> NDArray[np.bool_]:
    """Which ranks stop far more than their peers, and either repeatedly or for long."""
    totals, is_alone = stops.sum(axis=1), np.zeros(len(stops), bool)
    for stage in ledger.sets_of(ledger.layout.stage):
        peers = totals[stage] if len(stage) > 1 else totals
        is_alone[stage] = totals[stage] * (len(peers) - 1) > _ALONE_RATIO * (peers.sum() - totals[stage])
        is_alone[stage] &= _beyond_chance(stops[stage])
    long = np.clip(thresholds.PEER_SHARE * ledger.lengths.sum(), thresholds.EPISODE_NS, thresholds.ENOUGH_NS)
    return is_alone & ((np.count_nonzero(stops, axis=1) >= thresholds.MIN_REPEATS) | (totals >= long))  # type: ignore[no-any-return]


def _beyond_chance(stops: Values) -> NDArray[np.bool_]:
    """Among many ranks that stop at random, a few are bound to stop far more often than the average one."""
    counts, sizes = np.count_nonzero(stops, axis=1), np.sort(stops[stops > 0])
    least = stops.sum(axis=1) / np.maximum(counts, 1) / 2
    of_peers = len(sizes) - np.searchsorted(sizes, least) - (stops >= least[:, None]).sum(axis=1)
    rate = np.maximum(of_peers / max(len(stops) - 1, 1), 1e-30)
    # The Poisson chance of so many stops as long as those is at most rate**count / count!.
    log_factorials = np.cumsum(np.log(np.maximum(np.arange(counts.max() + 1), 1)))
    chance = np.exp(np.minimum(counts * np.log(rate) - log_factorials[counts], 0))
    found: NDArray[np.bool_] = chance * (len(stops) - 2) < _BY_CHANCE
    return found


def _in_stops(ledger: Ledger, stops: Values, ns: Values) -> Values:
    excess: Values = (ns - smooth(ns / ledger.steps) * ledger.steps) * (stops > 0)
    return excess


def slowing_down(ledger: Ledger) -> Iterator[Claim]:
    """A step that has more data than before, as in a curriculum, rightly takes longer."""
    early = slice(0, max(_LEAST_INTERVALS, len(ledger.steps) // 20))
    for stage in ledger.sets_of(ledger.layout.stage):
        for accounts in (("input",), ("gc",), ("cpu",), ("transfer",), WORK):
            series = Series.of(ledger, ledger.sum_of(accounts)[stage].mean(axis=0, keepdims=True))
            steady, step_ns = series.steady[0], np.median((ledger.lengths / ledger.steps)[early])
            least = max(step_ns * thresholds.NOISE_SHARE / (1 - thresholds.NOISE_SHARE), thresholds.STEP_NS)
            if accounts in (("gc",), ("cpu",)) and np.median(steady[early]) >= least:
                continue  # it is a finding throughout, and its swings are the host's
            left = steady - np.median(steady[early])
            lowest = smooth(left)[early].min()  # it may have been growing from the start
            for span, base in spells(left.copy(), least, noise_of(steady + series.stops[0] / ledger.steps)):
                before = slice(0, span.start) if span.start >= early.stop else early
                first, *_, last = np.array_split(left, 3)
                if span.start < early.stop and last.mean() - first.mean() < least:
                    continue  # the first few steps happened to be quick
                if accounts in (WORK, ("transfer",)) and size_ratio(ledger, (stage, span), (stage, before)):
                    continue
                cut = placed(
                    ledger,
                    stage,
                    np.maximum(smooth(left)[span] - (base or lowest), 0) * ledger.steps[span],
                    span,
                )
                left[span] = base
                claim = Claim(
                    cause_of(accounts[0]), accounts[0], cut, stage, "before", thresholds.FINDING_SHARE, span
                )
                growth = partial(_growth, ledger, stage, before, span)
                yield from divided(ledger, claim, growth) if accounts == WORK else [claim]


def _growth(ledger: Ledger, stage: Rows, before: slice, span: slice, ns: Values) -> Values:
    """The stage's ranks pool their samples."""
    own = ns[stage].mean(axis=0)
    excess = (own - own[before].sum() / ledger.steps[before].sum() * ledger.steps)[span]
    return np.broadcast_to(excess, (len(ns), len(excess)))
