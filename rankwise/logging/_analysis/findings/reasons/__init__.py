"""Reasons. Each module's `refine(ledger, claim)` says more of a claim if it finds its evidence."""

import importlib
import pkgutil
from dataclasses import dataclass, field

from rankwise.logging._analysis.findings.claim import Claim
from rankwise.logging._analysis.ledger.ledger import Ledger


@dataclass(frozen=True)
class Reason:
    activity: str
    """What the ranks spend the time on, as in `Rank 0 stops for 3 s every 100 steps writing a checkpoint`."""
    advice: str
    evidence: dict[str, float | str] = field(default_factory=dict)


def reason_for(ledger: Ledger, claim: Claim) -> tuple[str, Reason] | None:
    """A reason's name is that of its module."""
    for module in pkgutil.iter_modules(__path__):
        if found := importlib.import_module(f"{__name__}.{module.name}").refine(ledger, claim):
            return module.name, found
    return None
