"""Training waits while a checkpoint is written."""

from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.ledger.ledger import Ledger


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    if claim.account != "checkpoint":
        return None
    advice = "Save less often, to a faster disk, or with torch.distributed.checkpoint.async_save."
    return Reason("writing checkpoints", advice, {"checkpoint_s": claim.cut.sum(axis=1).max() / 1e9})
