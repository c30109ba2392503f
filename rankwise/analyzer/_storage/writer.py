"""Writing a `.bin`/`.idx` pair, a piece at a time."""

import os
from pathlib import Path

import numpy as np

from rankwise._errors import InputError
from rankwise.analyzer._model.arrays import Array, DType
from rankwise.analyzer._storage.format import HEADER_BYTES, MAX_ROW, POINTER, SIZE, Header

_ROWS_AT_ONCE = 1 << 16


class PairWriter:
    """Takes the elements, and where each row ends, as two streams in any interleaving.

    It holds no file open between calls, so one that is abandoned leaves nothing to close.
    """

    def __init__(self, prefix: Path, dtype: DType, rows: int, documents: int = 2) -> None:
        """The document index will be 0, and then `rows` until it has `documents` entries."""
        self._header = Header(dtype, rows, documents)
        self._data, self._index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        self._rows = self._indexed = self._stored = 0
        self._data.write_bytes(b"")
        self._index.write_bytes(self._header.pack())

    def add_elements(self, elements: Array) -> None:
        dtype = self._header.dtype
        _write(self._data, self._stored * dtype.itemsize, elements, dtype)
        self._stored += elements.size

    def add_ends(self, ends: Array) -> None:
        """Index more rows, each given by the number of elements in it and in all rows before it."""
        for first in range(0, len(ends), _ROWS_AT_ONCE):
            edges = np.concatenate([[self._indexed], ends[first : first + _ROWS_AT_ONCE].astype(np.int64)])
            sizes = np.diff(edges)
            if sizes.max() > MAX_ROW:
                raise InputError(
                    f"A row of {self._data.stem} would hold {sizes.max():,} elements, and the format allows "
                    f"{MAX_ROW:,}. Use a metric with more distinct values, or analyze the dataset in pieces."
                )
            pointers = edges[:-1] * self._header.dtype.itemsize
            _write(self._index, HEADER_BYTES + self._rows * SIZE.itemsize, sizes, SIZE)
            _write(self._index, self._header.pointers_at + self._rows * POINTER.itemsize, pointers, POINTER)
            self._rows += len(sizes)
            self._indexed = int(edges[-1])

    def add_rows(self, matrix: Array) -> None:
        """Add whole rows of one length: those of a matrix, or one for each element of a vector."""
        self.add_elements(matrix)
        for first in range(0, len(matrix), _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, len(matrix) - first)
            self.add_ends(self._indexed + np.arange(1, count + 1) * matrix[0].size)

    def finish(self) -> None:
        """Complete the index, and wait until both files are on the disk."""
        header = self._header
        assert (self._rows, self._indexed) == (header.rows, self._stored), "the two streams disagree"
        documents = np.array([0] + [header.rows] * (header.documents - 1))
        _write(self._index, header.documents_at, documents, POINTER)
        sync(self._data)
        sync(self._index)


def write_rows(prefix: Path, matrix: Array, dtype: DType) -> None:
    """Write a whole pair whose rows have one length."""
    writer = PairWriter(prefix, dtype, len(matrix))
    writer.add_rows(matrix)
    writer.finish()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write(path: Path, offset: int, array: Array, dtype: DType) -> None:
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(np.ascontiguousarray(array, dtype).data)
