"""Datasets, worker processes and the progress bar."""

import multiprocessing
import os
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from rankwise.analyzer import DataAnalyzer
from rankwise.analyzer._map import serialization
from support.analyzer import (
    expected_for_tokens,
    histogram,
    length,
    metrics,
    refuse_a_fork,
    rows,
    same,
    start_method,
    tokens,
    tree,
)

BOTH = metrics(seqlen=length, hist=(histogram,))
TABLE = tokens(10)


class Shifted(TensorDataset):
    def __getitem__(self, at):
        return self.tensors[0][int(at)] + 1


class ReadsMany:
    def __len__(self):
        return 5

    def __getitem__(self, at):
        raise NotImplementedError

    def __getitems__(self, positions):
        return [{"at": at, "name": str(at)} for at in positions]


DATASETS = {
    "tensor": TABLE,
    "transposed tensor": TABLE.T,
    "array": TABLE.numpy(),
    "vector": np.arange(5, dtype=np.float32),
    "strings": ["a", "bb", "ccc"],
    "tensor dataset": TensorDataset(TABLE, torch.arange(10)),
    "subset": Subset(TABLE, [7, 0, -1, 3, 3]),
    "subset of a subset": Subset(Subset(TABLE.numpy(), range(9, 0, -1)), torch.tensor([4, 1, 0, 2, 8])),
    "subclass": Shifted(TABLE),
    "subset of a subclass": Subset(Shifted(TABLE), [2, 1]),
    "getitems": ReadsMany(),
    "mapping": dict(enumerate(TABLE)),
}


@pytest.mark.parametrize("collate_fn", [None, list])
@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
def test_a_metric_gets_the_batches_of_a_data_loader(tmp_path, dataset, collate_fn):
    seen, options = [], {"batch_size": 4, "collate_fn": collate_fn}
    functions = metrics(m=(lambda batch: seen.append(batch) or 1,))
    DataAnalyzer(dataset, save_path=tmp_path, **options, **functions).run_map_reduce()
    assert repr(seen) == repr(list(DataLoader(dataset, **options)))


def test_a_metric_that_changes_its_batch_leaves_the_dataset_alone(tmp_path):
    np.save(tmp_path / "table.npy", TABLE.numpy())
    for dataset in (TABLE.clone(), TABLE.numpy().copy(), np.load(tmp_path / "table.npy", mmap_mode="r")):
        DataAnalyzer(
            dataset, save_path=tmp_path, **metrics(m=lambda batch: batch.zero_()[:, 0])
        ).run_map_reduce()
        assert dataset.tolist() == TABLE.tolist()


@pytest.mark.parametrize(
    "wrap", [same, torch.Tensor.numpy, TensorDataset, lambda values: Subset(values, list(range(len(values))))]
)
def test_no_python_code_runs_for_each_sample_of_a_dataset_that_can_be_sliced(tmp_path, wrap):
    def steps(count):
        functions = metrics(m=lambda batch: batch[0] if isinstance(batch, list) else batch)
        analyzer = DataAnalyzer(wrap(torch.arange(count)), batch_size=count, save_path=tmp_path, **functions)
        events, earlier = [], sys.gettrace()
        sys.settrace(trace := lambda *_: events.append(None) or trace)
        try:
            analyzer.run_map_reduce()
        finally:
            sys.settrace(earlier)
        return len(events)

    few = steps(100)
    assert steps(50_000) < few + 5000


def test_memory_stays_under_64_bytes_a_sample_even_when_every_value_is_distinct(tmp_path):
    values = np.random.default_rng(0).random(500_000)
    analyzer = DataAnalyzer(values, batch_size=256, save_path=tmp_path, **metrics(m=same))
    tracemalloc.start()
    try:
        analyzer.run_map_reduce()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64 * len(values)


def test_the_workers_are_processes_that_run_at_once(tmp_path):
    barrier = multiprocessing.Barrier(3)

    def pid(batch):
        barrier.wait(60)
        return [os.getpid()]

    DataAnalyzer(range(3), num_threads=3, save_path=tmp_path, **metrics(m=pid)).run_map_reduce()
    pids = rows(tmp_path, "m", "index_to_metric")
    assert len(pids) == 3
    assert [os.getpid()] not in pids


