"""Converting users' tensors, lists and numbers to numpy arrays without changing any value."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from rankwise._common.errors import InputError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]


def as_array(given: Any) -> Array:
    """An array on the host, copied only if necessary. The text of a TypeError describes what was given."""
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu().to_dense()
        given = (given.float() if given.is_floating_point() and given.itemsize < 4 else given).numpy()
    elif isinstance(given, list | tuple) and given and isinstance(given[0], torch.Tensor):
        given = [as_array(entry) for entry in given]
    try:
        array = np.asarray(given)
    except ValueError:
        raise TypeError("rows of unequal length") from None
    inferred = isinstance(given, int | list | tuple) and array.dtype.kind in "fO" and array.size
    return _keep_integers_exact(given, array) if inferred else array


def as_numbers(given: Any) -> Array:
    """Like `as_array`, but always a copy, in a dtype that the files support. It takes only real numbers."""
    array = as_array(given)
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind not in "biuf" or size > 8:
        raise TypeError(_describe(given, array))
    return array.astype("<u1" if kind == "b" else f"<{kind}{max(size, 4) if kind == 'f' else size}")


def _keep_integers_exact(given: Any, array: Array) -> Array:
    """numpy rounds a list to floats if only some of its integers are 2**63 or more, as 64-bit hashes are."""
    entries = np.array(given, object)
    if not all(isinstance(entry, int | np.integer) for entry in entries.flat):
        return array
    integers = [int(entry) for entry in entries.flat]
    try:
        dtype = np.uint64 if min(integers) >= 0 else np.int64
        return np.array(integers, dtype).reshape(array.shape)
    except OverflowError:
        raise TypeError("integers that no 64-bit type holds") from None


def _describe(given: Any, array: Array) -> str:
    if given is None:
        return "None"
    kind = "an array" if isinstance(given, np.ndarray) else f"a {type(given).__name__}"
    return kind if array.dtype.kind == "O" and not array.ndim else f"{kind} of dtype {array.dtype}"


def narrowest(least: int, most: int, what: str) -> DType:
    """The smallest integer dtype that holds both values, unsigned unless one is negative."""
    for size in (1, 2, 4, 8):
        dtype = np.dtype(f"<{'i' if least < 0 else 'u'}{size}")
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return dtype
    raise InputError(
        f"No 64-bit integer type holds {what}, from {least:,} to {most:,}. Scale them down, or use floats."
    )


def wide_dtype(stored: DType, pieces: Iterable[Array]) -> DType:
    """The dtype in which users get these numbers: int64 for all integers that it holds.

    Narrow and unsigned types wrap around in arithmetic, and torch takes an index of uint8 for a mask.
    The pieces are looked at only if they are uint64.
    """
    if stored.kind == "f" or (
        stored == np.uint64 and any(piece.max() >= np.uint64(2**63) for piece in pieces)
    ):
        return stored
    return np.dtype(np.int64)
