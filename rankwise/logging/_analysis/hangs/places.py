"""Says where ranks are, in words and as stacks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rankwise._common import words
from rankwise.logging._analysis.hangs.deaths import was_stopped
from rankwise.logging._analysis.hangs.endings import error_of
from rankwise.logging._analysis.hangs.facts import (
    Absence,
)
from rankwise.logging._model.frames import line_of, of_user, passes_through, without_ours
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import Frames, RankLog
from rankwise.logging._model.summary import Stack

MAX_CLAUSES = 4
_MAX_STACKS = 16
_PLURALS = {"is": "are", "was": "were"}

_Labelled = tuple[int, str, Frames]


def whereabouts(job: Job, ranks: Iterable[int], *, hosts: bool = False) -> Iterator[str]:
    """Ranks grouped by the line that they are on, the fewest first, since those are the likeliest cause."""
    places: dict[str, list[int]] = {}
    for rank in ranks:
        places.setdefault(place_of(job, rank), []).append(rank)
    ordered = sorted(places, key=lambda place: len(places[place]))
    yield from (clause(job, places[place], place, hosts=hosts) for place in ordered[:MAX_CLAUSES])
    if rest := [rank for place in ordered[MAX_CLAUSES:] for rank in places[place]]:
        yield clause(job, rest, "is elsewhere")


def clause(job: Job, ranks: Sequence[int], place: str, *, hosts: bool = False) -> str:
    verb, _, rest = place.partition(" ")
    who = (
        "the process"
        if not job.capabilities.peers
        else job.name_ranks(ranks)
        if hosts
        else words.ranks(ranks)
    )
    return f"{who} {_PLURALS.get(verb, verb) if len(ranks) > 1 else verb} {rest}"


def place_of(job: Job, rank: int) -> str:
    if rank not in job.positions:
        if rank in job.unknown:
            return "left a log that is lost or damaged"
        return (
            "left no dump, and so may have died or stopped"
            if not job.capabilities.processes
            else "left no log, and so may never have started"
        )
    log, call = job.log_of(rank), last_call(job, rank)
    last = "before any call was logged"
    if call is not None:
        last = f"after {job.name_call(call)}{at_line(job, rank, call)}"
    elif log.steps:
        last = f"after {words.counted(log.steps, 'step')}"
    line = line_of(_main_stack(log))
    where = f"at {line.rstrip(':')}" if line else last
    is_exact = log.holds_gil or ((log.error or log.signal not in ("", "SIGTERM")) and line)
    if log.status in ("frozen", "died") and not is_exact and (line or log.sampled):
        where = f"{last}; the last sampled line is {(line or log.sampled).rstrip(':')}"
    where += "".join(f", with a data loader's worker at {line_of(own)}" for own in log.workers[:1])
    if log.status == "dumped":
        return f"stopped making calls on the host{'' if call is None else f' {last}'}"
    if log.error and not log.is_alive:
        return f"ended with {error_of(log)} {where}"
    if log.status == "exited":
        return f"exited {last}"
    if log.holds_gil:
        return f"is in C code that holds the GIL, {where}"
    if log.status == "suspended":
        return f"is suspended by a signal or a debugger, {where}"
    if log.status == "died" and log.signal:
        return f"{'was ended by' if was_stopped(log) else 'crashed with'} {log.signal} {where}"
    if log.status == "died":
        return f"was killed or crashed {where}"
    if log.stage == "shutdown":
        return "is still alive after Python's exit handlers have run: suspect a library's destructor"
    if log.status == "frozen":
        return f"is in C code that holds the GIL, or cannot write its log, {where}"
    if log.stage == "ended":
        return f"is still alive after the job ended, {where}"
    return (
        f"is {'in init_process_group, ' * (log.stage == 'starting')}{where}"
        if line
        else f"is running, {last}"
    )


def _main_stack(log: RankLog) -> Frames:
    """When the main thread has left the user's code, it is waiting for another that has not."""
    return log.stack if of_user(log.stack) else next(filter(of_user, log.threads), log.stack)


def last_call(job: Job, rank: int) -> Any:
    if rank not in job.positions or not len(calls := job.log_of(rank).calls[::-1]):
        return None
    return calls[calls["issued"].argmax()]


def at_line(job: Job, rank: int, call: Any) -> str:
    line = line_of(job.site_of(rank, call) or _stack_inside(job, rank, call)[1])
    return f" at {line}" if line else ""


def _stack_inside(job: Job, rank: int, call: Any) -> tuple[str, Frames]:
    """A label, and the stack of the thread that is in this call or, if none is, the call's site."""
    log, site = job.log_of(rank), job.site_of(rank, call)
    is_open = not call["end"] or bool(log.error and call["issued"] == log.calls["issued"].max())
    for label, frames in (("", log.stack), *(("another thread", own) for own in log.threads)):
        if is_open and passes_through(frames, site):
            return label, frames
    is_only_call = not site and not call["end"] and not call["lead_us"] and len(job.unended[rank]) == 1
    return ("", log.stack) if is_only_call and not log.threads else ("where the call was made", site)


def call_stacks(job: Job, calls: dict[int, Any]) -> Iterator[_Labelled]:
    for rank, call in calls.items():
        label, frames = _stack_inside(job, rank, call)
        yield (rank, label, frames) if frames else (rank, "where it is now", job.log_of(rank).stack)


def few_waiters(job: Job, fact: Absence) -> Iterator[_Labelled]:
    """When no more ranks wait than are absent, the fault may be theirs: a call under `if rank == 0`."""
    for rank in fact.wait.waiters if len(fact.wait.waiters) <= len(fact.ranks) else ():
        yield rank, "waiting", _stack_inside(job, rank, fact.wait.stuck.calls[rank])[1]


def rank_stacks(job: Job, ranks: Iterable[int]) -> Iterator[_Labelled]:
    for rank in filter(job.positions.__contains__, ranks):
        log = job.log_of(rank)
        yield rank, "", log.stack
        yield from ((rank, "another thread", frames) for frames in log.threads)
        yield from ((rank, "a data loader's worker", frames) for frames in log.workers)
        if not job.capabilities.processes and (call := last_call(job, rank)) is not None:
            yield rank, "its last call", job.site_of(rank, call)


def grouped(stacks: Iterable[_Labelled]) -> tuple[Stack, ...]:
    ranks: dict[tuple[str, Frames], list[int]] = {}
    for rank, label, frames in stacks:
        ranks.setdefault((label, frames), []).append(rank)
    kept = (Stack(tuple(sorted(own)), without_ours(frames), label) for (label, frames), own in ranks.items())
    return tuple(stack for stack in kept if stack.frames)[:_MAX_STACKS]
