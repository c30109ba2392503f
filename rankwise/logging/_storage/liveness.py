"""Tells whether a rank whose log is still open is running, silent or dead.

The hosts' clocks may differ, and the reader may itself have been suspended. So a rank is silent only once the
reader has watched its file stay the same, and only the time in which the reader ran is counted.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Collection
from pathlib import Path

import numpy as np

from rankwise._common import process
from rankwise.logging._model.records import RankLog, Table, Timing
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._storage import py_spy
from rankwise.logging._storage.decoding import Damaged, Newer, Process, State, read_state
from rankwise.logging._storage.format import START_UP_NAME
from rankwise.logging._storage.live import EXITED_AT, Heartbeat, read_heartbeat

_LEAST_SILENCE_SECONDS = 3.0
_LATE_SECONDS = 2.0  # a rank writes more often than this, and a reader that runs ticks more often
_DAY_SECONDS = 86_400
_MAX_SWITCHES_PER_SECOND = 10
_MAX_SPIED = 16


@dataclasses.dataclass
class Heard:
    """What has been seen of one rank's file. The times are on `Liveness.now`."""

    beat: Heartbeat | None
    touched_at: int
    written: float
    stirred: float
    """When the rank last gave any sign that it runs."""
    age: float
    """How old the file claimed to be when it was first seen; 0 once it has been seen to change."""
    process: Process | None = None
    is_dead: bool = False
    is_copy: bool = False
    """Or unreadable: either way, nothing is gained by watching it."""
    stopped_at: float = -math.inf
    """When a signal or a debugger was last seen to hold its process."""
    counts: tuple[float, int, int] | None = None
    """When its process was last looked at, its main thread's switches, and its memory."""


