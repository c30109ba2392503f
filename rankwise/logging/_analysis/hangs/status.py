"""How a run stands as a whole, and notes on the ranks that are in no problem but not at work either."""

from collections.abc import Iterator

from rankwise._common import words
from rankwise.logging._analysis.hangs.deaths import has_crashed
from rankwise.logging._analysis.hangs.endings import error_of
from rankwise.logging._analysis.hangs.evidence import idle_ns, last_heard, trusted
from rankwise.logging._analysis.hangs.places import whereabouts
from rankwise.logging._analysis.hangs.root_causes import root_causes
from rankwise.logging._analysis.hangs.sentences import at_work
from rankwise.logging._model.frames import line_of
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import NEVER, RankLog, unconfirmed
from rankwise.logging._model.summary import JobStatus, Problem

_NEWS = ("At work on ", "No news from ", "Suspended: ")
_STATES = {"died": "Ended without closing the log", "frozen": "Not responding", "suspended": "Suspended"}
_MAX_ERRORS = 3


def status_of(job: Job, problems: tuple[Problem, ...], stuck_after: float) -> JobStatus:
    """A job that was killed as it hung is `hung`. One that an exception or a timeout ended has `failed`."""
    if not job.capabilities.history:
        return "unknown"
    if not job.capabilities.processes:
        return "hung" if problems else "unknown" if _lacks_ends(job) else "running"
    job = trusted(job)
    alive = [log for log in job.logs if log.is_alive]
    crashed = any(map(has_crashed, job.logs))
    waiting = [log for log in (alive if crashed else job.logs) if _waits(log, stuck_after)]
    kinds = {problem.kind for problem in problems}
    if "stalled" in kinds or (waiting and kinds - {"failed"}):
        return "hung"
    if crashed or any(log.error or log.status == "died" for log in job.logs):
        return "failed"
    if any(log.stage in ("starting", "job") for log in alive) or 0 < len(alive) < len(job.logs):
        return "running"
    return "failed" if kinds - {"mismatch"} else "finished"


def _lacks_ends(job: Job) -> bool:
    """XCCL's dumps say when a call was queued, and never whether it ended."""
    return job.logs[0].identity.backend == "xccl"


def _waits(log: RankLog, stuck_after: float) -> bool:
    if log.stage == "starting":
        return log.still_ns >= stuck_after * 1e9
    if log.still_ns >= stuck_after * 1e9 and unconfirmed(log.calls).any():
        return True
    since = log.calls["issued"][
        (log.calls["end"] == 0) & ((log.calls["lead_us"] != NEVER) | (log.status != "exited"))
    ]
    return bool(len(since)) and log.ran_since(int(since.min())) >= stuck_after * 1e9


def notes_on(job: Job, problems: tuple[Problem, ...], stuck_after: float) -> Iterator[str]:
    if not job.capabilities.history:
        return
    if not job.capabilities.processes:
        if not problems and _lacks_ends(job):
            yield (
                "XCCL's dumps do not record whether a call ended, and these show no rank that is behind, so "
                "they cannot tell whether the job hung. Run it with RANKWISE_LOG_DIR set to find out."
            )
        elif not problems:
            yield "The dumps hold no unfinished call. If the job hung, it was outside those recorded."
        return
    before, job = job, trusted(job)
    errors: dict[str, list[int]] = {}
    named = {
        rank
        for problem in problems
        if problem.reason not in (None, "skipped_backward")
        for rank in problem.ranks
    }
    for log in sorted(job.logs, key=last_heard):
        if log.error and log.identity.rank not in named:
            errors.setdefault(error_of(log), []).append(log.identity.rank)
    for error, ranks in list(errors.items())[:_MAX_ERRORS]:
        line = line_of(job.log_of(ranks[0]).stack)
        yield f"{words.ranks(ranks).capitalize()} ended with {error}{line and f' at {line}'}"
    stopped = [log.identity.rank for log in job.logs if log.signal == "SIGTERM"]
    if ranks := [rank for rank in stopped if rank not in named]:
        yield f"Told to stop by SIGTERM: {words.ranks(ranks) if job.capabilities.peers else 'the process'}."
    for status, text in _STATES.items():
        logs = (log for log in job.logs if log.status == status)
        if ranks := [log.identity.rank for log in logs if log.is_alive or not (log.signal or log.error)]:
            yield f"{text}: {words.ranks(ranks) if job.capabilities.peers else 'the process'}."
    pairs = zip(before.logs, job.logs, strict=True)
    if ranks := [
        new.identity.rank for old, new in pairs if new.status == "unheard" or new.status != old.status
    ]:
        yield (
            f"No news from {words.ranks(ranks) if job.capabilities.peers else 'the process'}: the log is not "
            "being written, though it has run on. The disk may be full, or long C calls may hold the GIL."
        )
    running = [log for log in job.logs if log.status == "running"]
    if problems or not running:
        return
    if any(_waits(log, stuck_after) for log in running):
        facts = root_causes(job, [], stuck_after)[1]
        yield from (at_work(job, own) for own in facts if not job.unknown.issuperset(own.ranks))
        if any(log.stage == "starting" for log in running):
            yield "At work on ranks that have yet to reach init_process_group: the others wait for them."
    elif all(log.stack for log in running):
        yield from _quiet(job, running, stuck_after)


def _quiet(job: Job, running: list[RankLog], stuck_after: float) -> Iterator[str]:
    places = " ".join(map(words.sentence, whereabouts(job, [log.identity.rank for log in running])))
    idle = min((idle_ns(log) for log in running if log.worked_at), default=0)
    silence = min(
        log.ran_since(int(log.calls["issued"].max())) if len(log.calls) else idle for log in running
    )
    if any(log.stage != "job" for log in running):
        yield places
    elif idle >= stuck_after * 1e9:
        yield f"No progress for {words.duration(idle)}, though one long call would look the same. {places}"
    elif silence >= stuck_after * 1e9:
        yield f"No rank has made a call for {words.duration(silence)}. {places}"


def subject_of(note: str) -> str:
    """What a note that is worth announcing is about; empty for the others."""
    return note.partition(": ")[0] if note.startswith(_NEWS) else ""
