"""Batches of samples of about one length, with the same work for every rank in each step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rankwise._common.errors import InputError
from rankwise.analyzer._arguments import whole_number
from rankwise.analyzer._model.arrays import Array
from rankwise.analyzer._samplers.base import SAMPLES_AT_ONCE, ResumableSampler
from rankwise.analyzer._samplers.index import Path, SortedIndex
from rankwise.analyzer._samplers.shuffle import key_of, permute

_BUCKET_RATIO = 1.05  # the longest sample of a bucket is less than this many times its shortest


class _Bucket(NamedTuple):
    start: int  # the place of its first sample in the index
    longest: float


class _Run(NamedTuple):
    """Steps of one size, which take consecutive places. A step is all ranks' batches together."""

    start: int
    size: int
    steps: int


class LengthBucketSampler(ResumableSampler):
    """A batch sampler that gives all ranks samples of about the same length in each step.

    `metric_name` is a metric in the analyzer's `save_path` that holds each sample's length. A batch has
    `batch_size` samples, or as many as fit into `max_tokens` when padded to its longest, or the fewer of the
    two. The steps come in random order. `drop_last` leaves out the samples that do not fill a step.

    The batches are shared among the ranks of `group`, by default all ranks. `rank` and `num_replicas` can be
    given in its place.
    """

    def __init__(
        self,
        save_path: Path,
        metric_name: str,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        drop_last: bool = False,
        seed: int = 0,
        group: Any = None,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        super().__init__(seed, group, rank, num_replicas)
        if batch_size is None and max_tokens is None:
            raise InputError("Give batch_size, max_tokens or both, to say how large a batch is.")
        if drop_last and max_tokens is not None:
            raise InputError("With max_tokens the batches differ in size anyway, so leave out drop_last.")
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self._max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens)
        self._drop_last = bool(drop_last)
        self._index = SortedIndex.of(save_path, metric_name)
        self._check_lengths(metric_name)
        self._buckets = _buckets(self._index)
        self._length = sum(run.steps for runs in self._plan(0) for run in runs)
        if not self._length:
            raise InputError(
                f"{len(self._index):,} samples do not fill one step of {batch_size} on each of "
                f"{self.num_replicas} ranks. Lower batch_size, or leave out drop_last."
            )

    def __len__(self) -> int:
        return self._length

    def _settings(self) -> dict[str, Any]:
        return {
            "batch_size": self._batch_size,
            "max_tokens": self._max_tokens,
            "drop_last": self._drop_last,
            "samples": len(self._index),
            "index_checksum": self._index.checksum(),
        }

    def _check_lengths(self, name: str) -> None:
        shortest, longest = self._index.values[[0, -1]].tolist()
        if shortest < 0 or longest == float("inf"):
            raise InputError(f"Metric {name!r} goes from {shortest} to {longest}, so it is not a length.")
        if self._max_tokens is not None and longest > self._max_tokens:
            too_long = len(self._index) - self._index.count_up_to(self._max_tokens)
            raise InputError(
                f"max_tokens is {self._max_tokens:,}, but sample {self._index.ids[-1]} has a length of "
                f"{longest:,} ({too_long:,} in all are too long). Raise max_tokens. If you truncate the "
                "samples, analyze their truncated lengths."
            )

    def _plan(self, epoch: int) -> tuple[list[_Run], list[_Run]]:
        """The full steps of an epoch, and the short ones that end it."""
        full, rest = self._by_size(epoch) if self._max_tokens is None else self._by_tokens(self._max_tokens)
        full = [run for run in full if run.steps]
        if self._drop_last or not rest.size:
            return full, []
        # So that every rank has a sample, the last step borrows from the full step that follows it in length.
        needed, end = self.num_replicas - rest.size, rest.start + rest.size
        lender = next((run for run in full if run.start == end), None)
        if needed <= 0 or lender is None or lender.size - needed < self.num_replicas:
            return full, [rest]
        full[full.index(lender)] = _Run(end + lender.size, lender.size, lender.steps - 1)
        return full, [_Run(end + needed, lender.size - needed, 1), _Run(rest.start, self.num_replicas, 1)]

    def _by_size(self, epoch: int) -> tuple[list[_Run], _Run]:
        """The samples left over are of another length in each epoch, so that `drop_last` has no bias."""
        assert self._batch_size is not None
        size = self._batch_size * self.num_replicas
        steps, rest = divmod(len(self._index), size)
        choices = steps + 1 if self._drop_last else max(steps, 1)  # a lender must follow
        before = key_of(self.seed, epoch, "rest") % choices
        full = [_Run(0, size, before), _Run(before * size + rest, size, steps - before)]
        return full, _Run(before * size, rest, 1)

    def _by_tokens(self, budget: int) -> tuple[list[_Run], _Run]:
        """From the longest bucket down, since a step that is filled up with shorter samples still fits."""
        full, end = [], len(self._index)
        for bucket in reversed(self._buckets):
            if end <= bucket.start:
                continue
            fitting = int(budget // bucket.longest) if bucket.longest else budget
            size = min(fitting, self._batch_size or fitting) * self.num_replicas
            wanted = -((bucket.start - end) // size)
            steps = min(wanted, end // size)
            end -= steps * size
            full.append(_Run(end, size, steps))
            if steps < wanted:
                break
        return full, _Run(0, end, 1)

    def _batches(self, epoch: int, first: int) -> Iterator[list[int]]:
        full, short = self._plan(epoch)
        starts, sizes, counts = np.array(full + short, np.int64).T
        run_starts = np.cumsum(counts) - counts
        shuffled = len(self) - len(short)
        at_once = max(1, SAMPLES_AT_ONCE * len(self) // len(self._index))
        for begin in range(first, len(self), at_once):
            steps = np.arange(begin, min(begin + at_once, len(self)))
            is_full = steps < shuffled
            steps[is_full] = permute(steps[is_full], shuffled, key_of(self.seed, epoch, "steps"))
            runs = np.searchsorted(run_starts, steps, "right") - 1
            step_starts = starts[runs] + (steps - run_starts[runs]) * sizes[runs]
            for number, places in enumerate(self._places(epoch, step_starts, sizes[runs]), begin):
                yield self._index.ids[self._deal(places, number)].tolist()

    def _places(self, epoch: int, starts: Array, sizes: Array) -> list[Array]:
        """The samples of these steps, once each bucket has been shuffled within itself."""
        ends = np.cumsum(sizes)
        places = np.arange(ends[-1]) + np.repeat(starts - (ends - sizes), sizes)
        edges = np.array([*(bucket.start for bucket in self._buckets), len(self._index)])
        buckets = np.searchsorted(edges, places, "right") - 1
        key, low = key_of(self.seed, epoch, "buckets"), edges[buckets]
        return np.split(low + permute(places - low, edges[buckets + 1] - low, key, buckets), ends[:-1])

    def _deal(self, places: Array, number: int) -> Array:
        """This rank's share. The samples go round the ranks and back again, the longest first."""
        ranks = self.num_replicas
        places = np.sort(places)[::-1]
        if len(places) < ranks:
            places = np.resize(places, ranks)
        seat = (self.rank + number) % ranks  # so that no rank always gets the longest
        own = np.concatenate([places[seat :: 2 * ranks], places[2 * ranks - 1 - seat :: 2 * ranks]])
        return np.sort(own)[::-1]


def _buckets(index: SortedIndex) -> list[_Bucket]:
    """From the shortest to the longest."""
    buckets, rows = [], len(index.values)
    while rows:
        longest = index.values[rows - 1].item()
        below = longest / _BUCKET_RATIO if longest > 1e-9 else -1
        buckets.append(_Bucket(index.count_up_to(below), longest))
        rows = index.rows_up_to(below)
    return buckets[::-1]
