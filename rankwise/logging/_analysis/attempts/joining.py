"""Decides which runs of a log folder are attempts of one job, and keeps the little that is needed of each."""

import weakref
from dataclasses import dataclass, replace

from rankwise._common.errors import InputError
from rankwise.logging._analysis.hangs.evidence import last_heard
from rankwise.logging._analysis.hangs.root_causes import problems_of
from rankwise.logging._analysis.hangs.status import status_of
from rankwise.logging._analysis.ledger.totals import RunTimes, rank_times, run_times
from rankwise.logging._analysis.matching import channels_of
from rankwise.logging._model.summary import JobStatus, Problem
from rankwise.logging._storage.run import EarlierRun, Run

_LONGEST_GAP_SECONDS = 86_400
_SAVING = "torch/serialization.py", "torch/distributed/checkpoint/"


@dataclass(frozen=True)
class Outline:
    """One attempt. Moments are seconds since 1970, and steps have the numbers of its own log."""

    run: str
    status: JobStatus
    problem: Problem | None
    ending: str | None
    suspect_hosts: frozenset[str]
    """Those of the problem's ranks."""
    was_stopped: bool
    restarts: int
    times: RunTimes | None
    began: float
    opened: float
    ended: float
    first_ends: dict[str, float]
    """For each host, when the first of its ranks was last heard from."""
    first_step: int
    steps: int
    saves: int
    saved_step: int | None
    used_torch_save: bool
    has_loaded: bool | None
    resumed_step: int | None
    """The count of steps in the optimizer's state that it loaded; 0 if it loaded none."""


_outlines = weakref.WeakKeyDictionary[EarlierRun, Outline | None]()
"""A watch analyses its job again and again, but reads each earlier run once."""


def attempts_of(run: Run, newest: Outline) -> tuple[list[Outline], str]:
    """The oldest first; and the name of a run before those that may be one too, but cannot be read."""
    attempts = [newest]
    for earlier in run.earlier:
        if earlier not in _outlines:
            _outlines[earlier] = _read(earlier)
        if (own := _outlines[earlier]) is None:
            return attempts, earlier.name
        if _ran_beside(own, attempts[0]):
            continue
        if not _led_to(own, attempts[0]):
            break
        if own.status == "finished":
            how = "was told to stop by SIGTERM" if own.was_stopped else "exited, and was started again"
            own = replace(own, status="failed", ending=f"It {how}.")
        attempts.insert(0, own)
    return attempts, ""


def _read(earlier: EarlierRun) -> Outline | None:
    try:
        run = earlier.read()
    except (InputError, OSError):
        return None
    problems = problems_of(run.job, channels_of(run.job), run.stuck_after)
    times = run_times(map(rank_times, run.job.logs))
    return outline_of(run, status_of(run.job, problems, run.stuck_after), problems, times)


def _ran_beside(earlier: Outline, later: Outline) -> bool:
    """A stuck rank may outlive its attempt, so the first to end counts. Shared hosts have the same clock."""
    hosts = earlier.first_ends.keys() & later.first_ends.keys() or earlier.first_ends.keys()
    return earlier.status == "running" or min(earlier.first_ends[host] for host in hosts) > later.opened


def _led_to(earlier: Outline, later: Outline) -> bool:
    if later.restarts > earlier.restarts:
        return True
    has_resumed = earlier.saved_step is not None and later.has_loaded
    is_near = has_resumed or later.began - earlier.ended < _LONGEST_GAP_SECONDS
    return bool(is_near and (earlier.status != "finished" or earlier.was_stopped))


def outline_of(run: Run, status: JobStatus, problems: tuple[Problem, ...], times: RunTimes | None) -> Outline:
    job = run.job
    problem = next(iter(problems), None) if status in ("failed", "hung") else None
    blamed = problem.ranks if problem and problem.kind in ("failed", "missing", "device") else ()
    first_ends: dict[str, float] = {}
    for log in sorted(job.logs, key=last_heard):
        first_ends.setdefault(log.identity.host, last_heard(log) / 1e9)
    ended = max(map(last_heard, job.logs)) / 1e9
    opened = ended if run.started is None else run.started / 1e9

    def most(name: str) -> int | None:
        values = (log.profile.facts.get(name) for log in job.logs if log.profile)
        return max((int(value) for value in values if isinstance(value, int | float)), default=None)

    first_step = min(log.first_step for log in job.logs)
    died_saving = any(file in frame for log in job.logs for frame in log.stack for file in _SAVING)
    torch_saved, has_loaded = most("torch_saved_step"), most("has_loaded")
    saved = (torch_saved if died_saving else None) or max(torch_saved or 0, most("saved_step") or 0)
    rows = next((log.profile.history for log in job.logs if log.profile), None)
    # A program that marks its own steps may count them differently from its optimizer.
    counts_alike = rows is None or abs(rows["updates"].sum() - rows["steps"].sum()) <= 2
    return Outline(
        run=str(run.folder),
        status=status,
        problem=problem,
        ending=problem.message if problem else None,
        suspect_hosts=frozenset(job.log_of(rank).identity.host for rank in blamed if rank in job.positions),
        was_stopped=any(log.signal == "SIGTERM" for log in job.logs),
        restarts=run.restarts,
        times=times,
        began=times.began if times else opened,
        opened=opened,
        ended=times.began + times.times.total if times else ended,
        first_ends=first_ends,
        first_step=first_step,
        steps=max(log.last_step - log.first_step for log in job.logs),
        saves=most("saves") or 0,
        saved_step=saved if saved > first_step else None,
        used_torch_save=torch_saved is not None,
        has_loaded=None if has_loaded is None else bool(has_loaded),
        resumed_step=(most("resumed_step") or 0) if counts_alike and not first_step else None,
    )
