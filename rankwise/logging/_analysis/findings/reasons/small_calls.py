"""Many small blocking calls, whose cost is latency and not bytes."""

from collections.abc import Iterator

import numpy as np

from rankwise.logging._analysis.findings.calls import costliest_calls
from rankwise.logging._analysis.findings.claim import Claim, claim_on, slack_with
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger

_SMALL_BYTES, _MANY = 2**14, 8


def claims(ledger: Ledger) -> Iterator[Claim]:
    """A pipeline's messages cannot be put together, and each reduction of the gradients makes a few calls."""
    many = _MANY * max(ledger.gauges["reductions"][0].sum() / ledger.steps.sum(), 1)
    calls = costliest_calls(ledger, _SMALL_BYTES) if ledger.job.capabilities.peers else None
    if calls and calls.calls_per_step >= many and calls.op not in ("send", "recv"):
        # A late rank makes the others wait in the first of them, which is no cost of theirs.
        needless = calls.share * (1 - 1 / calls.calls_per_step)
        parts = {"transfer": np.maximum(ledger.ns["transfer"], 0) * needless}
        # Making a call also takes time outside it, and on the CPU the backend's threads take a core.
        samples = np.array(
            [(line.ns, line.where == calls.where) for line in ledger.lines(0, "other")] or [(0.0, False)]
        )
        parts["other"] = (
            np.maximum(ledger.ns["other"], 0) * samples.prod(axis=1).sum() / max(samples[:, 0].sum(), 1)
        )
        parts["cpu"] = ledger.ns["cpu"].clip(0) * parts["transfer"] / ledger.lengths
        yield claim_on("communication", parts, slack=slack_with(ledger, parts["transfer"]), spares_host=True)


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    calls, advice = costliest_calls(ledger, _SMALL_BYTES), f"{setting(ledger, 'one call')}."
    return calls and Reason(f"on the latency of {calls}", advice, calls.evidence, calls.where)
