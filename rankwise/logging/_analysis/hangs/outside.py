"""Problems in which no rank is stuck in a call: in start-up or in a stall."""

import numpy as np

from rankwise.logging._analysis.hangs.deaths import has_crashed
from rankwise.logging._analysis.hangs.evidence import LAG_NS, is_at_work, nears_timeout
from rankwise.logging._analysis.hangs.facts import Gone, Stall, StartUp
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import NEVER, RankLog

_BEYOND_HABIT = 3  # a stall lasts this many times the job's longest earlier pause
_WARMUP_SHARE = 0.1  # of the calls, whose pauses are for loading and compiling


def start_up(job: Job, stuck_after: float) -> StartUp | None:
    starting = [log for log in job.logs if log.stage == "starting"]
    waited = max((log.still_ns for log in starting), default=0)
    # Each rank that comes is progress, and so is the work of one that has yet to.
    goes_on = any(
        log.still_ns < stuck_after * 1e9 or is_at_work(log, log.still_ns, stuck_after) for log in starting
    )
    if not starting or (goes_on and not nears_timeout(waited, 0) and all(log.is_alive for log in starting)):
        return None
    # One that fails at once has not timed out: its port is taken, say, or its arguments are wrong.
    refused = [log.identity.rank for log in starting if has_crashed(log) and log.still_ns < LAG_NS]
    absent = sorted(set(range(job.world_size)) - job.positions.keys() - job.unknown)
    waiters = tuple(log.identity.rank for log in starting if log.identity.rank not in refused)
    return StartUp(tuple(refused or absent or waiters), waiters, waited, waited < stuck_after * 1e9)


def gone(job: Job) -> Gone | None:
    absent = set() if job.capabilities.processes else set(range(job.world_size)) - job.positions.keys()
    return Gone(tuple(sorted(absent))) if absent else None


def stall(job: Job, stuck_after: float, has_stuck_calls: bool) -> Stall | None:
    """Every rank that has not exited is blocked outside any call, for far longer than is its habit.

    When none of them responds, their logs are old, and the calls that were open then mean nothing.
    """
    remaining = [log for log in job.logs if log.status != "exited"]
    still = min((log.still_ns * (log.stage != "starting") for log in remaining), default=0)
    in_calls = has_stuck_calls or any(map(_is_in_a_call, remaining))
    if still < max(stuck_after * 1e9, LAG_NS) or (
        in_calls and any(log.status not in ("frozen", "suspended") for log in remaining)
    ):
        return None
    habit = max(
        (max(log.habit_ns, _longest_pause(log)) for log in remaining if log.stage == "job"), default=0
    )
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
