"""Each rank's wait, suffered and caused. Blame passes through a rank that was held up elsewhere."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.arrivals import Arrivals, Lengths
from rankwise.logging._analysis.steps import warmup_calls
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern
from rankwise.logging._model.records import Table
from rankwise.logging._model.spans import disjoint
from rankwise.logging._model.summary import RankWait

Amounts = NDArray[np.float64]
_MAX_HOPS = 200


@dataclass(frozen=True)
class WaitAttribution:
    """Nanoseconds over the window and after warmup, for each log of the job."""

    waited: Amounts
    caused: Amounts
    transfer: Amounts
    """Time held in calls that was not waiting."""
    collecting: Amounts
    """Time in garbage collection."""
    waits: Lengths
    """The wait in every call of the job, placed by `Job.offsets`."""

    @classmethod
    def of(cls, job: Job, arrivals: Arrivals) -> "WaitAttribution":
        count = len(job.logs)
        waited, transfer, collecting = np.zeros((3, count))
        waits, elsewhere = np.zeros_like(arrivals.early), np.zeros_like(arrivals.early)
        members = functools.cache(lambda code: frozenset(job.groups[code].ranks))
        contains = functools.cache(lambda outer, inner: members(outer) >= members(inner))
        for position, log in enumerate(job.logs):
            begins, ends = arrivals.waiting(job, position)
            steady, part, own = slice(warmup_calls(log), None), job.part(position), ends - begins
            waits[part][steady] = own[steady]
            collecting[position] = log.calls["gc_us"][max(steady.start, 1) :].sum() * 1e3
            waited[position] = own[steady].sum()
            elsewhere[part] = _waited_elsewhere(log.calls, own, contains)
            begins, ends = disjoint(*arrivals.held(job, position))
            transfer[position] = max((ends - begins)[steady].sum() - waited[position], 0)
        return cls(waited, _caused(job, arrivals, waits, elsewhere), transfer, collecting, waits)

    def rows(self, job: Job) -> tuple[RankWait, ...]:
        figures = np.stack([self.caused, self.waited, self.transfer, self.collecting], axis=1) / 1e6
        ranks = zip(job.logs, figures.tolist(), strict=True)
        return tuple(RankWait(log.identity.rank, log.identity.host, *own) for log, own in ranks)


def _waited_elsewhere(
    calls: Table, waits: NDArray[np.int64], contains: Callable[[int, int], bool]
) -> Amounts:
    """For each call, the rank's wait in other calls since it last met the same ranks."""
    through = np.concatenate([[0], np.cumsum(waits)])
    patterns, groups = PATTERNS[calls["op"]], calls["group"].astype(np.int64)
    parties = groups << 32 | np.where(patterns == Pattern.PAIR, calls["peer"].astype(np.int64) + 1, 0)
    known, result, needs_all = np.unique(parties), np.zeros(len(calls)), patterns == Pattern.ALL
    party_of = known.searchsorted(parties)
    for party in known.tolist():
        own = parties == party
        wider = np.array([contains(outer >> 32, party >> 32) for outer in known.tolist()])
        [meetings] = (own | (wider[party_of] & needs_all)).nonzero()
        since = through[meetings] - through[np.concatenate([[0], meetings[:-1] + 1])]
        result[own] = since[own[meetings]]
    return result


def _caused(job: Job, arrivals: Arrivals, waits: Lengths, elsewhere: Lengths) -> Amounts:
    count = len(job.logs)
    owner = np.repeat(np.arange(count, dtype=np.int32), np.diff(job.offsets))
    edges = []
    for position in range(count):
        part = job.part(position)
        known = arrivals.awaited[part] >= 0
        awaited, wait = arrivals.awaited[part][known], waits[part][known]
        passed = np.clip(elsewhere[awaited] - elsewhere[part][known], 0, wait)
        late, which = np.unique(owner[awaited], return_inverse=True)
        totals, passed_on = (np.bincount(which, amounts, len(late)) for amounts in (wait, passed))
        edges.append(
            tuple(own[totals > 0] for own in (np.full(len(late), position), late, totals, passed_on))
        )
    waiter, late, total, passed = (np.concatenate(column) for column in zip(*edges, strict=True))

    # What a rank passes on is shared among those it waited for, who keep or pass it on in their turn.
    suffered = np.bincount(waiter, total, count)
    caused, load = np.zeros(count), np.ones(len(waiter))
    for _ in range(_MAX_HOPS):
        caused += np.bincount(late, load * (total - passed), count)
        handed = np.bincount(late, load * passed, count).astype(np.float64)
        caused += np.where(suffered == 0, handed, 0)
        handed[suffered == 0] = 0
        if handed.sum() <= 1e-6 * suffered.sum():
            break
        load = handed[waiter] / suffered[waiter]
    return caused + handed
