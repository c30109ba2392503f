"""The map of one thread, with `DataAnalyzer`'s custom hooks in the place of some of its stages."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rankwise._errors import InputError
from rankwise.analyzer._distributed.progress import Report
from rankwise.analyzer._map.mapper import Mapper, column, numbers
from rankwise.analyzer._model.arrays import Array, as_numbers
from rankwise.analyzer._model.errors import blame, samples
from rankwise.analyzer._model.scores import Column, Scores, Total
from rankwise.analyzer._model.spec import Job, Metric


class Builder:
    """Where a hook puts the values of a per-sample metric."""

    def __init__(self) -> None:
        self.pieces: list[Array] = []

    def add_item(self, values: Any) -> None:
        """Record the next sample's value, or those of several samples."""
        self.pieces.append(as_numbers(values).reshape(-1))


def map_thread(job: Job, thread: int, report: Report) -> Scores:
    """The scores of a thread's share, or as many of them as its hooks leave to the analyzer."""
    share, mapper, hooks = job.shares(job.worker)[thread], Mapper(job), job.hooks
    if not hooks:
        return mapper.run(share, report)

    names, types = [metric.name for metric in job.metrics], [metric.type for metric in job.metrics]
    dtypes, functions = [m.declared for m in job.metrics], [m.function for m in job.metrics]
    if hooks.init:
        state = _call(
            "custom_map_init", share, hooks.init, thread, names, types, dtypes, job.save_path, job.worker
        )
    else:
        scores = {} if hooks.update else mapper.run(share, report)
        state = [_entry(metric, share, scores.get(metric.name)) for metric in job.metrics]
    if hooks.update:
        for span, batch in mapper.batches(share, report):
            _call("custom_map_update", span, hooks.update, batch, types, dtypes, functions, state, span.start)
    if hooks.finalize:
        _call("custom_map_finalize", share, hooks.finalize, types, dtypes, state)
    if hooks.init:
        return {}
    found = {m.name: _score(job, m, share, entry) for m, entry in zip(job.metrics, state, strict=True)}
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
        raise blame(name, span, error) from error


def _entry(metric: Metric, share: range, score: Column | Total | None) -> dict[str, Any]:
    """A metric's part of the state that hooks get when there is no `custom_map_init`."""
    if isinstance(score, Total):
        total = score.array().reshape(score.shape)
        roomy = total.astype(np.int64) if total.itemsize < 8 else total
        return {"metric_value": torch.from_numpy(roomy)}
    if not metric.per_sample:
        return {"metric_value": None}
    builder, ids_by_value = Builder(), defaultdict(list)
    if score is not None:
        values = score.values.array()
        builder.add_item(values)
        ids = share if score.ids is None else score.ids.array().tolist()
        for value, sample in zip(values.tolist(), ids, strict=True):
            ids_by_value[value].append(sample)
    return {"sample_to_metric_builder": builder, "metric_to_sample_dict": ids_by_value}


def _score(job: Job, metric: Metric, share: range, entry: dict[str, Any]) -> Column | Total | None:
    if not metric.per_sample:
        total = entry["metric_value"]
        return None if total is None else Total.of(metric.name, numbers(metric, share, total))
    if not (pieces := entry["sample_to_metric_builder"].pieces):
        return None
    whole = np.concatenate(pieces)
    rounded = whole.dtype.kind == "f" and all(piece.dtype.kind != "f" for piece in pieces)  # int64 and uint64
    given = np.concatenate(pieces, dtype=object).tolist() if rounded else whole
    values = column(metric, share, numbers(metric, share, given), None).values.array()
    ids = None if job.sample_ids is None else job.sample_ids[share.start : share.stop]
    if ids_by_value := entry["metric_to_sample_dict"]:
        source = f"The metric_to_sample_dict of metric {metric.name!r} for {samples(share)}"
        ids = ids_by_position(values, ids_by_value, source)
    return Column(metric.name, values, ids)
