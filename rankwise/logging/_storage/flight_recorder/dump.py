"""One rank's dump as columns, with the differences between torch's backends and versions taken out."""

import functools
import json
import math
import re
from array import array
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.frames import without_ours
from rankwise.logging._model.operations import CODES, OPERATIONS, RECV, SEND
from rankwise.logging._model.records import MAX_SITES, RECORD, Frames, Table, Timing
from rankwise.logging._storage.decoding import MAX_WORLD_SIZE, Damaged
from rankwise.logging._storage.flight_recorder.loading import MAX_BYTES, load

MAX_ENTRIES = 200_000
_MAX_NAMES = 4096
_MAX_FRAMES = 128
_MAX_TEXT = 300

_OPERATIONS = CODES | {
    "allreduce_coalesced": CODES["all_reduce"],
    "sparse_all_reduce": CODES["all_reduce"],
    "_broadcast_oop": CODES["broadcast"],
    "_reduce_oop": CODES["reduce"],
    "all_reduce_barrier": CODES["barrier"],
    "_all_gather_base": CODES["all_gather_into_tensor"],
    "all_gather_into_tensor_coalesced": CODES["all_gather_into_tensor"],
    "_reduce_scatter_base": CODES["reduce_scatter_tensor"],
    "reduce_scatter_tensor_coalesced": CODES["reduce_scatter_tensor"],
}
_UNEVEN = [CODES[name] for name in ("scatter", "all_to_all", "all_to_all_single", "send", "recv")]
_END_OF_BATCH = re.compile(r"([A-Z_]+_)?coalesced")  # XCCL may put the kind of call in front, in capitals
_DTYPES = {
    "Float": ("float32", 4), "Double": ("float64", 8), "Half": ("float16", 2), "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8), "Int": ("int32", 4), "Short": ("int16", 2), "Char": ("int8", 1),
    "Byte": ("uint8", 1), "ComplexFloat": ("complex64", 8), "ComplexDouble": ("complex128", 16),
    "UInt16": ("uint16", 2), "UInt32": ("uint32", 4), "UInt64": ("uint64", 8),
}  # fmt: skip
_NAME = re.compile(r"(?:([^:]*):)?(\S*)(?: \d+(?:->|<-)(\d{1,7}))?")


class Listing(NamedTuple):
    description: str
    ranks: tuple[int, ...]
    """Empty if the dump does not list them, as gloo's do not."""


class Counts(NamedTuple):
    """What `pg_status` says of a group: the numbers of its last call and of its last finished one."""

    enqueued: int
    started: int
    completed: int


@dataclass
class Dump:
    """A record's `group` is a position in `groups`, and its `peer` a rank of that group."""

    path: Path
    calls: Table
    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    sites: tuple[Frames, ...]
    groups: dict[str, Listing]
    collectives: dict[str, int]
    """For each group that has entries, the number of the rank's next collective."""
    counts: dict[str, Counts]
    with_messages: set[str]
    backend: str
    is_whole: bool
    """Whether it holds every call since the job began."""
    unstarted: NDArray[np.bool_]
    """The calls that are only scheduled. Without timing, that is every unfinished one."""
    is_timed: bool
    timeout_ns: int

    @property
    def last_issued(self) -> int:
        return int(self.calls["issued"].max(initial=0))


def read_dump(path: Path) -> Dump:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise Damaged(f"it is larger than {MAX_BYTES // 2**20} MB")
    found = load(path.read_bytes())
    if not isinstance(found, dict) or not {"version", "pg_config"} <= found.keys():
        raise Damaged("it is not a flight recorder dump")
    try:
        return _decode(path, found, size)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError):
        raise Damaged("its entries are not those of a flight recorder dump") from None


