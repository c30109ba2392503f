"""What a rule returns: some cells of the ledger, and how much lower they would be once mended."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.ledger.ledger import Ledger, Rows
from rankwise.logging._model.profile import Values
from rankwise.logging._model.summary import Cause

Against = Literal["peers", "before", "nothing", "in turn"]

_CAUSES: dict[str, Cause] = {
    "other": "code",
    "evaluation": "code",
    "checkpoint": "code",
    "transfer": "communication",
    "waiting": "unknown",
}


def cause_of(account: str) -> Cause:
    """The other accounts have their cause's name."""
    return _CAUSES.get(account, account)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Claim:
    cause: Cause
    account: str
    cut: Values
    """How much each of the account's cells would fall. It is negative where work would move to."""
    rows: Rows
    """The ranks at which the cause lies."""
    against: Against
    """What they were compared with. `in turn` is for lateness that moves from rank to rank."""
    least_share: float
    """What it must cost to be reported."""
    span: slice = field(default_factory=lambda: slice(None))
    """The intervals in which it is there."""
    is_stops: bool = False
    """Whether it is there in some steps only."""
    slack: Values | None = None
    """For each interval, the waiting of all ranks that would go with it."""
    where: str | None = None
    ratio: float | None = None
    """Of their work, batches or transfer time to the others'."""
    label: str = ""
    """Of the groups concerned, or of what is unequal."""
    parts: dict[str, Values] | None = None
    """`cut` by account, if it is spread over several."""
    reason: str = ""
    """The reason that made it, unless a general rule did."""
    is_bound: bool = False
    """Whether mending it may gain much less."""
    spares_host: bool = False
    """For a claim on computing or transfers: whether the host, too, would have less to do."""


def claim_on(cause: Cause, parts: dict[str, Values], **fields: Any) -> Claim:
    """A claim on several accounts throughout the run. The first is the one that it is about."""
    cut = np.sum(list(parts.values()), axis=0)
    rows = main_rows(cut.sum(axis=1))
    return Claim(
        cause, next(iter(parts)), cut, rows, "nothing", thresholds.FINDING_SHARE, parts=parts, **fields
    )


def slack_with(ledger: Ledger, transfer: Values) -> Values:
    """Ranks that meet in many calls also wait a little in each, and would not if those calls went."""
    slack: Values = np.clip(ledger.ns["waiting"].min(axis=0), 0, transfer.min(axis=0))
    return slack * (not ledger.is_pipelined(0))


def lowered(ledger: Ledger, claim: Claim) -> Ledger:
    """What later rules see, so that no cell is claimed twice."""
    ns = ledger.ns | {
        name: ledger.ns[name] - cut for name, cut in (claim.parts or {claim.account: claim.cut}).items()
    }
    if claim.slack is not None:
        ns["waiting"] = ns["waiting"] - claim.slack
    idle_other = np.maximum(ledger.gauges["idle_other"] - (ledger.ns["other"] - ns["other"]).clip(0), 0)
    mended = replace(ledger, ns=ns, gauges=ledger.gauges | {"idle_other": idle_other})
    # These describe the job as it ran.
    vars(mended).update({name: getattr(ledger, name) for name in ("lengths", "step_ns", "shares_cores")})
    return mended


def placed(ledger: Ledger, rows: Rows, cut: Values, span: slice = slice(None)) -> Values:
    """A cut of some ranks and intervals, with zeros elsewhere."""
    whole = np.zeros((len(ledger.positions), len(ledger.steps)))
    whole[rows, span] = cut
    return whole


def main_rows(totals: Values) -> Rows:
    return np.flatnonzero(totals >= totals.max() * thresholds.MINOR_RATIO)


def extent(ledger: Ledger, span: slice) -> tuple[bool, bool]:
    """Whether it began after the run did, and whether it has ended. A few steps at either end do not tell."""
    first, stop, _ = span.indices(len(ledger.steps))
    margin = max(thresholds.MIN_REPEATS, len(ledger.steps) // 20)
    steps_after = ledger.steps[stop:].sum()  # merged rows may show a stop that the last steps happen to lack
    return first >= margin, bool(len(ledger.steps) - stop >= margin and steps_after >= 2 * ledger.steps.max())
