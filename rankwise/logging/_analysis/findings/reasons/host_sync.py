"""The host keeps waiting for the device, whose queue then runs dry."""

from collections.abc import Iterator

from rankwise.logging._analysis.findings import idle
from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger

_MANY = 8  # the count includes a few other uses of pinned memory, such as the loader's


def claims(ledger: Ledger) -> Iterator[Claim]:
    return idle.claims_on_waits(ledger, "sync", "idle")


def refine(ledger: Ledger, claim: Claim) -> Reason:
    row = claim.rows[0]
    wait, count = idle.waits_of(ledger, row, "sync")[0], idle.per_step(ledger, "syncs", row)
    often = f" about {count:,.0f} times a step" * (count >= _MANY)
    evidence = idle.evidence_of(ledger, row, wait) | ({"syncs_per_step": count} if often else {})
    activity = f"because the host waits for it{often}, in {wait.call}"
    return Reason(activity, f"{setting(ledger, 'no sync')}.", evidence, wait.where)
