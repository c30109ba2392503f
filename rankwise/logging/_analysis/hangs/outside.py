"""Problems in which no rank is stuck in a call: in start-up, in a stall, or after a crash."""

import numpy as np

from rankwise.logging._analysis.hangs.facts import Gone, Stall, StartUp
from rankwise.logging._analysis.hangs.stuck import LAG_NS
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import NEVER, RankLog

_BEYOND_HABIT = 3  # a stall lasts this many times the job's longest earlier pause
_WARMUP_SHARE = 0.1  # of the calls, whose pauses are for loading and compiling


def has_crashed(log: RankLog) -> bool:
    return bool(log.error) and not log.error.startswith("KeyboardInterrupt")


def start_up(job: Job, stuck_after: float) -> StartUp | None:
    starting = [log for log in job.logs if log.stage == "starting"]
    waited = max((log.still_ns for log in starting), default=0)
    if not any(log.status != "running" or log.still_ns >= stuck_after * 1e9 for log in starting):
        return None
    # One that fails at once has not timed out: its port is taken, say, or its arguments are wrong.
    refused = [log.identity.rank for log in starting if has_crashed(log) and log.still_ns < LAG_NS]
    absent = sorted(set(range(job.world_size)) - job.positions.keys() - job.unknown)
    waiters = tuple(log.identity.rank for log in starting if log.identity.rank not in refused)
    return StartUp(tuple(refused or absent or waiters), waiters, waited, waited < stuck_after * 1e9)


def gone(job: Job) -> Gone | None:
    """A launcher stops the other ranks at once, often before any of them has come to wait."""
    if not job.capabilities.processes and (absent := set(range(job.world_size)) - job.positions.keys()):
        return Gone(tuple(sorted(absent)))
    if (
        0
        < len(crashed := list(filter(has_crashed, job.logs)))
        < job.world_size - len(job.unknown - job.positions.keys())
    ):
        return Gone((min(crashed, key=lambda log: log.taken_at + log.clock_origin).identity.rank,))
    return None


def stall(job: Job, stuck_after: float, has_stuck_calls: bool) -> Stall | None:
    """Every rank that has not exited is blocked outside any call, for far longer than is its habit.

    When none of them responds, their logs are old, and the calls that were open then mean nothing.
    """
    remaining = [log for log in job.logs if log.status != "exited"]
    still = min((log.still_ns for log in remaining), default=0)
    in_calls = has_stuck_calls or any(map(_is_in_a_call, remaining))
    if still < max(stuck_after * 1e9, LAG_NS) or (
        in_calls and any(log.status != "frozen" for log in remaining)
    ):
        return None
    habit = max((_longest_pause(log) for log in remaining if log.stage == "job"), default=0)
    return (
        Stall(tuple(log.identity.rank for log in remaining), still, habit)
        if still >= _BEYOND_HABIT * habit
        else None
    )


def _is_in_a_call(log: RankLog) -> bool:
    return log.stage == "job" and bool(((log.calls["end"] == 0) & (log.calls["lead_us"] != NEVER)).any())


def _longest_pause(log: RankLog) -> int:
    issued = np.sort(log.calls["issued"])
    return int(np.diff(issued[int(len(issued) * _WARMUP_SHARE) :]).max(initial=0))
