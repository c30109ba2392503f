"""Reduces each trace to what the analysis needs, and makes a `Job` of the ranks' traces."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import RECV, SEND
from rankwise.logging._model.profile import Profile, lengths_of
from rankwise.logging._model.records import Identity, RankLog
from rankwise.logging._model.totals import Totals, bins_of
from rankwise.logging._storage.decoding import MAX_WORLD_SIZE, Damaged
from rankwise.logging._storage.traces import kernels
from rankwise.logging._storage.traces.accounts import Accounts, computing_of
from rankwise.logging._storage.traces.calls import Calls, calls_of, mark_collectives
from rankwise.logging._storage.traces.host import Host
from rankwise.logging._storage.traces.trace import Trace, read_trace

_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_ ]?(\d{1,6})(?!\d)", re.IGNORECASE)
_SCRIPT = re.compile(r"([^/]+\.py):\d+ in <module>$")
_DEVICES = {"cuda": r"^(?:cu|hip)[A-Za-z]", "xpu": r"^(?:ur|ze|pi)[A-Z]", "hpu": r"^syn[A-Z]|^hpu::"}


@dataclass(frozen=True)
class RankTrace:
    """Its times are from `origin`, which is in nanoseconds since 1970."""

    path: Path
    identity: Identity
    origin: int
    steps: range
    calls: Calls
    profile: Profile
    kernels: kernels.Totals
    script: str
    notes: list[str]

    @property
    def end(self) -> int:
        last = self.profile.history[-1:]
        return self.origin + int(last["begin"][0] + lengths_of(last)[0])


def read_rank(path: Path) -> RankTrace:
    """Raises `Damaged`, or OSError."""
    host = Host(trace := read_trace(path))
    identity, kinds = _identity(path, trace), _kinds(trace)
    computing = computing_of(host, kinds)
    calls = calls_of(host, kinds, identity.rank, identity.world_size).hidden_by(computing)
    accounts, steps = Accounts(host, kinds, calls, computing), host.steps
    profile = accounts.profile()
    notes = [*trace.notes, *filter(None, [steps.note]), *accounts.notes]
    if len(trace.work) and not len(trace.operators):
        notes.append(
            "The trace has none of the host's operators, so it cannot tell the phases of a step apart."
        )
    frames = (trace.names[code] for code in trace.functions.outermost.rows["name"][:64].tolist())
    script = next((own[1] for own in map(_SCRIPT.search, frames) if own), "")
    return RankTrace(
        path, identity, trace.origin, range(steps.first, steps.first + len(steps.edges) - 1), calls, profile,
        kernels.totals_of(trace, kinds), script, notes,
    )  # fmt: skip


def read_kernels(path: Path) -> kernels.Totals:
    trace = read_trace(path)
    return kernels.totals_of(trace, _kinds(trace))


def _kinds(trace: Trace) -> np.ndarray:
    mark_collectives(trace, kinds := kernels.kinds_of_work(trace))
    return kinds


def _identity(path: Path, trace: Trace) -> Identity:
    """A trace from before 2022, or of a process without a group, does not say its rank."""
    names = [trace.names[code] for code in np.unique(trace.runtime.rows["name"]).tolist()]
    known = (name for name, pattern in _DEVICES.items() if any(re.match(pattern, own) for own in names))
    device = next(known, None) if len(trace.work) else "cpu"
    host, given = trace.document.host[:200], trace.document.distributed_info
    if given is None or given.rank is None:
        rank = int(named[-1]) if (named := _RANK_IN_NAME.findall(f"{path.parent.name}/{path.name}")) else 0
        return Identity(rank, rank + 1, host, device)
    if not 0 <= given.rank < given.world_size <= MAX_WORLD_SIZE:
        raise Damaged(f"its distributedInfo has rank {given.rank} of {given.world_size}")
    return Identity(given.rank, given.world_size, host, device, (given.backend or "")[:200] or None)


def job_of(traces: Sequence[RankTrace]) -> Job:
    """`traces` are in order of rank."""
    world_size, origin = max(own.identity.world_size for own in traces), min(own.origin for own in traces)
    _number_calls(traces)

    def log(own: RankTrace) -> RankLog:
        calls, rows, totals = own.calls, own.profile.history, Totals()
        for column in (*(calls.table[name] for name in ("issued", "start", "end")), rows["begin"]):
            column += own.origin - origin
        totals.add(bins_of(calls.table, calls.groups))
        return RankLog(
            replace(own.identity, world_size=world_size), calls.table, totals.bins, calls.names, calls.dtypes,
            calls.groups, ends[own.path] - origin, origin, steps=len(own.steps), first_step=own.steps.start,
            status="dumped", sites=calls.sites, profile=own.profile,
        )  # fmt: skip

    ends = {own.path: own.end for own in traces}
    return Job.of(
        map(log, traces), history=False, processes=False, queues=False, messages=False, labels=False
    )


def _number_calls(traces: Sequence[RankTrace]) -> None:
    """Traces begin at different calls, so a call is known by its step and its place in that step.

    Where the members of a group differ in how many calls a step has, those calls get no number.
    """
    found = defaultdict[tuple[object, ...], list[tuple[np.ndarray, list[int]]]](list)
    for own in traces:
        table, rank, places = (
            own.calls.table,
            own.identity.rank,
            defaultdict[tuple[object, ...], list[int]](list),
        )
        order = np.argsort(table["issued"], kind="stable")
        columns = (table[name][order].tolist() for name in ("step", "group", "op", "peer", "number"))
        for at, step, code, op, peer, number in zip(order.tolist(), *columns, strict=True):
            if number == 0 and (peer >= 0 or op not in (SEND, RECV)):
                ends = (rank, peer) if op == SEND else (peer, rank) if op == RECV else (-1, -1)
                places[step, own.calls.groups[code].name, own.calls.groups[code].ranks, ends].append(at)
        for key, positions in places.items():
            found[key].append((table, positions))
        table["number"] = -1
    issued = Counter[tuple[object, ...]]()
    for key in sorted(found, key=lambda own: own[:1]):
        if len(counts := {len(positions) for _, positions in found[key]}) == 1:
            for table, positions in found[key]:
                table["number"][positions] = issued[key[1:]] + np.arange(len(positions))
            issued[key[1:]] += counts.pop()
