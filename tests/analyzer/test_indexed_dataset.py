import os
import pickle
import random
import resource
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rankwise.analyzer import DataAnalyzer, IndexedDataset, MMapIndexedDataset, load_metric
from rankwise.analyzer._storage.format import PairWriter
from support.analyzer import SAMPLES, add_up, metrics, pair, same, tree

TABLE = [[1, 2, 3], [], [400], [5, 6]]


def store(folder, table=TABLE, letter="H"):
    for name, content in pair("data", table, letter).items():
        Path(folder, name).write_bytes(content)
    return Path(folder, "data")


def patch(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize("options", [{}, {"skip_warmup": True}])
def test_it_also_has_the_name_and_methods_of_deepspeeds_reader(tmp_path, options):
    assert not MMapIndexedDataset.exists(tmp_path / "data")
    dataset = MMapIndexedDataset(path=store(tmp_path), **options)
    assert MMapIndexedDataset.exists(tmp_path / "data")
    assert ([row.tolist() for row in dataset], dataset.size(3)) == (TABLE, 2)
    assert (dataset.get(0, 1).tolist(), dataset.get(0, offset=1, length=1).tolist()) == ([2, 3], [2])
    with pytest.raises(IndexError, match="Row 0 has 3 elements"):
        dataset.get(0, 2, 2)
    stored = np.frombuffer((tmp_path / "data.idx").read_bytes(), "<i8", offset=34 + 12 * len(TABLE))
    assert dataset.get_doc_idx().tolist() == stored.tolist() != []
    dataset.set_doc_idx(np.array([0, 4]))
    copy = pickle.loads(pickle.dumps(dataset))
    assert (copy.doc_idx.tolist(), copy.get(2).tolist()) == ([0, 4], [400])


def test_it_is_a_sequence_of_rows(tmp_path):
    dataset = IndexedDataset(store(tmp_path))
    assert len(dataset) == 4
    assert [row.tolist() for row in dataset] == TABLE
    assert dataset[-1].tolist() == dataset[np.uint8(3)].tolist() == [5, 6]
    assert [row.tolist() for row in dataset[::-2]] == TABLE[::-2]
    assert dataset.dtype == np.uint16
    assert dataset.sizes.tolist() == [3, 0, 1, 2]
    dataset[0].fill(9)
    assert dataset[0].tolist() == [1, 2, 3]
    for row in (4, -5):
        with pytest.raises(IndexError, match="has 4 rows"):
            dataset[row]


def test_either_file_name_opens_the_pair(tmp_path):
    store(tmp_path)
    assert len(IndexedDataset(tmp_path / "data.idx")) == len(IndexedDataset(f"{tmp_path}/data.bin")) == 4


@pytest.mark.parametrize("table", [[], [[], []]])
def test_an_empty_bin_file_opens(tmp_path, table):
    dataset = IndexedDataset(store(tmp_path, table))
    assert [row.tolist() for row in dataset] == np.asarray(dataset).tolist() == table


def test_rows_of_one_length_are_a_matrix(tmp_path):
    dataset = IndexedDataset(store(tmp_path, [[1, 2], [3, 4], [5, 6]]))
    assert np.asarray(dataset).tolist() == [[1, 2], [3, 4], [5, 6]]
    assert np.shares_memory(np.asarray(dataset, dataset.dtype), np.asarray(dataset, dataset.dtype))
    assert np.array(dataset, dataset.dtype).flags.writeable


READERS = {
    "row": lambda dataset: dataset[0],
    "slice": lambda dataset: np.concatenate(dataset[:]),
    "iteration": lambda dataset: next(iter(dataset)),
    "reversed": lambda dataset: next(reversed(dataset)),
    "get": lambda dataset: dataset.get(0, 0, 3),
    "matrix": lambda dataset: np.array(dataset)[0],
    "pickled": lambda dataset: pickle.loads(pickle.dumps(dataset))[0],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [IndexedDataset, MMapIndexedDataset])
@pytest.mark.parametrize("letter", "bBhHiIqQ")
def test_integers_are_safe_to_index_and_compute_with_however_they_are_read(tmp_path, kind, letter):
    dataset = kind(store(tmp_path, [[2, 0, 1]], letter))
    for name, read in READERS.items():
        assert torch.tensor([10, 20, 30])[read(dataset)].tolist() == [30, 10, 20], name
        assert (read(dataset) * 2**40 - 1).tolist() == [2**41 - 1, -1, 2**40 - 1], name
    assert np.asarray(dataset).dtype == np.int64
    assert (dataset.sizes * 2**40).tolist() == [3 * 2**40]


def test_one_value_beyond_int64_keeps_every_row_unsigned_and_exact(tmp_path, monkeypatch):
    monkeypatch.setattr("rankwise.analyzer._indexed._CHECKED_AT_ONCE", 2)
    table = [[2**62 + 1], [7], [3], [4], [2**63]]
    dataset = IndexedDataset(store(tmp_path, table, "Q"))
    assert np.concatenate([dataset[0], dataset[4]]).tolist() == [2**62 + 1, 2**63]
    assert np.asarray(dataset).tolist() == table


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([3, 255, 0], np.int64),
        ([True, False], np.int64),
        ([-5], np.int64),
        ([2**63 - 1, 1], np.int64),
        ([2**64 - 1, 1], np.uint64),
        ([0.25, -1.5], np.float64),
    ],
)
def test_load_metric_gives_each_samples_value_by_position(tmp_path, values, dtype):
    options = {"collate_fn": list, "sample_indices": range(len(values), 0, -1), "save_path": tmp_path}
    DataAnalyzer(values, **options, **metrics(m=same)).run_map_reduce()
    loaded = load_metric(save_path=str(tmp_path), metric_name="m")
    assert (loaded.tolist(), loaded.dtype, loaded.flags.writeable) == (values, dtype, True)


