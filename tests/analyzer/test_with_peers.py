"""With the real DeepSpeed, Hugging Face `datasets` and a real tokenizer."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from rankwise._common.addresses import free_port
from rankwise.analyzer import CurriculumSampler, DataAnalyzer, DistributedDataAnalyzer, load_metric
from support.analyzer import (
    SAMPLES,
    expected_for_tokens,
    histogram,
    length,
    metrics,
    output,
    rows,
    tokens,
    tree,
)

pytestmark = pytest.mark.integration

EXAMPLE = Path(__file__).parents[2] / "examples" / "curriculum.py"
# Over 200 distinct values, some negative, so that rows are merged and the dtype is signed.
THREE = metrics(seqlen=length, hist=(histogram,), wide=lambda batch: (batch * batch).sum(1) - 100)


def test_the_files_equal_those_of_deepspeeds_data_analyzer(ranks, tmp_path):
    from deepspeed.runtime.data_pipeline.data_sampling import data_analyzer

    options = THREE | {"dataset": tokens(2000), "batch_size": 64, "metric_dtypes": [torch.int64] * 3}
    options["sample_indices"] = np.random.default_rng(0).permutation(2000).tolist()
    theirs = data_analyzer.DataAnalyzer(save_path=str(tmp_path / "theirs"), **options)
    theirs.run_map()
    theirs.run_reduce()
    ranks(2).run(lambda: DataAnalyzer(save_path=tmp_path / "ours", **options).run_map_reduce())
    assert len(rows(tmp_path / "ours", "wide", "index_to_metric")) > 200
    final = {name: content for name, content in output(tmp_path / "theirs").items() if "_thread" not in name}
    assert tree(tmp_path / "ours") == final


def test_the_files_equal_those_of_deepspeeds_distributed_analyzer(ranks, fresh_ranks, tmp_path):
    options = THREE | {"dataset": tokens(2000), "batch_size": 64}
    options["sample_indices"] = np.random.default_rng(0).permutation(2000).tolist()

    def theirs():
        from deepspeed.runtime.data_pipeline.data_sampling import data_analyzer

        torch.distributed.init_process_group("gloo")
        data_analyzer.DistributedDataAnalyzer(
            save_path=tmp_path / "theirs", device="cpu", **options
        ).run_map_reduce()

    fresh_ranks(1).run(theirs)
    ranks(2).run(lambda: DistributedDataAnalyzer(save_path=tmp_path / "ours", **options).run_map_reduce())
    assert tree(tmp_path / "ours") == tree(tmp_path / "theirs")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from its __del__
def test_deepspeeds_reader_reads_integers_and_refuses_floats():
    from deepspeed.runtime.data_pipeline.data_sampling.indexed_dataset import MMapIndexedDataset

    samples = MMapIndexedDataset(str(SAMPLES / "float" / "single" / "single_index_to_sample"))
    assert [row.tolist() for row in samples[0:4]] == [[1], [0, 2], [4], [3]]
    for prefix in (
        "single/single_index_to_metric",
        "double/double_sample_to_metric",
        "total/total_metric_value",
    ):
        with pytest.raises(AssertionError, match="doesn't match expected format"):
            MMapIndexedDataset(str(SAMPLES / "float" / prefix))


def draw_curriculum(folder, metric, difficulty_type, index, steps):
    """Batches of 16 from DeepSpeed's sampler: four at each of these difficulties."""
    import deepspeed
    from deepspeed.runtime.data_pipeline.data_sampling.data_sampler import DeepSpeedDataSampler

    torch.distributed.init_process_group("gloo")
    deepspeed.init_distributed("gloo")
    settings = {
        "index_to_sample_path": f"{folder}/{metric}/{metric}_{index}",
        "index_to_metric_path": f"{folder}/{metric}/{metric}_index_to_metric",
        "difficulty_type": difficulty_type,
        "clustering_type": "schedule_based",
        "min_difficulty": steps[0],
        "max_difficulty": steps[-1],
        "schedule_type": "fixed_discrete",
        "schedule_config": {"difficulty": steps, "max_step": [4, 8]},
    }
    learning = {
        "enabled": True,
        "data_cluster_path": f"{folder}/clusters",
        "curriculum_metrics": {metric: settings},
    }
    if difficulty_type == "percentile":  # the sampler opens this file only when it selects by value
        del settings["index_to_metric_path"]
    config = {"seed": 1, "data_sampling": {"num_epochs": 1, "curriculum_learning": learning}}
    sampler = iter(DeepSpeedDataSampler(config, 1000, 16, 0, 1, torch.distributed.group.WORLD, 1, 0))
    return [[sample for _ in range(4) for sample in next(sampler)] for _ in steps]


