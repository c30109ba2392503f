"""Reasons. Each module here is one, has its name, and holds its test, its sentence and its advice.

`refine(ledger, claim)` says more of a claim if it finds its evidence. A reason whose remedy gains something
else than any general rule would claim also has `claims(ledger)`, which runs before those rules. It then
refines only its own claims, unless it sets `REFINES_OTHERS`. With `COMES_LAST`, its claims are rougher than
what those rules can measure, and run after them.
"""

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import ModuleType

from rankwise.logging._analysis.findings.claim import Claim, lowered
from rankwise.logging._analysis.ledger.ledger import Ledger


@dataclass(frozen=True)
class Reason:
    activity: str
    """What the time goes to, as in `Rank 0 stops for 3 s every 100 steps, writing checkpoints`."""
    advice: str
    evidence: dict[str, float | str] = field(default_factory=dict)
    where: str | None = None
    """A better line than the claim's."""


@functools.cache
def _modules() -> dict[str, ModuleType]:
    return {
        own.name: importlib.import_module(f"{__name__}.{own.name}") for own in pkgutil.iter_modules(__path__)
    }


def own_claims(ledger: Ledger, last: bool = False) -> Iterator[Claim]:
    for name, module in _modules().items():
        is_due = hasattr(module, "claims") and getattr(module, "COMES_LAST", False) == last
        for claim in module.claims(ledger) if is_due else ():
            yield replace(claim, reason=name)
            ledger = lowered(ledger, claim)


def reason_for(ledger: Ledger, claim: Claim) -> tuple[str, Reason] | None:
    for name, module in _modules().items():
        refines_others = getattr(module, "REFINES_OTHERS", not hasattr(module, "claims"))
        is_its_own = claim.reason == name or (refines_others and not claim.reason)
        if is_its_own and (found := module.refine(ledger, claim)):
            return name, found
    return None
