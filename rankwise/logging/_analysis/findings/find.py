"""Runs every rule, prices the claims, and keeps those that cost enough."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.findings import reasons
from rankwise.logging._analysis.findings.claim import Claim, extent, lowered, main_rows
from rankwise.logging._analysis.findings.pricing import Pricing
from rankwise.logging._analysis.findings.rules import avoidable, over_time, peers, transfers, uneven
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._analysis.matching import Match
from rankwise.logging._model.profile import Values

_MAX_LINES_APART = 8


@dataclass(frozen=True)
class Priced:
    claim: Claim
    share: float
    """Of the time since it began or, if it has ended, of the whole run."""
    ns: float


def find(ledger: Ledger, matches: list[Match], arrivals: Arrivals) -> tuple[list[Priced], float | None]:
    """The costliest first, and the share of the time that mending all would save, if the run can tell."""
    claims, left = list[Claim](), ledger
    rules: list[Callable[[Ledger], Iterable[Claim]]] = [peers.slow_ranks, uneven.heavy_stages]
    is_exact, count = not ledger.job.capabilities.history, ledger.steps.sum()
    if is_exact and count < thresholds.MIN_STEPS:  # a profiler's trace, of which even one step says much
        rules = [
            reasons.own_claims,
            *(rules if count >= thresholds.MIN_REPEATS else ()),
            avoidable.could_be_zero,
            avoidable.other_code,
            avoidable.idle_device,
            transfers.exposed_transfer,
            # A few steps show no lateness that rotates, but do show waiting for ranks that have no trace.
            *[uneven.unexplained_waiting] * (len(ledger.positions) < ledger.job.world_size),
        ]
    elif count >= thresholds.MIN_STEPS:
        rules = [
            reasons.own_claims,
            over_time.stops,
            peers.slow_ranks,
            over_time.slowing_down,
            avoidable.could_be_zero,
            avoidable.unshared_evaluation,
            avoidable.other_code,
            # One rank's line may have hidden another's slow computing.
            lambda left: peers.slow_ranks(left) if any(own.account == "other" for own in claims) else (),
            uneven.heavy_stages,
            avoidable.idle_device,
            avoidable.idle_between_phases,
            lambda left: (
                ()
                if any((own.cause, own.against) == ("compute", "before") for own in claims)
                else reasons.own_claims(left, last=True)
            ),
            partial(transfers.slow_links, matches=matches, arrivals=arrivals),
            # What a reason leaves of the transfers is what its remedy cannot avoid.
            lambda left: (
                ()
                if any(own.reason and own.account == "transfer" for own in claims)
                else transfers.exposed_transfer(left)
            ),
            uneven.unexplained_waiting,
        ]
    for rule in rules:
        for claim in [own for whole in rule(left) for own in _with_lines(ledger, whole)]:
            most = claim.cut.max(axis=0) + (0 if claim.slack is None else claim.slack)
            if _is_enough(ledger, claim, most, ledger.lengths) or (
                claim.against == "in turn" and ledger.is_pipelined(claim.rows[0])
            ):
                claims, left = _with(ledger, claims, claim), lowered(left, claim)
    pricing, found = Pricing(ledger, arrivals, claims), []
    for claim in claims:
        # Claims that hide each other each get the cost that they would have alone.
        # A link that sets the pace is no such claim: faster computing really gains little then.
        others = [own for own in claims if own is not claim and own.account != "transfer"]
        last = pricing.gain([*others, claim]) - pricing.gain(others)
        gain = last if claim.against == "in turn" else max(pricing.gain([claim]), last, key=np.sum)
        if _is_enough(ledger, claim, gain, pricing.gain(others)):
            found.append(
                Priced(
                    claim,
                    min(float(gain.sum()) / _of_its_time(ledger, claim, ledger.lengths), 1),
                    float(gain.sum()),
                )
            )
    together = float(pricing.gain([own.claim for own in found]).sum() / ledger.lengths.sum())
    can_tell = found or is_exact or count >= thresholds.MIN_STEPS
    return sorted(found, key=lambda own: -own.share), max(together, 0) if can_tell else None


def _of_its_time(ledger: Ledger, claim: Claim, ns: Values) -> float:
    began_later, has_ended = extent(ledger, claim.span)
    return float(ns[claim.span.start if began_later and not has_ended else 0 :].sum())


def _is_enough(ledger: Ledger, claim: Claim, gain: Values, others: Values) -> bool:
    """`others` is what the other claims gain. A large one must not make this one look small."""
    ns, count = gain.sum(), np.count_nonzero(gain > thresholds.PEER_SHARE * ledger.step_ns)
    began_later, has_ended = extent(ledger, claim.span)
    is_rare = claim.is_stops and count < thresholds.MIN_REPEATS
    is_episode = has_ended or is_rare or (began_later and claim.against != "peers")
    if is_episode and ns >= thresholds.ENOUGH_NS:
        return True
    time = max(_of_its_time(ledger, claim, own) for own in (ledger.lengths - others, ledger.lengths / 2))
    least_ns = thresholds.EPISODE_NS if is_episode else thresholds.LASTING_NS
    per_step = 0 if claim.against == "peers" else thresholds.STEP_NS * ledger.steps[claim.span].sum()
    return bool(
        ns
        >= max(
            claim.least_share * ledger.unprofiled * time,
            max(least_ns, per_step) * ledger.job.capabilities.history,
        )
    )


def _with_lines(ledger: Ledger, claim: Claim) -> Iterator[Claim]:
    """Ranks that are late in other code, each at a line of its own, are separate findings."""
    if claim.where or claim.reason or claim.cause in ("stage", "imbalance", "unknown"):
        yield claim
        return
    stage = set(ledger.layout.stage[ledger.positions[claim.rows[0]]])
    others = np.setdiff1d(
        [row for row, at in enumerate(ledger.positions) if at in stage], claim.rows
    ).tolist()
    by_line: dict[str | None, list[int]] = {}
    if claim.account == "other" and claim.against == "peers" and len(claim.rows) <= _MAX_LINES_APART:
        for row in claim.rows.tolist():
            by_line.setdefault(ledger.hottest("other", [row], others), []).append(row)
    if len(by_line) < 2:
        yield replace(claim, where=ledger.hottest(claim.account, claim.rows.tolist(), others))
        return
    for where, rows in by_line.items():
        cut = claim.cut * np.isin(np.arange(len(claim.cut)), rows)[:, None]
        yield replace(claim, cut=cut, rows=np.array(rows), where=where)


def _with(ledger: Ledger, claims: list[Claim], new: Claim) -> list[Claim]:
    """Claims that a reader would take for one finding become one."""

    def kind(own: Claim) -> object:
        is_stops = own.is_stops and not ledger.is_coarse  # merged rows make stops look steady
        line = own.where if own.cause == "code" else None
        return (
            own.reason,
            own.cause,
            own.account,
            own.against,
            own.label,
            line,
            is_stops,
            extent(ledger, own.span),
        )

    for old in claims:
        if kind(old) == kind(new) and new.slack is None:
            spans = [own.span.indices(len(ledger.steps)) for own in (old, new)]
            span = slice(min(own[0] for own in spans), max(own[1] for own in spans))
            both = replace(old, cut=old.cut + new.cut, span=span, parts=None)
            both = replace(
                both, rows=np.intersect1d(np.union1d(old.rows, new.rows), main_rows(both.cut.sum(axis=1)))
            )
            return [both if own is old else own for own in claims]
    return [*claims, new]
