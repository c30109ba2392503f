"""Fills a rank's ledger from its trace, with the columns, lines and facts that a logged rank records."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rankwise.logging._model.profile import IDLE, INTERVAL, Line, Profile, Values
from rankwise.logging._model.records import Table, Timing
from rankwise.logging._model.spans import Times, covered
from rankwise.logging._storage.traces import kernels
from rankwise.logging._storage.traces.calls import Calls
from rankwise.logging._storage.traces.host import FORWARD, INPUT, LOADER, OPTIMIZER, OTHER, PHASES, Host
from rankwise.logging._storage.traces.tracks import Index, Mask, Spans, inside, union
from rankwise.logging._storage.traces.waits import Waits, host_alone, without_profiler

_ACCOUNTS = (*PHASES, "communication")
_COMMUNICATION = len(PHASES)
_NO_WORKERS = re.compile(r"^enumerate\(DataLoader\)#_SingleProcess")
_GRAPH = re.compile(r"GraphLaunch")
_CALL = re.compile(r"^c10d::")
_MAX_LINES = 16  # of each account


@dataclass(frozen=True)
class _Pieces:
    """The trace's time, cut wherever anything that the ledger tells apart changes."""

    begins: Times
    ns: Values
    row: Index
    account: Index
    is_computing: Mask
    place: Times
    """The name of where the host was."""
    in_steps: Mask


def computing_of(host: Host, kinds: Index) -> Spans:
    """When the device, or without one the thread that trains, did anything but communicate."""
    if len(host.trace.work):
        work = host.trace.work[kinds != kernels.COLLECTIVE]
        return union((work["begin"], work["end"]))
    operators = host.operators.where(~host.trace.matching(_CALL, host.operators.rows))
    return union(operators.spans, host.marked(LOADER).spans)


