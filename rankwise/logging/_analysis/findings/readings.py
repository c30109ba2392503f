"""What the devices' own readings say: how much of their time went to a lower clock, or to others."""

import numpy as np

from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.ledger.ledger import Ledger, Rows


def share_of(ledger: Ledger, gauge: str, rows: Rows | int, span: slice = slice(None)) -> float:
    part, whole = (float(ledger.gauges[name][rows, span].sum()) for name in (gauge, "reported"))
    return min(part / max(whole, 1), 1)


def throughout(ledger: Ledger, gauge: str) -> float:
    """The share that all ranks have at all times. What comes on top is measured against peers, or before."""
    reported, part = ledger.gauges["reported"], ledger.gauges[gauge]
    if not part.any(axis=1).all():
        return 0
    shares = np.divide(part, reported, out=np.full_like(part, np.nan), where=reported > 0)
    return float(np.nan_to_num(np.nanquantile(shares, 0.1, axis=1)).min().clip(0, 1))


def is_slower_computing(claim: Claim) -> bool:
    return claim.cause == "compute" and claim.against in ("peers", "before")


def usual_share(ledger: Ledger, gauge: str, claim: Claim) -> float:
    """On the ranks, or at the time, that a claim of slower computing was compared with."""
    peers = np.setdiff1d(np.arange(len(ledger.positions)), claim.rows)
    if claim.against == "peers" and len(peers):
        return share_of(ledger, gauge, peers, claim.span)
    return share_of(ledger, gauge, claim.rows, slice(0, claim.span.start or 0))
