"""Explains a hang: first by what went wrong outright, then by who waits for whom, and last by a stall."""

from rankwise.logging._analysis.hangs import outside
from rankwise.logging._analysis.hangs.facts import Fact
from rankwise.logging._analysis.hangs.mismatches import crossed_messages, halted_by, mismatches
from rankwise.logging._analysis.hangs.sentences import problem
from rankwise.logging._analysis.hangs.stuck import stuck_collectives
from rankwise.logging._analysis.hangs.waits import Waits
from rankwise.logging._analysis.matching import Channel
from rankwise.logging._model.job import Job
from rankwise.logging._model.summary import Problem


def problems_of(job: Job, channels: list[Channel], stuck_after: float) -> tuple[Problem, ...]:
    return tuple(problem(job, fact) for fact in root_causes(job, channels, stuck_after))


def root_causes(job: Job, channels: list[Channel], stuck_after: float) -> list[Fact]:
    """One entry for each root cause, and none for the ranks that merely wait behind it."""
    stuck_after = stuck_after if job.capabilities.times else 0
    if start_up := outside.start_up(job, stuck_after):
        return [start_up]
    blocked = stuck_collectives(job, stuck_after)
    disagreements, crossed = list(mismatches(job, channels)), list(crossed_messages(job, blocked))
    explained = {rank for found in disagreements for rank in halted_by(job, found)}
    waits = Waits(job, blocked, explained.union(*(found.ranks for found in crossed)))
    inside = list(waits.all_inside(stuck_after))
    # A call that failed on all of its ranks is more likely an effect of another problem than one of its own.
    hanging = [found for found in inside if not found.stuck.failed]
    found: list[Fact] = [*disagreements, *crossed, *waits.roots(hanging), *waits.cycles(), *hanging]
    if not found and not job.capabilities.times and blocked:
        found = [waits.likeliest()]
    last_resort = (
        next(iter(inside), None) or outside.gone(job) or outside.stall(job, stuck_after, bool(blocked))
    )
    return found or ([last_resort] if last_resort else [])
