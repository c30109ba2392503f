"""The average rank's step by account, with what comes in every step apart from what comes now and then."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.series import smooth
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._model.profile import Values

COMPUTING = "forward", "backward", "optimizer"
PLANNED = "evaluation", "checkpoint", "compile"
"""The program decides when these come, so their number is no matter of chance."""

_STOP_SHARE = 0.5  # of the steps around it, by which a step must be longer than they are to hold a stop


@dataclass(frozen=True)
class Accounts:
    """Milliseconds a step, in each of a run's consecutive intervals after warmup."""

    steps: Values
    """How many each interval holds."""
    steady: dict[str, Values]
    periodic: dict[str, Values]

    @classmethod
    def of(cls, ledger: Ledger) -> "Accounts":
        ms = {name: ns.mean(axis=0) / ledger.steps / 1e6 for name, ns in _by_phase(ledger).items()}
        total, planned = np.sum(list(ms.values()), axis=0), np.sum([ms[name] for name in PLANNED], axis=0)
        # Rollouts in every step are a part of the steady step.
        is_usual = (
            np.average(planned > 0, weights=ledger.steps == 1) > 0.9 if (ledger.steps == 1).any() else False
        )
        level = smooth(total - planned * (not is_usual))
        jitter = 1.5 * np.median(np.abs(total - planned * (not is_usual) - level))
        stops = total - level > np.maximum(thresholds.DEVIATIONS * jitter, _STOP_SHARE * level)
        periodic = {name: np.maximum(own - smooth(own), 0) * stops for name, own in ms.items()}
        periodic |= {} if is_usual else {name: ms[name] for name in PLANNED}
        return cls(ledger.steps, {name: own - periodic[name] for name, own in ms.items()}, periodic)

    @cached_property
    def steady_ms(self) -> Values:
        total: Values = np.sum(list(self.steady.values()), axis=0)
        return total

    @cached_property
    def periodic_ms(self) -> Values:
        total: Values = np.sum(list(self.periodic.values()), axis=0)
        return total

    @cached_property
    def times_ms(self) -> Values:
        return self.steady_ms + self.periodic_ms

    def mean(self, ms: Values) -> float:
        return float(np.average(ms, weights=self.steps))

    def means(self, name: str) -> tuple[float, float]:
        """An account's steady and periodic part. It is 0 in a run that lacks the account."""
        return (
            (self.mean(self.steady[name]), self.mean(self.periodic[name])) if name in self.steady else (0, 0)
        )


def _by_phase(ledger: Ledger) -> dict[str, Values]:
    """The ledger's accounts, with computing divided among its phases."""
    ns = dict(ledger.ns)
    if phases := ledger.phases:
        computing, whole = (
            ns.pop("compute"),
            np.maximum(np.sum([phases[name] for name in COMPUTING], axis=0), 1),
        )
        ns = {"input": ns["input"], **{name: computing * phases[name] / whole for name in COMPUTING}, **ns}
    return ns
