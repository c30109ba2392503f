"""Matrix products run in float32, without the device's matrix units."""

from collections.abc import Iterator

import numpy as np

from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.findings.hosts import number
from rankwise.logging._analysis.findings.readings import share_of
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger

# A transformer on an H200 kept the float32 units 57% and the tensor cores 4% busy. In bfloat16 those were 4%
# and 26%, and it took 16% of the time.
_LEAST, _TENSOR_RATIO, _SAVED_RATIO, _MOST_SAVED = 0.25, 0.25, 1.5, 0.9


def _evidence(ledger: Ledger, row: int) -> dict[str, float | str]:
    """The device's counters if it has them. Otherwise the products' sizes give the least that they take."""
    if ledger.gauges["float32_units"][row].any():
        units, cores = (share_of(ledger, name, row) for name in ("float32_units", "tensor_cores"))
        return {"float32_share": units, "tensor_core_share": cores} if cores < units * _TENSOR_RATIO else {}
    facts, passes = ledger.facts(row), max(ledger.gauges["batches"][row].sum(), ledger.steps.sum())
    rate = number(facts, "float32_flops")
    least = rate and number(facts, "float32_flop") * passes / rate / (ledger.lengths.sum() / 1e9)
    return {"float32_share": min(number(facts, "float32_share") or least, 1)}


def claims(ledger: Ledger) -> Iterator[Claim]:
    if not ledger.on_device:
        return
    compute = ledger.ns["compute"].clip(0)
    shares = np.array([number(_evidence(ledger, row), "float32_share") for row in range(len(compute))], float)
    shares *= ledger.lengths.sum() / np.maximum(compute.sum(axis=1), 1)
    if (saved := np.minimum(shares * _SAVED_RATIO, _MOST_SAVED) * (shares >= _LEAST)).any():
        yield claim_on("compute", {"compute": compute * saved[:, None]}, is_bound=True)


def refine(ledger: Ledger, claim: Claim) -> Reason:
    advice = f"{setting(ledger, 'mixed precision')}. Either changes the numerics, so compare the losses."
    activity = "on matrix products in float32, which leave the device's matrix units unused"
    return Reason(activity, advice, _evidence(ledger, claim.rows[0]))
