"""The map: run the metrics over consecutive samples, a batch at a time, and check what they return."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rankwise._common.errors import InputError, RankwiseError
from rankwise.analyzer._distributed.progress import Report
from rankwise.analyzer._map import batches, collation
from rankwise.analyzer._model.arrays import Array, as_numbers
from rankwise.analyzer._model.errors import USE_POSITIONS, samples, user_code_error
from rankwise.analyzer._model.scores import Column, Scores, Total, merge
from rankwise.analyzer._model.spec import TOTAL, AnalysisSpec, Metric

_MAX_NOTES = 20


class Mapper:
    def __init__(self, spec: AnalysisSpec) -> None:
        self._spec = spec
        self._read = batches.reader(spec.dataset, spec.collate_fn, spec.batch_size)
        self._needs_ids = any(metric.per_sample for metric in spec.metrics)

    def run(self, shard: range, report: Report) -> Scores:
        return merge(self.score(span, batch) for span, batch in self.batches(shard, report))

    def batches(self, shard: range, report: Report) -> Iterator[tuple[range, Any]]:
        size = self._spec.batch_size
        for first in range(0, len(shard), size):
            span = shard[first : first + size]
            yield span, self._batch(span)
            report(first + len(span))

    def score(self, span: range, batch: Any) -> Scores:
        ids = self._ids(span, batch) if self._needs_ids else None
        scores: Scores = {}
        for metric in self._spec.metrics:
            with naming_odd_fields(span, batch):
                result = evaluate(metric, span, batch)
            if metric.per_sample:
                scores[metric.name] = column(metric, span, result, ids)
                continue
            if result.dtype.kind == "f" and np.isnan(result).any():
                raise _not_a_number(metric, self._find_nan(metric, span))
            if result.size == 0:
                raise InputError(f"Metric {metric.name!r} returned an empty array for {samples(span)}.")
            scores[metric.name] = Total.of(metric.name, result)
        return scores

    def _batch(self, span: range) -> Any:
        try:
            return self._read(span)
        except (Exception, SystemExit) as error:
            failure = user_code_error("Reading the dataset", span, error)
            if self._spec.collate_fn is None:
                failure.args = (f"{failure}{collation.advice(error)}",)
            raise failure from error

    def _ids(self, span: range, batch: Any) -> Array | None:
        if self._spec.sample_ids is not None or not (isinstance(batch, dict) and "index" in batch):
            return self._spec.ids(span)
        field = batch["index"]
        if self._spec.collate_fn is None and isinstance(field, list) and isinstance(field[0], torch.Tensor):
            field = field[0]  # torch collates lists by column
        try:
            ids = as_numbers(field)
        except TypeError:
            ids = np.empty(0)
        if ids.dtype.kind == "f" or ids.shape[:1] != (len(span),) or ids.size == 0:
            raise InputError(
                f"The 'index' field of a batch gives the samples' ids, but that of {samples(span)} does not "
                f"hold an integer for each sample. {USE_POSITIONS}"
            )
        ids = ids.reshape(len(span), -1)[:, 0].copy()
        # Only one process maps the last batch, and filtering, shuffling or joining datasets shows in it.
        if span.stop == self._spec.size and not np.array_equal(ids, span):
            logging.getLogger("rankwise").warning(
                "rankwise: the samples' ids come from their 'index' field, and are not their positions in "
                "the dataset. %s",
                USE_POSITIONS,
            )
        return ids

    def _find_nan(self, metric: Metric, span: range) -> range:
        """A total does not show which sample made it NaN, so evaluate each sample alone."""
        for at in span:
            alone = range(at, at + 1)
            if np.isnan(evaluate(metric, alone, self._batch(alone))).any():
                return alone
        return span


@contextlib.contextmanager
def naming_odd_fields(span: range, batch: Any) -> Iterator[None]:
    """Add to an error the fields of the batch that may have caused it."""
    try:
        yield
    except RankwiseError as error:
        notes = itertools.islice(collation.odd_fields(batch, span), _MAX_NOTES)
        error.args = ("\n".join([str(error), *notes]),)
        raise


def evaluate(metric: Metric, span: range, batch: Any) -> Array:
    try:
        result = metric.function(batch)
        if isinstance(result, torch.Tensor):
            result = result.detach().cpu()  # a device reports its errors here
    except (Exception, SystemExit) as error:
        raise user_code_error(f"Metric {metric.name!r}", span, error) from error
    return numbers(metric, span, result)


def numbers(metric: Metric, span: range, result: Any) -> Array:
    try:
        array = as_numbers(result)
    except TypeError as error:
        raise InputError(
            f"Metric {metric.name!r} must return a tensor, array or list of integers or floats, "
            f"but for {samples(span)} it returned {error}."
        ) from None
    if metric.dtype is not None and (metric.dtype.kind == "f") != (array.dtype.kind == "f"):
        raise InputError(
            f"Metric {metric.name!r} returned {array.dtype} for {samples(span)}, but metric_dtypes says "
            f"{metric.declared}. Correct that entry, or leave metric_dtypes out."
        )
    return array


def column(metric: Metric, span: range, result: Array, ids: Array | None) -> Column:
    count = len(span)
    if result.shape not in ((count,), (count, 1)) and (count, result.shape) != (1, ()):
        raise InputError(
            f"Metric {metric.name!r} returned shape {result.shape} for {samples(span)}. It must return one "
            f"value per sample, of shape ({count},) or ({count}, 1), unless its type is {TOTAL!r}."
        )
    values = result.reshape(count)
    if values.dtype.kind == "f":
        if (is_nan := np.isnan(values)).any():
            at = span[int(is_nan.argmax())]
            raise _not_a_number(metric, range(at, at + 1))
        values += 0.0  # turns -0.0 into 0.0, so that equal values are stored alike
    return Column(metric.name, values, ids)


def _not_a_number(metric: Metric, span: range) -> InputError:
    return InputError(
        f"Metric {metric.name!r} is NaN for {samples(span)}. Return a number there (torch.nan_to_num does), "
        "or leave such samples out of the dataset."
    )
