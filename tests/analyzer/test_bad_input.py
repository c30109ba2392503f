"""Mistakes get an error that names them, and nothing is written."""

import math
import re

import numpy as np
import pytest
import torch

import rankwise.comm as dist
from rankwise.analyzer import DataAnalyzer, DistributedDataAnalyzer
from support.analyzer import add_up, metrics, outcome, same


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(3))


ARGUMENTS = [
    ({"dataset": []}, "The dataset is empty"),
    ({"dataset": iter([1])}, "must have a length and integer indexing"),
    ({"dataset": Stream()}, "cannot be a stream"),
    ({"dataset": "train.jsonl"}, "The dataset is a str"),
    ({"dataset": {"train": [1]}}, "keys such as 'train'"),
    ({"metric_names": ["a", "b"]}, "metric_names has 2, metric_functions has 1, metric_types has 1"),
    ({"metric_names": "m"}, "metric_names must be a list"),
    ({"metric_functions": same}, "metric_functions must be a list"),
    ({"metric_functions": [3]}, "cannot be called"),
    ({"metric_types": ["single_value"]}, "Did you mean 'single_value_per_sample'?"),
    (metrics(), "There is no metric"),
    (metrics(m=same, M=same), "'M' is used twice"),
    *[
        ({"metric_names": [name]}, "cannot name a folder")
        for name in ("../x", "/x", "a/b", "a\\b", "..", "", "a\0", "a\n", "\ud800", "é" * 101, 3)
    ],
    ({"batch_size": 0}, "batch_size must be a whole number of at least 1, not 0"),
    ({"batch_size": 2.0}, "batch_size must be a whole number"),
    ({"num_threads": -1}, "num_threads must be"),
    ({"collate_fn": "pad"}, "collate_fn must be a function"),
    ({"save_path": None}, "save_path must be"),
    ({"sample_indices": [1, 2]}, "sample_indices has shape (2,), and the dataset has 6 samples"),
    ({"sample_indices": [9, 4, 1, 2, 4, 0]}, "5 distinct ids for 6 samples: samples 1 and 4 both have 4"),
    ({"sample_indices": [0.5] * 6}, "sample_indices must hold an integer"),
    ({"sample_indices": [[1], [1, 2]]}, "sample_indices must hold an integer"),
    ({"dataset": torch.tensor(1)}, "must have a length and integer indexing"),
    ({"sample_indices": {0: 5}}, "sample_indices must hold an integer"),
]
PLAIN_ARGUMENTS = [
    ({"metric_dtypes": [torch.int64] * 2}, "metric_dtypes has 2"),
    ({"metric_dtypes": [torch.complex64]}, "Use an integer or float dtype"),
    ({"metric_dtypes": ["big"]}, "Use an integer or float dtype"),
    ({"num_workers": 2, "worker_id": 2}, "worker_id must be a whole number from 0 to 1, not 2"),
    ({"num_workers": 0}, "num_workers must be"),
    ({"num_threads": 2, "specific_threads": [2]}, "specific_threads must be a whole number from 0 to 1"),
    ({"num_threads_reduce": 0}, "num_threads_reduce must be"),
    ({"custom_reduce": 1}, "custom_reduce must be a function"),
    ({"custom_map_init": print}, "needs a custom_map_update"),
]


@pytest.mark.parametrize(
    ("analyzer", "change", "complaint"),
    [(DataAnalyzer, *case) for case in ARGUMENTS + PLAIN_ARGUMENTS]
    + [(DistributedDataAnalyzer, *case) for case in ARGUMENTS],
)
def test_the_constructor_refuses_a_bad_argument(tmp_path, analyzer, change, complaint):
    good = {"dataset": torch.arange(6), "save_path": tmp_path / "out", **metrics(m=same)}
    with pytest.raises(ValueError, match=re.escape(complaint)):
        analyzer(**good | change)
    assert not list(tmp_path.iterdir())


def nan_at_five(batch):
    return torch.where(batch == 5, math.nan, 1.0)