class Accounts:
    """There is a row for each step, and one each for what came before and after them."""

    def __init__(self, host: Host, kinds: Index, calls: Calls, computing: Spans) -> None:
        self._host, self._trace, self._kinds, self._calls = host, host.trace, kinds, calls
        self._computing, self._in_calls = computing, union(calls.spans)
        self.notes = list[str]()
        steps = self._on_device(host.steps.edges)
        steps[-1:] = self._on_device(host.steps.edges[-1:], with_collectives=True)
        steps = np.maximum.accumulate(steps - np.arange(len(steps))) + np.arange(len(steps))  # none is empty
        begin, end = host.extent
        self._edges = np.concatenate([[min(begin, steps[0])], steps, [max(end, steps[-1])]])
        self._rows: Table = np.zeros(len(self._edges) - 1, INTERVAL)

    def profile(self) -> Profile:
        host, rows, waits = self._host, self._rows, Waits.of(self._host)
        pieces, on_device = self._pieces(waits), bool(len(self._trace.work))
        rows["index"], rows["begin"] = host.steps.first - 1 + np.arange(len(rows)), self._edges[:-1]
        rows["steps"][1:-1] = 1
        for code, name in enumerate(_ACCOUNTS):
            self._add(name, pieces, pieces.ns * (pieces.account == code))
        rows["calls"] = self._counted(self._calls.table["issued"])
        rows["batches"] = self._counted(host.marked(LOADER).spans[0])
        self._add(
            "overlapped", pieces, pieces.ns * pieces.is_computing * inside(self._in_calls, pieces.begins)
        )
        loading = inside(union(host.marked(_NO_WORKERS).spans), pieces.begins) & (pieces.account == INPUT)
        self._add("loading", pieces, pieces.ns * loading)

        # While a device computes, where the host is says nothing of the time.
        is_felt = (
            ~pieces.is_computing
            | (not on_device)
            | ((pieces.account >= FORWARD) & (pieces.account <= OPTIMIZER))
        )
        lines = [
            line
            for code, name in enumerate(PHASES)
            for line in self._lines(
                name, pieces.place, pieces.ns * (pieces.account == code) * is_felt * pieces.in_steps
            )
        ]
        facts: dict[str, float | str] = {"is_trace": 1}
        if on_device:
            lines += self._idle(pieces, waits, facts)
        return Profile(rows[np.diff(self._edges) > 0], tuple(lines), on_device, facts=facts)

    def _on_device(self, moments: Times, with_collectives: bool = False) -> Times:
        """When the device had finished all that the host had launched by then, as an event would tell."""
        trace = self._trace
        if not (has_launch := trace.launches >= 0).any():
            return moments.copy()
        launched = np.append(trace.runtime.rows["begin"], -1)[trace.launches]
        # A kernel without a launch goes with the one before it. The first were launched before the trace.
        launched = np.append(launched, -1)[
            np.maximum.accumulate(np.where(has_launch, np.arange(len(launched)), -1))
        ]
        counts = (self._kinds != kernels.COLLECTIVE) | with_collectives
        order = np.argsort(launched, kind="stable")
        reach = np.maximum.accumulate(np.append(0, (trace.work["end"] * counts)[order]))
        reached: Times = np.maximum(moments, reach[np.searchsorted(launched[order], moments)])
        return reached

    def _pieces(self, waits: Waits) -> _Pieces:
        host, (changes, phases) = self._host, self._host.phases
        changes = self._on_device(changes)
        spans = self._computing, self._in_calls, host.pauses, waits.copies, self._trace.functions.spans
        cuts = np.concatenate(
            [self._edges, changes, *host.operators.spans, *(own for two in spans for own in two)]
        )
        cuts = np.sort(np.clip(cuts, self._edges[0], self._edges[-1]))
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]  # many times as fast as np.unique
        begins = cuts[:-1]
        account, is_computing = (
            phases[np.searchsorted(changes, begins, "right")],
            inside(self._computing, begins),
        )
        is_unseen = not (len(host.operators) or len(host.runtime))
        account[(account == FORWARD) & ~is_computing & (inside(host.pauses, begins) | is_unseen)] = OTHER
        account[~is_computing & inside(self._in_calls, begins)] = _COMMUNICATION
        row = np.searchsorted(self._edges, begins, "right") - 1
        in_steps = (row > 0) & (row < len(self._rows) - 1)
        return _Pieces(
            begins, np.diff(cuts).astype(float), row, account, is_computing, host.places(begins), in_steps
        )

    def _add(self, column: str, pieces: _Pieces, ns: Values) -> None:
        self._rows[column] += np.bincount(pieces.row, ns, len(self._rows))

    def _counted(self, moments: Times) -> Times:
        """By the step that the host was in."""
        return np.bincount(
            np.searchsorted(self._host.steps.edges, moments, "right"), minlength=len(self._rows)
        )

    def _lines(self, account: str, places: Times, ns: Values, calls: Times | None = None) -> Iterator[Line]:
        """`calls` are the names of the calls that took that time."""
        sums, names = np.bincount(places, ns), self._trace.names
        for code in np.argsort(-sums)[:_MAX_LINES].tolist():
            if sums[code] > 0:
                call = 0 if calls is None else np.bincount(calls, ns * (places == code)).argmax()
                yield Line(account, names[code], float(sums[code]), library=names[call])

    # The device

    def _idle(self, pieces: _Pieces, waits: Waits, facts: dict[str, float | str]) -> list[Line]:
        trace, rows = self._trace, self._rows
        steps_ns, steps = float(self._edges[-2] - self._edges[1]), len(rows) - 2
        slow = trace.work[kernels.in_float32(trace, self._kinds)]
        facts["float32_share"] = (
            np.ptp(covered(slow["begin"], slow["end"], self._edges[[1, -2]])).item() / steps_ns
        )
        if len(self._host.operators):
            facts["operators"] = int(self._counted(self._host.operators.spans[0])[1:-1].sum()) / steps
        if not np.isin(trace.named(_GRAPH, trace.runtime).rows["link"], trace.work["link"]).all():
            self.notes.append(
                "The trace lacks a captured graph's kernels, so it cannot tell when the device idles."
            )
            return []
        is_idle = ~pieces.is_computing & (pieces.account != _COMMUNICATION)
        window = (pieces.begins >= trace.work["begin"][0]) & (pieces.begins < trace.work["end"].max())
        facts["idle_share"] = float(pieces.ns[is_idle & window].sum() / max(pieces.ns[window].sum(), 1))
        self._add("watched", pieces, pieces.ns)
        self._add("idle", pieces, pieces.ns * is_idle)
        untimed = self._calls.table["group"][self._calls.table["timing"] == Timing.UNTIMED]
        if any(len(self._calls.groups[code].ranks) > 1 for code in set(untimed.tolist())):
            self.notes.append(
                "The trace has no kernels for its collectives, so the time in them counts as idle, and no "
                "cause of idle time is sought."
            )
            return []

        own = np.flatnonzero(is_idle & (pieces.account != INPUT))
        gaps = pieces.begins[own], pieces.begins[own] + pieces.ns[own].astype(np.int64)
        shorter, longer = without_profiler(self._host, waits, gaps)
        ns = pieces.ns * inside(waits.copies, pieces.begins) * (pieces.account != INPUT)
        ns[own] = pieces.ns[own] - shorter
        facts["profiler_share"] = float(shorter[pieces.in_steps[own]].sum() / steps_ns)
        facts["host_step_ns"] = host_alone(self._host, waits) / steps
        for code, name in enumerate(PHASES):
            if name in IDLE:
                self._add(IDLE[name], pieces, ns * (pieces.account == code))
        return list(self._idle_lines(pieces, ns * pieces.in_steps, waits, longer))

    def _idle_lines(self, pieces: _Pieces, idle: Values, waits: Waits, longer: Times) -> Iterator[Line]:
        """A trace does not tell lines apart, so the idle time just after a sync stands for its line's."""
        host, calls, rows = self._host, waits.rows, self._rows
        is_paused = inside(host.pauses, pieces.begins) & ~pieces.is_computing
        syncs = np.where(is_paused | pieces.is_computing, -1, waits.just_before(host, pieces.begins))
        places = host.places(calls["begin"])
        yield from self._lines("idle", np.where(syncs >= 0, np.append(places, 0)[syncs], pieces.place), idle)
        yield from self._lines("asleep", pieces.place, idle * is_paused * (pieces.account != OTHER))
        ns = np.maximum(
            calls["end"] - calls["begin"] + longer, np.bincount(syncs + 1, idle, len(calls) + 1)[1:]
        )
        retries = calls[waits.is_retry]
        retried_in = host.operators.rows["begin"][
            np.unique(host.operators.at(retries["thread"], retries["begin"]))
        ]
        rows["syncs"], rows["device_frees"], rows["allocator_retries"] = map(
            self._counted, (calls["begin"][waits.is_counted], calls["begin"][waits.is_free], retried_in)
        )
        names = host.operators.names_at(calls["thread"], calls["begin"])
        names = np.where((names > 0) & (names != places), names, calls["name"])
        yield from self._lines("sync", places, ns * waits.is_sync, names)
        yield from self._lines("copy", places, ns * waits.is_copy, names)
        if (emptying := waits.is_free & ~waits.is_retry).any():
            # Allocating the memory again is a part of the cost.
            places[waits.is_allocation] = np.bincount(places[emptying]).argmax()
            yield from self._lines("empty_cache", places, ns * (emptying | waits.is_allocation), names)
