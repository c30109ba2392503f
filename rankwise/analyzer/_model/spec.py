"""An analysis as plain data: what to score, and how the samples are divided."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.analyzer._model.arrays import Array, DType

PER_SAMPLE, TOTAL = "single_value_per_sample", "accumulate_value_over_samples"


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[[Any], Any]
    type: str
    declared: Any = None  # the entry of `metric_dtypes`, as the user gave it
    dtype: DType | None = None  # the same as a numpy dtype

    @property
    def per_sample(self) -> bool:
        return self.type == PER_SAMPLE


@dataclass(frozen=True)
class Hooks:
    """The user's replacements for the three stages of the map."""

    init: Callable[..., Any] | None = None
    update: Callable[..., Any] | None = None
    finalize: Callable[..., Any] | None = None

    def __bool__(self) -> bool:
        return any(hook is not None for hook in (self.init, self.update, self.finalize))


@dataclass(frozen=True)
class AnalysisSpec:
    """The checked arguments. As in DeepSpeed, a worker is a rank, and a thread is one of its processes."""

    dataset: Any
    size: int
    metrics: tuple[Metric, ...]
    batch_size: int
    collate_fn: Callable[[list[Any]], Any] | None
    sample_ids: Array | None
    save_path: str | os.PathLike[str]
    worker: int
    workers: int
    threads: int
    hooks: Hooks

    @property
    def ids_are_given(self) -> bool:
        """Whether the ids are those of `sample_indices`, which only a hook may replace."""
        return self.sample_ids is not None and not self.hooks

    def folder(self, metric: Metric) -> Path:
        return Path(self.save_path, metric.name)

    def shards(self, worker: int) -> list[range]:
        """The positions of the samples that each of a worker's threads maps."""
        return _split(_split(range(self.size), self.workers)[worker], self.threads)

    def ids(self, span: range) -> Array | None:
        return None if self.sample_ids is None else self.sample_ids[span.start : span.stop]


def _split(span: range, count: int) -> list[range]:
    # The edges are computed in floats, as DeepSpeed does, because hooks and part files depend on them.
    edges = np.linspace(span.start, span.stop, count + 1, dtype=np.int64).tolist()
    return list(map(range, edges, edges[1:]))
