"""The loader starts its workers anew in each epoch."""

import numpy as np

from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    if claim.account != "input":
        return None
    ns = np.minimum(ledger.gauges["starting_workers"], claim.cut)[claim.rows].sum()
    if ns < claim.cut[claim.rows].sum() / 2 or not (
        starts := ledger.gauges["worker_starts"][claim.rows[0]].sum()
    ):
        return None
    evidence = {"starts": starts, "start_ms": ns / len(claim.rows) / starts / 1e6}
    return Reason(
        "for the data loader's workers to start again", f"{setting(ledger, 'keep workers')}.", evidence
    )
