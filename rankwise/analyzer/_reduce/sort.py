"""A sample sort across the ranks, after which each holds one partition of the samples, ordered by value."""

import itertools
from dataclasses import dataclass

import numpy as np

from rankwise.analyzer._distributed.communicator import Communicator
from rankwise.analyzer._model.arrays import Array

_PROBES = (64, 512)  # the fewest and the most candidate splitters that a rank contributes


@dataclass
class Samples:
    """One rank's samples. The sort replaces the arrays one at a time, to keep peak memory low."""

    values: Array
    ids: Array
    start: int  # the position of the first sample in the dataset
    renumbered: bool  # whether the ids differ from the positions


@dataclass(frozen=True)
class Partition:
    """One rank's part of the sorted samples. Samples of one value make a row, which may span ranks."""

    ids: Array
    values: Array  # the value of each row that ends on this rank
    ends: Array  # for each such row, the number of samples on all ranks up to its end
    rows_before: int  # the rows that end on earlier ranks
    rows: int  # the rows of all ranks


def sort(comm: Communicator, own: Samples, *, ties_by_id: bool) -> Partition:
    """Sort all ranks' samples, consuming `own`. Ties are ordered by id, or else by position."""
    ties_by_id = ties_by_id and own.renumbered
    if comm.size > 1:
        positions = _sort_locally(own, ties_by_id)
        positions += own.start
        sent = _split_sizes(comm, own.values, own.ids if ties_by_id else positions)
        del positions
        received = comm.all_to_all(np.array(sent), [1] * comm.size, [1] * comm.size).tolist()
        own.values = comm.all_to_all(own.values, sent, received)
        own.ids = comm.all_to_all(own.ids, sent, received)
    _sort_locally(own, ties_by_id)  # a stable sort suffices, since earlier ranks sent earlier positions
    return _rows(comm, own.values, own.ids)


def _sort_locally(own: Samples, ties_by_id: bool) -> Array:
    order = np.lexsort((own.ids, own.values)) if ties_by_id else np.argsort(own.values, kind="stable")
    own.values = own.values[order]
    own.ids = own.ids[order]
    return order


def _split_sizes(comm: Communicator, values: Array, ties: Array) -> list[int]:
    """How many of these sorted samples go to each rank. Ties may be split, to keep the sizes even."""
    count = min(len(values), max(_PROBES[0], min(4 * comm.size, _PROBES[1])))
    probed = ((np.arange(count) + 0.5) * len(values) / max(count, 1)).astype(np.int64)
    gathered = comm.all_gather([values[probed].tolist(), ties[probed].tolist()])
    probes = sorted(probe for lists in gathered for probe in zip(*lists, strict=True))
    cuts = [0]
    for rank in range(1, comm.size):
        value, tie = probes[rank * len(probes) // comm.size]
        # In the array's own dtype: numpy would compare a Python int with uint64 as floats.
        value, tie = values.dtype.type(value), ties.dtype.type(tie)
        first, last = values.searchsorted(value, "left"), values.searchsorted(value, "right")
        cuts.append(int(first + ties[first:last].searchsorted(tie)))
    return [stop - first for first, stop in itertools.pairwise([*cuts, len(values)])]


def _rows(comm: Communicator, values: Array, ids: Array) -> Partition:
    counts, firsts = zip(*comm.all_gather([len(values), values[:1].tolist()]), strict=True)
    next_value = next((first[0] for first in firsts[comm.rank + 1 :] if first), None)
    is_last = np.empty(len(values), bool)
    np.not_equal(values[:-1], values[1:], out=is_last[:-1])
    if len(values):
        is_last[-1] = values[-1].item() != next_value
    ends = np.flatnonzero(is_last)
    distinct = values if len(ends) == len(values) else values[ends]
    ends += sum(counts[: comm.rank]) + 1
    rows = comm.all_gather(len(ends))
    return Partition(ids, distinct, ends, sum(rows[: comm.rank]), sum(rows))
