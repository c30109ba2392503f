"""Reading a `.bin`/`.idx` pair. Stored pickles of an `IndexedDataset` name this module, so it must stay."""

import errno
import mmap
import operator
import os
import stat
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, overload

import numpy as np

from rankwise._common.errors import InputError
from rankwise.analyzer._model.arrays import Array, DType
from rankwise.analyzer._storage.format import HEADER_BYTES, POINTER, SIZE, Header

_REMEDY = "Copy both files again, or run the analyzer again."
_CHECKED_AT_ONCE = 1 << 18


class IndexedDataset(Sequence[Array]):
    """The rows of `path_prefix.bin`, found through `path_prefix.idx`, as read-only numpy arrays.

    Both files are mapped, so opening takes the same time and memory whatever their size.
    `numpy.asarray(dataset)` gives rows of one length as a matrix, without a copy.
    """

    dtype: DType
    """The type of the elements."""

    sizes: Array
    """The number of elements in each row."""

    def __init__(self, path_prefix: str | os.PathLike[str]) -> None:
        prefix = os.fspath(path_prefix)
        if prefix.endswith((".bin", ".idx")) and not os.path.exists(f"{prefix}.idx"):
            prefix = prefix[:-4]
        self._prefix, self._absolute = prefix, os.path.abspath(prefix)

        index = _map(f"{prefix}.idx")
        header = Header.unpack(index[:HEADER_BYTES], f"{prefix}.idx")
        _check_length(f"{prefix}.idx", len(index), header.file_bytes, "its header")
        self.dtype = header.dtype
        self.sizes = np.frombuffer(index, SIZE, header.rows, HEADER_BYTES)
        self._pointers = np.frombuffer(index, POINTER, header.rows, header.pointers_at)
        self._documents = np.frombuffer(index, POINTER, header.documents, header.documents_at)

        data = _map(f"{prefix}.bin")
        end = int(self._pointers[-1]) + int(self.sizes[-1]) * self.dtype.itemsize if header.rows else 0
        if end < 0 or end % self.dtype.itemsize:
            raise self._damaged(header.rows - 1)
        if header.rows and self._pointers[0] != 0:
            raise self._damaged(0)
        _check_length(f"{prefix}.bin", len(data), end, f"{prefix}.idx")
        self._elements = np.frombuffer(data, self.dtype)
        self._maps = index, data

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> list[Array]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Array | list[Array]:
        if isinstance(index, slice):
            return [self._row(row) for row in range(len(self))[index]]
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"{self._prefix} has {len(self)} rows, so there is no row {row}.")
        return self._row(row % len(self))

    def __iter__(self) -> Iterator[Array]:
        return map(self._row, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        width = int(self.sizes[0]) if len(self) else 0
        for first in range(0, len(self), _CHECKED_AT_ONCE):
            rows = np.arange(first, min(first + _CHECKED_AT_ONCE, len(self)))
            odd = (self.sizes[rows] != width) | (self._pointers[rows] != rows * (width * self.dtype.itemsize))
            if odd.any():
                row = int(rows[odd.argmax()])
                raise InputError(
                    f"{self._prefix} is not a matrix: row 0 has {len(self._row(0))} elements, "
                    f"and row {row} has {len(self._row(row))}. Read it row by row."
                )
        matrix = self._elements.reshape(len(self), len(self._row(0)) if len(self) else 0)
        return matrix.astype(self.dtype if dtype is None else dtype, copy=bool(copy))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._absolute,)  # a worker process maps the files itself

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._prefix!r}: {len(self)} rows of {self.dtype}>"

    def _row(self, row: int) -> Array:
        # Checked here and not on opening, which would have to read the whole index.
        width, limit = self.dtype.itemsize, self._elements.nbytes
        start = int(self._pointers[row])
        end = int(self._pointers[row + 1]) if row + 1 < len(self) else limit
        if not 0 <= start <= end <= limit or start % width or end - start != int(self.sizes[row]) * width:
            raise self._damaged(row)
        return self._elements[start // width : end // width]

    def _damaged(self, row: int) -> InputError:
        return InputError(
            f"{self._prefix}.idx is damaged: row {row}, of {self.sizes[row]} elements from byte "
            f"{self._pointers[row]}, does not fit the rows around it. {_REMEDY}"
        )


class MMapIndexedDataset(IndexedDataset):
    """`IndexedDataset` with the name, arguments and methods of DeepSpeed's reader.

    Unless `skip_warmup`, the kernel is asked to read the files ahead. Opening does not wait for that.
    """

    supports_prefetch = False

    doc_idx: Array
    """The row at which each document starts, then the number of rows."""

    def __init__(self, path: str | os.PathLike[str], skip_warmup: bool = False) -> None:
        super().__init__(path)
        self.doc_idx = self._documents
        for mapped in () if skip_warmup else self._maps:
            if isinstance(mapped, mmap.mmap) and hasattr(mmap, "MADV_WILLNEED"):
                mapped.madvise(mmap.MADV_WILLNEED)

    def get(self, idx: SupportsIndex, offset: int = 0, length: int | None = None) -> Array:
        """`length` elements of a row from `offset`, or by default all the rest."""
        row = self[idx]
        end = len(row) if length is None else offset + length
        if not 0 <= offset <= end <= len(row):
            raise IndexError(f"Row {idx} has {len(row)} elements, so it has none from {offset} to {end}.")
        return row[offset:end]

    def size(self, index: SupportsIndex) -> int:
        """The number of elements in a row."""
        return len(self[index])

    def get_doc_idx(self) -> Array:
        """`doc_idx`."""
        return self.doc_idx

    def set_doc_idx(self, doc_idx_: Array) -> None:
        """Replace `doc_idx` in this object. The file is not changed."""
        self.doc_idx = doc_idx_

    @staticmethod
    def exists(path: str | os.PathLike[str]) -> bool:
        """Whether both `path.bin` and `path.idx` exist."""
        return all(os.path.exists(f"{os.fspath(path)}.{suffix}") for suffix in ("bin", "idx"))

    def __reduce__(self) -> tuple[Any, ...]:
        replaced = {} if self.doc_idx is self._documents else {"doc_idx": self.doc_idx}
        return type(self), (self._absolute, True), replaced


def _map(path: str) -> mmap.mmap | bytes:
    try:
        regular = stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        hint = "An indexed dataset is a .bin and an .idx file of one name, and this one is missing"
        raise FileNotFoundError(errno.ENOENT, hint, path) from None
    if not regular:  # opening a pipe would block
        raise InputError(f"{path} is not a regular file, so it cannot be part of an indexed dataset.")
    with open(path, "rb") as file:
        empty = os.fstat(file.fileno()).st_size == 0
        return b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _check_length(path: str, found: int, expected: int, described_by: str) -> None:
    if found != expected:
        fault = "is truncated" if found < expected else "is too long"
        raise InputError(
            f"{path} {fault}: it has {found:,} bytes, and {described_by} describes {expected:,}. {_REMEDY}"
        )
