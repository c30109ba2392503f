"""Finds the rank that skipped a backward pass, and has been a step out since."""

from collections.abc import Collection

from rankwise.logging._analysis.hangs.facts import Absence, Fact, Mismatch, Skip
from rankwise.logging._model.job import Job


def skip_behind(job: Job, fact: Fact) -> Skip | None:
    """Ranks that skip as often as each other stay in step, so only a difference counts."""
    if isinstance(fact, Mismatch):
        sides: list[Collection[int]] = list(fact.sides)
        step = max(int(call["step"]) for side in fact.sides for call in side.values())
    elif isinstance(fact, Absence) and fact.ranks and all(_has_left(job, rank) for rank in fact.ranks):
        sides, step = [fact.ranks, fact.wait.waiters], int(fact.wait.stuck.call["step"])
    else:
        return None
    ranks = max(sides, key=lambda side: min((_number(job, rank) for rank in side), default=0))
    others = [rank for side in sides if side is not ranks for rank in side]
    if not others or (isinstance(fact, Absence) and ranks is not fact.ranks):
        return None
    theirs = max(_number(job, rank) for rank in others)
    if (extra := min(_number(job, rank) for rank in ranks) - theirs) <= 0:
        return None
    firsts = {_number(job, rank, "first_skipped_backward") for rank in ranks}
    if min(firsts) > step or any(job.log_of(rank).profile is None for rank in others):
        return None
    return Skip(tuple(sorted(ranks)), extra, None if theirs else min(firsts))


def _has_left(job: Job, rank: int) -> bool:
    """A rank that is stuck, or has failed, is absent for that reason."""
    return (
        rank in job.positions and not (log := job.log_of(rank)).error and log.stage in ("ended", "shutdown")
    )


def _number(job: Job, rank: int, name: str = "skipped_backward") -> int:
    profile = job.log_of(rank).profile
    return int(value) if profile and not isinstance(value := profile.facts.get(name, 0), str) else 0
