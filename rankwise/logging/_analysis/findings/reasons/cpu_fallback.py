"""Operators run on the CPU because the device lacks them. They are not timed, so the cost is a bound."""

from collections.abc import Iterator

import numpy as np

from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.findings.idle import per_step, spread
from rankwise.logging._analysis.findings.readings import share_of
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.ledger.ledger import Ledger

_MOST_NS = 100e6  # for one: the device's queue runs dry, and the tensors are copied there and back


def claims(ledger: Ledger) -> Iterator[Claim]:
    """The device stands still meanwhile, so its utilization limits the cost, or else half does."""
    counts, compute = ledger.gauges["cpu_fallbacks"].sum(axis=1), ledger.ns["compute"]
    if counts.any():
        busy = np.array([share_of(ledger, "utilization", row) or 0.5 for row in range(len(counts))])
        cut = spread(compute, np.minimum(counts * _MOST_NS, compute.sum(axis=1) * (1 - busy)))
        yield claim_on("compute", {"compute": cut}, is_bound=True, spares_host=True)


def refine(ledger: Ledger, claim: Claim) -> Reason:
    count, names = (
        per_step(ledger, "cpu_fallbacks", claim.rows[0]),
        ledger.facts(claim.rows[0]).get("fallbacks"),
    )
    activity = f"in operators that the device lacks, {count:,.3g} a step" + f" ({names})" * bool(names)
    advice = "They run on the CPU. Replace them, or give them a dtype that the device supports."
    return Reason(activity, advice, {"fallbacks_per_step": count, "operators": names or ""})
