"""DDP reduces the gradients in more than one backward pass for one step of the optimizer."""

from collections.abc import Iterator

import numpy as np

from rankwise.logging._analysis.findings.calls import costliest_calls
from rankwise.logging._analysis.findings.claim import Claim, claim_on, slack_with
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger


def _reductions(ledger: Ledger) -> float:
    return float(ledger.gauges["reductions"][0].sum() / max(ledger.gauges["updates"][0].sum(), 1))


def claims(ledger: Ledger) -> Iterator[Claim]:
    """On the CPU, a transfer beside the backward pass takes its core or its memory's bandwidth too."""
    if ledger.job.capabilities.peers and ledger.gauges["updates"].any() and _reductions(ledger) >= 1.5:
        needless = 1 - 1 / _reductions(ledger)
        parts = {"transfer": np.maximum(ledger.ns["transfer"], 0) * needless}
        if ledger.shares_cores:
            parts["cpu"] = np.maximum(ledger.ns["cpu"], 0) * needless
            parts["compute"] = np.clip(
                ledger.gauges["overlapped"] * needless - parts["cpu"], 0, ledger.ns["compute"].clip(0)
            )
        yield claim_on("communication", parts, slack=slack_with(ledger, parts["transfer"]))


def refine(ledger: Ledger, claim: Claim) -> Reason:
    calls, count = costliest_calls(ledger), _reductions(ledger)
    activity = f"reducing the gradients {count:.2g} times for each step of the optimizer"
    evidence = {"reductions_per_update": count, **(calls.evidence if calls else {})}
    backward = max(ledger.lines(0, "backward"), key=lambda line: line.ns, default=None)
    where = (calls and calls.where) or (backward.where if backward else None)
    return Reason(
        f"{activity}, in {calls}" if calls else activity,
        f"{setting(ledger, 'reduce once')}.",
        evidence,
        where,
    )
