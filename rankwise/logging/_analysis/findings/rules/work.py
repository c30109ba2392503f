"""What extra work consists of: the model's computing, other code, or more data."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.claim import Claim, cause_of, extent
from rankwise.logging._analysis.ledger.ledger import WORK, Ledger, Rows
from rankwise.logging._model.profile import Values

SIZES = "batches", "elements", "activations"


def divided(ledger: Ledger, claim: Claim, excess_of: Callable[[Values], Values]) -> Iterator[Claim]:
    """A claim on the sum of `WORK`, divided among the accounts that have much of the excess."""
    parts = np.maximum([excess_of(ledger.ns[name]).sum(axis=1) for name in WORK], 0)
    parts *= parts >= parts.sum(axis=0) * thresholds.MINOR_RATIO
    for name, part in zip(WORK, parts / np.maximum(parts.sum(axis=0), 1), strict=True):
        if len(rows := claim.rows[part[claim.rows] > 0]):
            # Without samples, the forward pass cannot be told from the code around it.
            is_blind = (
                name == "compute" and not ledger.lines(rows[0]) and _is_in_forward(ledger, rows, excess_of)
            )
            cause = "unknown" if is_blind else cause_of(name)
            own = replace(claim, cause=cause, account=name, cut=claim.cut * part[:, None], rows=rows)
            is_asleep = excess_of(ledger.gauges["blocked"])[rows].sum() >= own.cut.sum() / 2
            if name == "compute" and ledger.shares_cores and not is_asleep:
                # A core may be slower than its neighbour throughout, and by twice as much for a while.
                own = replace(own, least_share=thresholds.NOISE_SHARE * (1 + any(extent(ledger, claim.span))))
            yield own


def _is_in_forward(ledger: Ledger, rows: Rows, excess_of: Callable[[Values], Values]) -> bool:
    if ledger.phases is None:
        return False
    forward, backward = (excess_of(ledger.phases[name])[rows].sum() for name in ("forward", "backward"))
    return bool(backward < forward * thresholds.MINOR_RATIO / 2)


def size_ratio(
    ledger: Ledger, own: tuple[Rows, slice], usual: tuple[Rows, slice]
) -> tuple[str, float] | None:
    """If some steps have more data than others: the gauge that shows it, and how many times as much."""
    for name in SIZES:
        mine, theirs = (ledger.gauges[name][cells].mean(axis=0).sum() for cells in (own, usual))
        theirs *= ledger.steps[own[1]].sum() / ledger.steps[usual[1]].sum()
        if mine >= theirs * thresholds.UNEQUAL_RATIO + 1 and (theirs or name == "batches"):
            return name, float(mine / theirs) if theirs >= 1 else np.inf
    return None
