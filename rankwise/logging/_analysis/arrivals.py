"""For each call: who arrived last, and how long each of the others stood waiting for it.

Hosts' clocks are never compared. The ranks of a call leave it together, so each host's earliest end stands
for one common moment, and arrivals are measured back from there. On one host that compares start times,
which are exact; with one rank to a host it compares durations.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._analysis.matching import Match
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern
from rankwise.logging._model.records import NEVER, Timing, exposed_from, placed
from rankwise.logging._model.spans import Times, disjoint

Lengths = NDArray[np.float32]
"""Nanoseconds. Single precision halves the memory, and is exact to a ten-millionth."""


@dataclass(frozen=True)
class Arrivals:
    """An entry for every call of the job, placed by `Job.offsets`."""

    least: Lengths
    """The call's least latency over the ranks; NaN if it was not matched."""
    early: Lengths
    """How long after this rank the awaited one arrived."""
    awaited: NDArray[np.int32]
    """The awaited rank's entry for the same call; -1 for none, or unknown."""
    margin: Lengths
    """On the last rank to arrive: how far it was behind the typical one."""
    unnoticed: Lengths
    """How long the call had been over before this rank noticed."""
    _spans: dict[int, tuple[tuple[Times, Times], ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job, matches: list[Match]) -> "Arrivals":
        count = int(job.offsets[-1])
        early, margin, unnoticed = (np.zeros(count, np.float32) for _ in range(3))
        arrivals = cls(
            np.full(count, np.nan, np.float32), early, np.full(count, -1, np.int32), margin, unnoticed
        )
        for found in matches:
            arrivals._compare(job, found)
        arrivals._doubt_incomplete(job, matches)
        return arrivals

    def _doubt_incomplete(self, job: Job, matches: list[Match]) -> None:
        """Where a member's calls are missing, all of a call's time may have been spent waiting for it."""
        is_complete = np.array([len(group.ranks) == 1 or not group.shared for group in job.groups], bool)
        for channel in (found.channel for found in matches):
            is_complete[channel.group] |= channel.is_pair or len(channel.members) == len(
                job.groups[channel.group].ranks
            )
        has_calls = np.zeros(job.world_size + 1, bool)
        has_calls[[*(log.identity.rank for log in job.logs if len(log.calls)), -1]] = True
        for position, calls in enumerate(log.calls for log in job.logs):
            is_known = np.where(
                PATTERNS[calls["op"]] == Pattern.PAIR, has_calls[calls["peer"]], is_complete[calls["group"]]
            )
            entries = job.offsets[position] + (doubted := np.flatnonzero(~is_known & placed(calls)))
            self.early[entries] = (calls["end"] - calls["start"])[doubted]
            self.least[entries], self.awaited[entries] = np.nan, -1

    def _compare(self, job: Job, found: Match) -> None:
        members = found.channel.members
        entries = found.index + job.offsets[members][:, None].astype(np.int32)
        starts, ends = found.column(job, "start"), found.column(job, "end")
        timing = found.column(job, "timing")
        patterns = PATTERNS[job.logs[members[0]].calls["op"][found.index[0]]]
        clocks = _clocks(job, members, starts, ends, timing, patterns)
        latency = (ends - starts).astype(np.float32)
        arrival = -latency
        for rows in clocks:
            if len(rows) > 1:
                arrival[rows] = starts[rows] - ends[rows].min(axis=0)
        del starts, ends
        self.least[entries] = latency.min(axis=0)
        polled = (timing == Timing.FUTURE) & (patterns == Pattern.ALL)
        if polled.any():
            self.unnoticed[entries] = np.where(polled, latency + arrival, 0)

        calls = np.arange(len(patterns))
        last = arrival.argmax(axis=0)
        awaited = np.broadcast_to(last, arrival.shape)
        early = arrival[last, calls] - arrival
        rooted = (patterns == Pattern.FROM_ROOT) | (patterns == Pattern.TO_ROOT)
        if rooted.any():
            awaited, early = _rooted(job, found, patterns, arrival, latency, last, one_clock=len(clocks) == 1)
        early = np.clip(early, 0, latency)
        if (timing == Timing.BOUNDED).any():  # such a call's length means nothing unless it held the rank up
            early[(timing == Timing.BOUNDED) & (found.column(job, "lead_us") == NEVER)] = 0
        self.early[entries] = early
        self.awaited[entries] = np.where((early > 0) & (awaited >= 0), entries[awaited, calls], -1)
        middle = len(members) // 2
        typical = np.partition(np.where(awaited == last, early, 0), middle, axis=0)[middle]
        self.margin[entries[last, calls]] = np.where(rooted, (early * (awaited == last)).max(axis=0), typical)

    def held(self, job: Job, position: int) -> tuple[Times, Times]:
        """For each of a rank's calls, the span in which it was held there. Unknown spans are empty."""
        return self._spans_of(job, position)[0]

    def waiting(self, job: Job, position: int) -> tuple[Times, Times]:
        """The part of each of those spans that was spent waiting for another rank. No moment counts twice."""
        return self._spans_of(job, position)[1]

    def _spans_of(self, job: Job, position: int) -> tuple[tuple[Times, Times], ...]:
        if position not in self._spans:
            calls, part = job.logs[position].calls, job.part(position)
            has_span, starts = placed(calls), calls["start"]
            begins = np.where(has_span, exposed_from(calls), starts)
            ends = calls["end"] - self.unnoticed[part].astype(np.int64)
            ends = np.where(has_span, np.maximum(ends, begins), begins)
            arrived = starts + self.early[part].astype(np.int64)
            self._spans[position] = (begins, ends), disjoint(begins, np.minimum(arrived, ends))
        return self._spans[position]


def _clocks(
    job: Job,
    members: list[int],
    starts: Times,
    ends: Times,
    timing: NDArray[np.uint8],
    patterns: NDArray[np.uint8],
) -> list[list[int]]:
    """The rows whose times can be compared directly."""
    apart = [[row] for row in range(len(members))]
    if ((timing == Timing.DEVICE) | (timing == Timing.BOUNDED) | (timing == Timing.ESTIMATED)).any():
        return apart
    by_clock: dict[tuple[str, int], list[int]] = {}
    for row, member in enumerate(members):
        by_clock.setdefault(job.clocks[member], []).append(row)
    sample = np.flatnonzero((patterns == Pattern.ALL) | (patterns == Pattern.PAIR))
    sample = sample[:: len(sample) // 64 + 1]
    for rows in by_clock.values():
        if len(rows) > 1 and len(sample):
            # On one clock, no rank leaves an all-reduce before the last has entered it.
            picked = np.ix_(np.array(rows), sample)
            first_out, last_in = ends[picked].min(axis=0), starts[picked].max(axis=0)
            if ((last_in > first_out) & (patterns[sample] == Pattern.ALL)).mean() > 0.5:
                return apart
    return list(by_clock.values())


def _rooted(
    job: Job,
    found: Match,
    patterns: NDArray[np.uint8],
    arrival: Lengths,
    latency: Lengths,
    last: NDArray[np.intp],
    *,
    one_clock: bool,
) -> tuple[NDArray[np.int32], Lengths]:
    """Whom each rank awaited and for how long, where some may leave before others have come.

    A rank that was still in the call when the last one came waited for that one. Otherwise, and whenever
    clocks differ, only this is sure: those who receive from a root wait for it.
    """
    members, calls = found.channel.members, np.arange(len(patterns))
    ranks = np.array([job.logs[member].identity.rank for member in members])
    is_root = ranks[:, None] == job.logs[members[0]].calls["peer"][found.index[0]]
    root = np.where(is_root.any(axis=0) & (patterns == Pattern.FROM_ROOT), is_root.argmax(axis=0), -1)
    until_last = arrival[last, calls] - arrival
    saw_last = (until_last <= latency) if one_clock or len(members) == 2 else np.zeros_like(is_root)
    saw_last = saw_last | (patterns == Pattern.ALL)
    awaited = np.where(saw_last, last, np.where(is_root, -1, root)).astype(np.int32)
    until_root = np.where(root >= 0, arrival[root, calls] - arrival, 0)
    early = np.where(saw_last, until_last, np.where(is_root, 0 if one_clock else until_last, until_root))
    return awaited, early.astype(np.float32)
