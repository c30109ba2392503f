"""The one place where a cost is computed: lower the claimed cells, and work the steps out again."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.findings.claim import Claim, extent
from rankwise.logging._analysis.findings.hosts import number
from rankwise.logging._analysis.findings.replay import Replay
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._model.profile import Values

_PLAUSIBLE = 0.9


def _spares_host(claim: Claim) -> bool:
    return claim.spares_host or claim.cause not in ("compute", "communication", "link")


def _host_needs(ledger: Ledger, wholes: Values) -> Values:
    """What each rank's host would take over the run if its device took no time; 0 if that is not known.

    A host that seems to need all of the time, while its device never idles, waits in a call that went unseen.
    """
    needs = np.array([number(ledger.facts(row), "host_step_ns") for row in range(len(wholes))])
    needs = np.minimum(needs * ledger.steps.sum(), wholes)
    idles = ledger.gauges["idle"].sum(axis=1) > (1 - _PLAUSIBLE) * wholes
    return np.where(idles | (needs < _PLAUSIBLE * wholes), needs, 0)


class Pricing:
    """For any of these claims, alone or together."""

    def __init__(self, ledger: Ledger, arrivals: Arrivals, claims: Sequence[Claim]) -> None:
        self._ledger, self._arrivals = ledger, arrivals
        # A wait that computing hides still delays the transfers that are queued behind it.
        self._own = ledger.busy + ledger.ns["transfer"] - ledger.gauges["hidden_waiting"]
        self._wholes = ledger.sum_of(ledger.ns).sum(axis=1)
        self._host_needs = _host_needs(ledger, self._wholes)
        self._teams = list(ledger.sets_of(ledger.layout.team))
        self._replayed = [claim for claim in claims if self._may_fall_into_bubbles(claim)]
        self._known: dict[frozenset[Claim], Values] = {}

    def gain(self, claims: Sequence[Claim]) -> Values:
        """How much shorter each interval would be."""
        if (key := frozenset(claims)) not in self._known:
            replayed = [claim for claim in claims if claim in self._replayed and self._replay]
            gain = self._in_lockstep([claim for claim in claims if claim not in replayed])
            self._known[key] = np.minimum(gain + self._in_a_pipeline(replayed), self._ledger.lengths)
        return self._known[key]

    def _in_lockstep(self, claims: Sequence[Claim]) -> Values:
        """Ranks that wait for each other take as long as the slowest, which may then be another."""
        lengths = self._ledger.lengths
        mended = self._own - sum(claim.cut for claim in claims)
        spared = sum(claim.cut.sum(axis=1) for claim in claims if _spares_host(claim))
        # Whatever its device is spared, no rank gets faster than its host.
        shortest, gains = np.maximum(mended.sum(axis=1), self._host_needs - spared), []
        for team in self._teams:
            gain = self._own[team].max(axis=0) - mended[team].max(axis=0)
            gain += sum(own.slack for own in claims if own.slack is not None and own.rows[0] in team)
            # Ranks that meet less often than each step average their lateness out.
            most = max(self._wholes[team].max() - shortest[team].max(), 0)
            gains.append(gain * min(most / max(gain.sum(), 1), 1))
        average: Values = np.average(gains, axis=0, weights=[len(team) for team in self._teams])
        return average if claims else np.zeros_like(lengths)

    def _may_fall_into_bubbles(self, claim: Claim) -> bool:
        """A stop is longer than a bubble, and only the latest calls are there to replay."""
        is_steady = not (claim.is_stops or extent(self._ledger, claim.span)[1])
        return is_steady and claim.account != "transfer" and self._ledger.is_pipelined(claim.rows[0])

    @cached_property
    def _replay(self) -> Replay | None:
        ledger = self._ledger
        worst = np.argsort(-sum(claim.cut.sum(axis=1) for claim in self._replayed))
        order = [ledger.positions[row] for row in worst.tolist()]
        return Replay.of(ledger.job, ledger.layout, self._arrivals, order, ledger.lengths.sum())

    def _in_a_pipeline(self, claims: Sequence[Claim]) -> Values:
        """Intervals before the replayed ones gain in proportion to what is claimed in them."""
        ledger, replay = self._ledger, self._replay
        if not claims or replay is None:
            return np.zeros_like(ledger.lengths)
        lasting = [claim for claim in claims if claim.against != "in turn"]
        cuts = [(dict(zip(ledger.positions, claim.cut, strict=True)), claim.account) for claim in lasting]
        moments = dict(zip(ledger.positions, ledger.moments, strict=True))
        is_recent = np.cumsum(ledger.lengths[::-1])[::-1] - ledger.lengths / 2 <= replay.length
        ns = replay.saving(cuts, moments, evenly=len(lasting) < len(claims)) * ledger.lengths[is_recent].sum()
        claimed = np.sum([claim.cut.max(axis=0) for claim in claims], axis=0)
        claimed = claimed if claimed[is_recent].any() else ledger.lengths
        gain: Values = claimed * ns / max(claimed[is_recent].sum(), 1)
        return gain
