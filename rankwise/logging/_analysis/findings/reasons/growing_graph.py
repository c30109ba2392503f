"""The backward pass reaches into the graphs of earlier steps, and so grows from step to step."""

from collections.abc import Iterator

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.findings.hosts import computing, number
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.ledger.ledger import Ledger


def claims(ledger: Ledger) -> Iterator[Claim]:
    """Once mended, the backward pass would take what the line through its times gives for step 0."""
    facts = ledger.facts(0)
    is_growing = number(facts, "old_nodes") >= 2 * number(facts, "first_old_nodes") > 0
    if is_growing and ledger.phases and ledger.numbers is not None:
        backward, steps = ledger.phases["backward"], (ledger.numbers[1:] + ledger.numbers[:-1]) / 2
        early, per_step = (
            slice(max(len(steps) // 8, thresholds.MIN_REPEATS)),
            backward.mean(axis=0) / ledger.steps,
        )
        mended = np.clip(np.polyfit(steps[early], per_step[early], 1)[1], 0, per_step.min())
        cut = np.maximum(backward - mended * ledger.steps, 0)
        yield claim_on("compute", computing(ledger, cut), spares_host=True)


def refine(ledger: Ledger, claim: Claim) -> Reason:
    nodes, step = (int(number(ledger.facts(0), name)) for name in ("old_nodes", "old_nodes_at"))
    activity = (
        f"in a backward pass that grows, and by step {step:,} went through {nodes:,} nodes of earlier steps"
    )
    advice = "Call detach() on the tensor that is carried from step to step, and remove retain_graph=True."
    backward = max(ledger.lines(0, "backward"), key=lambda line: line.ns, default=None)
    return Reason(activity, advice, {"old_nodes": nodes, "step": step}, backward.where if backward else None)