RESULTS = [
    (lambda b: b[:-1], "Metric 'm' returned shape (3,) for samples"),
    (lambda b: b.sum(), "returned shape () for samples"),
    (lambda b: b[None], "returned shape (1, 4)"),
    (lambda b: torch.stack([b, b], 1), "returned shape (4, 2)"),
    (lambda b: None, "it returned None"),
    (lambda b: ["a"] * len(b), "it returned a list of dtype <U1"),
    (lambda b: b * 1j, "complex64"),
    (lambda b: [[1], [1, 2]], "rows of unequal length"),
    (lambda b: b if b[0] else b.float(), "are integers, and in others floats"),
    (lambda b: b.numpy() - 9 if b[0] else np.full(4, 2**63, np.uint64), "No 64-bit integer type holds"),
    (lambda b: [2**63, -1, 0, 0], "integers that no 64-bit type holds"),
    (nan_at_five, "Metric 'm' is NaN for sample 5."),
    ((lambda b: nan_at_five(b).sum(),), "Metric 'm' is NaN for sample 5."),
    ((lambda b: math.inf if b[0] else -math.inf,), "infinities of both signs"),
    ((torch.bincount,), "returned shape (4,) for one batch and (8,) for another"),
    ((lambda b: b[:0],), "returned an empty array"),
    ((lambda b: 1 if b[0] else 0.5,), "are integers, and in others floats"),
]


@pytest.mark.parametrize(("function", "complaint"), RESULTS)
@pytest.mark.parametrize("size", [1, 2])
def test_every_rank_refuses_a_bad_result(ranks, tmp_path, size, function, complaint):
    def analyze():
        functions = metrics(good=same, m=function)
        analyzer = DistributedDataAnalyzer(torch.arange(8), batch_size=4, save_path=tmp_path, **functions)
        return outcome(analyzer.run_map_reduce)

    for kinds, message in ranks(size).run(analyze):
        assert "ValueError" in kinds
        assert complaint in message
    assert not list(tmp_path.iterdir())


def test_a_float_is_refused_where_an_integer_was_declared(tmp_path):
    analyzer = DataAnalyzer(torch.ones(3), metric_dtypes=[torch.int32], save_path=tmp_path, **metrics(m=same))
    with pytest.raises(
        ValueError, match=r"returned float32 for sample 0, but metric_dtypes says torch\.int32"
    ):
        analyzer.run_map()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("dataset", "complaint"),
    [
        ([{"index": "first"}], "'index' field of a batch gives the samples' ids, but that of sample 0"),
        ([{"index": 0.5}], "'index' field of a batch gives the samples' ids"),
        ([{"index": 4}, {"other": 4}], "Some batches have an 'index' field and others lack it"),
    ],
)
def test_a_bad_index_field_is_refused(tmp_path, dataset, complaint):
    with pytest.raises(ValueError, match=complaint):
        DataAnalyzer(dataset, save_path=tmp_path, **metrics(m=lambda batch: [1])).run_map_reduce()


def test_samples_that_cannot_be_collated_get_a_hint(tmp_path):
    analyzer = DataAnalyzer(
        [torch.ones(2), torch.ones(3)], batch_size=2, save_path=tmp_path, **metrics(m=same)
    )
    with pytest.raises(RuntimeError, match=r"(?s)dataset failed on samples 0 to 1.*need a collate_fn"):
        analyzer.run_map_reduce()


@pytest.mark.parametrize("obstacle", ["out", "out/m"])
def test_a_file_in_the_way_is_found_before_the_map(tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).touch()
    seen = []
    with pytest.raises(ValueError, match=str(tmp_path / obstacle)):
        DataAnalyzer([1], save_path=tmp_path / "out", **metrics(m=seen.append)).run_map_reduce()
    assert not seen


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda rank: {"dataset": torch.arange(6 + rank)}, "but rank 1 has 7 samples"),
        (lambda rank: metrics(m=(add_up,) if rank else same), "the same metrics"),
        (lambda rank: {"worker_id": 0}, "worker_id=0 and num_workers=2, but is rank 1 of 2"),
        (lambda rank: {"num_workers": 3}, "num_workers=3, but is rank"),
        (lambda rank: {"device": "gpu"}, "device='gpu' cannot be used"),
    ],
)
def test_ranks_that_disagree_all_raise(ranks, tmp_path, change, complaint):
    def analyze():
        options = {"dataset": torch.arange(6), "save_path": tmp_path, **metrics(m=same)} | change(
            dist.get_rank()
        )
        return outcome(lambda: DistributedDataAnalyzer(**options).run_map_reduce())

    for kinds, message in ranks(2).run(analyze):
        assert "ValueError" in kinds
        assert complaint in message
    assert not list(tmp_path.iterdir())
