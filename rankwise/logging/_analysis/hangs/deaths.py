"""Finds the rank that failed first, among those that lost their peer or that the launcher then stopped."""

from rankwise._common import error_kinds
from rankwise.logging._analysis.hangs.evidence import LAG_NS, last_heard
from rankwise.logging._analysis.hangs.facts import Failure
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import RankLog

_TOGETHER_NS = 3 * LAG_NS // 2


def has_crashed(log: RankLog) -> bool:
    return bool(log.error) and not log.error.startswith("KeyboardInterrupt")


def was_stopped(log: RankLog) -> bool:
    """By SIGTERM, as a launcher stops the ranks that outlive a failure."""
    return log.signal == "SIGTERM"


def lost_a_peer(log: RankLog) -> bool:
    return bool(error_kinds.LOST_PEER.search(log.error))


def failure(job: Job) -> Failure | None:
    """A launcher stops the other ranks at once, often before any of them has come to wait.

    A rank that was killed last wrote a little before that, so it must be clearly earlier than an exception.
    """
    raised = list(filter(has_crashed, job.logs)) or [log for log in job.logs if log.error]
    killed = [log for log in job.logs if log.status == "died" and not log.error]
    # One that shows no sign of SIGTERM may get SIGKILL from the launcher some seconds later.
    stopped_at = max(map(last_heard, filter(was_stopped, killed)), default=2**63)
    unstopped = [log for log in killed if not was_stopped(log) and last_heard(log) < stopped_at + 4 * LAG_NS]
    # An exception that the launcher's SIGTERM followed may be a cause, and one that it led to is not.
    causes = [log for log in raised if not lost_a_peer(log) and not (unstopped and was_stopped(log))]
    causes = [log for log in causes if not was_stopped(log)] or causes
    moment = min(map(last_heard, unstopped or killed), default=2**63) + _TOGETHER_NS
    if causes and last_heard(min(causes, key=last_heard)) < moment:
        return _raised_first(causes)
    if not killed:
        return _raised_first(raised) if raised else None
    first = [log for log in unstopped or killed if last_heard(log) < moment]
    # NCCL's watchdog aborts a rank that has lost its peer.
    first = [log for log in first if log.signal != "SIGABRT"] or first
    return Failure(_ranks(first), _are_all_at_fault(job, first, moment))


def _raised_first(raised: list[RankLog]) -> Failure:
    first = min(raised, key=last_heard)
    return Failure(_ranks([log for log in raised if log.error == first.error]))


def _ranks(logs: list[RankLog]) -> tuple[int, ...]:
    return tuple(sorted(log.identity.rank for log in logs))


def _are_all_at_fault(job: Job, first: list[RankLog], moment: int) -> bool:
    """Of several that ended together, a launcher may have killed all but one."""
    ranks = set(_ranks(first))
    others = [log for log in job.logs if log.identity.rank not in ranks]
    if not job.capabilities.peers or all(log.signal not in ("", "SIGTERM") for log in first):
        return True
    if was_stopped(first[0]):  # which may be the launcher's answer to a rank that exited with a failure
        return len(first) == 1 and bool(others) and all(log.is_alive or log.error for log in others)
    if len(first) == 1:
        return bool(others)
    hosts = {log.identity.host for log in first}
    if any(map(was_stopped, others)) and hosts.isdisjoint(log.identity.host for log in others):
        return True  # whole hosts have gone, and this launcher stops ranks with SIGTERM
    # A launcher kills the ranks of its own host first, so one that it spared shows that it killed none.
    spared = {log.identity.host for log in others if log.is_alive or last_heard(log) > moment}
    return spared >= hosts
