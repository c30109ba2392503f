"""How a run stands as a whole, and notes on the ranks that are in no problem but not at work either."""

from collections.abc import Iterator

from rankwise._common import words
from rankwise.logging._analysis.hangs.outside import has_crashed
from rankwise.logging._analysis.hangs.sentences import whereabouts
from rankwise.logging._model.frames import line_of
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import NEVER, RankLog
from rankwise.logging._model.summary import JobStatus, Problem

_MAX_ERRORS = 3


def status_of(job: Job, problems: tuple[Problem, ...], stuck_after: float) -> JobStatus:
    """A job that was killed as it hung is `hung`. One that an exception or a timeout ended has `failed`."""
    if not job.capabilities.processes:
        return "hung" if problems else "unknown" if _lacks_ends(job) else "running"
    alive = [log for log in job.logs if log.status in ("running", "frozen")]
    crashed = any(map(has_crashed, job.logs))
    waiting = [log for log in (alive if crashed else job.logs) if _waits(log, stuck_after)]
    if problems and (waiting or any(problem.kind == "stalled" for problem in problems)):
        return "hung"
    if crashed or any(log.error or log.status == "died" for log in job.logs):
        return "failed"
    if any(log.stage in ("starting", "job") for log in alive) or 0 < len(alive) < len(job.logs):
        return "running"
    return "failed" if any(problem.kind != "mismatch" for problem in problems) else "finished"


def _lacks_ends(job: Job) -> bool:
    """XCCL's dumps say when a call was queued, and never whether it ended."""
    return job.logs[0].identity.backend == "xccl"


def _waits(log: RankLog, stuck_after: float) -> bool:
    if log.stage == "starting":
        return log.still_ns >= stuck_after * 1e9
    since = log.calls["issued"][
        (log.calls["end"] == 0) & ((log.calls["lead_us"] != NEVER) | (log.status != "exited"))
    ]
    return bool((since <= log.taken_at - stuck_after * 1e9).any())


def notes_on(job: Job, problems: tuple[Problem, ...], stuck_after: float) -> Iterator[str]:
    if not job.capabilities.processes:
        if not problems and _lacks_ends(job):
            yield (
                "XCCL's dumps do not record whether a call ended, and these show no rank that is behind, so "
                "they cannot tell whether the job hung. Run it with RANKWISE_LOG_DIR set to find out."
            )
        elif not problems:
            yield "The dumps hold no unfinished call. If the job hung, it was outside those recorded."
        return
    errors: dict[str, list[int]] = {}
    for log in sorted(job.logs, key=lambda log: log.taken_at + log.clock_origin):
        if log.error:
            errors.setdefault(log.error, []).append(log.identity.rank)
    for error, ranks in list(errors.items())[:_MAX_ERRORS]:
        line = line_of(job.log_of(ranks[0]).stack)
        yield f"{words.ranks(ranks).capitalize()} ended with {error}{line and f' at {line}'}"
    for status, text in (("died", "Ended without closing the log"), ("frozen", "Not responding")):
        if ranks := [log.identity.rank for log in job.logs if log.status == status]:
            yield f"{text}: {words.ranks(ranks)}."
    running = [log for log in job.logs if log.status == "running"]
    if problems or not running:
        return
    silence = min(
        log.taken_at - int(log.calls["issued"].max()) if len(log.calls) else log.still_ns for log in running
    )
    places = " ".join(map(words.sentence, whereabouts(job, [log.identity.rank for log in running])))
    if any(log.stage != "job" for log in running) and all(log.stack for log in running):
        yield places
    elif silence >= stuck_after * 1e9 and all(log.stack for log in running):
        yield (
            f"No rank has made a call for {words.duration(silence)}. The logs cannot tell this from a long "
            f"stretch of work, such as an evaluation. {places}"
        )
