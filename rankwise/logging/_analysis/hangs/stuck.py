"""Which calls are stuck, and which ranks each of them is waiting for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rankwise.logging._analysis.hangs.evidence import LAG_NS, last_heard
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, RECV, SEND, Pattern
from rankwise.logging._model.records import (
    NEVER,
    PAUSED,
    RankLog,
    Table,
    Timing,
    ended,
    open_or_failed,
    unconfirmed,
)

_BRIEF_NS = 250_000_000
"""When a job is killed, some rank is always waiting. A wait shorter than this is not taken for a hang."""

_COUNTERPARTS = {SEND: RECV, RECV: SEND}

_Key = tuple[int, ...]


@dataclass(eq=False)
class StuckCollective:
    """One call, and the ranks that are stuck in it."""

    job: Job
    calls: dict[int, Any]
    """Each of those ranks' record."""

    @property
    def call(self) -> Any:
        return next(iter(self.calls.values()))

    @property
    def is_message(self) -> bool:
        return self.call["op"] in (SEND, RECV)

    @property
    def failed(self) -> bool:
        return any(call["timing"] == Timing.FAILED for call in self.calls.values())

    @cached_property
    def began(self) -> int:
        """In nanoseconds since 1970."""
        return min(int(call["start"]) + self._log(rank).clock_origin for rank, call in self.calls.items())

    @cached_property
    def waited(self) -> int:
        return max(
            int(call["end"] - call["start"]) if call["end"] else self._log(rank).ran_since(int(call["start"]))
            for rank, call in self.calls.items()
        )

    @cached_property
    def parties(self) -> list[int]:
        """The other ranks that the call needs."""
        is_pair = self.is_message and self.call["peer"] >= 0
        needed = [int(self.call["peer"])] if is_pair else self.job.groups[self.call["group"]].ranks
        return [rank for rank in needed if rank not in self.calls]

    @cached_property
    def awaited(self) -> list[int]:
        """Those whose host or device never reached the call or, if all did, those that stopped inside it."""
        begun = any(not call["queued"] for call in self.calls.values())
        suspects = sorted({*self.queued, *(self._suspects() if begun else ())})
        return [rank for rank in suspects if not self._just_interrupted(rank)]

    @cached_property
    def queued(self) -> list[int]:
        """The ranks whose host has issued the call, and whose device has not begun it."""
        known = [rank for rank in (*self.calls, *self.parties) if rank in self.job.positions]
        return [rank for rank in known if self._is_queued(rank)]

    def record_of(self, rank: int) -> Any:
        """That rank's side of the call, if it has not ended well."""
        if rank in self.calls or rank not in self.job.positions:
            return self.calls.get(rank)
        op, theirs = _COUNTERPARTS.get(int(self.call["op"])), self.job.unended[rank]
        same = (theirs["group"] == self.call["group"]) & (theirs["number"] == self.call["number"])
        if op is None:
            same &= PATTERNS[theirs["op"]] != Pattern.PAIR
        else:
            same &= (theirs["op"] == op) & (theirs["peer"] == next(iter(self.calls)))
        return next(iter(theirs[same]), None)

    def _is_queued(self, rank: int) -> bool:
        log, call = self._log(rank), self.record_of(rank)
        if call is None or not call["queued"]:
            return False
        if log.status == "dumped":
            return True
        # A rank that died with calls in its queue is missing, and its device is not to blame.
        seen_for = int(call["end"] - call["issued"]) if call["end"] else log.ran_since(int(call["issued"]))
        return seen_for >= (LAG_NS if log.status == "running" else max(LAG_NS, self.waited // 2))

    def _just_interrupted(self, rank: int) -> bool:
        """Ctrl-C reaches the ranks one after another, and the first to stop is not at fault."""
        interrupted = rank in self.job.positions and self._log(rank).error.startswith("KeyboardInterrupt")
        return interrupted and self._last_heard(rank) - self.began < LAG_NS

    def _suspects(self) -> list[int]:
        absent = [rank for rank in self.parties if not self.reached(rank)]
        if absent:
            return [rank for rank in self._ended(absent) or absent if self._long_enough(rank)]
        if not self.failed and self.waited < LAG_NS:
            return []
        involved = [*self.calls, *self.parties]
        stopped = [rank for rank in involved if self._stopped_inside(rank)]
        return stopped if len(stopped) < len(involved) else []

    def _ended(self, absent: list[int]) -> list[int]:
        """A call fails at once when a party has ended. Those still alive had no time to come."""
        if not self.failed or self.waited >= LAG_NS:
            return []
        known = self.job.positions
        return [rank for rank in absent if rank not in known or self._log(rank).status in ("exited", "died")]

    def _log(self, rank: int) -> RankLog:
        return self.job.log_of(rank)

    def _last_heard(self, rank: int) -> int:
        return last_heard(self._log(rank))

    def reached(self, rank: int) -> bool:
        if rank in self.calls:
            return True
        call, job = self.call, self.job
        group = job.progress[job.positions[rank]].get(int(call["group"])) if rank in job.positions else None
        if group is None or call["number"] < 0:
            return False
        if self._log(rank).resumed_at == PAUSED:
            return True  # it has stopped counting, so nothing can be held against it
        theirs = job.unended[rank]
        if (
            call["op"] == SEND
            and ((theirs["op"] == RECV) & (theirs["peer"] < 0) & (theirs["end"] == 0)).any()
        ):
            return True  # it is receiving from any rank
        counterpart = _COUNTERPARTS.get(int(call["op"]), int(call["op"]))
        return bool(group.issued(counterpart, next(iter(self.calls))) > call["number"])

    def _long_enough(self, rank: int) -> bool:
        if (
            self.failed
            or rank not in self.job.positions
            or self._log(rank).status in ("exited", "frozen", "suspended")
        ):
            return True
        return max(self.waited, self._last_heard(rank) - self.began) >= _BRIEF_NS

    def _stopped_inside(self, rank: int) -> bool:
        log, call = self._log(rank), self.calls.get(rank)
        if log.status in ("running", "dumped") or (call is not None and call["timing"] == Timing.FAILED):
            return False
        return self.failed or self._last_heard(rank) < self.began + self.waited - LAG_NS


def stuck_collectives(job: Job, stuck_after: float) -> list[StuckCollective]:
    """The stuck calls, and the younger ones in which the ranks that they need are waiting in turn."""
    found: dict[_Key, StuckCollective] = {}
    followed: set[int] = set()
    ranks, timeout = set(job.positions), int(stuck_after * 1e9)
    while ranks:
        grown: dict[_Key, dict[int, Any]] = {}
        for rank in sorted(ranks):
            log = job.log_of(rank)
            if ended(log.calls).all():
                continue
            for call in _stuck_calls(log, _unended(job, log, stuck_after), timeout):
                if job.groups[call["group"]].shared:
                    grown.setdefault(_key(rank, call), {})[rank] = call
        for key, calls in grown.items():
            found[key] = StuckCollective(job, found[key].calls | calls if key in found else calls)
        ranks = {rank for key in grown for rank in found[key].awaited if rank in job.positions} - followed
        followed |= ranks
        # A call as old as a stuck one looks younger in a log that is further behind.
        timeout = min(LAG_NS, int(stuck_after * 1e9) - LAG_NS)
    return sorted(found.values(), key=lambda stuck: stuck.began)


def _key(rank: int, call: Any) -> _Key:
    pair = (rank, int(call["op"]), int(call["peer"])) if call["op"] in (SEND, RECV) else ()
    return (int(call["group"]), int(call["number"]), *pair)


def _unended(job: Job, log: RankLog, stuck_after: float) -> Table:
    """Failed and unfinished calls, and untimed ones that cannot have ended because a party has not come.

    Where only some calls are timed, the host cannot tell that one of the others is stuck.
    """
    calls = log.calls
    unended, doubtful = open_or_failed(calls), unconfirmed(calls) & job.capabilities.times
    if doubtful.any():
        ages = map(log.ran_since, calls["issued"][doubtful].tolist())
        doubtful[doubtful] = [age >= max(stuck_after * 1e9, LAG_NS) for age in ages]
        for code in np.unique(calls["group"][doubtful]).tolist():
            own = doubtful & (calls["group"] == code)
            unended |= (
                own & (PATTERNS[calls["op"]] == Pattern.ALL) & (calls["number"] >= job.least_issued[code])
            )
            receives = own & (calls["op"] == RECV) & (calls["lead_us"] != NEVER)
            for peer in job.positions.keys() & calls["peer"][receives].tolist():
                group = job.progress[job.positions[peer]].get(code)
                sent = group.issued(SEND, log.identity.rank) if group else 0
                unended |= receives & (calls["peer"] == peer) & (calls["number"] >= sent)
    found: Table = calls[unended]
    # A log is in the order of starts, in which queued calls may come before the one that they wait for.
    found = found[np.argsort(found["issued"], kind="stable")]
    untimed = ~open_or_failed(found)
    found["end"][untimed], found["timing"][untimed] = 0, Timing.UNFINISHED
    return found


def _stuck_calls(log: RankLog, unended: Table, stuck_after_ns: int) -> Iterator[Any]:
    """The first stuck call in each group. Later ones only queue behind it."""
    calls = log.calls
    last_success, last_end = (calls[column][ended(calls)].max(initial=0) for column in ("issued", "end"))
    seen = set()
    for call in unended:
        went_on, is_pair = call["issued"] < last_success, call["op"] in (SEND, RECV)
        if call["timing"] == Timing.FAILED:
            is_stuck = not went_on
        elif is_pair and call["lead_us"] == NEVER and (went_on or log.status == "exited"):
            is_stuck = False  # a receive posted ahead, for which nobody is waiting yet
        elif call["queued"]:  # a host may be far ahead of a device that is making progress
            is_stuck = log.ran_since(int(max(call["issued"], last_end))) >= stuck_after_ns
        else:
            is_stuck = log.status != "running" or log.ran_since(int(call["start"])) >= stuck_after_ns
        channel = (int(call["group"]), int(call["op"]), int(call["peer"])) if is_pair else int(call["group"])
        if is_stuck and channel not in seen:
            seen.add(channel)
            yield call