def _decode(path: Path, found: dict[str, Any], size: int) -> Dump:
    entries = list(found["entries"])
    if len(entries) > MAX_ENTRIES:
        raise Damaged(f"it has more than {MAX_ENTRIES:,} entries")
    record, ids, sequence, message = (
        _integers(entries, key) for key in ("record_id", "pg_id", "collective_seq_id", "p2p_seq_id")
    )
    titles, title = _coded(map(itemgetter("profiling_name"), entries))
    backends, names, peers = zip(*map(_parse, titles), strict=True) if titles else ((), (), ())
    ops = np.array([_OPERATIONS.get(name, CODES["barrier"]) for name in names], np.uint8)
    labels = [OPERATIONS[_OPERATIONS[name]].name if name in _OPERATIONS else name for name in names]
    described, group = _coded((entry["process_group"][0], entry["process_group"][1]) for entry in entries)
    groups = {_text(name): Listing(_text(text), ()) for name, text in described}
    if len(groups) < len(described):
        raise ValueError
    states, state = _coded(map(itemgetter("state"), entries))
    completed, started = (
        np.array([own == word for own in states], bool)[state] for word in ("completed", "started")
    )
    finished = completed | np.array([bool(entry["retired"]) for entry in entries], bool)

    calls = np.zeros(len(entries), RECORD)
    calls["issued"] = calls["start"] = np.maximum(_integers(entries, "time_created_ns"), 1)
    calls["group"], calls["name"], calls["op"] = group, title, ops[title]
    calls["peer"], calls["uneven"] = np.array(peers, np.int32)[title], np.isin(calls["op"], _UNEVEN)
    is_pair = np.isin(calls["op"], (SEND, RECV))
    calls["number"] = np.where(is_pair, -1, sequence)  # from 1, as in the messages of torch's watchdog
    dtypes = _measure(entries, calls, size)

    group_names = list(groups)
    collectives = np.zeros(len(groups), np.int64)
    np.maximum.at(collectives, group, sequence + 1)
    listed = _listings(found["pg_config"], size)
    counts = _counts(
        found.get("pg_status", {}),
        listed,
        dict(zip(ids.tolist(), np.array(group_names, object)[group], strict=True)),
    )
    backend, kept = next(iter(backends), ""), np.ones(len(entries), bool)
    if backend not in ("gloo", "nccl2") and not finished.all():
        ends = np.array([_END_OF_BATCH.fullmatch(name) is not None for name in names], bool)[title]
        numbers = np.where(is_pair, message, sequence)
        for batch in _batches(np.stack([group, sequence, message]), ends, finished):
            last = batch.stop - 1
            calls["issued"][batch] = calls["start"][batch] = calls["start"][batch.start]
            if ends[last]:
                finished[batch], started[batch] = finished[last], started[last]
                kept[last] = batch.start == last and not completed[last] and not message[last]
            elif not completed.any() and (last + 1 == len(entries) or record[last + 1] > record[last] + 1):
                finished[batch] = _has_finished(int(numbers[last]), counts.get(group_names[group[last]]))
            kept[batch.start + 1 : batch.stop] &= is_pair[batch.start + 1 : batch.stop]
    if backend == "xccl":  # it retires a call as it queues it, so only the other dumps can show one stuck
        finished[:] = True
    calls["end"] = np.where(finished, calls["start"], 0)
    calls["timing"] = np.where(finished, Timing.UNTIMED, Timing.UNFINISHED)
    sites = _locate(entries, calls)
    # On newer torch, gloo and nccl2 note a start as the call ends, which says nothing of timing.
    seen_starting = backend == "nccl" and any(
        entry.get("time_discovered_started_ns") for entry in entries[:64]
    )
    return Dump(
        path=path,
        calls=calls[kept],
        names=tuple(labels),
        dtypes=dtypes,
        sites=sites,
        groups=groups | listed,
        collectives=dict(zip(group_names, collectives.tolist(), strict=True)),
        counts=counts,
        with_messages={group_names[code] for code in np.unique(group[message > 0])},
        backend=backend,
        is_whole=bool(finished.any() and np.array_equal(record, np.arange(len(record)))),
        unstarted=(~finished & ~started)[kept],
        is_timed=seen_starting or bool(started.any()) or any(own.started > 0 for own in counts.values()),
        timeout_ns=int(_integers(entries[-64:], "timeout_ms").max(initial=0)) * 10**6,
    )


def _batches(
    keys: NDArray[np.int64], ends: NDArray[np.bool_], finished: NDArray[np.bool_]
) -> Iterator[slice]:
    """The older NCCL backend gives a batch's calls one number, and finishes only an entry after them."""
    firsts = np.flatnonzero(np.concatenate([[True], np.diff(keys).any(axis=0) | ends[:-1]]))
    stops = np.append(firsts[1:], len(ends))
    wanted = ~finished[firsts] | ends[stops - 1]
    return map(slice, firsts[wanted].tolist(), stops[wanted].tolist())


def _has_finished(number: int, counts: Counts | None) -> bool:
    """A dump of unfinished calls drops the entry that ends a finished batch, but keeps the batch's calls."""
    return (
        counts is not None
        and number <= counts.completed
        and not number == counts.enqueued != counts.completed
    )


def _parse(title: str) -> tuple[str, str, int]:
    """`nccl:send 0->3` gives the backend, the operation and the peer."""
    backend, name, peer = _NAME.match(_text(title)).groups("")  # type: ignore[union-attr]
    return backend, name, int(peer or -1)


