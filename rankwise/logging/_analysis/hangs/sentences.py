"""Puts a root cause into words, with the stacks that show where it is."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rankwise._common import words
from rankwise.logging._analysis.hangs.deaths import failure, has_crashed, was_stopped
from rankwise.logging._analysis.hangs.endings import ending_of, error_of, explained
from rankwise.logging._analysis.hangs.evidence import LAG_NS, last_heard
from rankwise.logging._analysis.hangs.facts import (
    Absence,
    AllInside,
    CrossedMessage,
    Cycle,
    Fact,
    Failure,
    Gone,
    Mismatch,
    Skip,
    Stall,
    StartUp,
    StoppedDevice,
    Wait,
)
from rankwise.logging._analysis.hangs.skips import skip_behind
from rankwise.logging._model.frames import line_of, of_user, passes_through, without_ours
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import OPERATIONS, SEND
from rankwise.logging._model.records import Frames, RankLog, estimated, placed, unconfirmed
from rankwise.logging._model.summary import Problem, Stack

_MAX_CLAUSES = 4
_MAX_STACKS = 16
_PLURALS = {"is": "are", "was": "were"}

_COMPILERS = (
    "/_dynamo/convert_frame.py",
    "/_inductor/compile_fx.py",
    "/triton/compiler/",
    "/cpp_extension.py",
)
_WORK = {
    "batches": "going through batches",
    "files": "reading or writing",
    "python": "running Python code",
    "native": "computing in native code",
    "children": "with a child process busy",
}

_Labelled = tuple[int, str, Frames]


def problem(job: Job, fact: Fact) -> Problem:
    calls: dict[int, Any] = {}
    """Of the ranks whose call says more than where their main thread is."""
    kind: Any
    reason: Any
    text: Iterable[str]
    skip = skip_behind(job, fact)
    match fact:
        case Mismatch() | CrossedMessage():
            kind, call = "mismatch", next(iter(fact.sides[0].values()))
            calls = {rank: own for side in fact.sides[::-1] for rank, own in side.items()}
            text = _mismatch(job, fact, skip) if isinstance(fact, Mismatch) else _crossed(job, fact)
        case Absence():
            kind, call, text = "missing", fact.wait.stuck.call, _absence(job, fact)
        case StoppedDevice():
            kind, call, text = "device", fact.stuck.call, _stopped_device(job, fact)
            calls = {
                rank: fact.stuck.record_of(rank) for rank in fact.ranks if not job.capabilities.processes
            }
        case Cycle():
            kind, call, text = "deadlock", fact.waits[0].stuck.call, _cycle(job, fact)
            calls = {
                rank: wait.stuck.calls[rank]
                for wait in fact.waits[::-1]
                for rank in set(fact.ranks) & set(wait.waiters)
            }
        case AllInside():
            kind, call, text = "deadlock", fact.stuck.call, _all_inside(job, fact)
            calls = {rank: fact.stuck.record_of(rank) for rank in fact.ranks}
        case Gone():
            kind, call, text = (
                "missing",
                _last_call(job, fact.ranks[0]),
                [f"{job.name_ranks(fact.ranks)} {_place(job, fact.ranks[0])}"],
            )
        case Failure():
            kind, call, text = "failed", None, _failure(job, fact)
        case Stall():
            kind, call, text = "stalled", None, _stall(job, fact)
        case StartUp():
            kind, call, text = "start_up", None, _start_up(job, fact)
    stacks = list(_call_stacks(job, calls) if calls else _rank_stacks(job, fact.ranks))
    if isinstance(fact, Absence) and any(frames for *_, frames in stacks):
        stacks += _few_waiters(job, fact)
    op = OPERATIONS[call["op"]].name if call is not None else "init_process_group" * (kind == "start_up")
    ranks, reason = fact.ranks, None
    if skip:
        ranks, reason, text = skip.ranks, "skipped_backward", _skip(job, skip, text)
    elif isinstance(fact, Absence | Failure) and (failed := _failed(job, fact)):
        reason = ending_of(job, failed)
        if isinstance(fact, Failure) and not fact.is_certain:
            ranks = ()
        if ranks or reason == "out_of_memory":
            text = *text, *_of_one(job, fact.ranks, failed)
    return Problem(kind, ranks, op, " ".join(map(words.sentence, text)), _grouped(stacks), reason)


def _failed(job: Job, fact: Absence | Failure) -> RankLog | None:
    """The log that shows how. A rank that hung until the whole job was stopped did not fail by that."""
    logs = [job.log_of(rank) for rank in fact.ranks if rank in job.positions]
    if isinstance(fact, Failure):  # the kernel kills the largest process
        return max(logs, key=lambda log: log.memory.host_peak if log.memory and not log.error else 0)
    stuck, end = fact.wait.stuck, max(map(last_heard, job.logs))
    is_sudden, first = stuck.failed and stuck.waited < LAG_NS, failure(job)
    named = first.ranks if first and first.is_certain else ()
    for log in logs:
        is_first = is_sudden or last_heard(log) < end - 1.5 * LAG_NS or log.identity.rank in named
        if has_crashed(log) or (log.status == "died" and is_first):
            return log
    return None


def _of_one(job: Job, ranks: Sequence[int], log: RankLog) -> Iterator[str]:
    details = list(explained(job, log))
    if details and len(ranks) > 1:
        details[0] = f"on rank {log.identity.rank}, {details[0]}"
    yield from details


# Each kind of root cause


def _skip(job: Job, skip: Skip, effect: Iterable[str]) -> Iterator[str]:
    who, has = job.name_ranks(skip.ranks), "have" if len(skip.ranks) > 1 else "has"
    if skip.step is None:
        yield f"{who} skipped the backward pass {words.counted(skip.count, 'more time')} than the others did"
    else:
        more = f" and {words.counted(skip.count - 1, 'more time')}" * (skip.count > 1)
        yield f"{who} skipped the backward pass in step {skip.step:,}{more}, and {has} been out of step since"
    yield from effect
    yield "skip a batch on every rank or on none: all-reduce the decision before anyone skips"


def _mismatch(job: Job, fact: Mismatch, skip: Skip | None) -> Iterator[str]:
    def did(side: dict[int, Any]) -> str:
        rank, call = next(iter(side.items()))
        text = OPERATIONS[call["op"]].name if job.capabilities.labels else job.names[call["name"]]
        text += f" on {call['bytes']:,} bytes of {job.dtypes[call['dtype']]}" if call["dtype"] else ""
        text += f" with root {call['peer']}" if call["peer"] >= 0 else ""
        return f"{job.name_ranks(side)} called {text}{_at(job, rank, call)}"

    largest, *others = fact.sides
    clauses = "; ".join(map(did, others[:_MAX_CLAUSES])) + "; and so on" * (len(others) > _MAX_CLAUSES)
    yield (
        f"ranks disagree on the {words.listed(list(fact.aspects[: 1 if fact.shifts else None]))} of call "
        f"#{fact.number} in {job.name_group(fact.group)}: {clauses}, while {did(largest)}"
    )
    if len(largest) == len(others[0]) and not skip:
        yield "no side has more ranks than the others, so the logs cannot tell which is wrong"
    if job.logs[0].version < 3 and all(placed(call) for side in fact.sides for call in side.values()):
        yield "all finished the call, and these older logs have no checksums: damage could look the same"


def _crossed(job: Job, fact: CrossedMessage) -> Iterator[str]:
    clauses = (
        f"{job.name_ranks([rank])} made {job.name_call(call)}"
        f"{f' with tag {tag}' * job.capabilities.messages}{_at(job, rank, call)}"
        for side in fact.sides
        for rank, call in side.items()
        for tag in [call["tag"]]
    )
    yield f"a send and its receive disagree: {', while '.join(clauses)}"


def _absence(job: Job, fact: Absence) -> Iterator[str]:
    stuck = fact.wait.stuck
    if not fact.ranks:
        unknown = words.ranks(job.unknown.intersection(fact.wait.awaited))
        yield f"{job.name_call(stuck.call)} did not finish; {_fate(job, fact.wait)}"
        yield f"the log of {unknown} is lost, damaged or stale, so whether the fault lies there is unknown"
        return
    if stuck.reached(fact.ranks[0]):
        what = "stopped inside"
    elif stuck.is_message:
        what = f"never made the {'recv' if stuck.call['op'] == SEND else 'send'} to match"
    else:
        what = "never reached"
    yield f"{job.name_ranks(fact.ranks)} {what} {job.name_call(stuck.call)}; {_fate(job, fact.wait)}"
    yield from whereabouts(job, fact.ranks)
    if fact.at_work:
        timeout = job.groups[stuck.call["group"]].timeout
        limit = f"the group's timeout of {words.duration(timeout * 1e9)}" if timeout else "the usual timeout"
        yield f"it is still at work, but the wait nears {limit}: raise that, or share the work"


def at_work(job: Job, fact: Absence) -> str:
    """The note on a wait that is no problem. Up to its colon, it stays the same while the wait lasts."""
    stuck, log = fact.wait.stuck, job.log_of(fact.ranks[0])
    waiting = f"so far, {_fate(job, fact.wait, f' in {job.name_call(stuck.call)}')}"
    places = map(words.sentence, whereabouts(job, fact.ranks))
    opening = f"At work on {job.name_ranks(fact.ranks)}: {_work(log)}."
    return " ".join([opening, *places, words.sentence(waiting)])


def _work(log: RankLog) -> str:
    if any(part in frame for frame in log.stack for part in _COMPILERS):
        return "compiling"
    return _WORK.get(log.work, "making calls or steps of its own")


def _failure(job: Job, fact: Failure) -> Iterator[str]:
    logs = [job.log_of(rank) for rank in fact.ranks]
    if all(map(was_stopped, logs)) and not (fact.is_certain or logs[0].error):
        yield f"SIGTERM ended {job.name_ranks(fact.ranks)}, and no rank is seen to have failed before that"
        if exited := [log.identity.rank for log in job.logs if log.status == "exited" and not log.signal]:
            yield f"{words.ranks(exited)} had exited, and a launcher stops the rest if that status is not 0"
        else:
            yield "a scheduler sends it at a time limit, to preempt a job, and when the job is cancelled"
        return
    yield from whereabouts(job, fact.ranks, hosts=True)
    if len(fact.ranks) > 1 and not logs[0].error:
        yield "they ended together, so the logs cannot tell whether one came first"


def _stopped_device(job: Job, fact: StoppedDevice) -> Iterator[str]:
    stuck, wait = fact.stuck, fact.wait
    name = job.name_call(stuck.record_of(fact.ranks[0]))
    has_ended = not job.capabilities.queues and any(
        stuck.reached(rank) and stuck.record_of(rank) is None for rank in stuck.parties
    )
    what = "never finished it, though other ranks did" if has_ended else "never started it"
    fate = _fate(job, wait, "" if wait.stuck is stuck else f" in {job.name_call(wait.stuck.call)}")
    yield f"{job.name_ranks(fact.ranks)} issued {name}, but the device {what}; {fate}"
    if has_ended:
        yield "the host went on and the device stopped: suspect a kernel or the device itself"
    elif doubt := _only_counted(job, fact.ranks):
        yield from doubt
    else:
        yield "work that was queued before it has not ended: suspect a kernel or the device itself"
    yield from whereabouts(job, fact.ranks) if job.capabilities.processes else ()


def _only_counted(job: Job, ranks: Iterable[int]) -> list[str]:
    """No event follows such a call, so one that is stuck looks like any other work on the device."""
    for rank in filter(job.positions.__contains__, ranks):
        calls = job.log_of(rank).calls
        if len(calls := calls[unconfirmed(calls) & estimated(calls)]):
            first = calls[calls["issued"].argmin()]
            return [
                f"the small calls from {job.name_call(first)} on were only counted, so the logs cannot tell "
                "a hang in one of those from a stuck kernel or device",
                "set RANKWISE_TIME_ALL_CALLS=1 to find out",
            ]
    return []


def _fate(job: Job, wait: Wait, inside: str = "") -> str:
    stuck, waiters = wait.stuck, wait.waiters
    if not waiters:
        queued = f"it has been queued for {words.duration(stuck.waited)}"
        return queued if job.capabilities.times else "no rank is waiting in it"
    who, at = words.ranks(waiters), _at(job, waiters[0], stuck.calls[waiters[0]])
    if not job.capabilities.times:
        return f"{who} waited{inside}{at}"
    if stuck.failed:
        return f"it failed on {who}{inside} after {words.duration(stuck.waited)}{at}"
    return f"{who} waited {words.duration(stuck.waited)}{inside}{at}"


def _cycle(job: Job, fact: Cycle) -> Iterator[str]:
    clauses = [
        f"{words.ranks(set(fact.ranks) & set(wait.waiters))} in {job.name_call(wait.stuck.call)} for "
        f"{words.ranks(wait.awaited)}"
        for wait in fact.waits[:_MAX_CLAUSES]
    ]
    more = f"; and {count:,} more calls" if (count := len(fact.waits) - _MAX_CLAUSES) > 0 else ""
    yield f"deadlock: {words.ranks(fact.ranks)} wait for each other: {'; '.join(clauses)}{more}"
    if not job.capabilities.messages and any(wait.stuck.is_message for wait in fact.waits):
        yield "dumps may not show which send is for which receive, so a stopped device could look the same"


def _all_inside(job: Job, fact: AllInside) -> Iterator[str]:
    stuck, name = fact.stuck, job.name_call(fact.stuck.call)
    if job.capabilities.queues:
        ending = "it failed" if stuck.failed else "none has left it"
        who = "all ranks" if not stuck.is_message else words.ranks(fact.ranks)
        yield f"{who} entered {name} and agree on it, but after {words.duration(stuck.waited)} {ending}"
        yield "suspect the network or the backend"
        return
    yield f"{words.ranks(fact.ranks)} issued {name} and did not finish it, and no rank is seen to be absent"
    if job.logs[0].identity.backend == "gloo":
        yield "suspect a member that these dumps do not list, or the network"
    else:
        yield "these dumps cannot tell a device that never got to the call from a fault in the network"
        yield "logs from RANKWISE_LOG_DIR can, as can dumps with TORCH_NCCL_ENABLE_TIMING=1 up to torch 2.14"


def _stall(job: Job, fact: Stall) -> Iterator[str]:
    exited = [log.identity.rank for log in job.logs if log.status == "exited"]
    exited = [rank for rank in exited if rank not in job.unknown]
    length = words.duration(fact.still_ns)
    text = _clause(job, fact.ranks, f"made no progress for {length}", hosts=True)
    text += ", outside any call" * job.capabilities.peers
    text += (
        f"; the job's longest pause before was {words.duration(fact.habit_ns)}"
        if fact.habit_ns >= 1e8
        else ""
    )
    yield f"stalled: {text}" + (f"; {words.ranks(exited)} exited" if exited else "")
    yield from whereabouts(job, fact.ranks)
    yield from _only_counted(job, fact.ranks)


def _start_up(job: Job, fact: StartUp) -> Iterator[str]:
    waited = f"{job.name_ranks(fact.waiters)} waited there for {words.duration(fact.waited_ns)}"
    if fact.ranks[0] not in job.positions:
        yield f"{words.ranks(fact.ranks)} never reached init_process_group; {waited}"
        if fact.is_brief:
            yield "such a wait is normal, so the logs cannot tell if a waiting rank was killed first"
        yield (
            "look in the absent ranks' output for a crash or for slow work before that call, and check that "
            f"{job.world_size:,} were started and that all can write to this folder"
        )
    elif fact.ranks == fact.waiters:
        yield f"every rank reached init_process_group, but {waited}"
        yield "check that all have the same MASTER_ADDR and MASTER_PORT, and can connect to it"
        yield from whereabouts(job, fact.ranks)
    else:
        yield f"init_process_group failed on {job.name_ranks(fact.ranks)}"
        yield from whereabouts(job, fact.ranks)


# Where ranks are


def whereabouts(job: Job, ranks: Iterable[int], *, hosts: bool = False) -> Iterator[str]:
    """Ranks grouped by the line that they are on, the fewest first, since those are the likeliest cause."""
    places: dict[str, list[int]] = {}
    for rank in ranks:
        places.setdefault(_place(job, rank), []).append(rank)
    ordered = sorted(places, key=lambda place: len(places[place]))
    yield from (_clause(job, places[place], place, hosts=hosts) for place in ordered[:_MAX_CLAUSES])
    if rest := [rank for place in ordered[_MAX_CLAUSES:] for rank in places[place]]:
        yield _clause(job, rest, "is elsewhere")


def _clause(job: Job, ranks: Sequence[int], place: str, *, hosts: bool = False) -> str:
    verb, _, rest = place.partition(" ")
    who = (
        "the process"
        if not job.capabilities.peers
        else job.name_ranks(ranks)
        if hosts
        else words.ranks(ranks)
    )
    return f"{who} {_PLURALS.get(verb, verb) if len(ranks) > 1 else verb} {rest}"


def _place(job: Job, rank: int) -> str:
    if rank not in job.positions:
        if rank in job.unknown:
            return "left a log that is lost or damaged"
        return (
            "left no dump, and so may have died or stopped"
            if not job.capabilities.processes
            else "left no log, and so may never have started"
        )
    log, call = job.log_of(rank), _last_call(job, rank)
    last = (
        "before any call was logged" if call is None else f"after {job.name_call(call)}{_at(job, rank, call)}"
    )
    last = f"after {log.steps:,} step{'s' * (log.steps != 1)}" if call is None and log.steps else last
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


def _last_call(job: Job, rank: int) -> Any:
    if rank not in job.positions or not len(calls := job.log_of(rank).calls[::-1]):
        return None
    return calls[calls["issued"].argmax()]


def _at(job: Job, rank: int, call: Any) -> str:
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


def _call_stacks(job: Job, calls: dict[int, Any]) -> Iterator[_Labelled]:
    for rank, call in calls.items():
        label, frames = _stack_inside(job, rank, call)
        yield (rank, label, frames) if frames else (rank, "where it is now", job.log_of(rank).stack)


def _few_waiters(job: Job, fact: Absence) -> Iterator[_Labelled]:
    """When no more ranks wait than are absent, the fault may be theirs: a call under `if rank == 0`."""
    for rank in fact.wait.waiters if len(fact.wait.waiters) <= len(fact.ranks) else ():
        yield rank, "waiting", _stack_inside(job, rank, fact.wait.stuck.calls[rank])[1]


def _rank_stacks(job: Job, ranks: Iterable[int]) -> Iterator[_Labelled]:
    for rank in filter(job.positions.__contains__, ranks):
        log = job.log_of(rank)
        yield rank, "", log.stack
        yield from ((rank, "another thread", frames) for frames in log.threads)
        yield from ((rank, "a data loader's worker", frames) for frames in log.workers)
        if not job.capabilities.processes and (call := _last_call(job, rank)) is not None:
            yield rank, "its last call", job.site_of(rank, call)


def _grouped(stacks: Iterable[_Labelled]) -> tuple[Stack, ...]:
    ranks: dict[tuple[str, Frames], list[int]] = {}
    for rank, label, frames in stacks:
        ranks.setdefault((label, frames), []).append(rank)
    kept = (Stack(tuple(sorted(own)), without_ours(frames), label) for (label, frames), own in ranks.items())
    return tuple(stack for stack in kept if stack.frames)[:_MAX_STACKS]
