"""Keeps one process's calls in bounded memory: totals of all of them, and records of the latest."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rankwise.logging._model.operations import OPERATIONS
from rankwise.logging._model.profile import Line, lengths_of
from rankwise.logging._model.records import (
    MAX_SITES,
    PAUSED,
    RECORD,
    Call,
    Group,
    Identity,
    RankLog,
    Table,
    Timing,
    pack,
)
from rankwise.logging._model.totals import Totals, bins_of
from rankwise.logging._recording.history import History
from rankwise.logging._recording.memory_history import MemoryHistory
from rankwise.logging._recording.sites import Sites

MAX_NAMES = 512
MAX_NAME_LENGTH = 200
MAX_DESTROYED_GROUPS = 32
BATCH = 2048
"""Calls are packed this many at a time, which is what makes numpy's work cheap per call."""
_MAX_UNFINISHED = 16384


@dataclass(eq=False)
class Accumulator:
    """The totals of the calls that began at or after `since`. The summary has one, and a log file its own."""

    since: int
    first_step: int
    first_call: int
    totals: Totals = field(default_factory=Totals)
    history: History = field(default_factory=History)


class Recorder:
    """A caller adds its call and later finishes it in place, without a lock. `flush` does the rest."""

    def __init__(self, window: int) -> None:
        self._fresh: deque[Call] = deque()
        self.names = [operation.name for operation in OPERATIONS]
        self.dtypes = [""]
        self.groups: list[Group] = []
        self.sites = Sites()
        self.step = 0
        self.activity = 0
        """It grows with each batch, backward pass and block of code without gradients."""
        self.resumed_at = 0
        self.finished = 0
        """How many calls have entered the window."""
        self.on_finished: Callable[[Table], None] | None = None
        """Given those calls."""
        self.health: dict[str, float | str] = {}
        self.facts: dict[str, float | str] = {}
        self.memory = MemoryHistory()
        self.before_end: Callable[[], None] = lambda: None
        """Takes the last readings of a log that is about to end."""
        self.on_news: Callable[[], None] = lambda: None
        """Has the log written soon."""
        self.on_fault: Callable[[BaseException], None] = lambda _: None
        """Given each error that the logger meets in its own work."""
        self._on_device, self._last_save = False, -1
        self.lock = threading.RLock()
        self._codes = {name: code for code, name in enumerate(self.names)}
        self._group_codes: dict[tuple[str, Sequence[int]], int] = {}
        self._released: dict[int, None] = {}
        self._unfinished: list[Call] = []
        self._ring: Table = np.zeros(window, RECORD)
        self._held = 0
        self._accumulators: list[Accumulator] = []
        self._untallied = b""
        self._flushing = False

    def add(self, call: Call) -> None:
        self._fresh.append(call)
        if len(self._fresh) > BATCH:
            self.flush()

    def switch(self, enabled: bool) -> None:
        self.resumed_at = time.perf_counter_ns() if enabled else PAUSED

    def group_code(self, group: Group) -> int:
        """The position in `groups` of the group with this name and these members, which is added if new."""
        with self.lock:
            key = group.name, group.ranks
            if (code := self._group_codes.get(key)) is not None:
                self._released.pop(code, None)
            elif (code := self._reusable_code()) is not None:
                group.since, self.groups[code] = time.perf_counter_ns(), group
            else:
                code = len(self.groups)
                self.groups.append(group)
            self._group_codes[key] = code
            return code

    def release_group(self, code: int) -> None:
        """The group has been destroyed. It stays in the table until many others have been too."""
        self._released[code] = None

    def _reusable_code(self) -> int | None:
        if len(self._released) < MAX_DESTROYED_GROUPS:
            return None
        self.flush()
        busy = {call.group for call in self._unfinished}
        code = next((code for code in self._released.copy() if code not in busy), None)
        if code is not None:
            del self._released[code]
            if self._group_codes.get(key := (self.groups[code].name, self.groups[code].ranks)) == code:
                del self._group_codes[key]
        return code

    def retire_groups(self) -> None:
        """The job has ended. The next one uses the same names and counts from zero."""
        self._group_codes.clear()
        for code, group in enumerate(self.groups):
            group.shared = False
            self.release_group(code)

    def dtype_code(self, name: str) -> int:
        with self.lock:
            if name not in self.dtypes:
                self.dtypes.append(name)
            return self.dtypes.index(name)

    def name_code(self, name: str, op: int) -> int:
        """The code of a row's name. Once there are too many, new ones share one name per operation."""
        code = self._codes.get(name := name[:MAX_NAME_LENGTH])
        if code is not None:
            return code
        with self.lock:
            if len(self.names) >= MAX_NAMES:
                name = f"{OPERATIONS[op].name} (other names)"
            if name not in self._codes:
                self.names.append(name.encode(errors="backslashreplace").decode())
                self._codes[name] = len(self.names) - 1
            return self._codes[name]

    def count(self) -> int:
        """How many calls have been added."""
        with self.lock:
            return self.finished + len(self._unfinished) + len(self._fresh)

    def names_in(self, accumulator: Accumulator) -> list[str]:
        """The names of its calls, finished or not."""
        with self.lock:
            if self._fresh or self._untallied:
                self.flush()
            codes = {call.name for call in self._unfinished if call.issued >= accumulator.since}
            return [
                self.names[code] for code in sorted(codes.union(accumulator.totals.bins["name"].tolist()))
            ]

    def open_accumulator(self) -> Accumulator:
        with self.lock:
            self._accumulators.append(Accumulator(time.perf_counter_ns(), self.step, self.count()))
            return self._accumulators[-1]

    def close_accumulator(self, accumulator: Accumulator) -> None:
        with self.lock:
            self._accumulators.remove(accumulator)

    def resize(self, window: int) -> None:
        with self.lock:
            if window != len(self._ring):
                kept = self.latest(window)
                self._ring, self._held = np.zeros(window, RECORD), 0
                self.finished -= len(kept)
                self._remember(kept)

    def flush(self, spare: int = 0) -> None:
        """Move finished calls into the window, and into the totals unless at most `spare` wait for that."""
        with self.lock:
            if self._flushing:  # a signal handler or a finalizer made a call in the middle of a flush
                return
            self._flushing = True
            try:
                self._gather()
                if len(self._untallied) > spare * RECORD.itemsize:
                    self._accumulate()
            finally:
                self._flushing = False

    def _gather(self) -> None:
        calls = self._unfinished + [self._fresh.popleft() for _ in range(len(self._fresh))]
        records = pack(calls)
        self._unfinished = [calls[index] for index in np.flatnonzero(records["end"] == 0).tolist()]
        for call in self._unfinished[:-_MAX_UNFINISHED]:
            call.finish(Timing.UNTIMED, time.perf_counter_ns())
        if self._unfinished:
            records = records.compress(records["end"] != 0)
        if len(records):
            self._remember(records)
            self._untallied += records.tobytes()
            if (listener := self.on_finished) is not None:
                listener(records)

    def unfinished(self) -> Table:
        """The calls that are under way. All others have entered the window."""
        with self.lock:
            self.flush(spare=BATCH)
            return pack(self._unfinished)

    def add_steps(self, rows: Table, lines: list[Line], *, on_device: bool) -> None:
        with self.lock:
            self._on_device = on_device
            self._count_checkpoints(rows)
            for accumulator in self._accumulators:
                # A process with no group opens its log only as its start-up ends.
                since = 0 if rows["start_up"].any() else accumulator.since
                if len(own := rows[rows["begin"] + lengths_of(rows) > since]):
                    accumulator.history.add(own, lines if len(own) == len(rows) else ())

    def _count_checkpoints(self, rows: Table) -> None:
        """A history's merged rows would tell neither how many there were, nor the step of the last."""
        for step in rows["index"][(rows["checkpoint"] > 0) & (rows["index"] > 0)].tolist():
            self.facts["saves"] = int(self.facts.get("saves", 0)) + (step != self._last_save)
            self.facts["saved_step"] = max(int(self.facts.get("saved_step", 0)), step)
            self._last_save = step

    def uncount_steps(self, count: int) -> None:
        """That many of the steps so far were not steps after all. Their numbers are not used again."""
        with self.lock:
            for accumulator in self._accumulators:
                accumulator.first_step = min(accumulator.first_step + count, self.step)

    def untallied(self) -> Table:
        """The calls of the window that the totals have yet to count."""
        return np.frombuffer(self._untallied, RECORD)

    def _accumulate(self) -> None:
        records, self._untallied = self.untallied(), b""
        bins = bins_of(records, self.groups)
        for accumulator in self._accumulators:
            wanted = records["issued"] >= accumulator.since
            accumulator.totals.add(bins if wanted.all() else bins[wanted])

    def _remember(self, records: Table) -> None:
        self.finished += len(records)
        kept = records[-len(self._ring) :]
        first = (self.finished - len(kept)) % len(self._ring)
        head = kept[: len(self._ring) - first]
        self._ring[first : first + len(head)] = head
        self._ring[: len(kept) - len(head)] = kept[len(head) :]
        self._held = min(self._held + len(kept), len(self._ring))

    def latest(self, count: int) -> Table:
        """Up to `count` of the calls that entered the window last, in that order."""
        with self.lock:
            slots = np.arange(self.finished - min(count, self._held), self.finished)
            return self._ring.take(slots % len(self._ring))

    def snapshot(
        self, accumulator: Accumulator, identity: Identity, *, window: bool = True, spare: int = 0
    ) -> RankLog:
        """The log as it stands, but for up to `spare` calls that stay `untallied`.

        Without `window` its calls are the unfinished ones alone.
        """
        with self.lock:
            self.flush(spare)
            calls = pack(self._unfinished)
            calls["end"], calls["timing"] = 0, Timing.UNFINISHED  # one may have ended since the flush
            if window:
                calls = np.concatenate([self.latest(self._held), calls])
            calls = calls[calls["issued"] >= accumulator.since]
            now = time.perf_counter_ns()
            return RankLog(
                identity=identity,
                clock_origin=time.time_ns() - now,
                taken_at=now,
                resumed_at=self.resumed_at,
                calls=calls[np.argsort(calls["start"], kind="stable")],
                bins=accumulator.totals.bins,
                names=tuple(self.names),
                dtypes=tuple(self.dtypes),
                sites=tuple(self.sites.table[:MAX_SITES]),
                groups=tuple(group.copy() for group in self.groups),
                steps=self.step - accumulator.first_step,
                first_step=accumulator.first_step,
                memory=self.memory.log(accumulator.since),
                profile=accumulator.history.profile(
                    self._on_device, health=self.health, facts=self.facts.copy()
                ),
            )

    def after_fork(self) -> None:
        """In a child, the thread that may have held the lock does not exist."""
        self.lock, self._flushing = threading.RLock(), False
        self.memory = MemoryHistory()
