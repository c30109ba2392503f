"""Finds the records of one call on different ranks: by group and number, never by position in a list."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import RECV, SEND
from rankwise.logging._model.records import Table, placed

Index = NDArray[np.int32]


@dataclass(frozen=True)
class Channel:
    """Calls that share a numbering: a group's collectives, or the messages from one rank to another."""

    group: int
    is_pair: bool
    members: list[int]
    """Positions in the job's logs, of the ranks that have such records."""
    indices: list[Index]
    """For each member, where its records are in its log, by ascending number."""


@dataclass(frozen=True)
class Match:
    """The calls of a channel that all of its members finished."""

    channel: Channel
    index: Index
    """Members by calls: where each record is in its member's log."""

    def column(self, job: Job, name: str) -> NDArray[Any]:
        rows = zip(self.channel.members, self.index, strict=True)
        return np.stack([job.logs[member].calls[name][index] for member, index in rows])


def channels_of(job: Job) -> list[Channel]:
    found: defaultdict[tuple[int, int, int], list[tuple[int, Index]]] = defaultdict(list)
    for position, log in enumerate(job.logs):
        rank = log.identity.rank
        for group, op, peer, index in _own_channels(log.calls):
            if job.groups[group].shared and peer != rank:
                ends = (rank, peer) if op == SEND else (peer, rank) if op == RECV else (-1, -1)
                found[(group, *ends)].append((position, index))
    return [
        Channel(group, sender >= 0, [position for position, _ in entries], [index for _, index in entries])
        for (group, sender, _), entries in found.items()
    ]


def _own_channels(calls: Table) -> Iterator[tuple[int, int, int, Index]]:
    op, numbers = calls["op"].astype(np.int64), calls["number"].copy()
    is_pair = (op == SEND) | (op == RECV)
    keys = calls["group"].astype(np.int64) << 36 | np.where(
        is_pair, op << 32 | calls["peer"].view(np.uint32), 0
    )
    order = np.flatnonzero(numbers >= 0).astype(np.int32)
    order = order[np.argsort(keys[order], kind="stable")]
    for index in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(order) else ():
        if (np.diff(numbers[index]) <= 0).any():
            index = index[np.unique(numbers[index], return_index=True)[1]]
        first = index[0]
        pair = (int(op[first]), int(calls["peer"][first])) if is_pair[first] else (-1, -1)
        yield int(calls["group"][first]), *pair, index


def match(job: Job, channel: Channel) -> Match | None:
    if len(channel.members) < 2:
        return None
    usable, numbers = [], []
    for member, index in zip(channel.members, channel.indices, strict=True):
        calls = job.logs[member].calls
        usable.append(index[placed(calls)[index]])
        numbers.append(calls["number"][usable[-1]])
    # One rank whose log is cut short must not shrink what the rest have in common.
    enough = np.median([len(own) for own in numbers]) / 2
    if 2 <= len(kept := [row for row, own in enumerate(numbers) if len(own) >= enough]) < len(numbers):
        members, indices = [channel.members[row] for row in kept], [channel.indices[row] for row in kept]
        return match(job, Channel(channel.group, channel.is_pair, members, indices))
    common = numbers[0]
    for own in numbers[1:]:
        if not np.array_equal(own, common):
            common = common[np.isin(common, own, assume_unique=True)]
    rows = [
        index if len(own) == len(common) else index[np.searchsorted(own, common)]
        for index, own in zip(usable, numbers, strict=True)
    ]
    found = Match(channel, np.stack(rows))
    if not channel.is_pair:
        ops = found.column(job, "op")
        found = Match(channel, found.index[:, (ops == ops[0]).all(axis=0)])
    return found if found.index.size else None
