"""Sending an analysis to spawned processes, without making a copy of the dataset for each."""

import mmap
import pickle
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np

from rankwise._common.errors import InputError
from rankwise.analyzer._model.arrays import Array
from rankwise.analyzer._model.spec import AnalysisSpec

_LARGE_BYTES = 1 << 20


def pack(spec: AnalysisSpec, paths: Iterable[Path], method: str) -> None:
    """Pickle the spec once for each path, since a handle to a tensor's shared memory opens only once."""
    saved: dict[int, tuple[Array, Path]] = {}  # keeps each array alive, so that its id() is not reused

    class Pickler(ForkingPickler):
        def reducer_override(self, value: Any) -> Any:
            if type(value) is np.memmap and isinstance(value.base, mmap.mmap) and _on_disk(value):
                order = "C" if value.flags.c_contiguous else "F"
                return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
            is_array = type(value) in (np.ndarray, np.memmap)
            if is_array and value.nbytes >= _LARGE_BYTES and not value.dtype.hasobject:
                if id(value) not in saved:
                    saved[id(value)] = value, path.with_name(f"{len(saved)}.npy")
                    np.save(saved[id(value)][1], value)
                return _map_array, (saved[id(value)][1],)
            return NotImplemented

    for path in paths:
        with path.open("wb") as file:
            try:
                Pickler(file, pickle.HIGHEST_PROTOCOL).dump(spec)
            except OSError:
                raise
            except Exception as error:
                raise _pickling_error(method, error) from error


def unpack(path: Path, method: str) -> AnalysisSpec:
    try:
        with path.open("rb") as file:
            spec: AnalysisSpec = pickle.load(file)
    except Exception as error:
        raise _pickling_error(method, error) from error
    return spec


def _on_disk(array: "np.memmap[Any, Any]") -> bool:
    """A copy-on-write map may differ from its file, and a temporary one may have none."""
    return array.mode != "c" and array.filename is not None and Path(array.filename).is_file()


def _map_array(path: Path) -> Array:
    return np.asarray(np.load(path, mmap_mode="c"))


def _pickling_error(method: str, error: Exception) -> InputError:
    return InputError(
        f"Worker processes started by {method} get the dataset and the functions by pickle, which failed: "
        f"{error}. Define the functions at the top level of a module, or use num_threads=1."
    )
