"""Most of a step goes to an optimizer that has a fused kernel and does not use it."""

from collections.abc import Iterator

from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.findings.hosts import computing
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger

_SAVED = 0.9  # the fused kernel passes over the memory once, and the plain one about ten times


def claims(ledger: Ledger) -> Iterator[Claim]:
    if ledger.facts(0).get("unfused_optimizer") and ledger.phases:
        ns = ledger.phases["optimizer"].clip(0)
        if ns.mean(axis=0).sum() >= ledger.lengths.sum() / 2:
            yield claim_on("compute", computing(ledger, ns * _SAVED), is_bound=True, spares_host=True)


def refine(ledger: Ledger, claim: Claim) -> Reason:
    name = str(ledger.facts(0)["unfused_optimizer"])
    return Reason(
        f"in {name}, which is not fused", f"{setting(ledger, 'fused optimizer')}.", {"optimizer": name}
    )