@pytest.mark.parametrize(
    ("metric", "difficulty_type", "index", "steps"),
    [
        ("seqlen", "value", "index_to_sample", [2, 5, 8]),
        ("loss", "percentile", "index_to_sample_percentile_merged", [10, 50, 100]),
    ],
)
def test_deepspeeds_curriculum_sampler_runs_on_the_files(
    ranks, fresh_ranks, tmp_path, metric, difficulty_type, index, steps
):
    table, functions = tokens(1000), {"seqlen": length, "loss": lambda batch: (batch * batch).sum(1) / 7}
    options = metrics(**functions) | {"batch_size": 50, "save_path": tmp_path}
    ranks(2).run(lambda: DistributedDataAnalyzer(table, **options).run_map_reduce())
    [stages] = fresh_ranks(1).run(draw_curriculum, tmp_path, metric, difficulty_type, index, steps)

    scores = functions[metric](table)
    limits = steps if difficulty_type == "value" else [scores.sort().values[10 * step - 1] for step in steps]
    hardest = [scores[stage].max() for stage in stages]
    assert hardest[0] <= limits[0] < hardest[1] <= limits[1] < hardest[2]


@pytest.mark.parametrize("seed", range(40))
def test_the_schedules_equal_deepspeeds(tmp_path, seed):
    from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler

    chance = np.random.default_rng(seed)
    least, most, total, unit, degree = chance.integers(1, [50, 5000, 300, 20, 4]).tolist()
    rising = {"total_curriculum_step": total, "difficulty_step": unit, "root_degree": degree}
    stairs = {"difficulty": [least, least + 1, least + most], "max_step": [unit, unit + total]}
    DataAnalyzer(torch.ones(2), save_path=tmp_path, **metrics(m=torch.clone)).run_map_reduce()
    for kind, block in (("fixed_linear", rising), ("fixed_root", rising), ("fixed_discrete", stairs)):
        settings = {"min_difficulty": least, "max_difficulty": least + most, "schedule_type": kind}
        theirs = CurriculumScheduler(settings | {"schedule_config": block})
        ours = CurriculumSampler(tmp_path, "m", 1, difficulty_type="value", schedule_config=block, **settings)
        for step in range(1, 400):
            assert ours.difficulties(step) == {"m": theirs.update_difficulty(step)}


@pytest.fixture
def hub_dataset():
    import datasets

    table = tokens(10)
    columns = {"ids": table.tolist(), "label": range(10), "weight": [0.5] * 10, "text": list("abcdefghij")}
    return datasets.Dataset.from_dict(columns)


@pytest.mark.parametrize(
    "view",
    [
        lambda d: d,
        lambda d: d.with_format("torch"),
        lambda d: d.with_format("numpy", columns=["ids", "label"]),
        lambda d: d.shuffle(seed=0).with_format("torch", columns=["ids"], output_all_columns=True),
        lambda d: d.with_transform(lambda batch: {"size": [len(text) for text in batch["text"]]}),
        lambda d: Subset(d.with_format("torch"), [9, 2, 4, 1, 0]),
    ],
)
def test_a_hugging_face_dataset_gives_the_batches_of_a_data_loader(tmp_path, hub_dataset, view, monkeypatch):
    dataset, seen = view(hub_dataset), []
    expected = repr(list(DataLoader(dataset, 4)))
    monkeypatch.setattr(type(hub_dataset), "__getitems__", None)  # it splits a slice into samples
    functions = metrics(m=(lambda batch: seen.append(batch) or 1,))
    DataAnalyzer(dataset, batch_size=4, save_path=tmp_path, **functions).run_map_reduce()
    assert repr(seen) == expected


def batches_of(dataset, batch_size, folder):
    seen = []
    functions = metrics(m=(lambda batch: seen.append(batch) or 1,))
    DataAnalyzer(dataset, batch_size=batch_size, save_path=folder, **functions).run_map_reduce()
    return seen


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_every_type_of_column_comes_as_from_a_data_loader(tmp_path, form, batch_size):
    import datasets
    import pyarrow as pa

    kinds = ["int8", "uint8", "uint16", "int32", "int64", "float32", "float64", "bool"]
    columns = {"text": pa.array(list("abcdef")), "nested": pa.array([[[1, 2], [3, 4]]] * 6)}
    for kind in kinds:
        numbers = pa.array((np.arange(12) * 1.1).astype(kind))
        columns[kind] = numbers[:6]
        columns[f"fixed {kind}"] = pa.FixedSizeListArray.from_arrays(numbers, 2)
        columns[f"large {kind}"] = pa.LargeListArray.from_arrays(list(range(0, 13, 2)), numbers)
    half = datasets.Dataset(pa.table(columns))
    dataset = datasets.concatenate_datasets([half, half.select(range(1, 6))]).with_format(form)
    expected = list(DataLoader(dataset, batch_size))
    for ours, theirs in zip(batches_of(dataset, batch_size, tmp_path), expected, strict=True):
        assert list(ours) == list(theirs)
        assert list(ours.pop("text")) == list(theirs.pop("text"))
        torch.testing.assert_close(dict(ours), theirs, rtol=0, atol=0)


