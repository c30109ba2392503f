"""The collectives, sends and receives of one trace: what each was, when it ran, and what hid it."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from rankwise.logging._model.operations import CODES, OPERATIONS, RECV, SEND
from rankwise.logging._model.records import MAX_SITES, RECORD, Frames, Group, Table, Timing
from rankwise.logging._model.spans import covered, disjoint
from rankwise.logging._storage.decoding import MAX_WORLD_SIZE
from rankwise.logging._storage.traces.host import Host
from rankwise.logging._storage.traces.kernels import COLLECTIVE, COPY
from rankwise.logging._storage.traces.trace import Trace
from rankwise.logging._storage.traces.tracks import Index, Spans, Track

_LABEL = re.compile(r"^(nccl\w*|[rxh]ccl|gloo|mpi|ucc|oneccl\w*)::?(\w+)(?: \d+(?:->|<-)(\d{1,7}))?$")
_PARAMETERS = re.compile(r"^record_param_comms$")
_OPERATOR = re.compile(r"^c10d::(?:send|recv)")
_ON_THE_HOST = re.compile(r"^(?:gloo|mpi|oneccl\w*):")
_NO_CALL = re.compile(r"^(?:wait|init|split|abort|comm)")
_TORCHS_OWN = re.compile(r"at::native")
# The first that is part of a name, once that is without case and underscores.
_OPERATIONS = {
    "barrier": "barrier", "allreduce": "all_reduce", "allgatherbase": "all_gather_into_tensor",
    "allgatherintotensor": "all_gather_into_tensor", "allgather": "all_gather",
    "reducescatterbase": "reduce_scatter_tensor", "reducescattertensor": "reduce_scatter_tensor",
    "reducescatter": "reduce_scatter", "alltoallv": "all_to_all_single", "alltoall": "all_to_all",
    "sendrecv": "", "broadcast": "broadcast", "reduce": "reduce", "gather": "gather", "scatter": "scatter",
    "send": "send", "recv": "recv",
}  # fmt: skip
_DTYPES = {
    "float": "float32", "double": "float64", "half": "float16", "long": "int64", "long int": "int64",
    "int": "int32", "short": "int16", "short int": "int16", "char": "int8", "signed char": "int8",
    "byte": "uint8", "unsigned char": "uint8", "complexfloat": "complex64", "complexdouble": "complex128",
}  # fmt: skip
_BITS = re.compile(r"\d{1,3}")
_MAX_CODES = 250
_MAX_BYTES = 2**50
UNNAMED = "unnamed"
"""The group of the calls for which a trace names none."""


class _Parameters(
    msgspec.Struct,
    rename={
        "op": "Collective name", "elements": "In msg nelems", "received": "Out msg nelems",
        "group": "Process Group Name", "description": "Process Group Description", "size": "Group size",
        "listed": "Process Group Ranks", "start": "Global rank start", "stride": "Global rank stride",
        "source": "Src Rank", "destination": "Dst Rank",
    },
):  # fmt: skip
    op: str = ""
    elements: int = 0
    received: int = 0
    dtype: str = ""
    group: str | int = ""
    description: str | None = None
    size: int = 0
    listed: str | list[int] = ""
    start: int = -1
    stride: int = 0
    source: int = -1
    destination: int = -1


class _Inputs(
    msgspec.Struct, rename={"dims": "Input Dims", "types": "Input type", "values": "Concrete Inputs"}
):
    dims: list[Any] = []
    types: list[str] = []
    values: list[str] = []


@dataclass
class _Call:
    issued: int = -1
    """When the host made it; -1 if that was before the trace began."""
    thread: int = 0
    label: int = -1
    parameters: int = -1
    """These two are positions in the file; -1 for none."""
    kernel: int = -1
    start: int = 2**62
    end: int = 0
    timing: Timing = Timing.UNTIMED

    def ran(self, begin: int, end: int, timing: Timing) -> None:
        self.start, self.end, self.timing = min(self.start, begin), max(self.end, end), timing


@dataclass(frozen=True)
class Calls:
    table: Table
    """By start. Until the ranks are compared, `number` is 0, or -1 if the call belongs to no step."""
    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    groups: tuple[Group, ...]
    sites: tuple[Frames, ...]

    @property
    def spans(self) -> Spans:
        timed = self.table[self.table["timing"] != Timing.UNTIMED]
        return timed["start"], timed["end"]

    def hidden_by(self, computing: Spans) -> "Calls":
        """A record has one exposed span, at its end. It gets the length of all that computing leaves bare."""
        table = self.table.copy()
        begins, ends = disjoint(table["start"], table["end"])
        exposed = ends - begins - (covered(*computing, ends) - covered(*computing, begins))
        table["lead_us"] = np.minimum((table["end"] - table["start"] - exposed) // 1000, 2**32 - 2)
        return replace(self, table=table)


def mark_collectives(trace: Trace, kinds: Index) -> None:
    """Some libraries' kernels have names that say nothing, and are known by the call that launched them."""
    in_call = trace.launched_in(trace.named(_LABEL, trace.labels)) >= 0
    kinds[in_call & (kinds != COPY) & ~trace.matching(_TORCHS_OWN, trace.work)] = COLLECTIVE


