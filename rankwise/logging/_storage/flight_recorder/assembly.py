"""Makes a `Job` of the ranks' dumps, by working out from all of them what each one leaves unsaid."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import OPERATIONS, PATTERNS, RECV, SEND, Pattern
from rankwise.logging._model.records import Group, Identity, RankLog, Table, Timing
from rankwise.logging._model.totals import Totals, bins_of
from rankwise.logging._storage.flight_recorder.dump import Dump

_AFTERWARDS_NS = 2 * 10**9  # a dump has no time of its own, so it is dated just after the job's last call
_WORLD = "default_pg"
_RETIRE_UNFINISHED = ("gloo", "xccl")  # gloo retires a call that timed out, and XCCL one that it has queued


def job_of(dumps: dict[int, Dump], world_size: int) -> Job:
    """`dumps` are by rank."""
    backend = next((dump.backend for dump in dumps.values() if dump.backend), None)
    taken_at = max(dump.last_issued for dump in dumps.values()) + _AFTERWARDS_NS
    groups = _groups(dumps, world_size, backend)
    whole = {rank for rank, dump in dumps.items() if dump.is_whole}
    is_timed = any(dump.is_timed for dump in dumps.values())

    def logs() -> Iterator[RankLog]:
        for rank, dump in sorted(dumps.items()):
            calls, totals = dump.calls, Totals()
            calls["queued"] = dump.unstarted & is_timed
            names = tuple(dict.fromkeys([*(operation.name for operation in OPERATIONS), *dump.names]))
            calls["name"] = np.array([names.index(name) for name in dump.names], np.uint16)[calls["name"]]
            totals.add(bins_of(calls[calls["end"] != 0], groups[rank]))
            yield RankLog(
                Identity(rank, world_size, backend=backend), calls, totals.bins, names, dump.dtypes,
                tuple(groups[rank]), taken_at, clock_origin=0, status="dumped", sites=dump.sites,
            )  # fmt: skip

    for rank, dump in dumps.items():
        _number_messages(dump.calls, groups[rank], whole if rank in whole else set())
    if backend in _RETIRE_UNFINISHED:
        least = _least_issued(dumps, groups)
        for rank, dump in dumps.items():
            _reopen_collectives(dump.calls, groups[rank], least, rooted=backend == "xccl")
            _reopen_messages(dump.calls, rank, groups)
    job = Job.of(
        logs(), times=False, exposure=False, processes=False, queues=False, messages=False, labels=False
    )
    return job if backend in _RETIRE_UNFINISHED else _with_stopped_devices(job, whole)


def _groups(dumps: dict[int, Dump], world_size: int, backend: str | None) -> dict[int, list[Group]]:
    """Each rank's groups. Members that no dump lists are taken to be the ranks that have used the group."""
    listed, users = defaultdict[str, dict[int, tuple[int, ...]]](dict), defaultdict[str, list[int]](list)
    for rank, dump in sorted(dumps.items()):
        for name, listing in dump.groups.items():
            users[name].append(rank)
            if listing.ranks and rank not in listed[name]:
                listed[name] |= dict.fromkeys(listing.ranks, listing.ranks)
    everyone, used_by = tuple(range(world_size)), {name: tuple(ranks) for name, ranks in users.items()}
    # `pg_status` holds the number of the last call of any kind, so messages make it useless.
    with_messages = set[str]().union(*(dump.with_messages for dump in dumps.values()))

    def group(rank: int, dump: Dump, name: str) -> Group:
        description = dump.groups[name].description
        ranks = listed[name].get(rank) or (everyone if description == _WORLD else used_by[name])
        count = dump.collectives.get(name, 0)
        if not count and name in dump.counts and name not in with_messages and backend != "gloo":
            count = dump.counts[name].enqueued + 1 + (backend == "nccl2")  # which counts from 0 there
        description = "" if description in (_WORLD, "undefined") else description.removeprefix("mesh_")
        return Group(name, ranks, count, description=description)

    return {rank: [group(rank, dump, name) for name in dump.groups] for rank, dump in dumps.items()}


