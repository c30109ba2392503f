"""Training waits for copies between the host and the device."""

from collections.abc import Iterator

from rankwise.logging._analysis.findings import idle
from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger


def claims(ledger: Ledger) -> Iterator[Claim]:
    return idle.claims_on_waits(ledger, "copy", "idle")


def refine(ledger: Ledger, claim: Claim) -> Reason:
    wait = idle.waits_of(ledger, claim.rows[0], "copy")[0]
    activity = f"while the host waits for a copy to or from it, in {wait.call}"
    advice = f"{setting(ledger, 'pinned copies')}, or keep the tensor on the device."
    return Reason(activity, advice, idle.evidence_of(ledger, claim.rows[0], wait), wait.where)
