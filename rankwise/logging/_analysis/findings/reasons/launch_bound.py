"""The host cannot launch kernels as fast as the device runs them."""

from rankwise.logging._analysis.findings import idle
from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.hosts import number
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    """The stack samples show the host inside the passes, and neither asleep nor waiting for the device."""
    if claim.account != "idle" or claim.against != "nothing" or claim.label or claim.is_stops:
        return None
    row = claim.rows[0]
    forward, backward, optimizer = (
        idle.per_step(ledger, f"idle_{name}", row) for name in ("forward", "backward", "optimizer")
    )
    if forward + backward < optimizer or not ledger.lines(row):  # the optimizer may run on the host
        return None
    evidence = idle.evidence_of(ledger, row)
    evidence |= {"idle_forward_ms_per_step": forward / 1e6, "idle_backward_ms_per_step": backward / 1e6}
    if operators := number(ledger.facts(row), "operators"):
        evidence["operators_per_step"] = operators
    activity = "because the host launches kernels more slowly than the device runs them"
    return Reason(activity, f"{setting(ledger, 'fewer launches')}.", evidence)
