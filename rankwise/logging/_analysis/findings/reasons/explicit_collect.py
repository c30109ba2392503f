"""The program calls `gc.collect()`."""

from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.ledger.ledger import Ledger


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    if claim.account != "gc" or not ledger.is_mostly("gc", "asked_gc", claim.rows):
        return None
    seconds = ledger.gauges["asked_gc"][claim.rows].sum(axis=1).mean() / 1e9
    advice = "Remove that call, or make it far less often: Python frees tensors without it."
    return Reason("in its calls of gc.collect()", advice, {"collect_s": seconds})
