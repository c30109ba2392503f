"""The files, byte for byte against a plain-Python model, however the work is divided."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rankwise.comm as dist
from rankwise.analyzer import DataAnalyzer, DistributedDataAnalyzer
from rankwise.analyzer._distributed import communicator
from rankwise.analyzer._reduce import sort
from support.analyzer import (
    add_up,
    expected_for_tokens,
    expected_index,
    expected_total,
    histogram,
    length,
    metrics,
    outcome,
    output,
    rows,
    same,
    start_method,
    tokens,
    tree,
    unflushed,
)

BOTH = metrics(seqlen=length, hist=(histogram,))
CLASSES = pytest.mark.parametrize("distributed", [False, True], ids=["plain", "distributed"])
INTEGER_TYPES = st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])


def analyze(distributed, dataset, options):
    with start_method("fork"):
        (DistributedDataAnalyzer if distributed else DataAnalyzer)(dataset, **options).run_map_reduce()


@CLASSES
@pytest.mark.parametrize(
    ("size", "threads", "batch_size", "count"),
    [
        (1, 1, 1, 300),
        (2, 1, 4, 300),
        (2, 2, 7, 257),
        (3, 3, 1000, 256),
        (3, 1, 4, 2),
        (3, 2, 4, 1),
        (1, 3, 1, 2),
    ],
)
def test_the_files_are_the_same_for_any_ranks_workers_and_batch_size(
    ranks, tmp_path, distributed, size, threads, batch_size, count
):
    options = BOTH | {"num_threads": threads, "batch_size": batch_size, "save_path": tmp_path}
    ranks(size).run(analyze, distributed, tokens(count), options)
    assert tree(tmp_path) == expected_for_tokens(tokens(count), distributed=distributed)


@pytest.mark.parametrize(("workers", "threads", "count"), [(1, 1, 50), (3, 2, 50), (4, 2, 3)])
def test_workers_that_run_one_after_another_give_the_same_files(tmp_path, workers, threads, count):
    options = BOTH | {"num_workers": workers, "num_threads": threads, "batch_size": 4, "save_path": tmp_path}
    for worker in reversed(range(workers)):
        DataAnalyzer(tokens(count), worker_id=worker, **options).run_map()
    for _ in range(2):
        DataAnalyzer(tokens(count), num_threads_reduce=2, **options).run_reduce()
        assert output(tmp_path) == expected_for_tokens(tokens(count), distributed=False)


@st.composite
def integers(draw, count, unique=False):
    info = np.iinfo(dtype := draw(INTEGER_TYPES))
    ends = st.sampled_from([info.min, info.min + 1, info.max - 1, info.max])
    if unique:
        anything = ends | st.integers(info.min, info.max)
        return np.array(draw(st.lists(anything, min_size=count, max_size=count, unique=True)), dtype)
    pool = draw(st.lists(ends | st.integers(info.min, info.max), min_size=1, max_size=6))
    return np.array(draw(st.lists(st.sampled_from(pool), min_size=count, max_size=count)), dtype)


def analyze_unflushed(*arguments):
    with unflushed():
        analyze(*arguments)


@settings(max_examples=40)
@given(data=st.data(), count=st.integers(1, 20), distributed=st.booleans())
def test_any_values_and_ids_are_sorted_over_three_ranks(ranks, tmp_path_factory, data, count, distributed):
    values, ids = data.draw(integers(count)), data.draw(st.none() | integers(count, unique=True))
    folder = tmp_path_factory.mktemp("sorted")
    options = metrics(m=same) | {"sample_indices": ids, "batch_size": 3, "save_path": folder}
    ranks(3).run(analyze_unflushed, distributed, values, options)
    ids = None if ids is None else ids.tolist()
    assert tree(folder) == expected_index("m", values.tolist(), ids, distributed=distributed)


@pytest.mark.parametrize("distinct", [199, 200, 201, 701])
def test_rows_are_merged_across_ranks_and_pieces(ranks, tmp_path, distinct):
    def in_small_pieces(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(communicator, "_CHUNK_BYTES", 500)
            analyze(*arguments)

    values = np.random.default_rng(distinct).permutation(1000) % distinct - 5
    ranks(3).run(in_small_pieces, True, values, metrics(m=same) | {"batch_size": 1, "save_path": tmp_path})
    assert tree(tmp_path) == expected_index("m", values.tolist(), distributed=True)


def test_the_sort_splits_evenly_even_when_all_values_tie(ranks):
    def size_after_sorting():
        start = dist.get_rank() * 1000
        own = sort.Samples(np.zeros(1000, np.uint8), np.arange(start, start + 1000), start, renumbered=False)
        return len(sort.sort(communicator.Communicator(dist.get_rank(), 3), own, ties_by_id=False).ids)

    assert ranks(3).run(size_after_sorting) == pytest.approx([1000] * 3, abs=30)


@CLASSES
@pytest.mark.parametrize("pack", [lambda v: {"value": v, "other": 0}, lambda v: (v,)], ids=["dict", "tuple"])
def test_ids_count_samples_and_not_fields(ranks, tmp_path, distributed, pack):
    functions = metrics(m=lambda batch: batch["value" if isinstance(batch, dict) else 0])
    options = functions | {"batch_size": 4, "save_path": tmp_path}
    ranks(1).run(analyze, distributed, [pack(value) for value in range(8)], options)
    assert rows(tmp_path, "m", "index_to_sample") == [[0], [1], [2], [3], [4], [5], [6], [7]]


@CLASSES
def test_ids_beyond_the_size_of_the_dataset_are_kept(ranks, tmp_path, distributed):
    options = metrics(m=same) | {"sample_indices": list(range(1000, 1012)), "save_path": tmp_path}
    ranks(2).run(analyze, distributed, torch.zeros(12, dtype=torch.int64), options)
    for kind in ("index_to_sample", "index_to_sample_percentile_merged"):
        assert rows(tmp_path, "m", kind) == [list(range(1000, 1012))]


@pytest.mark.parametrize("field", [lambda i: np.array([i, 7]), lambda i: [i, 7], lambda i: i])
def test_an_index_field_gives_the_ids_and_says_so(tmp_path, field, caplog):
    dataset = [{"value": value, "index": field(900 - at)} for at, value in enumerate([1, 0, 1])]
    options = {"batch_size": 2, "save_path": tmp_path}
    DataAnalyzer(dataset, **metrics(m=lambda batch: batch["value"]), **options).run_map_reduce()
    assert rows(tmp_path, "m", "index_to_sample") == [[899], [900, 898]]
    assert caplog.text.count("are not their positions") == 1


@pytest.mark.parametrize("index", [7, "seven", None])
def test_sample_indices_beats_an_index_field(tmp_path, index, caplog):
    dataset = [{"value": value, "index": index} for value in (1, 0, 1)]
    options = {"sample_indices": range(30, 0, -10), "batch_size": 2, "save_path": tmp_path}
    DataAnalyzer(dataset, **metrics(m=lambda batch: batch["value"]), **options).run_map_reduce()
    assert rows(tmp_path, "m", "index_to_sample") == [[20], [30, 10]]
    assert not caplog.text


@CLASSES
def test_an_id_that_two_ranks_record_is_an_error_on_every_rank(ranks, tmp_path, distributed):
    dataset = [{"value": at, "index": at % 8} for at in range(9)]
    options = metrics(m=lambda batch: batch["value"]) | {"save_path": tmp_path}
    for kinds, message in ranks(3).run(lambda: outcome(lambda: analyze(distributed, dataset, options))):
        assert "ValueError" in kinds
        assert "only 8 distinct ids for 9 samples" in message
    assert tree(tmp_path) == {}


@CLASSES
def test_a_total_beyond_float32_is_exact_with_two_workers(ranks, tmp_path, distributed):
    values = torch.full((11,), 2**24 + 1)
    options = metrics(m=(add_up,)) | {"num_threads": 2, "save_path": tmp_path}
    ranks(2).run(analyze, distributed, values, options)
    assert tree(tmp_path) == expected_total("m", [184_549_387])


@given(data=st.data(), count=st.integers(1, 6))
@unflushed()
def test_an_integer_total_is_exact_or_refused(tmp_path_factory, data, count):
    table = data.draw(integers(2 * count)).reshape(count, 2)
    folder = tmp_path_factory.mktemp("total")
    analyzer = DataAnalyzer(table, save_path=folder, **metrics(m=(lambda batch: batch[0],)))
    try:
        expected = expected_total("m", [sum(column) for column in table.T.tolist()])
    except OverflowError:
        with pytest.raises(ValueError, match="No 64-bit integer type holds the totals of metric 'm'"):
            analyzer.run_map_reduce()
        expected = {}
    else:
        analyzer.run_map_reduce()
    assert tree(folder) == expected


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_float_total_is_the_rounded_exact_sum(ranks, tmp_path, size):
    values = [1e16, 0.1, 3.0, -1e16, 0.7, 1e-3, 1.0]
    options = metrics(m=(add_up,)) | {"save_path": tmp_path}
    ranks(size).run(analyze, True, np.array(values), options)
    assert tree(tmp_path) == expected_total("m", [float(sum(map(Fraction, values)))], "d")


@pytest.mark.parametrize(
    ("dtype", "letter"), [("bfloat16", "f"), ("float16", "f"), ("float32", "f"), ("float64", "d")]
)
def test_floats_are_indexed_like_integers(ranks, tmp_path, dtype, letter):
    values = [2.5, -0.0, math.inf, 0.0, -math.inf, 2.5, -1.0, math.inf]
    losses = torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True)
    ranks(3).run(analyze, True, losses, metrics(m=same) | {"batch_size": 2, "save_path": tmp_path})
    assert tree(tmp_path) == expected_index("m", [v + 0.0 for v in values], distributed=True, letter=letter)


@pytest.mark.parametrize(
    "form",
    [
        lambda b: b[:, None],
        lambda b: b.numpy().astype(">i2"),
        lambda b: b.tolist(),
        list,
        lambda b: b.bool(),
        lambda b: b.to(torch.int8) if len(b) == 2 else b.numpy().astype(np.uint64),
    ],
)
def test_a_result_may_have_any_form_that_holds_a_number_for_each_sample(tmp_path, form):
    DataAnalyzer(
        torch.tensor([1, 0, 1]), batch_size=2, save_path=tmp_path, **metrics(m=form)
    ).run_map_reduce()
    assert tree(tmp_path) == expected_index("m", [1, 0, 1], distributed=False)


def test_a_metric_may_reuse_its_buffer(tmp_path):
    buffer = torch.zeros(1, dtype=torch.int64)
    functions = metrics(m=buffer.copy_, total=(buffer.copy_,))
    DataAnalyzer(torch.arange(4), save_path=tmp_path, **functions).run_map_reduce()
    assert tree(tmp_path) == expected_index("m", [0, 1, 2, 3], distributed=False) | expected_total(
        "total", [6]
    )


@CLASSES
def test_only_the_first_rank_touches_a_disk(ranks, tmp_path, distributed):
    def with_own_folder():
        analyze(distributed, tokens(20), BOTH | {"save_path": tmp_path / str(dist.get_rank())})

    ranks(3).run(with_own_folder)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert tree(tmp_path / "0") == expected_for_tokens(tokens(20), distributed=distributed)


@CLASSES
def test_a_group_without_rank_zero_works(ranks, tmp_path, distributed):
    def in_group():
        group = dist.new_group([1, 2])
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match="Rank 0 is not in comm_group"):
                DistributedDataAnalyzer(tokens(20), comm_group=group, **BOTH)
        elif distributed:
            DistributedDataAnalyzer(
                tokens(20), 7, 1, 5, save_path=tmp_path, comm_group=group, **BOTH
            ).run_map_reduce()
        else:
            DataAnalyzer(tokens(20), save_path=tmp_path, **BOTH).run_map_reduce(group)

    ranks(3).run(in_group)
    assert tree(tmp_path) == expected_for_tokens(tokens(20), distributed=distributed)


@CLASSES
def test_it_starts_the_job_and_each_rank_maps_its_share(fresh_ranks, tmp_path, distributed):
    def record():
        seen = []
        functions = metrics(m=lambda batch: seen.extend(batch.tolist()) or batch)
        analyze(distributed, torch.arange(5), functions | {"batch_size": 4, "save_path": tmp_path})
        return seen

    assert fresh_ranks(2).run(record) == [[0, 1], [2, 3, 4]]
    assert tree(tmp_path) == expected_index("m", [0, 1, 2, 3, 4], distributed=distributed)


def test_run_map_takes_its_share_from_the_launcher_without_a_process_group(fresh_ranks, tmp_path):
    def run_map():
        DataAnalyzer(tokens(9), save_path=tmp_path, **BOTH).run_map()
        return dist.is_initialized()

    assert fresh_ranks(2).run(run_map) == [False, False]
    DataAnalyzer(tokens(9), 2, save_path=tmp_path, **BOTH).run_reduce()
    assert output(tmp_path) == expected_for_tokens(tokens(9), distributed=False)


def add_one_by_one(batch, types, dtypes, functions, state, position):
    for value in batch:
        state[0]["sample_to_metric_builder"].add_item(value)
        state[0]["metric_to_sample_dict"][value].append(value)


@pytest.mark.parametrize("hooks", [{}, {"custom_map_update": add_one_by_one}], ids=["plain", "hooked"])
def test_python_integers_on_both_sides_of_2_to_the_63_are_not_rounded(tmp_path, hooks):
    hashes = [2**64 - 1, 7, 2**63 + 1, 2**63 + 2]
    options = {"batch_size": 2, "collate_fn": list, "sample_indices": hashes, "save_path": tmp_path}
    DataAnalyzer(hashes, **options, **hooks, **metrics(m=same)).run_map_reduce()
    assert rows(tmp_path, "m", "sample_to_metric") == [[value] for value in hashes]
    assert rows(tmp_path, "m", "index_to_sample") == [[value] for value in sorted(hashes)]
