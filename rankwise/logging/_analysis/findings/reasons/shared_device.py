"""Another process uses the device."""

from collections.abc import Iterator

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.claim import Claim, claim_on
from rankwise.logging._analysis.findings.hosts import number
from rankwise.logging._analysis.findings.readings import is_slower_computing, share_of, throughout
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.ledger.ledger import Ledger

REFINES_OTHERS = COMES_LAST = True


def claims(ledger: Ledger) -> Iterator[Claim]:
    if share := throughout(ledger, "others"):
        yield claim_on("compute", {"compute": ledger.ns["compute"].clip(0) * share}, is_bound=True)


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    """A process that only has the device open costs nothing, but not every driver tells what each uses."""
    facts, used = ledger.facts(claim.rows[0]), share_of(ledger, "others", claim.rows, claim.span)
    is_open = share_of(ledger, "shared", claim.rows, claim.span) >= 0.5
    is_used = used >= thresholds.PEER_SHARE or not facts.get("knows_others")
    if not (claim.reason or (is_slower_computing(claim) and is_open and is_used)):
        return None
    count = max(int(number(facts, "other_processes")), 1)
    who = "another process uses" if count == 1 else f"{count:,} other processes use"
    more = {"peers": "more ", "before": "more than before "}.get(claim.against, "")
    evidence: dict[str, float | str] = {"other_processes": count}
    evidence |= {"others_utilization": used} if used else {}
    return Reason(f"{more}computing, while {who} the device", "Give each rank a device of its own.", evidence)
