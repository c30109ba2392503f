"""The device's clock is held down."""

from collections.abc import Iterator

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings import readings
from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.ledger.ledger import Ledger

REFINES_OTHERS = COMES_LAST = True

_LEAST, _LEAST_FOR_POWER = 0.15, 0.4  # a healthy device at full load runs into its power limit
_READINGS = "clock_mhz", "max_clock_mhz", "temperature_c"
_ADVICE = {
    "temperature": "Check its cooling",
    "hardware": "Check its power supply and its cooling",
    "clock limit": "Lift the limit on its clock",
    "power": "Raise its power limit",
}


def claims(ledger: Ledger) -> Iterator[Claim]:
    """Kernels that wait for memory lose less than the clock does, so this is a bound."""
    least = _LEAST_FOR_POWER if ledger.facts(0).get("throttled") == "power" else _LEAST
    if (share := readings.throughout(ledger, "throttled")) >= least:
        yield claim_on("compute", {"compute": ledger.ns["compute"].clip(0) * share}, is_bound=True)


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    lower = readings.share_of(ledger, "throttled", claim.rows, claim.span)
    if not claim.reason and not (
        readings.is_slower_computing(claim)
        and lower >= readings.usual_share(ledger, "throttled", claim) + thresholds.PEER_SHARE
    ):
        return None
    facts = ledger.facts(claim.rows[0])
    why = str(facts.get("throttled", ""))
    evidence = {"clock_share": 1 - lower, "throttled": why}
    evidence |= {name: facts[f"throttled_{name}"] for name in _READINGS if f"throttled_{name}" in facts}
    more = {"peers": "more ", "before": "more than before "}.get(claim.against, "")
    activity = f"{more}computing, while the device's clock is held at {1 - lower:.0%} of its highest ({why})"
    advice = next((text for name, text in _ADVICE.items() if name in why), "Check the device")
    return Reason(activity, f"{advice}, or use another device.", evidence)  # type: ignore[arg-type]
