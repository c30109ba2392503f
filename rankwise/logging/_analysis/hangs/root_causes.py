"""Explains a hang: first by what went wrong outright, then by who waits for whom, and last by a stall."""

from dataclasses import replace

from rankwise.logging._analysis.hangs import deaths, outside
from rankwise.logging._analysis.hangs.evidence import LAG_NS, is_at_work, last_heard, nears_timeout, trusted
from rankwise.logging._analysis.hangs.facts import Absence, AllInside, Fact, Failure, Mismatch
from rankwise.logging._analysis.hangs.mismatches import crossed_messages, halted_by, mismatches
from rankwise.logging._analysis.hangs.sentences import problem
from rankwise.logging._analysis.hangs.stuck import StuckCollective, stuck_collectives
from rankwise.logging._analysis.hangs.waits import Waits
from rankwise.logging._analysis.matching import Channel
from rankwise.logging._model.job import Job
from rankwise.logging._model.summary import Problem


def problems_of(job: Job, channels: list[Channel], stuck_after: float) -> tuple[Problem, ...]:
    if not job.capabilities.history:  # ranks' traces begin at different calls
        return ()
    job = trusted(job)
    return tuple(problem(job, fact) for fact in root_causes(job, channels, stuck_after)[0])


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


def root_causes(job: Job, channels: list[Channel], stuck_after: float) -> tuple[list[Fact], list[Absence]]:
    """Each root cause, without the ranks that merely wait behind it; and the waits for ranks at work."""
    if {log.status for log in job.logs} - {"exited"} == {"suspended"} and not any(
        log.error for log in job.logs
    ):
        return list(mismatches(job, channels)), []
    stuck_after = stuck_after if job.capabilities.times else 0
    if start_up := outside.start_up(job, stuck_after):
        return [start_up], []
    blocked = stuck_collectives(job, stuck_after)
    disagreements, crossed = list(mismatches(job, channels)), list(crossed_messages(job, blocked))
    explained = {rank for found in disagreements for rank in halted_by(job, found)}
    waits = Waits(job, blocked, explained.union(*(found.ranks for found in crossed)))
    is_late = any(nears_timeout(own.waited, job.groups[own.call["group"]].timeout) for own in blocked)
    working = _working(job, blocked, stuck_after)
    inside = [own for own in waits.all_inside(stuck_after) if is_late or not _transfers(job, own, working)]
    roots, at_work = list[Fact](), list[Absence]()
    # A call that failed on all of its ranks is more likely an effect of another problem than one of its own.
    hanging = [found for found in inside if not found.stuck.failed]
    for root in waits.roots(hanging):
        busy = tuple(rank for rank in root.ranks if rank in working and isinstance(root, Absence))
        at_work += [Absence(busy, root.wait, at_work=True)] if busy else []
        roots += [replace(root, ranks=idle)] if (idle := tuple(sorted({*root.ranks} - {*busy}))) else []
    found: list[Fact] = [*disagreements, *crossed, *roots, *waits.cycles(), *hanging]
    found = found or [*at_work] * is_late
    if not found and not job.capabilities.times and blocked:
        found = [waits.likeliest()]
    found = _on_good_evidence(job, found, stuck_after) if job.unknown else found
    failure = deaths.failure(job)
    if failure:
        found = [kept for fact in found if (kept := _despite(job, fact, failure, stuck_after))]
    # A job that stalled and was then killed is explained by the stall.
    stall = None if any(map(deaths.has_crashed, job.logs)) else outside.stall(job, stuck_after, bool(blocked))
    inside = [own for own in inside if not failure or _despite(job, own, failure, stuck_after)]
    last_resort = next(iter(inside), None) or outside.gone(job) or stall or failure
    return found or ([last_resort] if last_resort else []), at_work


def _despite(job: Job, fact: Fact, failure: Failure, stuck_after: float) -> Fact | None:
    """What is left of a fact, given who failed first. Ranks that ended because of that are not absent."""
    if isinstance(fact, AllInside) and fact.stuck.failed and fact.stuck.waited < LAG_NS:
        return None if failure.ranks != fact.ranks else fact
    if not isinstance(fact, Absence) or not fact.ranks:
        return fact
    stuck, first = fact.wait.stuck, job.log_of(failure.ranks[0])
    ended_at = min(last_heard(job.log_of(rank)) for rank in failure.ranks)
    # Without a first rank to die, the job was ended from outside, perhaps because it hung.
    is_sudden = failure.is_certain or any(map(deaths.lost_a_peer, job.logs))
    if not is_sudden or ended_at - stuck.began >= min(max(stuck_after * 1e9, LAG_NS), 3 * LAG_NS):
        return fact
    if first.error and (deaths.lost_a_peer(first) or first.identity.rank in stuck.calls):
        return fact  # that failure is itself an effect of the wait
    ranks = tuple(
        rank
        for rank in fact.ranks
        if (rank in failure.ranks and failure.is_certain)
        or rank not in job.positions
        or ((log := job.log_of(rank)).status != "died" and not (deaths.lost_a_peer(log) or log.signal))
    )
    return replace(fact, ranks=ranks) if ranks else None


def _working(job: Job, blocked: list[StuckCollective], stuck_after: float) -> set[int]:
    """The ranks that are at work, or were until the whole job was killed."""
    if not (blocked and job.capabilities.processes) or any(own.failed for own in blocked):
        return set()
    waited = max(own.waited for own in blocked)
    ended_at = 2**63 if any(log.is_alive for log in job.logs) else max(map(last_heard, job.logs))
    return {
        log.identity.rank
        for log in job.logs
        if (
            log.status in ("running", "unheard")
            or (log.status == "died" and last_heard(log) > ended_at - 1.5 * LAG_NS)
        )
        and is_at_work(log, waited, stuck_after)
    }


def _transfers(job: Job, fact: AllInside, working: set[int]) -> bool:
    """A large call over sockets takes long, and its ranks are seen to move bytes."""
    return any(job.log_of(rank).work == "files" for rank in working.intersection(fact.ranks))