def calls_of(host: Host, kinds: Index, rank: int, world_size: int) -> Calls:
    trace, steps = host.trace, host.steps
    found = sorted(_found(trace, kinds), key=lambda call: call.start)
    table, tables = np.zeros(len(found), RECORD), _Tables(trace, rank, world_size)
    issued, threads = (
        np.array([getattr(own, key) for own in found], np.int64) for key in ("issued", "thread")
    )
    messages = trace.named(_OPERATOR, trace.operators)
    operators = np.append(messages.rows["source"], -1)[messages.at(threads, issued)].tolist()
    described = [tables.describe(*own) for own in zip(found, operators, strict=True)]
    for at, key in enumerate(("op", "name", "dtype", "bytes", "group", "peer")):
        table[key] = [own[at] for own in described]
    for key in ("start", "end", "timing"):
        table[key] = [getattr(own, key) for own in found]
    table["issued"] = np.where(issued >= 0, np.minimum(issued, table["start"]), table["start"])
    table["uneven"] = np.array([own.uneven for own in OPERATIONS])[table["op"]]
    step = np.searchsorted(steps.edges, issued, "right") - 1
    table["step"] = np.maximum(steps.first + step, 0)
    table["number"] = np.where((step >= 0) & (step < len(steps.edges) - 1), 0, -1)

    frames = trace.functions.names_at(threads, issued)
    frames = np.where(frames == 0, trace.functions.names_at(host.thread, issued), frames) * (issued >= 0)
    codes, site = np.unique(np.append(0, frames), return_inverse=True)
    table["site"] = np.where(site < MAX_SITES, site, 0)[1:]
    sites = tuple((trace.names[code],) if code else () for code in codes[:MAX_SITES].tolist())
    return Calls(table, tuple(tables.names), tuple(tables.dtypes), tuple(tables.groups), sites)


def _found(trace: Trace, kinds: Index) -> list[_Call]:
    """Joins each call's label, its parameters and its kernels, any of which a trace may lack."""
    labels = trace.named(_LABEL, trace.labels)
    parameters = trace.named(_PARAMETERS, trace.operators)
    is_call = [
        not _NO_CALL.match(trace.args(at, _Parameters).op) for at in parameters.rows["source"].tolist()
    ]
    parameters = parameters.where(np.array(is_call, bool))
    by_label, by_parameters = _on_the_host(trace, labels, parameters)
    calls = list({id(own): own for own in (*by_label, *by_parameters.values())}.values())

    which, orphans = kinds == COLLECTIVE, list[_Call]()
    launched = np.append(trace.runtime.rows["begin"], -1)[trace.launches[which]]
    around = (trace.launched_in(own, which).tolist() for own in (labels, parameters))
    for kernel, issued, label, own in zip(
        trace.work[which].tolist(), launched.tolist(), *around, strict=True
    ):
        if (call := by_label[label] if label >= 0 else by_parameters.get(own)) is None:
            orphans.append(call := _Call(issued))
        call.kernel = kernel[-1]
        call.ran(kernel[0], kernel[1], Timing.DEVICE)
    _adopt([own for own in calls if not own.end], [own for own in orphans if own.issued < 0])

    # Beside calls with kernels, one without any moved nothing, or was a part of a batch.
    calls = [own for own in (*calls, *orphans) if own.end or not which.any()]
    for call in (own for own in calls if not own.end):
        call.ran(call.issued, call.issued + 1, Timing.UNTIMED)
    return calls


def _on_the_host(trace: Trace, labels: Track, parameters: Track) -> tuple[list[_Call], dict[int, _Call]]:
    by_label, by_parameters = list[_Call](), dict[int, _Call]()
    around = parameters.at(labels.rows["thread"], labels.rows["begin"]).tolist()
    is_timed = trace.matching(_ON_THE_HOST, labels.rows).tolist()
    for (begin, end, _, thread, _, source), own, timed in zip(
        labels.rows.tolist(), around, is_timed, strict=True
    ):
        by_label.append(call := _Call(begin, thread, source))
        if own >= 0:
            call.parameters, by_parameters[own] = int(parameters.rows["source"][own]), call
        if timed:
            call.ran(begin, max(end, begin + 1), Timing.HOST)
    for own, (begin, _, _, thread, _, source) in enumerate(parameters.rows.tolist()):
        if own not in by_parameters and trace.args(source, _Parameters).op:
            by_parameters[own] = _Call(begin, thread, parameters=source)
    return by_label, by_parameters


def _adopt(calls: list[_Call], orphans: list[_Call]) -> None:
    """ROCm's traces often lack a collective's launch. The last kernel is then that of the last call."""
    calls = sorted(calls, key=lambda own: own.issued)
    for orphan in reversed(orphans):
        while calls and calls[-1].issued > orphan.start:
            calls.pop()
        if calls:
            call, call.kernel = calls.pop(), orphan.kernel
            call.ran(orphan.start, orphan.end, Timing.DEVICE)
            orphan.end = 0


