"""Some ranks evaluate while the others wait."""

from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    if claim.account != "evaluation":
        return None
    seconds, advice = ledger.ns["evaluation"].sum(axis=1) / 1e9, f"{setting(ledger, 'share evaluation')}."
    evidence = {"evaluation_s": seconds.max(), "least_evaluation_s": seconds.min()}
    return Reason("evaluating while the others wait", advice, evidence)
