"""`DataAnalyzer`'s separate map and reduce, and its custom hooks."""

import json
import os
import shutil

import numpy as np
import pytest
import torch

import rankwise.comm as dist
from rankwise.analyzer import DataAnalyzer, IndexedDataset
from support.analyzer import (
    PER_SAMPLE,
    TOTAL,
    add_up,
    expected_index,
    expected_total,
    metrics,
    outcome,
    output,
    rows,
    same,
    tree,
)

VALUES = [3, 1, 3, 0, 1, 3, 2, 2, 0, 1]
EXPECTED = expected_index("m", VALUES, distributed=False) | expected_total("total", [16])


def analyzer(folder, **options):
    defaults = {"dataset": torch.tensor(VALUES), "batch_size": 2, **metrics(m=same, total=(add_up,))}
    return DataAnalyzer(save_path=folder, **defaults | options)


def test_the_reduce_names_the_parts_that_are_missing(tmp_path):
    analyzer(tmp_path, num_workers=2, worker_id=1, num_threads=2).run_map()
    with pytest.raises(
        RuntimeError, match=r"'m' lacks 2 of its 4 parts in .*: worker0_thread0, worker0_thread1\."
    ):
        analyzer(tmp_path, num_workers=2, num_threads=2).run_reduce()
    assert output(tmp_path) == {}


def test_specific_threads_maps_only_those(tmp_path):
    analyzer(tmp_path, num_threads=3, specific_threads=[2, 0]).run_map()
    assert sorted(os.listdir(tmp_path / "m")) == ["worker0_thread0", "worker0_thread2"]
    analyzer(tmp_path, num_threads=3, specific_threads=[1]).run_map_reduce()
    assert output(tmp_path) == EXPECTED


def test_parts_of_another_division_are_refused(tmp_path):
    analyzer(tmp_path, num_threads=2).run_map()
    with pytest.raises(ValueError, match="mapped with another dataset, num_workers or num_threads"):
        analyzer(tmp_path).run_reduce()
    (tmp_path / "m" / "worker0_thread0" / "part.json").unlink()
    with pytest.raises(ValueError, match=r"has shape \(5, 1\), but should have a row .* samples 0 to 9"):
        analyzer(tmp_path, **metrics(m=same)).run_reduce()


def test_a_truncated_part_leaves_the_earlier_output(tmp_path):
    analyzer(tmp_path).run_map()
    analyzer(tmp_path).run_reduce()
    os.truncate(tmp_path / "total" / "worker0_thread0" / "total_metric_value.bin", 3)
    with pytest.raises(ValueError, match=r"total_metric_value\.bin is truncated"):
        analyzer(tmp_path).run_reduce()
    assert output(tmp_path) == EXPECTED


def test_mixing_new_parts_with_those_of_an_earlier_output_draws_a_warning(tmp_path, caplog):
    for worker in (0, 1):
        analyzer(tmp_path, num_workers=2, worker_id=worker).run_map()
    analyzer(tmp_path, num_workers=2).run_reduce()
    for path in tmp_path.rglob("*.idx"):
        os.utime(path, (path.stat().st_mtime - 60,) * 2)
    assert not caplog.text
    analyzer(tmp_path, num_workers=2, worker_id=0).run_map()
    analyzer(tmp_path, num_workers=2).run_reduce()
    assert "new since the last reduce, but not worker1_thread0" in caplog.text


def test_a_new_map_drops_the_ids_of_an_earlier_one(tmp_path):
    analyzer(tmp_path, sample_indices=range(50, 60)).run_map()
    analyzer(tmp_path).run_map()
    analyzer(tmp_path).run_reduce()
    assert output(tmp_path) == EXPECTED


def test_parts_with_repeated_ids_are_reduced_only_with_sample_indices(tmp_path):
    dataset = [{"index": at % 5, "value": value} for at, value in enumerate(VALUES)]
    options = {"dataset": dataset, **metrics(m=lambda batch: batch["value"])}
    analyzer(tmp_path, **options).run_map()
    with pytest.raises(ValueError, match=r"only 5 distinct ids for 10 samples.*sample_indices=range"):
        analyzer(tmp_path, **options).run_reduce()
    analyzer(tmp_path, sample_indices=range(10), **options).run_reduce()
    assert output(tmp_path) == expected_index("m", VALUES, distributed=False)


def test_parts_that_a_failed_map_was_to_replace_are_not_mixed_with_new_ones(tmp_path):
    for worker in (0, 1):
        analyzer(tmp_path, dataset=torch.arange(10), num_workers=2, worker_id=worker).run_map()
    analyzer(tmp_path, num_workers=2, worker_id=0).run_map()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        analyzer(tmp_path, num_workers=2, worker_id=1, collate_fn=lambda samples: 1 / 0).run_map()
    with pytest.raises(RuntimeError, match=r"has not finished .*: worker1_thread0\."):
        analyzer(tmp_path, num_workers=2).run_reduce()
    analyzer(tmp_path, num_workers=2, worker_id=1).run_map()
    analyzer(tmp_path, num_workers=2).run_reduce()
    assert output(tmp_path) == EXPECTED