def _measure(entries: list[Any], calls: Table, limit: int) -> tuple[str, ...]:
    """Fill in sizes and dtypes. A pickle may use one list many times, so lengths are held to the file's."""
    tensors = [entry["input_sizes"] or entry["output_sizes"] for entry in entries]
    if sum(counts := list(map(len, tensors))) > limit:
        raise ValueError
    shapes = list(chain.from_iterable(tensors))
    if sum(dimensions := list(map(len, shapes))) > limit or max(dimensions, default=0) > 64:
        raise ValueError
    array("q", chain.from_iterable(shapes))  # raises unless all are integers
    owners = np.repeat(np.arange(len(entries)), counts)
    elements = np.bincount(owners, np.fromiter(map(math.prod, shapes), float).clip(0, 2**45), len(entries))
    found, code = _coded((entry["input_dtypes"] or entry["output_dtypes"] or ("",))[0] for entry in entries)
    kinds = [_DTYPES.get(name) or (_text(name).lower(), 1) for name in found]
    dtypes = tuple(dict.fromkeys(["", *(name for name, _ in kinds)]))
    if len(dtypes) > 64:
        raise ValueError
    has_payload = calls["op"] != CODES["barrier"]
    calls["dtype"] = np.array([dtypes.index(name) for name, _ in kinds], np.uint8)[code] * has_payload
    calls["bytes"] = elements.clip(0, 2**45) * np.array([width for _, width in kinds])[code] * has_payload
    return dtypes


def _locate(entries: list[Any], calls: Table) -> tuple[Frames, ...]:
    """Give sites to the first unfinished calls and the last finished ones, which are where a hang begins."""
    half = (MAX_SITES - 1) // 2
    sites: dict[Frames, int] = {(): 0}
    known: dict[tuple[int, ...], int] = {}
    for at in (
        *np.flatnonzero(calls["end"] == 0)[:half].tolist(),
        *np.flatnonzero(calls["end"])[-half:].tolist(),
    ):
        frames = entries[at].get("frames", ())[:_MAX_FRAMES]
        if (key := tuple(map(id, frames))) not in known:
            lines = [
                (_text(own["filename"]), int(own["line"]), _text(own["name"])) for own in reversed(frames)
            ]
            python = (f"{file}:{line} in {name}" for file, line, name in lines if file.endswith((".py", ">")))
            known[key] = sites.setdefault(without_ours(tuple(python)), len(sites))
        calls["site"][at] = known[key]
    return tuple(sites)


def _listings(config: dict[str, Any], limit: int) -> dict[str, Listing]:
    if sum(len(own["ranks"]) + 1 for own in config.values()) > 16 * limit:
        raise ValueError
    listed = {_text(name): Listing(_text(own["desc"]), _ranks(own["ranks"])) for name, own in config.items()}
    return {name: listing for name, listing in listed.items() if name and listing.ranks}


@functools.lru_cache(64)
def _ranks(text: str) -> tuple[int, ...]:
    ranks = tuple(array("q", json.loads(text)))
    if ranks and not (0 <= min(ranks) <= max(ranks) < MAX_WORLD_SIZE and len(set(ranks)) == len(ranks)):
        raise ValueError
    return ranks


def _counts(status: dict[str, Any], listed: dict[str, Listing], names: dict[int, str]) -> dict[str, Counts]:
    """`pg_status` goes by a rank's own ids, which like torch's names rise as groups are made."""
    by_id = {
        int(_text(key)): Counts(*(_number(own[f"last_{field}_collective"]) for field in Counts._fields))
        for key, own in status.items()
    }
    if len(by_id) == len(listed) and all(map(str.isdecimal, listed)):
        in_order = dict(zip(sorted(by_id), sorted(listed, key=int), strict=True))
        names = in_order if names.items() <= in_order.items() else names
    return {names[key]: counts for key, counts in by_id.items() if key in names}


def _number(value: Any) -> int:
    return array("q", [int(value[:20]) if isinstance(value, str) else value])[0]


def _integers(entries: list[Any], key: str) -> NDArray[np.int64]:
    values = np.array(array("q", map(itemgetter(key), entries)), np.int64)
    if ((values < 0) | (values >= 2**61)).any():
        raise ValueError
    return values


def _coded(values: Iterable[Hashable]) -> tuple[list[Any], NDArray[np.intp]]:
    """The distinct values, and each value's position among them."""
    table: dict[Hashable, int] = {}
    codes = np.array([table.setdefault(value, len(table)) for value in values], np.intp)
    if len(table) > _MAX_NAMES:
        raise Damaged(f"it has more than {_MAX_NAMES:,} groups or kinds of call")
    return list(table), codes


def _text(value: str) -> str:
    return value[:_MAX_TEXT].encode(errors="backslashreplace").decode()
