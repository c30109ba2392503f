"""The layout of a `.bin`/`.idx` pair, and its writer. `IndexedDataset` is the reader."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rankwise._common.errors import InputError
from rankwise.analyzer._model.arrays import Array, DType

VERSION = 1
SIZE, POINTER = np.dtype("<i4"), np.dtype("<i8")
MAX_ROW = 2**31 - 1
_ROWS_AT_ONCE = 1 << 16

_HEADER = struct.Struct("<9sQBQQ")
HEADER_BYTES = _HEADER.size

# Floats have their own magic and dtype codes, so a reader that knows only integers refuses them.
_FORMS = {
    b"MMIDIDX\0\0": {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<u2", 7: "<u4", 8: "<u8"},
    b"RWFLOAT\0\0": {32: "<f4", 64: "<f8"},
}
_CODES = {np.dtype(name): (magic, code) for magic, form in _FORMS.items() for code, name in form.items()}


@dataclass(frozen=True)
class Header:
    """The header of an `.idx` file, and the offsets of the three arrays that follow it."""

    dtype: DType
    rows: int
    documents: int

    @property
    def pointers_at(self) -> int:
        return HEADER_BYTES + self.rows * SIZE.itemsize

    @property
    def documents_at(self) -> int:
        return self.pointers_at + self.rows * POINTER.itemsize

    @property
    def file_bytes(self) -> int:
        return self.documents_at + self.documents * POINTER.itemsize

    def pack(self) -> bytes:
        magic, code = _CODES[self.dtype]
        return _HEADER.pack(magic, VERSION, code, self.rows, self.documents)

    @classmethod
    def unpack(cls, head: bytes, path: str) -> "Header":
        if not any(magic.startswith(head[: len(magic)]) for magic in _FORMS):
            raise InputError(f"{path} is not the index of an indexed dataset: it begins with {head[:9]!r}.")
        if len(head) < HEADER_BYTES:
            raise InputError(
                f"{path} is truncated: it has {len(head)} bytes, and the header alone takes {HEADER_BYTES}. "
                "Copy it again, or run the analyzer again."
            )
        magic, version, code, rows, documents = _HEADER.unpack(head)
        if version != VERSION:
            raise InputError(f"{path} has format version {version}, and this release reads only {VERSION}.")
        if code not in _FORMS[magic]:
            raise InputError(f"{path} has the unknown dtype code {code}: another program wrote it.")
        return cls(np.dtype(_FORMS[magic][code]), rows, documents)


class PairWriter:
    """Writes a pair in chunks. The elements and the row ends are two streams, which may come in any order.

    It holds no file open between calls, so an abandoned writer needs no closing.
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
        """Add rows to the index. A row's end is the number of elements in it and in all rows before it."""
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