def test_it_works_with_a_fork_server(tmp_path):
    with start_method("forkserver"):
        DataAnalyzer(tokens(10), num_threads=2, batch_size=3, save_path=tmp_path, **BOTH).run_map_reduce()
    assert tree(tmp_path) == expected_for_tokens(TABLE, distributed=False)


@pytest.mark.slow
def test_a_metric_that_cannot_use_its_device_after_a_fork_is_run_by_spawned_workers(tmp_path, caplog):
    functions = metrics(seqlen=refuse_a_fork, hist=(histogram,))
    DataAnalyzer(tokens(10), num_threads=2, batch_size=3, save_path=tmp_path, **functions).run_map_reduce()
    assert tree(tmp_path) == expected_for_tokens(TABLE, distributed=False)
    assert "starts again in spawned ones" in caplog.text


@pytest.mark.parametrize(
    ("view", "copies"),
    [
        (lambda path: np.load(path, mmap_mode="r"), 0),
        (lambda path: np.load(path, mmap_mode="r")[5:], 1),
        (lambda path: np.load(path, mmap_mode="c").__iadd__(1), 1),
        (lambda path: Subset(np.load(path), [3, 1]), 1),
    ],
)
def test_workers_that_are_not_forked_share_a_large_array(tmp_path, view, copies):
    np.save(tmp_path / "table.npy", np.asfortranarray(np.arange(300_000).reshape(-1, 3)))
    dataset, folder = view(tmp_path / "table.npy"), tmp_path / "pickles"
    folder.mkdir()
    paths = [folder / name for name in "abc"]
    serialization.pack(DataAnalyzer(dataset, **metrics(m=same))._plan(0, 1), paths, "spawn")
    assert round(sum(path.stat().st_size for path in folder.iterdir()) / 2.4e6) == copies
    for path in paths:
        assert serialization.unpack(path, "spawn").dataset[1].tolist() == dataset[1].tolist()


def test_a_lambda_under_spawn_gets_advice(tmp_path):
    analyzer = DataAnalyzer(TABLE.numpy(), num_threads=2, save_path=tmp_path, **metrics(m=lambda batch: 1))
    with start_method("spawn"), pytest.raises(ValueError, match="Define the functions at the top level"):
        analyzer.run_map_reduce()


@pytest.mark.slow
def test_a_script_without_a_main_guard_under_spawn_gets_advice_and_does_not_hang(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import multiprocessing\n"
        "if __name__ != '__main__':\n"
        "    multiprocessing.Process().start()  # what the lines below come to, without their imports\n"
        "import numpy\n"
        "from rankwise.analyzer import DataAnalyzer\n"
        "multiprocessing.set_start_method('spawn')\n"
        "DataAnalyzer(numpy.arange(10**6), num_threads=2, metric_names=['m'], metric_functions=[abs],\n"
        "             metric_types=['single_value_per_sample']).run_map_reduce()\n"
    )
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "needs an `if __name__ == '__main__':` guard" in done.stderr


def test_the_first_rank_shows_the_progress_of_all(ranks, tmp_path):
    def analyze():
        import contextlib
        import io

        with contextlib.redirect_stderr(io.StringIO()) as log, start_method("fork"):
            DataAnalyzer(
                tokens(1200), num_threads=2, batch_size=64, save_path=tmp_path, **BOTH
            ).run_map_reduce()
        return log.getvalue()

    first, second = ranks(2).run(analyze)
    assert "100% 1,200/1,200 samples" in first
    assert "\x1b" not in first
    assert second == ""


def test_on_a_terminal_the_bar_is_redrawn_as_the_map_goes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rankwise.analyzer._distributed.progress._REDRAW_SECONDS", 0)
    DataAnalyzer(TABLE, batch_size=4, save_path=tmp_path, **BOTH).run_map_reduce()
    shown = capsys.readouterr()
    assert list(dict.fromkeys(re.findall(r"(\d+)/10 samples", shown.err))) == ["0", "4", "8", "10"]
    assert shown.out == ""
