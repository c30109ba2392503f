"""Checking the analyzers' arguments, and converting each to the form that `AnalysisSpec` holds."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rankwise._common.errors import InputError
from rankwise._common.words import suggest
from rankwise.analyzer._model.arrays import Array, DType, as_array, as_numbers
from rankwise.analyzer._model.spec import PER_SAMPLE, TOTAL, Metric

_MAX_NAME_BYTES = 200  # a file name has 255, and the longest suffix takes 38


def whole_number(name: str, value: Any, least: int = 1, below: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (below is not None and number >= below):
        bounds = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")
    return number


def check_callable(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise InputError(f"{name} must be a function, not {value!r}.")


def as_list(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"{name} must be a list, not {value!r}. Put a single entry in brackets.")
    return list(value)


def dataset_size(dataset: Any) -> int:
    kind = type(dataset).__name__
    if isinstance(dataset, str | bytes | os.PathLike):
        raise InputError(f"The dataset is a {kind}. Load the samples, and pass those.")
    if (
        isinstance(dataset, torch.utils.data.IterableDataset)
        or (isinstance(dataset, torch.Tensor | np.ndarray) and not dataset.ndim)
        or not all(hasattr(dataset, method) for method in ("__len__", "__getitem__"))
    ):
        raise InputError(
            f"The dataset ({kind}) must have a length and integer indexing. It cannot be a stream."
        )
    if len(dataset) == 0:
        raise InputError("The dataset is empty, so there is nothing to analyze.")
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise InputError(
            f"The dataset is a {kind} with keys such as {next(iter(dataset))!r}, not a sequence of samples. "
            "Pass one of its values."
        )
    return len(dataset)


def sample_ids(sample_indices: Any, size: int) -> Array | None:
    if sample_indices is None:
        return None
    if isinstance(sample_indices, range) and max(abs(sample_indices.start), abs(sample_indices.stop)) < 2**53:
        sample_indices = np.arange(
            sample_indices.start, sample_indices.stop, sample_indices.step
        )  # far faster
    if isinstance(sample_indices, Mapping):
        sample_indices = [sample_indices.get(position) for position in range(size)]
    try:
        ids = as_array(sample_indices)
    except TypeError as error:
        raise InputError(f"sample_indices must hold an integer for each sample, not {error}.") from None
    if ids.shape != (size,):
        raise InputError(
            f"sample_indices has shape {ids.shape}, and the dataset has {size} samples. It gives each sample "
            "an id. To analyze only some samples, pass a torch.utils.data.Subset as the dataset."
        )
    if ids.dtype.kind not in "iu":
        raise InputError(f"sample_indices must hold an integer for each sample, not {ids.dtype} values.")
    ordered = np.sort(ids)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        first, second = np.flatnonzero(ids == repeated[0])[:2]
        raise InputError(
            f"sample_indices has {size - len(repeated):,} distinct ids for {size:,} samples: samples {first} "
            f"and {second} both have {repeated[0]}. Give each sample an id of its own, or leave it out."
        )
    return ids


def metrics(names: Any, functions: Any, types: Any, dtypes: Any = ()) -> tuple[Metric, ...]:
    given = {"metric_names": names, "metric_functions": functions, "metric_types": types}
    lists = {name: as_list(name, value) for name, value in given.items()}
    if declared := as_list("metric_dtypes", dtypes):
        lists["metric_dtypes"] = declared
    if len({len(entries) for entries in lists.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(entries)}" for name, entries in lists.items())
        raise InputError(f"The lists must have the same length, one entry for each metric, but {lengths}.")
    _check_names(lists["metric_names"])
    return tuple(_metric(*entries) for entries in zip(*lists.values(), strict=True))


def _check_names(names: Sequence[Any]) -> None:
    seen = set()
    for name in names:
        if (
            not isinstance(name, str)
            or not name.isprintable()
            or not 0 < len(name.encode()) <= _MAX_NAME_BYTES
            or name.startswith(".")
            or {"/", "\\"} & set(name)
        ):
            raise InputError(
                f"The metric name {name!r} cannot name a folder in save_path. Use printable text of 1 to "
                f"{_MAX_NAME_BYTES} bytes, without a slash or a leading dot."
            )
        if name.casefold() in seen:  # some file systems ignore case
            raise InputError(
                f"The metric name {name!r} is used twice. Each metric needs a folder of its own."
            )
        seen.add(name.casefold())


def _metric(name: str, function: Any, kind: Any, declared: Any = None) -> Metric:
    if not callable(function):
        raise InputError(f"The function of metric {name!r} is {function!r}, which cannot be called.")
    if kind not in (PER_SAMPLE, TOTAL):
        raise InputError(
            f"Metric {name!r} has the unknown type {kind!r}. {suggest(str(kind), (PER_SAMPLE, TOTAL))}"
        )
    return Metric(name, function, kind, declared, None if declared is None else _dtype(name, declared))


def _dtype(name: str, declared: Any) -> DType:
    try:
        if isinstance(declared, torch.dtype):
            return as_numbers(torch.empty(0, dtype=declared)).dtype
        return as_numbers(np.empty(0, declared)).dtype
    except TypeError:
        raise InputError(
            f"The dtype of metric {name!r} is {declared!r}. Use an integer or float dtype of torch or numpy."
        ) from None
