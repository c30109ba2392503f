"""Batches of a Hugging Face dataset, made from its Arrow columns.

`datasets` converts every column of a batch, row by row. Here a column is converted only when a metric reads
it, and a column of numbers in one piece.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from rankwise.analyzer._model.arrays import Array

Key = slice | Array

_UNREAD = object()
_dict: Any = dict  # mypy cannot follow a class that is both a MutableMapping and a dict
_SCANNED_AT_ONCE = 1 << 12


class LazyBatch(MutableMapping[str, Any], dict[str, Any]):  # type: ignore[misc, metaclass]
    """A dict that reads each field on first use. `MutableMapping` comes first, so that its methods do too."""

    def __init__(self, names: list[str], read: Callable[[str], Any]) -> None:
        _dict.__init__(self, dict.fromkeys(names, _UNREAD))
        self._read = read

    def __getitem__(self, name: str) -> Any:
        if (value := _dict.__getitem__(self, name)) is _UNREAD:
            value = self[name] = self._read(name)
        return value

    def __iter__(self) -> Iterator[str]:
        """Overriding this makes `dict(batch)` and `**batch` go through `__getitem__`."""
        yield from _dict.__iter__(self)

    def __repr__(self) -> str:
        return repr(_dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (_dict(self),)

    __setitem__, __delitem__ = _dict.__setitem__, _dict.__delitem__
    __len__, __contains__, __reversed__ = _dict.__len__, _dict.__contains__, _dict.__reversed__

    def fields_read(self) -> dict[str, Any]:
        return {name: value for name, value in _dict.items(self) if value is not _UNREAD}


class Columns:
    """Reads single columns of a dataset that has no format, or the torch or numpy format."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self._dataset, self._batch_size, self._format = dataset, batch_size, dataset.format
        self._types = sys.modules["pyarrow"].types
        chosen = [name for name in dataset.column_names if name in self._format["columns"]]
        rest = [name for name in dataset.column_names if name not in chosen]
        self.names: list[str] = chosen + (rest if self._format["output_all_columns"] else [])
        self._formatted = set(chosen if self._format["type"] else ())
        self._view = functools.cache(self._view_of)
        self.is_ragged = functools.cache(self._is_ragged)

    def convert(self, name: str, key: Key) -> Any:
        """The field of a batch, as `datasets` and torch's collation would give it.

        None unless the column holds text, numbers or lists of numbers, and has no null in these rows.
        """
        types, kind = self._types, self._dataset.data.schema.field(name).type
        is_list, is_text = self._is_list(kind), types.is_string(kind) or types.is_large_string(kind)
        element = kind.value_type if is_list else kind
        tests = types.is_integer, types.is_boolean, types.is_float32, types.is_float64
        is_numeric = any(test(element) for test in tests) and not types.is_uint64(element)
        is_formatted = name in self._formatted
        if self._format["format_kwargs"] or not (is_numeric or is_text):
            return None
        column = self._arrow(name, key)
        if is_text:
            return column.to_pylist()
        column = column.combine_chunks()
        elements = column.flatten() if is_list else column
        if column.null_count or elements.null_count:
            return None
        numbers = elements.to_numpy(zero_copy_only=False)
        floats = np.float32 if is_formatted else np.float64
        numbers = numbers.astype({"b": np.bool_, "f": floats}.get(numbers.dtype.kind, np.int64))  # a copy
        if not is_list:
            return torch.from_numpy(numbers)
        lengths = _lengths(column).tolist()
        if self.is_ragged(name):
            edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
            return [numbers[start:stop] for start, stop in edges]
        if min(lengths) == max(lengths):
            matrix = torch.from_numpy(numbers).reshape(len(lengths), lengths[0])
            return matrix if is_formatted else list(matrix.T.contiguous())  # torch transposes lists
        return list(torch.from_numpy(numbers).unsafe_split_with_sizes(lengths))

    def format(self, name: str, key: Key) -> Any:
        """The column as `datasets` formats it."""
        view = self._view(name, self._format["type"] if name in self._formatted else None)
        try:
            return view[key][name]
        except AttributeError:  # it cannot format several rows if the first has a null for a list
            return [view[int(at)][name] for at in (range(len(view))[key] if isinstance(key, slice) else key)]

    def _view_of(self, name: str, form: str | None) -> Any:
        options = self._format["format_kwargs"] if form == self._format["type"] else {}
        return self._dataset.with_format(None).select_columns([name]).with_format(form, **options)

    def _arrow(self, name: str, key: Key) -> Any:
        return self._view(name, "arrow")[key].column(0)

    def _is_list(self, kind: Any) -> bool:
        types = self._types
        return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))

    def _is_ragged(self, name: str) -> bool:
        """Whether this is an unformatted column of lists that torch's collation would refuse.

        The whole column decides. Otherwise a batch whose lists happened to be of one length would come
        transposed. Batches of one sample can always be collated.
        """
        stored = self._dataset.data.column(name)
        if name in self._formatted or self._batch_size == 1 or not self._is_list(stored.type):
            return False
        starts = range(0, len(self._dataset), _SCANNED_AT_ONCE)
        pieces = (self._arrow(name, slice(at, at + _SCANNED_AT_ONCE)).combine_chunks() for at in starts)
        # The stored rows are quicker to scan, but the dataset may be a selection of them.
        return _lengths_differ(iter(stored.chunks)) and _lengths_differ(pieces)


def _lengths(lists: Any) -> Array:
    lengths: Array = lists.value_lengths().drop_null().to_numpy()
    return lengths


def _lengths_differ(pieces: Iterator[Any]) -> bool:
    seen: set[int] = set()
    for lengths in filter(len, map(_lengths, pieces)):
        seen |= {lengths.min(), lengths.max()}
        if len(seen) > 1:
            return True
    return False
