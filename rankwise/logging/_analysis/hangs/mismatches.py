"""Finds the first call in each group at which the ranks disagree on operation, size, dtype or root."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankwise import _words
from rankwise.logging._analysis.matching import Channel
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import OPERATIONS
from rankwise.logging._model.summary import Problem

_ASPECTS = {"op": "operation", "dtype": "dtype", "bytes": "size", "peer": "root"}


@dataclass(frozen=True)
class Mismatch:
    problem: Problem
    group: int
    number: int
    shifts: bool
    """The operations differ, so a call was skipped or added and every later one is out of step too."""


def mismatches(job: Job, channels: list[Channel]) -> Iterator[Mismatch]:
    for channel in channels:
        if (
            not channel.is_pair
            and len(channel.members) > 1
            and (number := _first_difference(job, channel)) is not None
        ):
            yield _describe(job, channel, number)


def _first_difference(job: Job, channel: Channel) -> int | None:
    def columns(row: int) -> dict[str, Any]:
        calls = job.logs[channel.members[row]].calls
        return {name: calls[name][channel.indices[row]] for name in ("number", "uneven", *_ASPECTS)}

    def furthest(row: int) -> int:
        return int(job.logs[channel.members[row]].calls["number"][channel.indices[row][-1]])

    reference, differences = columns(max(range(len(channel.members)), key=furthest)), []
    for own in map(columns, range(len(channel.members))):
        other = reference
        if not np.array_equal(own["number"], reference["number"]):
            at = np.minimum(np.searchsorted(reference["number"], own["number"]), len(reference["number"]) - 1)
            other = {name: column[at] for name, column in reference.items()}
        differs = (own["bytes"] != other["bytes"]) & (own["uneven"] | other["uneven"] == 0)
        for name in ("op", "dtype", "peer"):
            differs |= own[name] != other[name]
        differences += own["number"][differs & (own["number"] == other["number"])][:1].tolist()
    return min(differences, default=None)


def _describe(job: Job, channel: Channel, number: int) -> Mismatch:
    calls, before = {}, set()
    for member, index in zip(channel.members, channel.indices, strict=True):
        log = job.logs[member]
        at = int(np.searchsorted(log.calls["number"][index], number))
        if at < len(index) and log.calls["number"][index[at]] == number:
            calls[log.identity.rank] = log.calls[index[at]]
            before |= {_signature(call) for call in log.calls[index[max(at - 64, 0) : at]]}
    any_even = any(not call["uneven"] for call in calls.values())
    by_signature: dict[tuple[int, ...], list[int]] = {}
    for rank, call in calls.items():
        by_signature.setdefault(_signature(call, sized=any_even), []).append(rank)
    # Between by_signature of one size, a call that the group has made before is likelier the intended one.
    standing = {key: (len(ranks), key in before) for key, ranks in by_signature.items()}
    ordered = sorted(by_signature, key=standing.__getitem__, reverse=True)
    tie = standing[ordered[0]] == standing[ordered[1]]
    at_fault = tuple(sorted(rank for key in ordered[0 if tie else 1 :] for rank in by_signature[key]))
    aspects = [
        word for at, word in enumerate(_ASPECTS.values()) if len({key[at] for key in by_signature}) > 1
    ]
    shifts = aspects[0] == "operation"
    descriptions = [
        f"{job.name_ranks(by_signature[key])} called {_describe_call(job, calls[by_signature[key][0]])}"
        for key in ordered
    ]
    others = "; ".join(descriptions[1:5]) + ("; and so on" if len(descriptions) > 5 else "")
    message = (
        f"Ranks disagree on the {_words.listed(aspects[:1] if shifts else aspects)} of call #{number} in "
        f"{job.name_group(channel.group)}: {others}, while {descriptions[0]}."
    )
    op = OPERATIONS[calls[by_signature[ordered[0]][0]]["op"]].name
    return Mismatch(Problem("mismatch", at_fault, op, message), channel.group, number, shifts)


def _signature(call: Any, sized: bool = True) -> tuple[int, ...]:
    return tuple(int(call[name]) if sized or name != "bytes" else 0 for name in _ASPECTS)


def _describe_call(job: Job, call: Any) -> str:
    text = OPERATIONS[call["op"]].name
    text += f" on {call['bytes']:,} bytes of {job.dtypes[call['dtype']]}" if call["dtype"] else ""
    return text + (f" with root {call['peer']}" if call["peer"] >= 0 else "")