def test_a_total_may_outgrow_its_declared_dtype(tmp_path):
    options = {"dataset": np.full(4, 100, np.uint8), "metric_dtypes": [np.uint8], "batch_size": 1}
    job = analyzer(tmp_path, **options, **metrics(total=(same,)))
    job.run_map()
    job.run_reduce()
    assert rows(tmp_path, "total", "metric_value") == [[400]]


def test_all_four_hooks_get_deepspeeds_arguments(tmp_path):
    def init(thread, names, types, dtypes, save_path, worker):
        assert (names, types, dtypes) == (["m"], [PER_SAMPLE], [torch.int64])
        return {"path": f"{save_path}/{worker}-{thread}.json", "seen": []}

    def update(batch, types, dtypes, functions, state, first):
        state["seen"].append([first, functions[0](batch["value"]).tolist()])

    def finalize(types, dtypes, state):
        with open(state["path"], "w") as file:
            json.dump(state["seen"], file)

    calls, dataset = [], [{"value": value} for value in range(10, 20)]
    options = metrics(m=same) | {"dataset": dataset, "metric_dtypes": [torch.int64], "num_threads_reduce": 3}
    options |= {"custom_map_init": init, "custom_map_update": update, "custom_map_finalize": finalize}
    options |= {
        "custom_reduce": lambda *arguments: calls.append(arguments),
        "num_workers": 2,
        "num_threads": 2,
    }
    analyzer(str(tmp_path), worker_id=1, **options).run_map()
    analyzer(str(tmp_path), **options).run_reduce()
    assert {name: json.loads(text) for name, text in tree(tmp_path).items()} == {
        "1-0.json": [[5, [15, 16]]],
        "1-1.json": [[7, [17, 18]], [9, [19]]],
    }
    assert calls == [(dataset, ["m"], [PER_SAMPLE], str(tmp_path), 2, 2, 3)]


def test_a_custom_update_alone_fills_the_default_state(ranks, tmp_path):
    def update(batch, types, dtypes, functions, state, first):
        for row, value in enumerate(functions[0](batch)):
            state[0]["sample_to_metric_builder"].add_item(value.reshape(-1))
            state[0]["metric_to_sample_dict"][value.item()].append(500 - first - row)
        total = state[1]["metric_value"]
        state[1]["metric_value"] = batch.sum() + (0 if total is None else total)

    ranks(2).run(lambda: analyzer(tmp_path, custom_map_update=update).run_map_reduce())
    assert output(tmp_path) == EXPECTED | expected_index("m", VALUES, range(500, 490, -1), distributed=False)


def test_a_custom_finalize_alone_sees_and_changes_the_scores(tmp_path):
    def finalize(types, dtypes, state):
        assert types == [PER_SAMPLE, TOTAL]
        assert state[0]["metric_to_sample_dict"][3] == [0, 2, 5]
        state[1]["metric_value"] *= 100

    analyzer(tmp_path, custom_map_finalize=finalize).run_map_reduce()
    assert output(tmp_path) == EXPECTED | expected_total("total", [1600])


def test_a_hook_can_subtract_from_a_large_total(tmp_path):
    def finalize(types, dtypes, state):
        state[0]["metric_value"] -= 2**42

    options = {"dataset": torch.tensor([2**40]), "custom_map_finalize": finalize}
    analyzer(tmp_path, **options, **metrics(total=(add_up,))).run_map_reduce()
    assert rows(tmp_path, "total", "metric_value") == [[-3 * 2**40]]


def test_a_custom_reduce_alone_runs_on_one_rank_and_finds_every_part(ranks, tmp_path):
    def analyze():
        found = []

        def reduce(dataset, names, types, save_path, workers, threads, threads_reduce):
            for worker in range(workers):
                part = IndexedDataset(f"{save_path}/m/worker{worker}_thread0/m_sample_to_metric")
                found.append((str(part.dtype), np.asarray(part).ravel().tolist()))

        analyzer(tmp_path, metric_dtypes=[torch.int32, torch.int64], custom_reduce=reduce).run_map_reduce()
        return found

    assert ranks(2).run(analyze) == [[("int32", VALUES[:5]), ("int32", VALUES[5:])], []]


def test_a_custom_map_may_write_the_parts_itself(tmp_path):
    def finalize(types, dtypes, state):
        shutil.copytree(tmp_path / "made", tmp_path / "out", ignore=shutil.ignore_patterns("part.json"))

    analyzer(tmp_path / "made").run_map()
    hooks = {"custom_map_init": lambda *_: None, "custom_map_update": lambda *_: None}
    analyzer(tmp_path / "out", custom_map_finalize=finalize, **hooks).run_map_reduce()
    assert output(tmp_path / "out") == EXPECTED


@pytest.mark.parametrize("hook", ["custom_map_update", "custom_map_finalize", "custom_reduce"])
def test_a_hook_that_raises_on_one_rank_raises_on_all(ranks, tmp_path, hook):
    def faulty(*arguments):
        if dist.get_rank() == 0:
            raise KeyError("mine")

    for _, message in ranks(2).run(lambda: outcome(analyzer(tmp_path, **{hook: faulty}).run_map_reduce)):
        assert "'mine'" in message
