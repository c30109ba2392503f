"""Tells whether a rank whose log is still open is running, frozen or dead."""

import dataclasses

import numpy as np

from rankwise._common import process
from rankwise.logging._model.records import RankLog, Table, Timing
from rankwise.logging._storage.decoding import State

_LEAST_SILENCE_SECONDS = 3.0


def is_silent(silence_ns: int, stuck_after: float) -> bool:
    return silence_ns >= max(stuck_after, _LEAST_SILENCE_SECONDS) * 1e9


def as_of_now(log: RankLog, state: State, stuck_after: float) -> RankLog:
    """The log with the status that its silence and its process, if that can be seen, now give it."""
    silence, own = state.read_at - state.last_heard, state.process
    silent = is_silent(silence, stuck_after)
    if log.status != "running" and not (log.stage == "shutdown" and silent):
        return log
    alive = None if own is None else process.is_alive(own.pid, own.began, own.space)
    if alive and silent:
        return dataclasses.replace(log, status="frozen", still_ns=silence)
    if log.status != "running" or not (silent or alive is False):
        return log
    # A process may leave without its exit handlers. That is no death once its job is over.
    has_left = log.stage == "ended" and log.still_ns < stuck_after * 1e9
    return dataclasses.replace(log, status="exited" if has_left else "died")


def caught_up(log: RankLog, state: State, latest: Table) -> RankLog:
    """Add the call that a stopped rank began after its last flush. Calls open then lose their time."""
    if latest["name"][0] >= len(log.names):
        latest["name"] = latest["op"]
    if not state.sound(latest).all():
        return log
    call, calls, groups = latest[0], log.calls.copy(), tuple(group.copy() for group in log.groups)
    earlier = calls["end"] == 0
    calls["end"][earlier], calls["timing"][earlier] = call["start"], Timing.UNTIMED
    groups[call["group"]].set_issued(int(call["op"]), int(call["peer"]), int(call["number"]) + 1)
    calls = np.concatenate([calls, latest])
    return dataclasses.replace(
        log, calls=calls, groups=groups, taken_at=int(call["start"]), stack=(), threads=()
    )
