"""A group's members in a form whose size does not grow with the job, for groups that slice a mesh."""

import functools
from collections.abc import Sequence

import numpy as np

Shape = tuple[tuple[int, int], ...]
"""The count and the stride along each dimension, the outermost first."""


class _Listed(tuple[int, ...]):
    """Members that no `range` describes. Comparing ranks' logs hashes them once for each rank."""

    @functools.cached_property
    def slice(self) -> tuple[int, Shape] | None:
        return _as_slice(np.array(self, np.int64))

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return (from_slice, self.slice) if self.slice else (compact, (tuple(self),))


def compact(ranks: Sequence[int]) -> Sequence[int]:
    """The same ranks. Equal sequences give equal results, whatever their types."""
    if isinstance(ranks, range | _Listed):
        return ranks
    listed = _Listed(ranks)
    return listed if listed.slice is None else from_slice(*listed.slice)


def as_slice(ranks: Sequence[int]) -> tuple[int, Shape] | None:
    """The first member and the shape, if the members are a slice of a mesh."""
    if isinstance(ranks := compact(ranks), range):
        return ranks.start, ((len(ranks), ranks.step),)
    return ranks.slice if isinstance(ranks, _Listed) else None


@functools.lru_cache(256)
def from_slice(first: int, shape: Shape) -> Sequence[int]:
    if len(shape) == 1 and shape[0][1]:
        return range(first, first + shape[0][0] * shape[0][1], shape[0][1])
    ranks = np.array(first)
    for count, stride in shape:
        ranks = np.add.outer(ranks, np.arange(count) * stride)
    return _Listed(ranks.ravel().tolist())


def _as_slice(ranks: np.ndarray) -> tuple[int, Shape] | None:
    shape: list[tuple[int, int]] = []
    while len(ranks) > 1:
        gaps = np.diff(ranks)
        count = int(np.append(gaps != gaps[0], True).argmax()) + 1
        if len(ranks) % count or (np.diff(ranks.reshape(-1, count)) != gaps[0]).any():
            return None
        shape.insert(0, (count, int(gaps[0])))
        ranks = ranks[::count]
    return (int(ranks[0]), tuple(shape) or ((1, 1),)) if len(ranks) else None
