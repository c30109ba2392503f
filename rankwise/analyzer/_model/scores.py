"""Scores: what the map computes for a run of consecutive samples, and how such results are merged."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rankwise._common.errors import InputError
from rankwise.analyzer._model.arrays import Array, DType, narrowest

_LOW_BITS = 32
_LOW_MASK = (1 << _LOW_BITS) - 1
_MAX_PENDING = 256


class ValueRange(NamedTuple):
    """What must be known about an array to choose the narrowest dtype for it."""

    least: int = 0
    most: int = 0
    float_bytes: int = 0  # 0 for integers

    @classmethod
    def of(cls, array: Array) -> "ValueRange":
        if array.dtype.kind == "f":
            return cls(float_bytes=array.itemsize)
        return cls(int(array.min()), int(array.max()))


def common_dtype(ranges: Sequence[ValueRange], what: str) -> DType:
    """The narrowest dtype for all of the numbers."""
    widths = {r.float_bytes for r in ranges}
    if widths == {0}:
        return narrowest(min(r.least for r in ranges), max(r.most for r in ranges), what)
    if 0 in widths:
        raise mixed_kinds(what)
    return np.dtype(f"<f{max(widths)}")


def mixed_kinds(what: str) -> InputError:
    return InputError(
        f"In some batches {what} are integers, and in others floats. Return one dtype throughout."
    )


def mixed_shapes(name: str, first: Sequence[int], second: Sequence[int]) -> InputError:
    return InputError(
        f"Metric {name!r} returned shape {tuple(first)} for one batch and {tuple(second)} for another. "
        "A total must be summed over the batch, to the same shape each time (bincount needs minlength)."
    )


def mixed_ids() -> InputError:
    return InputError(
        "Some batches have an 'index' field and others lack it. Give it to every sample, or to none."
    )


class GrowingArray:
    """A growing vector. Small pieces are packed together in the narrowest dtype to save memory."""

    def __init__(self, what: str, first: Array) -> None:
        self._what = what
        self._packed: list[Array] = []
        self._pending = [first]

    def append(self, piece: Array) -> None:
        if len(self._pending) == _MAX_PENDING or (self._pending and piece.dtype != self._pending[0].dtype):
            self._pack()
        self._pending.append(piece)

    def array(self) -> Array:
        self._pack()
        if len(self._packed) > 1:
            self._packed = [self._join(self._packed)]
        return self._packed[0]

    def take(self) -> Array:
        """Return the array and drop our reference to it, so that the caller can free it."""
        self.array()
        return self._packed.pop()

    def pieces(self) -> list[Array]:
        return self._packed + self._pending

    def _pack(self) -> None:
        if self._pending:
            self._packed.append(self._join([np.concatenate(self._pending)]))
            self._pending = []

    def _join(self, pieces: list[Array]) -> Array:
        dtype = common_dtype([ValueRange.of(piece) for piece in pieces], self._what)
        return np.concatenate(pieces, dtype=dtype, casting="unsafe")


class Column:
    """One value for each sample, and the samples' ids unless those are their positions."""

    def __init__(self, name: str, values: Array, ids: Array | None) -> None:
        self.values = GrowingArray(f"the values of metric {name!r}", values)
        self.ids = None if ids is None else GrowingArray("the sample ids", ids)

    def add(self, later: "Column") -> None:
        if (self.ids is None) != (later.ids is None):
            raise mixed_ids()
        for own, other in ((self.values, later.values), (self.ids, later.ids)):
            if own is not None and other is not None:
                for piece in other.pieces():
                    own.append(piece)


class Total:
    """A running sum that keeps two words for each element, so that the order of adding does not matter.

    An integer is `high * 2**32 + low`, which cannot overflow. A float is `high + low`, where `low` collects
    the rounding errors of `high`.
    """

    def __init__(self, name: str, shape: Sequence[int], words: Array) -> None:
        self.name, self.shape, self.words = name, tuple(shape), words

    @classmethod
    def of(cls, name: str, array: Array) -> "Total":
        flat = array.reshape(-1)
        words = np.zeros((2, flat.size), np.float64 if flat.dtype.kind == "f" else np.int64)
        if flat.dtype.kind == "f":
            words[0] = flat
        elif flat.itemsize == 8:
            words[0], words[1] = flat >> _LOW_BITS, flat & _LOW_MASK
        else:
            words[1] = flat
        return cls(name, array.shape, words)

    def add(self, other: "Total") -> None:
        if other.shape != self.shape:
            raise mixed_shapes(self.name, self.shape, other.shape)
        if other.words.dtype != self.words.dtype:
            raise mixed_kinds(f"the totals of metric {self.name!r}")
        high, low = self.words
        if self.words.dtype.kind == "i":
            self.words += other.words
            high += low >> _LOW_BITS
            low &= _LOW_MASK
            return
        with np.errstate(invalid="ignore", over="ignore"):  # Knuth's two-sum; an infinity has no remainder
            rounded = high + other.words[0]
            taken = rounded - high
            lost = (high - (rounded - taken)) + (other.words[0] - taken)
            low += np.where(np.isfinite(rounded), lost, 0.0) + other.words[1]
        high[:] = rounded

    def array(self) -> Array:
        """The sum as a vector: float64, or the narrowest integer dtype."""
        high, low = self.words
        if self.words.dtype.kind == "f":
            total: Array = high + low
            if np.isnan(total).any():
                raise InputError(
                    f"The total of metric {self.name!r} is NaN: it adds infinities of both signs."
                )
            return total
        high, low = high + (low >> _LOW_BITS), low & _LOW_MASK
        least = (int(high.min()) << _LOW_BITS) + int(low[high == high.min()].min())
        most = (int(high.max()) << _LOW_BITS) + int(low[high == high.max()].max())
        dtype = narrowest(least, most, f"the totals of metric {self.name!r}")
        return np.asarray((high << _LOW_BITS) | low).astype(dtype)


Scores: TypeAlias = dict[str, Column | Total]  # by metric name; empty for a shard without samples


def merge(consecutive: Iterable[Scores]) -> Scores:
    """Combine the scores of consecutive runs of samples, in order. The first is modified in place."""
    merged: dict[str, Any] = {}
    for scores in consecutive:
        for name, score in scores.items():
            if merged.setdefault(name, score) is not score:
                merged[name].add(score)
    return merged