def test_load_metric_reads_stored_files():
    assert load_metric(SAMPLES / "deepspeed", "seqlen").tolist() == [4, 2, 6, 2, 1, 4, 4, 6, 3, 1]
    assert load_metric(SAMPLES / "float", "single").dtype == np.float64


def test_load_metric_says_what_it_found_instead(tmp_path):
    analyzer = DataAnalyzer(torch.arange(3), save_path=tmp_path, **metrics(seqlen=same, total=(add_up,)))
    analyzer.run_map()
    with pytest.raises(FileNotFoundError, match="only part files: call run_reduce"):
        load_metric(tmp_path, "seqlen")
    analyzer.run_reduce()
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'seqlen'\? Choices: seqlen\."):
        load_metric(tmp_path, "seq_len")
    with pytest.raises(FileNotFoundError, match="Give the analyzer's save_path"):
        load_metric(tmp_path / "seqlen", "seqlen")
    with pytest.raises(ValueError, match=r"is a total.*IndexedDataset\(.*total_metric_value"):
        load_metric(tmp_path, "total")


def test_ragged_rows_are_not_a_matrix(tmp_path):
    with pytest.raises(ValueError, match="row 0 has 3 elements, and row 1 has 0"):
        np.asarray(IndexedDataset(store(tmp_path)))


def test_it_pickles_as_its_path(tmp_path):
    sent = pickle.dumps(IndexedDataset(store(tmp_path, [[7] * 10_000])))
    assert len(sent) < 1000
    assert pickle.loads(sent)[0].sum() == 70_000


@pytest.mark.parametrize(("code", "width", "size"), [(1, 1, 2**30), (8, 8, 2**23)], ids=["uint8", "uint64"])
def test_a_huge_pair_is_mapped_and_not_loaded(tmp_path, code, width, size):
    count, row_bytes = 4, size * width
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, 0)
    index += struct.pack("<4i4q", *[size] * count, *range(0, count * row_bytes, row_bytes))
    (tmp_path / "data.idx").write_bytes(index)
    (tmp_path / "data.bin").touch()
    patch(
        tmp_path / "data.bin", count * row_bytes - width, (7).to_bytes(width, "little")
    )  # the rest is a hole
    before = psutil.Process().memory_info().rss
    dataset = MMapIndexedDataset(tmp_path / "data", skip_warmup=True)
    assert (dataset.get(3, size - 2).tolist(), dataset.size(3)) == ([0, 7], size)
    assert psutil.Process().memory_info().rss - before < 100e6


@pytest.mark.parametrize("suffix", ["idx", "bin"])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, suffix):
    prefix = store(tmp_path)
    path = tmp_path / f"data.{suffix}"
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=f"{path} is truncated"):
            IndexedDataset(prefix)


@pytest.mark.parametrize(
    ("suffix", "offset", "content", "complaint"),
    [
        ("idx", 0, b"PK\x03\x04", "data.idx is not the index of an indexed dataset"),
        ("idx", 0, b"TNTIDX\0\0", "data.idx is not the index of an indexed dataset"),
        ("idx", 9, b"\x02", "data.idx has format version 2"),
        ("idx", 17, b"\x09", "data.idx has the unknown dtype code 9"),
        ("idx", 17, b"\x20", "data.idx has the unknown dtype code 32"),
        ("idx", 0, b"RWFLOAT", "data.idx has the unknown dtype code 6"),
        ("idx", 18, b"\xff" * 8, "data.idx is truncated"),
        ("idx", 200, b"\0", "data.idx is too long"),
        ("idx", 50, b"\x02", "data.idx is damaged: row 0"),
        ("bin", 12, b"\0\0", "data.bin is too long"),
    ],
)
def test_a_foreign_file_is_refused_by_name(tmp_path, suffix, offset, content, complaint):
    prefix = store(tmp_path)
    patch(f"{prefix}.{suffix}", offset, content)
    with pytest.raises(ValueError, match=complaint):
        IndexedDataset(prefix)


