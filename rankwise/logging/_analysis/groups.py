"""Figures for each kind of group, such as `dp` or `tp`, over the window."""

from collections.abc import Sequence

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis.rows import trimmed_mean
from rankwise.logging._model.operations import bandwidths
from rankwise.logging._model.records import Group, RankLog, exposed_from, timed
from rankwise.logging._model.summary import GroupRow
from rankwise.logging._model.totals import Codes, Totals, by_row

_MAX_CALLS = 200_000
"""Beyond this, bandwidths come from a sample."""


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
    sums = np.zeros((4, len(rows)))
    for calls in (log.calls for log in logs):
        latency = (calls["end"] - calls["start"]) * timed(calls)
        columns = None, calls["bytes"], latency, calls["end"] - exposed_from(calls)
        sums += [np.bincount(row_of[calls["group"]], column, len(rows)) for column in columns]
    known, rates = all(log.version > 1 for log in logs), _bus_bandwidths(logs, row_of, sizes)
    by_exposure = sorted(zip(rows.items(), sums.T.tolist(), strict=True), key=lambda entry: -entry[1][3])
    return tuple(
        GroupRow(*key, int(count), int(nbytes), ns / 1e6, exposed / 1e6 if known else None, rates.get(row))
        for (key, row), (count, nbytes, ns, exposed) in by_exposure
        if count
    )


def _bus_bandwidths(logs: Sequence[RankLog], row_of: Codes, sizes: Codes) -> dict[int, float]:
    """The figures that the table of calls has for a group's calls, weighed by the bytes that they moved."""
    share, random = _MAX_CALLS / max(sum(len(log.calls) for log in logs), 1), np.random.default_rng(0)
    parts = []
    for calls in (log.calls for log in logs):
        wanted = timed(calls) & (calls["bytes"] > 0)
        parts.append(calls[wanted if share >= 1 else wanted & (random.random(len(calls)) < share)])
    calls = np.concatenate(parts)
    rates = bandwidths(calls["op"], calls["bytes"], sizes[calls["group"]], calls["end"] - calls["start"])[1]
    figures: dict[int, list[tuple[float, float]]] = {}
    for _, alike in Totals().split(calls["name"], calls["bytes"]):
        for (row, _), index in by_row(row_of[calls["group"][alike]], np.zeros(len(alike), np.int64)):
            own = alike[index]
            if rate := trimmed_mean(rates[own]):
                figures.setdefault(row, []).append((rate, float(calls["bytes"][own].sum())))
    return {
        row: sum(rate * moved for rate, moved in own) / sum(moved for _, moved in own)
        for row, own in figures.items()
    }
