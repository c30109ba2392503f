"""Nulls, and other fields that torch cannot collate."""

import collections
import datetime
import math

import pytest
import torch

from rankwise.analyzer import DataAnalyzer, load_metric
from support.analyzer import metrics

Sample = collections.namedtuple("Sample", "value other")
LAYOUTS = {
    "dict": (lambda *fields: dict(zip(Sample._fields, fields, strict=True)), lambda batch: batch["value"]),
    "nested": (
        lambda value, other: {"a": {"other": other, "value": value}},
        lambda batch: batch["a"]["value"],
    ),
    "tuple": (lambda *fields: fields, lambda batch: batch[0]),
    "named tuple": (Sample, lambda batch: batch.value),
}
UNREAD = [
    ["web", "web", None, "web"],
    ["web", "web", math.nan, "web"],
    [1, None, 3, 4],
    [[1], [], None, [2, 3]],
    [torch.ones(1), None, torch.ones(2), torch.ones(3)],
    [{"a": 1}, None, {"a": 2}, {"b": 1}],
    [datetime.date(2020, 1, 1)] * 4,
]


def analyze(folder, dataset, function, batch_size):
    DataAnalyzer(dataset, batch_size=batch_size, save_path=folder, **metrics(m=function)).run_map_reduce()
    return load_metric(folder, "m").tolist()


@pytest.mark.parametrize(("pack", "read"), LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("batch_size", [2, 4])
def test_a_field_that_no_metric_reads_may_hold_anything(tmp_path, pack, read, batch_size):
    for others in UNREAD:
        dataset = [pack(value, other) for value, other in enumerate(others)]
        assert analyze(tmp_path, dataset, lambda batch: read(batch) * 2, batch_size) == [0, 2, 4, 6]


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("usual", ["web", 5])
def test_a_metric_sees_a_null_wherever_it_comes_in_the_batch(tmp_path, usual, batch_size):
    dataset = [{"url": url} for url in (usual, usual, None, usual)]
    found = analyze(tmp_path, dataset, lambda batch: [url is None for url in batch["url"]], batch_size)
    assert found == [0, 0, 1, 0]


@pytest.mark.parametrize("function", [lambda batch: batch["n"] + 1, lambda batch: batch["n"]])
def test_a_metric_that_fails_on_a_null_is_told_the_field_and_the_sample(tmp_path, function):
    with pytest.raises((RuntimeError, ValueError), match=r"batch\['n'\] .* None for sample 3\."):
        analyze(tmp_path, [{"n": n} for n in (1, 2, 3, None)], function, 2)


@pytest.mark.parametrize("use", [len, list, bool, lambda field: field != 0, lambda field: field.sum(1)])
def test_a_metric_that_reads_a_ragged_field_is_told_its_name(tmp_path, use):
    dataset = [{"ids": torch.ones(2)}, {"ids": torch.ones(3)}]
    with pytest.raises(RuntimeError, match=r"(?s)batch\['ids'\] could not be collated.*need a collate_fn"):
        analyze(tmp_path, dataset, lambda batch: [bool(use(batch["ids"]))] * 2, 2)