def test_a_damaged_row_is_refused_when_it_is_read(tmp_path):
    prefix = store(tmp_path)
    patch(f"{prefix}.idx", 34 + 2 * 4, struct.pack("<i", 2))
    dataset = IndexedDataset(prefix)
    assert dataset[0].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"data\.idx is damaged: row 2"):
        dataset[2]


def test_a_missing_file_or_a_pipe_is_named(tmp_path):
    prefix = store(tmp_path)
    os.remove(f"{prefix}.bin")
    with pytest.raises(FileNotFoundError, match=r"data\.bin"):
        IndexedDataset(prefix)
    os.mkfifo(f"{prefix}.bin")
    with pytest.raises(ValueError, match=r"data\.bin is not a regular file"):
        IndexedDataset(prefix)


@given(
    table=st.lists(st.lists(st.integers(0, 127), max_size=5), max_size=8),
    letter=st.sampled_from("bBhHiIqQfd"),
    piece=st.integers(1, 5),
)
def test_the_writer_gives_the_documented_bytes_however_it_is_fed(tmp_path_factory, table, letter, piece):
    folder = tmp_path_factory.mktemp("pair")
    writer = PairWriter(folder / "data", np.dtype(letter), len(table))
    elements = np.array([element for row in table for element in row])
    ends = np.cumsum([len(row) for row in table])
    for first in range(0, max(len(elements), len(ends)), piece):
        writer.add_ends(ends[first : first + piece])
        writer.add_elements(elements[first : first + piece])
    writer.finish()
    assert tree(folder) == pair("data", table, letter)
    assert [row.tolist() for row in IndexedDataset(folder / "data")] == table


def test_the_writer_refuses_a_row_that_the_index_cannot_describe(tmp_path):
    writer = PairWriter(tmp_path / "data", np.dtype("u1"), 2)
    writer.add_ends(np.array([2**31 - 1]))
    with pytest.raises(ValueError, match="2,147,483,648 elements"):
        writer.add_ends(np.array([2**32 - 1]))


def mutate(index, chance):
    index = bytearray(index)
    extremes = [0, 1, 2, 8, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63 - 1, 2**63, 2**64 - 8, 2**64 - 1]
    count = struct.unpack_from("<Q", index, 18)[0]
    fields = [(9, 8), (17, 1), (18, 8), (26, 8)]
    fields += [(34 + 4 * row, 4) for row in range(count)] + [
        (34 + 4 * count + 8 * row, 8) for row in range(count)
    ]
    for _ in range(chance.randint(1, 3)):
        at, (offset, width), way = chance.randrange(len(index) + 1), chance.choice(fields), chance.random()
        if way < 0.4:
            index[offset : offset + width] = chance.choice(extremes).to_bytes(8, "little")[:width]
        elif way < 0.7:
            index[offset : offset + 1] = [chance.randrange(16)]
        elif way < 0.9:
            index[at : at + 1] = chance.randbytes(1)
        else:
            index[at : at + chance.randrange(64)] = chance.randbytes(chance.randrange(16))
    return index


def fuzz(folder, seed, cases):
    """Runs in a process of its own, whose processor time and address space are capped."""
    used = psutil.Process()
    for limit, cap in (
        (resource.RLIMIT_AS, used.memory_info().vms + 256 * 2**20),
        (resource.RLIMIT_CPU, int(sum(used.cpu_times()[:2])) + 60),
    ):
        resource.setrlimit(limit, (cap, cap))
    chance, prefix = random.Random(seed), Path(folder, "data")
    originals = [
        (path.read_bytes(), path.with_suffix(".bin").read_bytes()) for path in sorted(SAMPLES.rglob("*.idx"))
    ]
    read = refused = 0
    tracemalloc.start()
    with open(f"{prefix}.idx", "wb", 0) as index_file, open(f"{prefix}.bin", "wb", 0) as data_file:
        for case in range(cases):
            index, data = chance.choice(originals)
            for file, content in ((index_file, mutate(index, chance)), (data_file, data)):
                os.pwrite(file.fileno(), content, 0)
                file.truncate(len(content))
            for take in (list, np.asarray):
                try:
                    dataset = IndexedDataset(prefix)
                    content = b"".join(row.astype(dataset.dtype).tobytes() for row in take(dataset))
                except ValueError as error:
                    complaint = str(error)
                else:
                    assert content == data, f"case {case} was misread"
                    read += 1
                    continue
                assert str(prefix) in complaint, f"case {case}: {complaint}"
                refused += 1
    return read, refused, tracemalloc.get_traced_memory()[1]


def test_a_fuzzed_index_is_read_whole_or_refused_by_name_in_bounded_time_and_memory(tmp_path, fresh_ranks):
    [(read, refused, peak)] = fresh_ranks(1).run(fuzz, tmp_path, 20_260_101, 4000)
    assert read > 100
    assert refused > 4000
    assert peak < 8e6