class _Tables:
    """The names, dtypes and groups that a rank's records refer to."""

    def __init__(self, trace: Trace, rank: int, world_size: int) -> None:
        self.names = {operation.name: code for code, operation in enumerate(OPERATIONS)}
        self.dtypes, self.groups = {"": 0}, list[Group]()
        self._trace, self._rank, self._world = trace, rank, range(world_size)
        self._codes: dict[str, int] = {}
        config = trace.document.distributed_info.pg_config if trace.document.distributed_info else []
        listings = config.values() if isinstance(config, dict) else config
        self._listed = {str(own.pg_name): own for own in listings}

    def describe(self, call: _Call, operator: int) -> tuple[int, ...]:
        """Its operation, name, dtype, bytes, group and peer."""
        trace, events = self._trace, self._trace.document.trace_events
        given = (trace.args(at, _Parameters) for at in (call.parameters, call.kernel) if at >= 0)
        parameters = next((own for own in given if own.op), _Parameters())
        label = _LABEL.match(events[call.label].name or "") if call.label >= 0 else None
        kernel = (events[call.kernel].name or "").partition("(")[0] if call.kernel >= 0 else ""
        spelt = parameters.op or (label[2] if label else "") or kernel
        letters = spelt.lower().replace("_", "")
        name = next((own for part, own in _OPERATIONS.items() if part in letters), "")
        # A batch of messages, or a kernel that does not say what it does, may be any exchange.
        op = CODES[name or "all_to_all"]
        name = name or ("batch_isend_irecv" if re.search("sendrecv|coalesced", letters) else "collective")

        dtype, elements = parameters.dtype, parameters.elements or parameters.received
        if not parameters.op and call.label >= 0 and (inputs := trace.args(call.label, _Inputs)).types:
            dtype, elements = inputs.types[0], _elements(inputs.dims[0] if inputs.dims else [0])
        dtype = dtype.lower().removeprefix("c10::")[:40]
        dtype = _DTYPES.get(dtype, dtype)
        size = max(int(bits[0]) // 8, 1) if (bits := _BITS.search(dtype)) else int(dtype == "bool")
        group, peer = self._group(parameters), -1
        if op in (SEND, RECV):
            peer = self._peer(self.groups[group], parameters, label and label[3], operator)
        codes = _code(self.names, name), _code(self.dtypes, dtype)
        return op, *codes, min(max(elements * size, 0), _MAX_BYTES), group, peer

    def _group(self, parameters: _Parameters) -> int:
        name = str(parameters.group)[:200] or (
            next(iter(self._listed)) if len(self._listed) == 1 else UNNAMED
        )
        if name not in self._codes:
            listing = self._listed.get(name)
            description = (parameters.description or (listing and listing.pg_desc) or "")[:200]
            ranks = (listing and listing.ranks) or _members(parameters) or self._world
            if not (len(ranks) <= len(self._world) and all(own in self._world for own in ranks)):
                ranks = self._world
            description = "" if description in ("default_pg", "undefined") else description
            description = UNNAMED if name == UNNAMED else description.removeprefix("mesh_")
            self._codes[name] = len(self.groups)
            self.groups.append(Group(name, ranks, description=description))
        return self._codes[name]

    def _peer(self, group: Group, parameters: _Parameters, labelled: str | None, operator: int) -> int:
        """Each source gives it as a rank of the group."""
        if len(group.ranks) == 2 and self._rank in group.ranks:
            return sum(group.ranks) - self._rank
        values = self._trace.args(operator, _Inputs).values if operator >= 0 else []
        text = labelled or "".join(values[2:3])
        member = max(parameters.source, parameters.destination, int(text[:9]) if text.isdecimal() else -1)
        return group.ranks[member] if 0 <= member < len(group.ranks) and group.name != UNNAMED else -1


def _members(parameters: _Parameters) -> range | list[int]:
    """A list of more than 30 is cut short, and then the first rank and the stride have to do."""
    listed, size = parameters.listed, min(parameters.size, MAX_WORLD_SIZE)
    ranks = [int(own) for own in re.findall(r"\d{1,7}", listed)] if isinstance(listed, str) else listed
    if len(ranks) == size:
        return ranks
    start, stride = (parameters.start, parameters.stride) if parameters.stride > 0 else (-1, 0)
    if start < 0 and len(ranks) > 1:
        start, stride = ranks[0], ranks[1] - ranks[0]
    return range(start, start + size * stride, stride) if start >= 0 and stride > 0 else []


def _elements(dims: Any) -> int:
    """Of a shape, or of a list of shapes."""
    if not isinstance(dims, list):
        return 0
    if dims and isinstance(dims[0], list):
        return sum(map(_elements, dims))
    return math.prod(own if isinstance(own, int) else 0 for own in dims[:64])


def _code(table: dict[str, int], key: str) -> int:
    return table.setdefault(key, len(table)) if len(table) < _MAX_CODES else table.get(key, 0)
