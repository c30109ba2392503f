"""Decides which steps of which optimizer end a training step."""

import weakref
from dataclasses import dataclass

_LONGEST_CYCLE = 32


@dataclass(slots=True)
class _Seen:
    backward_passes: int = -1
    lead_steps: int = 0
    """These two are the counter's totals at the optimizer's last step."""
    first_after: int = 0
    """How many steps had been counted before its first."""
    alone: int = 0
    """How often it has stepped since the lead did."""
    count: int = 0


class StepCounter:
    """One optimizer leads. Of several that take turns, as in a GAN, it is the one that steps least often."""

    def __init__(self) -> None:
        self.backward_passes = self.updates = self._updated_after = 0
        """Optimizers that step on the same gradients make one update together."""
        self._seen: weakref.WeakKeyDictionary[object, _Seen] = weakref.WeakKeyDictionary()
        self._lead: _Seen | None = None
        self._lead_steps = 0

    def count(self, optimizer: object) -> tuple[int, int]:
        """It has stepped. Returns how many training steps end here, and how many earlier ones were none."""
        own = self._seen.get(optimizer) or self._seen.setdefault(
            optimizer, _Seen(first_after=self._lead_steps)
        )
        if own.backward_passes == self.backward_passes > 0:  # ZeRO steps once for each group of parameters
            return 0, 0
        self.updates += self._updated_after != self.backward_passes
        self._updated_after = self.backward_passes
        between, lead = self._lead_steps - own.lead_steps, self._lead or own
        own.backward_passes, own.count, own.alone = (
            self.backward_passes,
            own.count + 1,
            1 + own.alone * (not between),
        )
        if own is lead:
            ended, undone = 1, 0
        elif own.count > 1 and 1 < between <= _LONGEST_CYCLE:
            first_cycle = (
                own.first_after - 1 if own.count == 2 and 1 < own.first_after <= _LONGEST_CYCLE else 0
            )
            ended, undone = 1, between + first_cycle
        elif own.alone > _LONGEST_CYCLE or (own.alone == own.count > 1 and lead.count > 1):  # it took over
            ended, undone = own.alone, 0
        else:
            ended = undone = 0
        if ended:
            self._lead, self._lead_steps = own, self._lead_steps + 1
        own.lead_steps = self._lead_steps
        return ended, undone
