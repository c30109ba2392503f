"""The map of one shard, in which `DataAnalyzer`'s custom hooks may replace some stages."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rankwise._common.errors import InputError
from rankwise.analyzer._distributed.progress import Report
from rankwise.analyzer._map.mapper import Mapper, column, naming_odd_fields, numbers
from rankwise.analyzer._model.arrays import Array, as_numbers, wide_dtype
from rankwise.analyzer._model.errors import samples, user_code_error
from rankwise.analyzer._model.scores import Column, Scores, Total
from rankwise.analyzer._model.spec import AnalysisSpec, Metric


class Builder:
    """Where a hook puts the values of a per-sample metric."""

    def __init__(self) -> None:
        self.pieces: list[Array] = []

    def add_item(self, values: Any) -> None:
        """Record the next sample's value, or those of several samples."""
        self.pieces.append(as_numbers(values).reshape(-1))


def map_thread(spec: AnalysisSpec, thread: int, report: Report) -> Scores:
    """The scores of a thread's shard. A metric whose state the hooks keep for themselves is left out."""
    shard, mapper, hooks = spec.shards(spec.worker)[thread], Mapper(spec), spec.hooks
    if not hooks:
        return mapper.run(shard, report)

    names, types = [metric.name for metric in spec.metrics], [metric.type for metric in spec.metrics]
    dtypes, functions = [m.declared for m in spec.metrics], [m.function for m in spec.metrics]
    if hooks.init:
        arguments = thread, names, types, dtypes, spec.save_path, spec.worker
        state = _call("custom_map_init", shard, hooks.init, *arguments)
    else:
        scores = {} if hooks.update else mapper.run(shard, report)
        state = [_initial_state(metric, shard, scores.get(metric.name)) for metric in spec.metrics]
    if hooks.update:
        for span, batch in mapper.batches(shard, report):
            given = batch, types, dtypes, functions, state, span.start
            with naming_odd_fields(span, batch):
                _call("custom_map_update", span, hooks.update, *given)
    if hooks.finalize:
        _call("custom_map_finalize", shard, hooks.finalize, types, dtypes, state)
    if hooks.init:
        return {}
    found = {m.name: _score(spec, m, shard, entry) for m, entry in zip(spec.metrics, state, strict=True)}
    return {name: score for name, score in found.items() if score is not None}


def ids_by_position(values: Array, ids_by_value: Mapping[Any, Sequence[int]], source: str) -> Array:
    """Each sample's id, from lists that give the ids of each value in the order of the dataset."""
    distinct, counts = np.unique(values, return_counts=True)
    lists = [ids_by_value.get(value, ()) for value in distinct.tolist()]
    if [len(ids) for ids in lists] != counts.tolist():
        raise InputError(f"{source} must list each sample's id once, under that sample's value.")
    ordered = as_numbers([sample for ids in lists for sample in ids])
    ids = np.empty_like(ordered)
    ids[np.argsort(values, kind="stable")] = ordered
    return ids


def _call(name: str, span: range, hook: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return hook(*arguments)
    except (Exception, SystemExit) as error:
        raise user_code_error(name, span, error) from error


def _initial_state(metric: Metric, shard: range, score: Column | Total | None) -> dict[str, Any]:
    """A metric's part of the state that hooks get when there is no `custom_map_init`."""
    if isinstance(score, Total):
        total = score.array().reshape(score.shape)
        return {"metric_value": torch.from_numpy(total.astype(wide_dtype(total.dtype, [total])))}
    if not metric.per_sample:
        return {"metric_value": None}
    builder, ids_by_value = Builder(), defaultdict(list)
    if score is not None:
        values = score.values.array()
        builder.add_item(values)
        ids = shard if score.ids is None else score.ids.array().tolist()
        for value, sample in zip(values.tolist(), ids, strict=True):
            ids_by_value[value].append(sample)
    return {"sample_to_metric_builder": builder, "metric_to_sample_dict": ids_by_value}


def _score(spec: AnalysisSpec, metric: Metric, shard: range, entry: dict[str, Any]) -> Column | Total | None:
    if not metric.per_sample:
        total = entry["metric_value"]
        return None if total is None else Total.of(metric.name, numbers(metric, shard, total))
    if not (pieces := entry["sample_to_metric_builder"].pieces):
        return None
    whole = np.concatenate(pieces)
    # Concatenating int64 and uint64 gives floats, so such pieces go through Python integers instead.
    rounded = whole.dtype.kind == "f" and all(piece.dtype.kind != "f" for piece in pieces)
    given = np.concatenate(pieces, dtype=object).tolist() if rounded else whole
    values = column(metric, shard, numbers(metric, shard, given), None).values.array()
    ids = spec.ids(shard)
    if ids_by_value := entry["metric_to_sample_dict"]:
        source = f"The metric_to_sample_dict of metric {metric.name!r} for {samples(shard)}"
        ids = ids_by_position(values, ids_by_value, source)
    return Column(metric.name, values, ids)