def _number_messages(calls: Table, groups: list[Group], whole: set[int]) -> None:
    """Number sends and receives by peer, which takes both ranks' whole history.

    Without that, the first unfinished send is taken to be meant for the first unfinished receive.
    """
    channels = defaultdict[tuple[int, ...], list[int]](list)
    messages = np.flatnonzero(np.isin(calls["op"], (SEND, RECV)))
    for at, *key in zip(
        messages.tolist(), *(calls[name][messages].tolist() for name in ("group", "op", "peer")), strict=True
    ):
        channels[tuple(key)].append(at)
    for (code, op, member), positions in channels.items():
        group, index = groups[code], np.array(positions)
        calls["peer"][index] = peer = group.ranks[member] if 0 <= member < len(group.ranks) else -1
        if peer >= 0:
            index = index if peer in whole else index[calls["end"][index] == 0]
            calls["number"][index] = np.arange(len(index))
            group.set_issued(op, peer, len(index))


def _least_issued(dumps: dict[int, Dump], groups: dict[int, list[Group]]) -> dict[str, int]:
    """For each group, the first collective that one of its members is known not to have issued."""
    least: dict[str, int] = {}
    for rank, own in groups.items():
        for group in own:
            if group.name in dumps[rank].collectives or dumps[rank].is_whole:
                least[group.name] = min(least.get(group.name, group.collectives), group.collectives)
    return least


def _reopen_collectives(calls: Table, groups: list[Group], least: dict[str, int], rooted: bool) -> None:
    """A retired call that a member never made has not ended. On gloo, one with a root may have."""
    first_absent = np.array([least.get(group.name, 0) for group in groups], np.int64)[calls["group"]]
    patterns = PATTERNS[calls["op"]]
    needs_all = patterns != Pattern.PAIR if rooted else patterns == Pattern.ALL
    _reopen(calls, (calls["number"] >= first_absent) & needs_all)


def _reopen_messages(calls: Table, rank: int, groups: dict[int, list[Group]]) -> None:
    """Nor has a message whose peer never made its side of it. Only those that have a number can be told."""
    numbered = np.isin(calls["op"], (SEND, RECV)) & (calls["number"] >= 0)
    for code, op, peer in set(calls[["group", "op", "peer"]][numbered].tolist()):
        theirs = (own for own in groups.get(peer, ()) if own.name == groups[rank][code].name)
        answered = sum(own.issued(SEND + RECV - op, rank) for own in theirs)
        same = (calls["group"] == code) & (calls["op"] == op) & (calls["peer"] == peer)
        _reopen(calls, same & (calls["number"] >= answered))


def _reopen(calls: Table, which: NDArray[np.bool_]) -> None:
    calls["end"][which], calls["timing"][which] = 0, Timing.UNFINISHED


def _with_stopped_devices(job: Job, whole: set[int]) -> Job:
    """A rank whose oldest unfinished call has ended elsewhere waits for nobody: its device has stopped."""
    unfinished = {log.identity.rank: log.calls[log.calls["end"] == 0] for log in job.logs}
    open_calls = {(rank, *_key(call)) for rank, calls in unfinished.items() for call in calls}
    answers: dict[tuple[int, ...], bool] = {}

    def has_ended(rank: int, key: tuple[int, ...]) -> bool | None:
        """None if the rank has not issued the call."""
        code, op, peer, number = key
        group = job.progress[job.positions[rank]].get(code)
        return None if group is None or group.issued(op, peer) <= number else (rank, *key) not in open_calls

    def ended_elsewhere(rank: int, call: Any) -> bool:
        code, op, peer, number = key = _key(call)
        if op in (SEND, RECV):
            return {rank, peer} <= whole and bool(has_ended(peer, (code, SEND + RECV - op, rank, number)))
        if key not in answers:
            ended = [has_ended(member, key) for member in job.groups[code].ranks if member in job.positions]
            enough = len(ended) - 1 if PATTERNS[call["op"]] != Pattern.ALL else 1
            answers[key] = None not in ended and ended.count(True) >= max(enough, 1)
        return answers[key]

    for log in job.logs:
        rank, oldest = log.identity.rank, _oldest(unfinished[log.identity.rank])
        if len(oldest) and all(call["number"] >= 0 and ended_elsewhere(rank, call) for call in oldest):
            log.calls.flags.writeable = True
            log.calls["queued"] = log.calls["end"] == 0
            log.calls.flags.writeable = False
    return job


def _oldest(unfinished: Table) -> Table:
    """The first of them, or all the messages that they begin with, since those may be one batch."""
    is_message = np.isin(unfinished["op"], (SEND, RECV))
    return unfinished[: max(int(np.argmin(np.append(is_message, False))), 1)]


def _key(call: Any) -> tuple[int, ...]:
    channel = (int(call["op"]), int(call["peer"])) if call["op"] in (SEND, RECV) else (0, -1)
    return int(call["group"]), *channel, int(call["number"])
