"""One trace as tracks of events, with the differences between torch's versions and devices taken out."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from rankwise.logging._model.records import Table
from rankwise.logging._model.spans import Times
from rankwise.logging._storage.traces.frames import innermost_in, users_frame
from rankwise.logging._storage.traces.loading import Document, Event, NotATrace, load
from rankwise.logging._storage.traces.tracks import EVENT, MAX_NS, MAX_THREADS, Index, Mask, Track

_OPERATOR, _LABEL, _RUNTIME, _FUNCTION, _KERNEL, _COPY = range(1, 7)
_CATEGORIES = {
    **dict.fromkeys(["cpu_op", "Operator"], _OPERATOR),
    "user_annotation": _LABEL,
    **{
        f"{device}_{layer}": _RUNTIME
        for device in ("cuda", "xpu", "mtia", "privateuse1")
        for layer in ("runtime", "driver")
    },
    "Runtime": _RUNTIME,
    "python_function": _FUNCTION,
    **dict.fromkeys(["kernel", "Kernel"], _KERNEL),
    **dict.fromkeys(["gpu_memcpy", "gpu_memset", "Memcpy", "Memset"], _COPY),
}
_OLD_OPERATOR = re.compile(r"::|Backward\d*$|^record_param_comms$")
_MAX_NAME = 2000
_MAX_ARGS_BYTES = 2**20
_HOUR_US = 3600e6

_Args = TypeVar("_Args", bound=msgspec.Struct)


class _Link(msgspec.Struct, gc=False):
    correlation: int = -1


class _Stack(msgspec.Struct, gc=False):
    text: str = msgspec.field(default="", name="Call stack")


@dataclass(frozen=True)
class Trace:
    document: Document
    origin: int
    """Of its times, in nanoseconds since 1970."""
    names: list[str]
    operators: Track
    labels: Track
    """What `record_function` marked, the steps and the backends' calls among it."""
    runtime: Track
    """The host's calls of the device's runtime and driver."""
    functions: Track
    """The program's own, named as frames."""
    work: Table
    """The device's kernels and copies, by time."""
    is_copy: Mask
    has_stacks: bool
    notes: list[str]

    def matching(self, pattern: re.Pattern[str], rows: Table) -> Mask:
        """Which of these events have such a name."""
        codes, inverse = np.unique(rows["name"], return_inverse=True)
        return np.array([bool(pattern.search(self.names[code])) for code in codes.tolist()], bool)[inverse]

    def named(self, pattern: re.Pattern[str], track: Track) -> Track:
        return track.where(self.matching(pattern, track.rows))

    def args(self, source: int, kind: type[_Args]) -> _Args:
        return _args(self.document.trace_events[source], kind)

    @cached_property
    def launches(self) -> Index:
        """For each of `work`, the position of its launch in `runtime`; -1 if the trace lacks it."""
        links = np.append(self.runtime.rows["link"], -2)
        order = np.argsort(links, kind="stable")
        found = order[np.minimum(np.searchsorted(links[order], self.work["link"]), len(order) - 1)]
        return np.where((links[found] == self.work["link"]) & (self.work["link"] >= 0), found, -1)

    def launched_in(self, track: Track, which: Mask | slice = slice(None)) -> Index:
        """For these of `work`, the innermost event of a host's track around its launch; -1 for none."""
        launches = self.launches[which]
        found, rows = np.full(len(launches), -1), self.runtime.rows[launches[launches >= 0]]
        found[launches >= 0] = track.at(rows["thread"], rows["begin"])
        return found


