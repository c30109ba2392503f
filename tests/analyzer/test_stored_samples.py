"""Files as users have stored them. They must open, and be written the same, in every release."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

from rankwise.analyzer import DataAnalyzer, DistributedDataAnalyzer, IndexedDataset
from support.analyzer import (
    SAMPLES,
    add_up,
    histogram,
    length,
    metrics,
    output,
    rows,
    same,
    start_method,
    tree,
)

TOKENS = torch.tensor(json.loads((SAMPLES / "tokens.json").read_text()))
BOTH = metrics(seqlen=length, hist=(histogram,))
LOSSES = [0.5, -1.25, 0.5, math.inf, 3.0]


@pytest.mark.parametrize("writer", ["deepspeed", "deepspeed-distributed"])
def test_deepspeeds_files_open(writer):
    folder = SAMPLES / writer
    assert rows(folder, "seqlen", "sample_to_metric") == [[n] for n in (4, 2, 6, 2, 1, 4, 4, 6, 3, 1)]
    assert rows(folder, "seqlen", "index_to_metric") == [[1], [2], [3], [4], [6]]
    assert rows(folder, "seqlen", "index_to_sample") == [[4, 9], [1, 3], [8], [0, 5, 6], [2, 7]]
    assert rows(folder, "hist", "metric_value") == [[0, 7, 5, 4, 3, 3, 2, 3, 2, 4]]


def test_data_analyzer_writes_deepspeeds_bytes(tmp_path):
    DataAnalyzer(TOKENS, batch_size=4, save_path=tmp_path, **BOTH).run_map_reduce()
    assert tree(tmp_path) == output(SAMPLES / "deepspeed")


def test_two_ranks_write_deepspeeds_bytes(tmp_path, ranks):
    def analyze():
        DistributedDataAnalyzer(TOKENS, batch_size=4, save_path=tmp_path, **BOTH).run_map_reduce()

    ranks(2).run(analyze)
    assert tree(tmp_path) == tree(SAMPLES / "deepspeed-distributed")


def test_deepspeeds_parts_are_reduced(tmp_path):
    shutil.copytree(SAMPLES / "deepspeed-parts", tmp_path, dirs_exist_ok=True)
    DataAnalyzer(TOKENS, save_path=tmp_path, **BOTH).run_reduce()
    assert rows(tmp_path, "seqlen", "index_to_sample") == [
        [105, 100],
        [108, 106],
        [101],
        [109, 104, 103],
        [107, 102],
    ]
    assert rows(tmp_path, "hist", "metric_value") == rows(SAMPLES / "deepspeed", "hist", "metric_value")


def floats(folder):
    functions = metrics(
        single=torch.Tensor.float, double=same, total=(lambda batch: add_up(batch.clamp(max=8)),)
    )
    return DataAnalyzer(torch.tensor(LOSSES, dtype=torch.float64), save_path=folder, **functions)


def test_the_float_form_opens_and_is_written_the_same(tmp_path):
    for name, dtype in (("single", np.float32), ("double", np.float64)):
        assert IndexedDataset(SAMPLES / "float" / name / f"{name}_sample_to_metric").dtype == dtype
        assert rows(SAMPLES / "float", name, "sample_to_metric") == [[loss] for loss in LOSSES]
        assert rows(SAMPLES / "float", name, "index_to_metric") == [[-1.25], [0.5], [3.0], [math.inf]]
        assert rows(SAMPLES / "float", name, "index_to_sample") == [[1], [0, 2], [4], [3]]
    assert rows(SAMPLES / "float", "total", "metric_value") == [[10.75]]
    floats(tmp_path).run_map_reduce()
    assert tree(tmp_path) == tree(SAMPLES / "float")


def in_parts(folder, **options):
    functions = metrics(seqlen=length, hist=(histogram,), halves=(lambda batch: add_up(length(batch) / 2),))
    return DataAnalyzer(TOKENS, num_threads=2, save_path=folder, **functions, **options)


def test_our_parts_are_reduced_and_written_the_same(tmp_path):
    with start_method("fork"):
        in_parts(tmp_path, sample_indices=range(1000, 1010)).run_map()
    assert tree(tmp_path) == tree(SAMPLES / "parts")
    in_parts(tmp_path).run_reduce()
    assert rows(tmp_path, "seqlen", "index_to_sample")[:2] == [[1004, 1009], [1001, 1003]]
    assert rows(tmp_path, "halves", "metric_value") == [[16.5]]
