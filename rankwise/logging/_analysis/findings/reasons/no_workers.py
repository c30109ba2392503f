"""The loader has no workers, so training waits while it reads and prepares each batch."""

from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.findings.hosts import load_of
from rankwise.logging._analysis.findings.reasons import Reason
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger


def refine(ledger: Ledger, claim: Claim) -> Reason | None:
    """Where the other ranks' loaders keep up without workers, that is not what is wrong."""
    if (
        claim.account != "input"
        or claim.against == "peers"
        or not ledger.is_mostly("input", "loading", claim.rows)
    ):
        return None
    load, workers = load_of(ledger, claim.rows[0]), setting(ledger, "workers")
    if load and load.spare >= load.ranks:
        advice = f"Set {workers} to {min(load.spare // load.ranks, 8)}."
    elif load is None:
        advice = f"Set {workers} to a few for each rank, if the host has cores to spare."
    else:
        advice = (
            "The host has no core to spare for workers, so prepare the data beforehand, or use more cores."
        )
    evidence = {"num_workers": 0} | ({"spare_cores": max(load.spare, 0)} if load else {})
    return Reason("for a data loader that has no workers", advice, {**evidence})