def read_trace(path: Path) -> Trace:
    """Raises `Damaged`, or OSError."""
    document = load(path)
    events, notes = document.trace_events, list[str]()
    kinds = np.array([0 if own.dur is None else _CATEGORIES.get(own.cat or "", 0) for own in events], np.int8)
    sources = np.flatnonzero(kinds)
    events, kinds = [events[at] for at in sources.tolist()], kinds[sources]
    begins, lengths = (np.array(list(map(attrgetter(key), events)), float) for key in ("ts", "dur"))
    if not (is_sound := _have_possible_times(begins, lengths)).any():
        raise NotATrace("it has no operators or kernels of torch.profiler")
    if odd := np.count_nonzero(~is_sound & (kinds >= _KERNEL)):
        notes.append(f"{odd:,} kernels or copies have impossible times, and are ignored.")
    kinds[~is_sound], first = 0, begins[is_sound].min()

    rows = np.zeros(len(events), EVENT)
    rows["source"], rows["link"] = sources, -1
    rows["begin"] = np.rint(np.where(is_sound, begins - first, 0) * 1000)
    rows["end"] = rows["begin"] + np.rint(np.where(is_sound, lengths, 0) * 1000)
    names, rows["name"] = _coded([own.name or "" for own in events], "")
    names = [name[:_MAX_NAME] for name in names]
    threads, thread = _coded([(own.pid, own.tid) for own in events], (None, None))
    rows["thread"] = np.minimum(thread, MAX_THREADS - 1)
    linked = np.flatnonzero((kinds == _RUNTIME) | (kinds >= _KERNEL))
    rows["link"][linked] = [_args(events[at], _Link).correlation % 2**62 for at in linked.tolist()]
    rows["link"][rows["link"] == -1 % 2**62] = -1

    process = _coded([own[0] for own in threads], None)[1][thread]
    # Gaudi files its other engines' events under the runtime's category.
    kinds[(kinds == _RUNTIME) & (rows["link"] < 0) & np.isin(process, process[kinds >= _KERNEL])] = 0
    busy = np.bincount(process[kinds >= _KERNEL], lengths[kinds >= _KERNEL] + 1)
    if np.count_nonzero(busy) > 1:
        kinds[(kinds >= _KERNEL) & (process != busy.argmax())] = 0
        notes.append(f"The process used {np.count_nonzero(busy)} devices. Only the busiest is analysed.")
    if not (kinds == _LABEL).any():  # before 2022, labels were operators too
        is_operator = np.array([bool(_OLD_OPERATOR.search(name)) for name in names])
        kinds[(kinds == _OPERATOR) & ~is_operator[rows["name"]]] = _LABEL

    operators, labels, runtime = (Track.of(rows[kinds == own]) for own in (_OPERATOR, _LABEL, _RUNTIME))
    functions = _functions(document, rows[kinds == _FUNCTION], (operators, labels), names)
    on_device = np.flatnonzero(kinds >= _KERNEL)
    on_device = on_device[np.argsort(rows["begin"][on_device], kind="stable")]
    if not (len(on_device) or len(operators) or len(labels)):
        raise NotATrace("it has no operators or kernels of torch.profiler")
    origin = document.base_time_nanoseconds + round(first * 1000)
    return Trace(
        document, origin if 0 <= origin < 2**62 else 0, names, operators, labels, runtime, functions,
        rows[on_device], kinds[on_device] == _COPY, bool(len(functions) or (kinds == _FUNCTION).any()), notes,
    )  # fmt: skip


def _have_possible_times(begins: Any, lengths: Any) -> Mask:
    """A device's profiler gives the time 0 to what it failed to time."""
    with np.errstate(all="ignore"):
        is_sound: Mask = (np.abs(begins) < 2**62 / 1000) & (lengths >= 0) & (lengths < MAX_NS / 8000)
        middle = np.median(begins[is_sound]) if is_sound.any() else 0
        is_sound &= (np.abs(begins - middle) < MAX_NS / 4000) & ((begins != 0) | (middle < _HOUR_US))
    return is_sound


def _coded(values: list[Any], first: Any) -> tuple[list[Any], Times]:
    """The distinct values, beginning with `first`, and each value's position among them."""
    table = defaultdict(count(1).__next__, {first: 0})
    codes = np.fromiter(map(table.__getitem__, values), np.int64, len(values))
    return list(table), codes


@functools.cache
def _decoder(kind: type) -> Any:
    return msgspec.json.Decoder(kind, strict=False).decode


def _args(event: Event, kind: type[_Args]) -> _Args:
    """The defaults, if the event has no arguments or they are not as torch writes them."""
    try:
        return _decoder(kind)(event.args) if len(event.args) < _MAX_ARGS_BYTES else kind()
    except (msgspec.DecodeError, UnicodeDecodeError):
        return kind()


def _functions(document: Document, calls: Table, hosts: tuple[Track, ...], names: list[str]) -> Track:
    """Adds the frames to `names`."""
    if len(calls):
        codes, inverse = np.unique(calls["name"], return_inverse=True)
        frames, own = _coded([users_frame(names[code]) for code in codes.tolist()], "")
        own = own[inverse]
    else:
        calls = np.concatenate([hosts[0].outermost.rows, hosts[1].rows])
        sources, find = calls["source"].tolist(), functools.cache(innermost_in)
        frames, own = _coded([find(_args(document.trace_events[at], _Stack).text) for at in sources], "")
    calls["name"] = own + len(names)
    names += frames
    return Track.of(calls[own > 0])
