"""A sample sort over the ranks: afterwards each holds one stretch of the samples, ordered by value."""

import itertools
from dataclasses import dataclass

import numpy as np

from rankwise.analyzer._distributed.communicator import Team
from rankwise.analyzer._model.arrays import Array

_PROBES = (64, 512)  # how many of its samples a rank shows the others, at least and at most


@dataclass
class Samples:
    """One rank's samples. The sort replaces the arrays one at a time, which frees each as early as can be."""

    values: Array
    ids: Array
    start: int
    """The position of the first in the dataset."""
    renumbered: bool
    """Whether the ids are something other than the positions."""


@dataclass(frozen=True)
class Stretch:
    """One rank's part of the sorted samples. Samples of one value make a row, which may span ranks."""

    ids: Array
    values: Array
    """The value of each row that ends on this rank."""
    ends: Array
    """For each such row, the number of samples, on all ranks, up to its end."""
    rows_before: int
    rows: int
    """On all ranks."""


def sort(team: Team, own: Samples, *, ties_by_id: bool) -> Stretch:
    """Sort all ranks' samples, using up `own`. Ties go by id, or else by position."""
    ties_by_id = ties_by_id and own.renumbered
    if team.size > 1:
        positions = _sort_here(own, ties_by_id)
        positions += own.start
        sent = _deal(team, own.values, own.ids if ties_by_id else positions)
        del positions
        received = team.exchange(np.array(sent), [1] * team.size, [1] * team.size).tolist()
        own.values = team.exchange(own.values, sent, received)
        own.ids = team.exchange(own.ids, sent, received)
    _sort_here(own, ties_by_id)  # what came from earlier ranks has earlier positions
    return _rows(team, own.values, own.ids)


def _sort_here(own: Samples, ties_by_id: bool) -> Array:
    order = np.lexsort((own.ids, own.values)) if ties_by_id else np.argsort(own.values, kind="stable")
    own.values = own.values[order]
    own.ids = own.ids[order]
    return order


def _deal(team: Team, values: Array, ties: Array) -> list[int]:
    """How many of these sorted samples go to each rank. Cuts fall inside ties, so the shares stay even."""
    count = min(len(values), max(_PROBES[0], min(4 * team.size, _PROBES[1])))
    probed = ((np.arange(count) + 0.5) * len(values) / max(count, 1)).astype(np.int64)
    shown = team.share([values[probed].tolist(), ties[probed].tolist()])
    probes = sorted(probe for lists in shown for probe in zip(*lists, strict=True))
    cuts = [0]
    for rank in range(1, team.size):
        value, tie = probes[rank * len(probes) // team.size]
        # In the array's own dtype: numpy would compare a Python int with uint64 as floats.
        value, tie = values.dtype.type(value), ties.dtype.type(tie)
        first, last = values.searchsorted(value, "left"), values.searchsorted(value, "right")
        cuts.append(int(first + ties[first:last].searchsorted(tie)))
    return [stop - first for first, stop in itertools.pairwise([*cuts, len(values)])]


def _rows(team: Team, values: Array, ids: Array) -> Stretch:
    counts, firsts = zip(*team.share([len(values), values[:1].tolist()]), strict=True)
    following = next((first[0] for first in firsts[team.rank + 1 :] if first), None)
    is_last = np.empty(len(values), bool)
    np.not_equal(values[:-1], values[1:], out=is_last[:-1])
    if len(values):
        is_last[-1] = values[-1].item() != following
    ends = np.flatnonzero(is_last)
    distinct = values if len(ends) == len(values) else values[ends]
    ends += sum(counts[: team.rank]) + 1
    rows = team.share(len(ends))
    return Stretch(ids, distinct, ends, sum(rows[: team.rank]), sum(rows))
