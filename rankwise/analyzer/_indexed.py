"""Reading a `.bin`/`.idx` pair. Stored pickles of an `IndexedDataset` name this module, so it must stay."""

import errno
import mmap
import operator
import os
import stat
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np

from rankwise._common.errors import InputError
from rankwise._common.words import suggest
from rankwise.analyzer._model.arrays import Array, DType, wide_dtype
from rankwise.analyzer._storage.format import HEADER_BYTES, POINTER, SIZE, Header
from rankwise.analyzer._storage.names import BY_SAMPLE, SUM, index_file, prefix

_REMEDY = "Copy both files again, or run the analyzer again."
_CHECKED_AT_ONCE = 1 << 18


class IndexedDataset(Sequence[Array]):
    """The rows of `path_prefix.bin`, found through `path_prefix.idx`, as numpy arrays.

    Integers come as int64, however narrow their type in the file, so they are safe to index and compute with.
    Both files are mapped, and only what is read is copied. `numpy.asarray(dataset)` gives rows of one length
    as a matrix.
    """

    dtype: DType
    """The type in which the file stores the elements."""

    def __init__(self, path_prefix: str | os.PathLike[str]) -> None:
        stem = os.fspath(path_prefix)
        if stem.endswith((".bin", ".idx")) and not os.path.exists(f"{stem}.idx"):
            stem = stem[:-4]
        self._prefix, self._absolute = stem, os.path.abspath(stem)

        index = _map(f"{stem}.idx")
        header = Header.unpack(index[:HEADER_BYTES], f"{stem}.idx")
        _check_length(f"{stem}.idx", len(index), header.file_bytes, "its header")
        self.dtype = header.dtype
        self._sizes = np.frombuffer(index, SIZE, header.rows, HEADER_BYTES)
        self._pointers = np.frombuffer(index, POINTER, header.rows, header.pointers_at)
        self._documents = np.frombuffer(index, POINTER, header.documents, header.documents_at)

        data = _map(f"{stem}.bin")
        end = int(self._pointers[-1]) + int(self._sizes[-1]) * self.dtype.itemsize if header.rows else 0
        if end < 0 or end % self.dtype.itemsize:
            raise self._damaged(header.rows - 1)
        if header.rows and self._pointers[0] != 0:
            raise self._damaged(0)
        _check_length(f"{stem}.bin", len(data), end, f"{stem}.idx")
        self._elements = np.frombuffer(data, self.dtype)
        self._maps = index, data

    @cached_property
    def sizes(self) -> Array:
        """The number of elements in each row, as int64."""
        return self._sizes.astype(np.int64)

    def __len__(self) -> int:
        return len(self._sizes)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> list[Array]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Array | list[Array]:
        if isinstance(index, slice):
            return [self.get(row) for row in range(len(self))[index]]
        return self.get(index)

    def __iter__(self) -> Iterator[Array]:
        return map(self.get, range(len(self)))

    def get(self, idx: SupportsIndex, offset: int = 0, length: int | None = None) -> Array:
        """`length` elements of a row from `offset`, or by default all the rest. No others are read."""
        row = self._row(idx)
        end = len(row) if length is None else offset + length
        if not 0 <= offset <= end <= len(row):
            raise IndexError(f"Row {idx} has {len(row)} elements, so it has none from {offset} to {end}.")
        return row[offset:end].astype(self._wide)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        width = int(self._sizes[0]) if len(self) else 0
        for first in range(0, len(self), _CHECKED_AT_ONCE):
            rows = np.arange(first, min(first + _CHECKED_AT_ONCE, len(self)))
            odd = (self._sizes[rows] != width) | (
                self._pointers[rows] != rows * (width * self.dtype.itemsize)
            )
            if odd.any():
                row = int(rows[odd.argmax()])
                raise InputError(
                    f"{self._prefix} is not a matrix: row 0 has {len(self._row(0))} elements, "
                    f"and row {row} has {len(self._row(row))}. Read it row by row."
                )
        matrix = self._elements.reshape(len(self), len(self._row(0)) if len(self) else 0)
        return matrix.astype(self._wide if dtype is None else dtype, copy=bool(copy))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._absolute,)  # a worker process maps the files itself

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._prefix!r}: {len(self)} rows of {self.dtype}>"

    @cached_property
    def _wide(self) -> DType:
        """One dtype for the whole file, since numpy rounds a mix of int64 and uint64 rows to floats."""
        return wide_dtype(self.dtype, self._pieces())

    def _pieces(self) -> Iterator[Array]:
        for first in range(0, len(self._elements), _CHECKED_AT_ONCE):
            yield self._elements[first : first + _CHECKED_AT_ONCE]
            _advise(self._maps[1], "MADV_DONTNEED")  # so that the file is never resident as a whole

    def _row(self, index: SupportsIndex) -> Array:
        """A view of the file."""
        row, rows = operator.index(index), len(self._sizes)
        if not -rows <= row < rows:
            raise IndexError(f"{self._prefix} has {rows} rows, so there is no row {row}.")
        row %= rows
        # Checked here and not on opening, which would have to read the whole index.
        width, limit = self.dtype.itemsize, self._elements.nbytes
        start = int(self._pointers[row])
        end = int(self._pointers[row + 1]) if row + 1 < rows else limit
        if not 0 <= start <= end <= limit or start % width or end - start != int(self._sizes[row]) * width:
            raise self._damaged(row)
        return self._elements[start // width : end // width]

    def _damaged(self, row: int) -> InputError:
        return InputError(
            f"{self._prefix}.idx is damaged: row {row}, of {self._sizes[row]} elements from byte "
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
            _advise(mapped, "MADV_WILLNEED")

    def size(self, index: SupportsIndex) -> int:
        """The number of elements in a row."""
        return len(self._row(index))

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


def load_metric(save_path: str | os.PathLike[str], metric_name: str) -> Array:
    """Each sample's value, in the order of the dataset, as a flat int64 array.

    A metric of floats gives float64, and one with values of 2**63 or more, such as hashes, uint64.
    """
    rows = IndexedDataset(metric_pair(save_path, metric_name, BY_SAMPLE))
    values = np.array(rows, np.float64 if rows.dtype.kind == "f" else None)
    if values.shape != (len(rows), 1):
        raise InputError(f"{rows!r} has shape {values.shape}, not one value for each sample. {_REMEDY}")
    return values.reshape(-1)


def metric_pair(save_path: str | os.PathLike[str], metric_name: str, kind: str) -> Path:
    """The path of one of a per-sample metric's pairs. If the metric has no output, the error says why."""
    folder = Path(save_path, metric_name)
    if not _has_values(folder) and not index_file(folder, metric_name, kind).exists():
        raise _no_values(Path(save_path), metric_name)
    return prefix(folder, metric_name, kind)


def _has_values(folder: Path) -> bool:
    return index_file(folder, folder.name, BY_SAMPLE).exists()


def _no_values(save_path: Path, name: str) -> Exception:
    folder = save_path / name
    if index_file(folder, name, SUM).exists():
        return InputError(
            f"Metric {name!r} is a total, and has no value for each sample. "
            f"Read it with IndexedDataset({str(prefix(folder, name, SUM))!r})[0]."
        )
    remedy = "Give the analyzer's save_path, on the host of its first rank."
    if any(folder.glob("worker*_thread*")):
        remedy = "It has only part files: call run_reduce()."
    elif names := [path.name for path in save_path.glob("*") if _has_values(path)]:
        remedy = suggest(name, names)
    return FileNotFoundError(f"{save_path.absolute()} has no output for a metric {name!r}. {remedy}")


def _advise(mapped: mmap.mmap | bytes, advice: str) -> None:
    if isinstance(mapped, mmap.mmap) and hasattr(mmap, advice):
        mapped.madvise(getattr(mmap, advice))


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
