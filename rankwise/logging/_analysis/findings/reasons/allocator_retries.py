"""Memory is so short that the allocator waits for the device, empties its cache and tries again."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings import idle
from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.ledger.ledger import Ledger

_MOST_NS = 250e6  # for one retry; freeing and allocating the 9 GB of a small model took 17 ms on an H200


def claims(ledger: Ledger) -> Iterator[Claim]:
    """Where the idle time is not mostly at one line, some of it may have another cause."""
    retries, other = ledger.gauges["allocator_retries"].sum(axis=1), idle.idle_in_other(ledger)
    totals = {"idle": idle.beyond_the_usual(ledger), "other": other.sum(axis=1)}
    lost = np.minimum(whole := totals["idle"] + totals["other"], retries * _MOST_NS)
    lost *= idle.is_large(ledger, lost) & (retries >= thresholds.MIN_REPEATS)
    if lost.any():
        parts = {
            name: idle.spread(cells, totals[name] * lost / np.maximum(whole, 1))
            for name, cells in (("idle", ledger.ns["idle"]), ("other", other))
        }
        row = (claim := claim_on("memory", parts)).rows[0]
        at_one_line = max(idle.by_line(ledger, row, "idle").values(), default=0)
        yield replace(claim, is_bound=bool(2 * at_one_line < lost[row]))


def refine(ledger: Ledger, claim: Claim) -> Reason:
    row = claim.rows[0]
    retries = idle.per_step(ledger, "allocator_retries", row)
    activity = (
        "because memory is so short that the allocator emptied its cache and tried again "
        f"{retries * ledger.steps.sum():,.0f} times"
    )
    advice = "Use less memory or tensors of fewer sizes, or set PYTORCH_ALLOC_CONF=expandable_segments:True."
    counts = {
        "retries_per_step": retries,
        "device_frees_per_step": idle.per_step(ledger, "device_frees", row),
    }
    return Reason(activity, advice, idle.evidence_of(ledger, row) | counts, ledger.hottest("idle", [row]))
