"""Figures for each kind of group, such as `dp` or `tp`, over the window."""

from collections.abc import Sequence

import numpy as np

from rankwise._common import words
from rankwise.logging._model.operations import bandwidths
from rankwise.logging._model.records import Group, RankLog, exposed_from, timed
from rankwise.logging._model.summary import GroupRow


def label_of(group: Group, world_size: int) -> str:
    """Groups with one label do the same work, as those along one dimension of a mesh do."""
    if group.description:
        return group.description
    if not group.ranks or min(group.ranks) < 0:
        return group.name
    if len(group.ranks) in (1, world_size):
        return "world" if len(group.ranks) == world_size else "1 rank"
    if len(strides := set(np.diff(sorted(group.ranks)).tolist())) > 1:
        return words.ranks(group.ranks)
    return f"{len(group.ranks):,} " + (
        "adjacent ranks" if strides == {1} else f"ranks, {strides.pop():,} apart"
    )


def group_rows(logs: Sequence[RankLog]) -> tuple[GroupRow, ...]:
    """Sums over these logs, which have one table of groups. The most exposed comes first."""
    groups, rows = logs[0].groups, dict[tuple[str, int], int]()
    sizes = np.array([len(group.ranks) for group in groups], np.int64)
    keys = [(label_of(group, logs[0].identity.world_size), len(group.ranks)) for group in groups]
    row_of = np.array([rows.setdefault(key, len(rows)) for key in keys], np.int64)
    sums = np.zeros((6, len(rows)))
    for calls in (log.calls for log in logs):
        has_latency = timed(calls)
        latency = (calls["end"] - calls["start"]) * has_latency
        busbw = bandwidths(calls["op"], calls["bytes"] * has_latency, sizes[calls["group"]], latency)[1]
        columns = None, calls["bytes"], latency, calls["end"] - exposed_from(calls), busbw, busbw > 0
        sums += [np.bincount(row_of[calls["group"]], column, len(rows)) for column in columns]
    known = all(log.version > 1 for log in logs)
    by_exposure = sorted(zip(rows, sums.T.tolist(), strict=True), key=lambda entry: -entry[1][3])
    return tuple(
        GroupRow(
            *key, int(count), int(nbytes), ns / 1e6, exposed / 1e6 if known else None, bus / n if n else None
        )
        for key, (count, nbytes, ns, exposed, bus, n) in by_exposure
        if count
    )
