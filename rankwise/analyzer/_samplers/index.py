"""A metric's samples in ascending order of value, read in place from the mapped files."""

import bisect
import os
import zlib

import numpy as np

from rankwise._common.errors import InputError
from rankwise.analyzer._indexed import IndexedDataset, metric_pair
from rankwise.analyzer._model.arrays import Array
from rankwise.analyzer._storage.names import SAMPLES, VALUES

Path = str | os.PathLike[str]


class _Joined(IndexedDataset):
    """A pair, with its rows also seen as one vector."""

    @property
    def elements(self) -> Array:
        return self._elements

    def start_of(self, row: int) -> int:
        if row == len(self):
            return len(self._elements)
        self._row(row)  # raises if the row's entry is damaged
        return int(self._pointers[row]) // self.dtype.itemsize


class SortedIndex:
    """A sample's *place* is its position in that order. Without `values_path`, only the order is known."""

    def __init__(self, samples_path: Path, values_path: Path | None = None) -> None:
        self._samples = _Joined(samples_path)
        self._values = None if values_path is None else _Joined(values_path)
        if self._samples.dtype.kind == "f" or not len(self):
            raise InputError(f"{samples_path} holds no sample ids. Give the path of a metric's {SAMPLES}.")
        if self._values is not None and not len(self._samples) == len(self._values) == len(self.values):
            raise InputError(
                f"{values_path} does not hold one value for each of the {len(self._samples):,} rows of "
                f"{samples_path}. Give the {SAMPLES} and the {VALUES} of one metric, not the merged file."
            )

    @classmethod
    def of(cls, save_path: Path, metric_name: str) -> "SortedIndex":
        return cls(*(metric_pair(save_path, metric_name, kind) for kind in (SAMPLES, VALUES)))

    def __len__(self) -> int:
        return len(self._samples.elements)

    @property
    def ids(self) -> Array:
        """The id at each place, as a view of the file."""
        return self._samples.elements

    @property
    def values(self) -> Array:
        """The distinct values in ascending order, as a view of the file."""
        assert self._values is not None
        return self._values.elements

    def rows_up_to(self, limit: float) -> int:
        """How many distinct values are at most `limit`."""
        # numpy's own search would first convert the whole file to the type of `limit`.
        return bisect.bisect_right(self.values, limit, key=np.generic.item)

    def count_up_to(self, limit: float) -> int:
        """How many samples have a value of at most `limit`."""
        return self._samples.start_of(self.rows_up_to(limit))

    def checksum(self) -> int:
        """Of a few ids from all over the index, to tell it from another."""
        return zlib.crc32(self.ids[:: max(1, len(self) // 64)].astype("<i8").tobytes())
