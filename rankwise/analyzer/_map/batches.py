"""Reads the batch that a DataLoader would give, as a single slice where the dataset supports that."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from rankwise.analyzer._map import collation
from rankwise.analyzer._map.hugging_face import Columns, Key, LazyBatch
from rankwise.analyzer._model.arrays import Array

Positions: TypeAlias = range | Array
Reader: TypeAlias = Callable[[Positions], Any]


def reader(dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, batch_size: int) -> Reader:
    if not collate_fn and (sliced := _slicer(dataset, batch_size)):
        return sliced
    collate = collate_fn or collation.collate
    read_many = getattr(dataset, "__getitems__", None)
    has_array_format = _has_array_format(dataset)

    def samples(positions: Positions) -> Any:
        try:
            if read_many:
                return read_many(list(positions))
        except AttributeError:  # Hugging Face cannot format several rows if the first has a null for a list
            if not has_array_format:
                raise
        return [dataset[at] for at in positions]

    return lambda positions: collate(samples(positions))


def _has_array_format(dataset: Any) -> bool:
    if isinstance(dataset, Subset):
        return _reads_like(dataset, Subset) and _has_array_format(dataset.dataset)
    return _is_hugging_face(dataset) and dataset.format["type"] in ("torch", "numpy")


def _is_hugging_face(dataset: Any) -> bool:
    """Such a dataset cannot exist before its package has been imported."""
    return _reads_like(dataset, getattr(sys.modules.get("datasets"), "Dataset", None))


def _slicer(dataset: Any, batch_size: int) -> Reader | None:
    if _reads_like(dataset, torch.Tensor):
        return lambda positions: _rows(dataset, positions)
    if _reads_like(dataset, np.ndarray) or _reads_like(dataset, np.memmap):
        return (lambda positions: _tensor(dataset[_key(positions)])) if dataset.dtype.kind in "biuf" else None
    if _reads_like(dataset, TensorDataset) and all(isinstance(t, torch.Tensor) for t in dataset.tensors):
        return lambda positions: [_rows(tensor, positions) for tensor in dataset.tensors]
    if _reads_like(dataset, Subset) and (whole := _slicer(dataset.dataset, batch_size)):
        return lambda positions: whole(_pick(dataset.indices, positions))
    if _is_hugging_face(dataset) and dataset.format["type"] in (None, "torch", "numpy"):
        columns = Columns(dataset, batch_size)
        return lambda positions: LazyBatch(columns.names, partial(_field, columns, _key(positions)))
    if _is_hugging_face(dataset):
        return lambda positions: _columns(dataset[_key(positions)])
    return None


def _reads_like(dataset: Any, base: Any) -> bool:
    """False for a subclass that overrides how samples are read, since it may not accept a slice."""
    return (
        isinstance(base, type)
        and isinstance(dataset, base)
        and all(
            getattr(type(dataset), method, None) is getattr(base, method, None)
            for method in ("__getitem__", "__getitems__")
        )
    )


def _key(positions: Positions) -> Key:
    return slice(positions.start, positions.stop) if isinstance(positions, range) else positions


def _pick(indices: Any, positions: Positions) -> Array:
    if isinstance(positions, range) or isinstance(indices, np.ndarray | torch.Tensor):
        return np.array(np.asarray(indices[_key(positions)]), np.int64)
    return np.array([indices[at] for at in positions], np.int64)


def _rows(tensor: torch.Tensor, positions: Positions) -> torch.Tensor:
    """Copy the rows, as collation does, since a metric may modify its batch."""
    if isinstance(positions, range):
        return tensor[positions.start : positions.stop].clone(memory_format=torch.contiguous_format)
    return tensor[torch.from_numpy(positions)]


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _field(columns: Columns, key: Key, name: str) -> Any:
    if (converted := columns.convert(name, key)) is not None:
        return converted
    entries = columns.format(name, key)
    return entries if columns.is_ragged(name) else _column(entries)


def _columns(batch: Any) -> Any:
    if not isinstance(batch, Mapping):  # the pandas, polars and arrow formats
        return batch
    return {name: _column(column) for name, column in batch.items()}


def _column(column: Any) -> Any:
    if _is_numeric(column):
        return _tensor(column) if isinstance(column, np.ndarray) else column
    entries = list(column)
    rows = all(entry is None or _is_numeric(entry) for entry in entries)
    if rows and len({getattr(entry, "shape", None) for entry in entries}) > 1:
        return [_tensor(entry) if isinstance(entry, np.ndarray) else entry for entry in entries]
    return collation.collate_field(entries)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
