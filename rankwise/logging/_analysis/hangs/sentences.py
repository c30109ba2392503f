"""Puts a root cause into words, with the stacks that show where it is."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rankwise._common import words
from rankwise.logging._analysis.hangs.deaths import failure, has_crashed, was_stopped
from rankwise.logging._analysis.hangs.endings import ending_of, explained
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
from rankwise.logging._analysis.hangs.places import (
    MAX_CLAUSES,
    at_line,
    call_stacks,
    clause,
    few_waiters,
    grouped,
    last_call,
    place_of,
    rank_stacks,
    whereabouts,
)
from rankwise.logging._analysis.hangs.skips import skip_behind
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import OPERATIONS, SEND
from rankwise.logging._model.records import RankLog, estimated, placed, unconfirmed
from rankwise.logging._model.summary import Problem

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
                last_call(job, fact.ranks[0]),
                [f"{job.name_ranks(fact.ranks)} {place_of(job, fact.ranks[0])}"],
            )
        case Failure():
            kind, call, text = "failed", None, _failure(job, fact)
        case Stall():
            kind, call, text = "stalled", None, _stall(job, fact)
        case StartUp():
            kind, call, text = "start_up", None, _start_up(job, fact)
    stacks = list(call_stacks(job, calls) if calls else rank_stacks(job, fact.ranks))
    if isinstance(fact, Absence) and any(frames for *_, frames in stacks):
        stacks += few_waiters(job, fact)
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
    return Problem(kind, ranks, op, " ".join(map(words.sentence, text)), grouped(stacks), reason)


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
        return f"{job.name_ranks(side)} called {text}{at_line(job, rank, call)}"

    largest, *others = fact.sides
    clauses = "; ".join(map(did, others[:MAX_CLAUSES])) + "; and so on" * (len(others) > MAX_CLAUSES)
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
        f"{f' with tag {tag}' * job.capabilities.messages}{at_line(job, rank, call)}"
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
    who, at = words.ranks(waiters), at_line(job, waiters[0], stuck.calls[waiters[0]])
    if not job.capabilities.times:
        return f"{who} waited{inside}{at}"
    if stuck.failed:
        return f"it failed on {who}{inside} after {words.duration(stuck.waited)}{at}"
    return f"{who} waited {words.duration(stuck.waited)}{inside}{at}"


def _cycle(job: Job, fact: Cycle) -> Iterator[str]:
    clauses = [
        f"{words.ranks(set(fact.ranks) & set(wait.waiters))} in {job.name_call(wait.stuck.call)} for "
        f"{words.ranks(wait.awaited)}"
        for wait in fact.waits[:MAX_CLAUSES]
    ]
    more = f"; and {count:,} more calls" if (count := len(fact.waits) - MAX_CLAUSES) > 0 else ""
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
    text = clause(job, fact.ranks, f"made no progress for {length}", hosts=True)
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
