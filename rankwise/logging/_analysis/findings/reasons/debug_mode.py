"""A debugging mode is on. What it costs cannot be measured while it is, so the cost is a bound."""

from collections.abc import Iterator

import numpy as np

from rankwise.logging._analysis.findings.claim import Claim, claim_on, slack_with
from rankwise.logging._analysis.findings.hosts import computing
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger

_WITH_STORING = 1.2  # only the making of a traceback is timed, and torch then stores it
_BOUND = {"is_bound": True, "spares_host": True}


def claims(ledger: Ledger) -> Iterator[Claim]:
    facts, gauges, compute = ledger.facts(0), ledger.gauges, np.maximum(ledger.ns["compute"], 0)
    if gauges["anomaly_checks"].any() and ledger.phases:
        # It saves a traceback for each operator, which is timed, and checks each gradient, which is not.
        # Without those checks, the backward pass would still take as long as the forward pass.
        forward = np.maximum(ledger.phases["forward"] - gauges["tracing"] * _WITH_STORING, 0)
        checking = np.maximum(ledger.phases["backward"] - forward, 0) * (gauges["anomaly_checks"] > 0)
        cut = ledger.phases["forward"] - forward + checking
        if gauges[
            "watched"
        ].any():  # a device's own forward pass is known, and its backward pass is twice that
            passes = ledger.phases["forward"] + ledger.phases["backward"]
            needed = 3 * (ledger.phases["forward"] - gauges["idle_forward"]).clip(0)
            cut = np.maximum(cut, (passes - needed) * (gauges["anomaly_checks"] > 0))
        yield claim_on("compute", computing(ledger, cut), label="anomaly detection", **_BOUND)
    elif ledger.on_device and (variable := facts.get("blocking_launches")):
        # The host and the device take turns, and would otherwise overlap.
        cut = np.minimum(ledger.ns["idle"].clip(0), compute) if gauges["watched"].any() else compute / 2
        yield claim_on("compute", computing(ledger, cut), label=f"{variable}=1", **_BOUND)
    elif facts.get("checks_calls"):
        cut, label = np.maximum(ledger.ns["transfer"], 0), "TORCH_DISTRIBUTED_DEBUG=DETAIL"
        yield claim_on(
            "communication", {"transfer": cut}, slack=slack_with(ledger, cut), label=label, **_BOUND
        )


def refine(ledger: Ledger, claim: Claim) -> Reason:
    name, is_variable, _ = claim.label.partition("=")
    advice = f"Unset {name}" if is_variable else setting(ledger, "no anomaly detection")
    return Reason(f"on a debugging mode, {claim.label}", f"{advice}.", {"mode": claim.label})
