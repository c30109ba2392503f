"""Explains a hang by following who waits for whom to its root: an absent rank, a disagreement or a cycle."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rankwise import _words
from rankwise.logging._analysis.hangs.mismatches import Mismatch, mismatches
from rankwise.logging._analysis.hangs.stuck import LAG_NS, StuckCollective, stuck_collectives
from rankwise.logging._analysis.matching import Channel
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import OPERATIONS, RECV, SEND
from rankwise.logging._model.records import Timing
from rankwise.logging._model.summary import Problem, Stack

_LIBRARY_FOLDERS = (
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/rankwise/comm/",
    "/rankwise/logging/",
    "<frozen ",
)
_MAX_CLAUSES = 4


def problems_of(job: Job, channels: list[Channel], stuck_after: float) -> tuple[Problem, ...]:
    """One entry for each root cause, and none for the ranks that merely wait behind it."""
    disagreements = list(mismatches(job, channels))
    problems = [found.problem for found in disagreements]
    blocked = stuck_collectives(job, stuck_after)
    explained = {rank for found in disagreements for rank in _halted_by(job, found)}
    for problem in _crossed_messages(job, blocked):
        problems.append(problem)
        explained |= set(problem.ranks)
    waits_for = _waits_for(blocked, explained)
    problems += _missing(job, waits_for, explained)
    problems += _deadlocks(job, waits_for)
    problems = problems or list(_all_inside(job, blocked, stuck_after)) or list(_first_crash(job))
    return tuple(replace(problem, stacks=_stacks(job, problem.ranks)) for problem in problems)


def _stacks(job: Job, ranks: tuple[int, ...]) -> tuple[Stack, ...]:
    by_frames: dict[tuple[str, ...], list[int]] = {}
    for rank in ranks:
        if rank in job.positions and (frames := job.logs[job.positions[rank]].stack):
            by_frames.setdefault(frames, []).append(rank)
    return tuple(Stack(tuple(own), frames) for frames, own in by_frames.items())


def _halted_by(job: Job, mismatch: Mismatch) -> Iterator[int]:
    for log, progress in zip(job.logs, job.progress, strict=True):
        beyond = progress[mismatch.group].collectives - mismatch.number if mismatch.group in progress else 0
        if beyond == 1 or (beyond > 1 and mismatch.shifts):
            yield log.identity.rank


def _waits_for(blocked: list[StuckCollective], explained: set[int]) -> dict[StuckCollective, list[int]]:
    """The ranks that each stuck call needs, earliest call first."""
    # A device runs a rank's calls in order: one that is queued behind a stuck call has not really begun.
    first: dict[int, tuple[int, StuckCollective]] = {}
    for stuck in blocked:
        for rank, call in stuck.calls.items():
            if call["op"] not in (SEND, RECV) and (rank not in first or call["start"] < first[rank][0]):
                first[rank] = int(call["start"]), stuck
    waits_for = {}
    for stuck in blocked:
        queued = [
            rank
            for rank in stuck.calls
            if stuck.waited >= LAG_NS and first.get(rank, (0, stuck))[1] is not stuck
        ]
        awaited = stuck.awaited or ([] if stuck.call["op"] in (SEND, RECV) else queued)
        if awaited and not (explained.issuperset(stuck.calls) and explained.issuperset(awaited)):
            waits_for[stuck] = awaited
    return waits_for


def _waiters(stuck: StuckCollective, awaited: list[int]) -> list[int]:
    return sorted(stuck.calls.keys() - set(awaited))


def _missing(job: Job, waits_for: dict[StuckCollective, list[int]], explained: set[int]) -> Iterator[Problem]:
    accounted = explained | {rank for entry in waits_for.items() for rank in _waiters(*entry)}
    # A call that no device has begun says less than one in which ranks are waiting, so it comes last.
    for stuck, awaited in sorted(waits_for.items(), key=lambda entry: not _waiters(*entry)):
        roots = [rank for rank in awaited if rank not in accounted]
        accounted |= set(roots)
        waiters, call = _waiters(stuck, awaited), stuck.call
        name, op, length = job.name_call(call), OPERATIONS[call["op"]].name, _words.duration(stuck.waited)
        if not waiters:
            fate = f"it has been queued for {length}"
        elif stuck.failed:
            fate = f"it failed on {_words.ranks(waiters)} after {length}"
        else:
            fate = f"{_words.ranks(waiters)} waited {length}"
        if queued := [rank for rank in roots if rank in stuck.queued]:
            sentences = [
                f"{job.name_ranks(queued)} issued {name}, but the device never started it; {fate}",
                "work that was queued before it has not ended: suspect a kernel or the device itself",
                *_whereabouts(job, queued),
            ]
            yield Problem("device", tuple(queued), op, " ".join(map(_words.sentence, sentences)))
        if absent := [rank for rank in roots if rank not in queued]:
            if stuck.reached(absent[0]):
                what = f"stopped inside {name}"
            elif call["op"] in (SEND, RECV):
                what = f"never made the {'recv' if call['op'] == SEND else 'send'} to match {name}"
            else:
                what = f"never reached {name}"
            sentences = [f"{job.name_ranks(absent)} {what}; {fate}", *_whereabouts(job, absent)]
            yield Problem("missing", tuple(absent), op, " ".join(map(_words.sentence, sentences)))


def _whereabouts(job: Job, ranks: list[int]) -> list[str]:
    places: dict[str, list[int]] = {}
    for rank in ranks:
        places.setdefault(_place(job, rank), []).append(rank)
    return [f"{_words.ranks(own)}: {place}" for place, own in list(places.items())[:_MAX_CLAUSES]]


def _place(job: Job, rank: int) -> str:
    if rank not in job.positions:
        return "left no log, so it may never have started"
    log = job.logs[job.positions[rank]]
    own = [frame for frame in log.stack if not any(folder in frame for folder in _LIBRARY_FOLDERS)]
    frame = (own or log.stack or [""])[-1]
    last = f"after {job.name_call(log.calls[-1])}" if len(log.calls) else "before any call was logged"
    where = f"at {frame}" if frame else last
    return {
        "running": f"is {where}" if frame else f"is running, {last}",
        "exited": f"ended with {log.error} {where}" if log.error else f"exited {last}",
        "died": f"was killed or crashed {where}",
        "frozen": f"is suspended, or holds the GIL; last seen {where}",
    }[log.status]


def _deadlocks(job: Job, waits_for: dict[StuckCollective, list[int]]) -> Iterator[Problem]:
    if len(waits_for) < 2:
        return
    import networkx

    graph = networkx.DiGraph()
    for stuck, awaited in waits_for.items():
        graph.add_edges_from((rank, stuck) for rank in _waiters(stuck, awaited))
        graph.add_edges_from((stuck, rank) for rank in awaited)
    cycles = networkx.condensation(graph)
    for node, members in cycles.nodes(data="members"):
        # A cycle that also waits for an outsider may be no more than a queue behind it.
        if len(members) > 1 and cycles.out_degree(node) == 0:
            calls = [stuck for stuck in waits_for if stuck in members]
            ranks = tuple(sorted(member for member in members if isinstance(member, int)))
            clauses = [
                f"{_words.ranks(members.intersection(_waiters(stuck, waits_for[stuck])))} in "
                f"{job.name_call(stuck.call)} for {_words.ranks(waits_for[stuck])}"
                for stuck in calls[:_MAX_CLAUSES]
            ]
            more = f"; and {len(calls) - _MAX_CLAUSES:,} more calls" if len(calls) > _MAX_CLAUSES else ""
            message = f"Deadlock: {_words.ranks(ranks)} wait for each other: {'; '.join(clauses)}{more}."
            yield Problem("deadlock", ranks, OPERATIONS[calls[0].call["op"]].name, message)


def _crossed_messages(job: Job, blocked: list[StuckCollective]) -> Iterator[Problem]:
    """A stuck receive cannot take the send that was meant for it. The send itself may have finished."""
    for receiver, asked in (entry for stuck in blocked for entry in stuck.calls.items()):
        sender = int(asked["peer"])
        if asked["op"] != RECV or sender not in job.positions:
            continue
        calls = job.logs[job.positions[sender]].calls
        same = (calls["group"] == asked["group"]) & (calls["number"] == asked["number"])
        for sent in calls[same & (calls["op"] == SEND) & (calls["peer"] == receiver)]:
            if sent["timing"] >= Timing.FAILED:
                differs = any(sent[name] != asked[name] for name in ("tag", "bytes", "dtype"))
            else:
                differs = sent["tag"] == asked["tag"] and sent["bytes"] != asked["bytes"]
            if differs:
                yield _disagreement(job, sender, sent, receiver, asked)


def _disagreement(job: Job, sender: int, sent: Any, receiver: int, asked: Any) -> Problem:
    message = (
        "A send and its receive disagree: "
        f"{job.name_ranks([sender])} made {job.name_call(sent)} with tag {sent['tag']}, while "
        f"{job.name_ranks([receiver])} made {job.name_call(asked)} with tag {asked['tag']}."
    )
    return Problem("mismatch", tuple(sorted((sender, receiver))), "send", message)


def _first_crash(job: Job) -> Iterator[Problem]:
    """A launcher stops the other ranks at once, often before any of them has come to wait."""
    crashed = [log for log in job.logs if log.error and not log.error.startswith("KeyboardInterrupt")]
    if 0 < len(crashed) < job.world_size:
        log = min(crashed, key=lambda log: log.taken_at + log.clock_origin)
        rank, op = log.identity.rank, OPERATIONS[log.calls["op"][-1]].name if len(log.calls) else ""
        yield Problem(
            "missing", (rank,), op, _words.sentence(f"{job.name_ranks([rank])} {_place(job, rank)}")
        )


def _all_inside(job: Job, blocked: list[StuckCollective], stuck_after: float) -> Iterator[Problem]:
    """Everyone came and agreed, and still the call does not end."""
    for stuck in blocked:
        call = stuck.call
        all_inside = not stuck.parties and not any(own["queued"] for own in stuck.calls.values())
        if all_inside and len(stuck.calls) > 1 and stuck.waited >= stuck_after * 1e9:
            ending = "it failed" if call["timing"] == Timing.FAILED else "none has left it"
            message = (
                f"All ranks entered {job.name_call(call)} and agree on it, but after "
                f"{_words.duration(stuck.waited)} {ending}. Suspect the network or the backend."
            )
            yield Problem("deadlock", tuple(sorted(stuck.calls)), OPERATIONS[call["op"]].name, message)
            return
