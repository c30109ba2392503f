"""The samples that a curriculum admits by each step, and how many each round of steps draws from where."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rankwise._common.errors import InputError
from rankwise.analyzer._model.arrays import Array
from rankwise.analyzer._samplers.index import SortedIndex
from rankwise.analyzer._samplers.schedule import Schedule
from rankwise.analyzer._samplers.shuffle import key_of, permute


@dataclass(frozen=True)
class Criterion:
    """One metric's condition on the samples."""

    index: SortedIndex
    schedule: Schedule
    whole: float | None  # by percentile, the difficulty that admits every sample; by value, None

    def admitted(self, step: int) -> int:
        """How many of the metric's easiest samples a step may draw. Here steps are counted from 0."""
        level = self.schedule(step + 1)
        if self.whole is None:
            return self.index.count_up_to(level)
        return len(self.index) if level >= self.whole else max(0, int(len(self.index) * level // self.whole))


class _Intersection:
    """The samples that meet several criteria, in the order in which they came to. No file has that order."""

    def __init__(self, indexes: Sequence[SortedIndex]) -> None:
        self._indexes, self._seen, self.size = indexes, [0] * len(indexes), 0
        least = min(int(index.ids.min()) for index in indexes)
        most = max(int(index.ids.max()) for index in indexes)
        if least < 0 or most >= 2**40:
            raise InputError(
                f"The sample ids go from {least:,} to {most:,}. A curriculum of several metrics needs ids "
                "that are positions in a dataset."
            )
        self._votes = np.zeros(most + 1, np.uint8)
        self.ids = np.empty(len(indexes[0]), np.min_scalar_type(most))

    def admit(self, counts: Sequence[int]) -> int:
        for index, seen, count in zip(self._indexes, self._seen, counts, strict=True):
            new = index.ids[seen:count]
            self._votes[new] += 1
            joining = new[self._votes[new] == len(self._indexes)]
            self.ids[self.size : self.size + len(joining)] = joining
            self.size += len(joining)
        self._seen = list(counts)
        return self.size


class Pool:
    """Walks forward through the steps, a round at a time, without drawing the samples that it passes.

    The samples that were admitted together form a cluster, as in DeepSpeed. Each cluster is a shuffled ring
    with a cursor, so it repeats no sample until it has given all of them. A round is a run of steps in one
    epoch, during which the pool stays the same and is drawn at most once. It takes from every cluster in
    proportion to its size, and shuffles what it took.
    """

    def __init__(self, criteria: Sequence[Criterion], step_size: int, epoch_steps: int, seed: int) -> None:
        self._criteria, self._step_size, self._epoch_steps, self._seed = (
            criteria,
            step_size,
            epoch_steps,
            seed,
        )
        self._several = _Intersection([each.index for each in criteria]) if len(criteria) > 1 else None
        self._counts = [0] * len(criteria)
        self._edges = np.zeros(1, np.int64)  # of the clusters, among the admitted samples
        self._cursors = np.zeros(0, np.int64)
        self._taken = np.zeros(1, np.int64)  # the edges of the clusters among the round's draws
        self.steps = range(0)
        self._next_round()

    def advance(self, step: int) -> None:
        """Move to the round that holds this step."""
        while step >= self.steps.stop:
            self._next_round()

    def ids(self, draws: Array) -> Array:
        """The samples of these draws, which are numbered from the start of the round."""
        mixed = permute(draws, int(self._taken[-1]), key_of(self._seed, self.steps.start, "round"))
        clusters = np.searchsorted(self._taken, mixed, "right") - 1
        low = self._edges[clusters]
        sizes = self._edges[clusters + 1] - low
        on_ring = (self._cursors[clusters] + mixed - self._taken[clusters]) % sizes
        places = low + permute(on_ring, sizes, key_of(self._seed, "rings"), clusters)
        ids: Array = (self._several or self._criteria[0].index).ids[places]
        return ids

    def _admitted(self, step: int) -> list[int]:
        return [criterion.admitted(step) for criterion in self._criteria]

    def _next_round(self) -> None:
        first = self.steps.stop
        size = self._admit(first)
        self._cursors += np.diff(self._taken)
        if size > self._edges[-1]:
            self._edges, self._cursors = np.append(self._edges, size), np.append(self._cursors, 0)

        longest = min(max(1, size // self._step_size), self._epoch_steps - first % self._epoch_steps)
        later = range(first + 1, first + longest)
        alike = bisect.bisect_left(later, True, key=lambda step: self._admitted(step) != self._counts)
        self.steps = range(first, first + 1 + alike)

        # Rounding at a random offset gives even a cluster of one sample its fair share of the rounds.
        draws = len(self.steps) * self._step_size
        offset = key_of(self._seed, first, "rounding") % 1024 / 1024
        self._taken = (self._edges * (draws / size) + offset).astype(np.int64)
        self._taken[-1] = draws

    def _admit(self, step: int) -> int:
        counts = self._admitted(step)
        for criterion, before, now in zip(self._criteria, self._counts, counts, strict=True):
            if now < before:
                raise InputError(
                    f"{criterion.schedule.place}: the difficulty falls at step {step + 1}. A schedule must "
                    "depend on the step alone, and never fall."
                )
            if not now:
                easiest = "" if criterion.whole else f" The lowest value is {criterion.index.values[0]}."
                raise InputError(
                    f"{criterion.schedule.place}: the first step's difficulty, {criterion.schedule(1)}, "
                    f"admits no sample.{easiest} Start the schedule higher."
                )
        self._counts = counts
        size = self._several.admit(counts) if self._several else counts[0]
        if not size:
            raise InputError("No sample is easy enough by all metrics in the first step. Start them higher.")
        return size
