"""Explains a hang: first by what went wrong outright, then by who waits for whom, and last by a stall."""

from dataclasses import replace

from rankwise.logging._analysis.hangs import outside
from rankwise.logging._analysis.hangs.facts import Absence, Fact, Mismatch
from rankwise.logging._analysis.hangs.mismatches import crossed_messages, halted_by, mismatches
from rankwise.logging._analysis.hangs.sentences import problem
from rankwise.logging._analysis.hangs.stuck import stuck_collectives
from rankwise.logging._analysis.hangs.waits import Waits
from rankwise.logging._analysis.matching import Channel
from rankwise.logging._model.job import Job
from rankwise.logging._model.summary import Problem


def problems_of(job: Job, channels: list[Channel], stuck_after: float) -> tuple[Problem, ...]:
    return tuple(problem(job, fact) for fact in root_causes(job, channels, stuck_after))


def _on_good_evidence(job: Job, facts: list[Fact], stuck_after: float) -> list[Fact]:
    """No rank is blamed for what its damaged log lacks. A wait that nothing else explains names no rank."""
    kept, unexplained = list[Fact](), list[Fact]()
    for fact in facts:
        if isinstance(fact, Absence):
            stuck = fact.wait.stuck
            elsewhere = {
                log.identity.rank for log in job.logs if log.stack and not stuck.reached(log.identity.rank)
            }
            if ranks := tuple(rank for rank in fact.ranks if rank not in job.unknown or rank in elsewhere):
                kept.append(replace(fact, ranks=ranks))
            elif stuck.failed or stuck.waited >= stuck_after * 1e9:
                unexplained.append(replace(fact, ranks=()))
        # From format 3, a damaged record is never read at all.
        elif not (
            isinstance(fact, Mismatch)
            and job.logs[0].version < 3
            and any(map(job.unknown.issuperset, fact.sides))
        ):
            kept.append(fact)
    return kept or unexplained[:1]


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
    found = _on_good_evidence(job, found, stuck_after) if job.unknown else found
    last_resort = (
        next(iter(inside), None) or outside.gone(job) or outside.stall(job, stuck_after, bool(blocked))
    )
    return found or ([last_resort] if last_resort else [])
