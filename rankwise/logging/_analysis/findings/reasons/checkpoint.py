"""Training waits while a checkpoint is written."""

from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    if claim.account != "checkpoint":
        return None
    evidence = claim.cut.sum(axis=1).max() / 1e9
    return Reason("writing checkpoints", f"{setting(ledger, 'save less')}.", {"checkpoint_s": evidence})