class Liveness:
    """With `has_ended`, the caller knows that no rank runs any more."""

    def __init__(self, stuck_after: float, *, has_ended: bool = False) -> None:
        self.now, self._ticked_at = 0.0, time.monotonic()
        self.heard: dict[Path, Heard] = {}
        """By the path of the rank's state."""
        self.stuck_after, self._has_ended = stuck_after, has_ended
        self._limit = max(stuck_after, _LEAST_SILENCE_SECONDS)
        self._spied: dict[tuple[int, int], tuple[str, ...]] = {}

    def tick(self) -> None:
        before, self._ticked_at = self._ticked_at, time.monotonic()
        self.now += min(self._ticked_at - before, _LATE_SECONDS)

    def listen(self, paths: Collection[Path]) -> None:
        """Look at each rank's file. The first time, go on until those that look old prove it, or change."""
        is_first = not self.heard
        while paths and not self._has_ended:
            self.tick()
            self.heard = {path: heard for path in paths if (heard := self._hear(path))}
            if not (is_first and any(map(self._is_in_doubt, self.heard.values()))):
                break
            time.sleep(0.1)
        # Ranks that stop together last wrote up to a second apart, and none of them should seem the first.
        limit = max(self.stuck_after, _LEAST_SILENCE_SECONDS)
        self._limit = limit - any(self._silence(own, own.stirred) >= limit for own in self.heard.values())

    def is_silent(self, heard: Heard) -> bool:
        return (
            heard.is_dead
            or heard.touched_at == EXITED_AT
            or self._silence(heard, heard.stirred) >= self._limit
        )

    def _is_in_doubt(self, heard: Heard) -> bool:
        return abs(heard.age) >= self._limit and not self._is_proven(heard)

    def _is_proven(self, heard: Heard) -> bool:
        """Whether it has been watched for long enough. A rank that can only touch it may do so rarely."""
        is_touched = time.time() - heard.touched_at / 1e9 < STUCK_AFTER_SECONDS
        needed = min(self._limit, STUCK_AFTER_SECONDS) if is_touched else _LEAST_SILENCE_SECONDS
        needed = 0.0 if heard.age > _DAY_SECONDS else 1.0 if heard.stirred != heard.written else needed
        return heard.is_dead or heard.is_copy or self.now - heard.written >= needed

    def _silence(self, heard: Heard, since: float) -> float:
        has_stirred = since != heard.written
        return self.now - since + (0 if has_stirred or not self._is_proven(heard) else max(heard.age, 0))

    def _hear(self, path: Path) -> Heard | None:
        """A rank that has exited has no such file. One that is starting replaces its file each time."""
        is_starting = START_UP_NAME.fullmatch(path.name)
        beat, touched_at = read_heartbeat(str(path) if is_starting else f"{str(path)[:-5]}.live")
        if not touched_at:
            return None
        if (heard := self.heard.get(path)) is None:
            age = time.time() - (beat.written_at if beat else touched_at) / 1e9
            heard = Heard(beat, touched_at, self.now, self.now, age)
        elif beat != heard.beat or (is_starting and touched_at != heard.touched_at):
            return Heard(beat, touched_at, self.now, self.now, 0)
        elif touched_at != heard.touched_at:
            heard.touched_at, heard.stirred = touched_at, self.now
        if self.now - heard.written + abs(heard.age) > _LATE_SECONDS and not heard.is_dead:
            self._look_at_process(path, heard)
        return heard

    def _look_at_process(self, path: Path, heard: Heard) -> None:
        """C calls that hold the GIL silence the writer. Between two, the main thread sleeps briefly."""
        import psutil

        if heard.counts is None:
            heard.counts = -1.0, 0, 0
            try:
                state, gap = read_state(path), heard.touched_at - path.stat().st_mtime_ns
            except (Damaged, Newer, OSError):
                heard.is_copy = True
                return
            # Where a rank writes, its two files' times are as far apart as its log is long.
            is_long = heard.beat is not None and state.last_heard - state.opened_at > 5e8
            heard.process, heard.is_copy = state.process, is_long and abs(gap) < 2.5e8
        if (own := heard.process) is None or (
            is_alive := process.is_alive(own.pid, own.began, own.space)
        ) is None:
            return
        heard.is_dead, (then, switches, memory) = not is_alive, heard.counts
        if is_alive and self.now - then > 0.5:
            with contextlib.suppress(psutil.Error):
                found = psutil.Process(own.pid)
                heard.counts = self.now, found.num_ctx_switches().voluntary, found.memory_info().rss
                if found.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    heard.stopped_at = self.now
                # A main thread that wakes more often is waiting for the GIL, or polling.
                hands_over = 0 < heard.counts[1] - switches < _MAX_SWITCHES_PER_SECOND * (self.now - then)
                if then >= 0 and (hands_over or heard.counts[2] > memory + 2**20):
                    heard.stirred = self.now

    def as_of_now(self, log: RankLog, state: State, path: Path) -> RankLog:
        """The log with the status that its silence and its process, if that can be seen, now give it."""
        if log.status != "running" and log.stage != "shutdown":
            return log
        own, heard = state.process, self.heard.get(path) if log.status == "running" else None
        alive = None if own is None else process.is_alive(own.pid, own.began, own.space)
        alive = False if self._has_ended and alive is None else alive
        unwritten = silence = (state.read_at - state.last_heard) / 1e9
        if heard is not None and heard.beat and state.last_heard > heard.beat.written_at:
            unwritten = silence = 0
        elif heard is not None:
            unwritten, silence = self._silence(heard, heard.written), self._silence(heard, heard.stirred)
        if heard is not None and heard.touched_at == EXITED_AT:
            return dataclasses.replace(log, status="exited", calls=log.calls[log.calls["end"] != 0], stack=())
        if (
            heard
            and alive
            and unwritten >= self._limit
            and self.now - heard.stopped_at < _LEAST_SILENCE_SECONDS
        ):
            return dataclasses.replace(log, status="suspended")
        if log.status == "running" and alive is not False and silence < self._limit:
            is_unheard = silence < unwritten and unwritten >= min(self._limit, STUCK_AFTER_SECONDS)
            return dataclasses.replace(log, status="unheard", still_ns=0) if is_unheard else log
        if alive and own is not None and silence >= self._limit:
            log = dataclasses.replace(log, status="frozen", still_ns=int(silence * 1e9))
            return self._from_outside(log, own.pid)
        if log.status != "running":
            return log
        # A process may leave without its exit handlers. That is no death once its job is over.
        has_left = log.stage == "ended" and log.still_ns < self.stuck_after * 1e9
        return dataclasses.replace(log, status="exited" if has_left else "died")

    def _from_outside(self, log: RankLog, pid: int) -> RankLog:
        if (key := (pid, log.taken_at)) not in self._spied:
            self._spied = {own: found for own, found in self._spied.items() if own[0] != pid}
            if log.stage == "shutdown" or len(self._spied) >= _MAX_SPIED:
                return log
            self._spied[key] = py_spy.holder_of_gil(pid)
        stack = self._spied[key]
        return dataclasses.replace(log, stack=stack, threads=(), holds_gil=True) if stack else log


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
    stack = log.stack if log.holds_gil else ()
    return dataclasses.replace(
        log, calls=calls, groups=groups, taken_at=int(call["start"]), stack=stack, threads=()
    )
