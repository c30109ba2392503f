"""The program empties the allocator's cache, which must then get the memory from the driver again."""

from collections.abc import Iterator

from rankwise.logging._analysis.findings import idle
from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger

_AFTERMATH = 2  # on an H200, getting the memory back cost about twice as much as freeing it


def claims(ledger: Ledger) -> Iterator[Claim]:
    return idle.claims_on_waits(ledger, "empty_cache", "memory", _AFTERMATH)


def refine(ledger: Ledger, claim: Claim) -> Reason:
    row = claim.rows[0]
    wait, frees = idle.waits_of(ledger, row, "empty_cache")[0], idle.per_step(ledger, "device_frees", row)
    blocks = f", which frees {frees:,.0f} blocks a step that must be allocated again" * (frees >= 2)
    evidence = idle.evidence_of(ledger, row, wait) | {"device_frees_per_step": frees}
    return Reason(
        f"because of empty_cache(){blocks}", f"{setting(ledger, 'keep cache')}.", evidence, wait.where
    )