def test_a_ragged_column_without_a_format_comes_as_rows_in_every_batch(tmp_path):
    import datasets

    ids, words = [[1, 2], [3, 4], [5], [], [6, 7]], [["a"], ["b"], ["c", "d"], ["e"], ["f"]]
    dataset = datasets.Dataset.from_dict({"ids": ids, "words": words})
    seen = batches_of(dataset, 2, tmp_path)
    assert [row.tolist() for batch in seen for row in batch["ids"]] == ids
    assert [row for batch in seen for row in batch["words"]] == words
    for collatable, size in ((dataset, 1), (dataset.select([4, 0, 1]).remove_columns("words"), 2)):
        assert repr(batches_of(collatable, size, tmp_path)) == repr(list(DataLoader(collatable, size)))


def test_a_column_is_decoded_only_if_it_is_read_and_the_batch_is_a_dict(tmp_path, hub_dataset):
    import datasets

    broken = hub_dataset.cast_column("text", datasets.Image())  # there are no such files
    options = {"batch_size": 4, "save_path": tmp_path}
    DataAnalyzer(broken, **options, **metrics(m=lambda batch: batch["label"])).run_map_reduce()
    assert load_metric(tmp_path, "m").tolist() == list(range(10))
    with pytest.raises(RuntimeError, match="Metric 'm' failed on samples 0 to 3"):
        DataAnalyzer(broken, **options, **metrics(m=lambda batch: batch["text"])).run_map_reduce()

    copies = dict, dict.copy, copy.copy, lambda b: {**b}, lambda b: b | {}, lambda b: {} | b
    copies += lambda b: dict(b.items()), lambda b: pickle.loads(pickle.dumps(b))
    for copy_of in copies:
        [batch] = batches_of(hub_dataset, 10, tmp_path)
        assert copy_of(batch)["text"] == list("abcdefghij")


@pytest.mark.parametrize("collate_fn", [None, lambda samples: {"ids": [sample["ids"] for sample in samples]}])
def test_a_ragged_hugging_face_dataset_on_disk_is_analyzed_by_workers(tmp_path, collate_fn):
    import datasets

    ragged = [[token for token in row if token] for row in tokens(50).tolist()]
    datasets.Dataset.from_dict({"ids": ragged}).save_to_disk(tmp_path / "data")
    functions = metrics(
        seqlen=lambda batch: [len(row) for row in batch["ids"]],
        hist=(lambda batch: histogram(torch.cat(list(batch["ids"]))),),
    )
    dataset = datasets.load_from_disk(tmp_path / "data").with_format("torch")
    options = {"num_threads": 2, "batch_size": 8, "collate_fn": collate_fn, "save_path": tmp_path / "out"}
    DataAnalyzer(dataset, **options, **functions).run_map_reduce()
    assert tree(tmp_path / "out") == expected_for_tokens(tokens(50), distributed=False)


@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_nulls_in_a_hugging_face_dataset_trouble_only_metrics_that_read_them(tmp_path, form, batch_size):
    import datasets

    usual = {"url": "web", "count": 3, "flag": True, "ids": [1, 2], "tags": ["a"], "meta": {"year": 2020}}
    columns = {name: [value, value, None, value] for name, value in usual.items()}
    columns |= {
        "n": range(4),
        "words": [["a"], [], ["b", "c"], ["d"]],
        "inner": [{"a": None}, {"a": "x"}] * 2,
    }
    dataset = datasets.Dataset.from_dict(columns).with_format(form)
    options = {"batch_size": batch_size, "save_path": tmp_path}
    functions = metrics(n=lambda batch: batch["n"] * 2, null=lambda batch: [u is None for u in batch["url"]])
    DataAnalyzer(dataset, **options, **functions).run_map_reduce()
    assert [load_metric(tmp_path, name).tolist() for name in ("n", "null")] == [[0, 2, 4, 6], [0, 0, 1, 0]]
    subset, size = Subset(dataset, [2, 0, 1]), metrics(m=lambda batch: [sample["n"] for sample in batch])
    DataAnalyzer(subset, collate_fn=list, **options, **size).run_map_reduce()
    assert load_metric(tmp_path, "m").tolist() == [2, 0, 1]
    lengths = metrics(m=lambda batch: [len(url) for url in batch["url"]])
    with pytest.raises(RuntimeError, match=r"batch\['url'\] .* None for sample 2"):
        DataAnalyzer(dataset, **options, **lengths).run_map_reduce()


def test_the_example_draws_batches_from_easy_to_hard_on_any_number_of_ranks(tmp_path):
    def run(*command):
        environment = os.environ | {"MASTER_PORT": str(free_port())}
        done = subprocess.run(
            [sys.executable, *command],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stderr
        tables = [table.splitlines()[:8] for table in done.stdout.split("one of its samples\n")[1:]]
        return np.array([[line.split()[2:4] for line in table] for table in tables], float)

    [alone] = run(EXAMPLE, "--out", "one")
    launcher = ["-m", "rankwise", "run", "--num_gpus", "2", "--master_port", str(free_port())]
    first, second = run(*launcher, EXAMPLE, "--out", "two", "--order-by", "length", "--workers", "1")
    for means in (alone[:, 1], first[:, 0], second[:, 0]):
        assert means[0] < means[3] < means[6:].mean()
    assert (first != second).any(axis=1).all()
    assert tree(tmp_path / "one") == tree(tmp_path / "two")
