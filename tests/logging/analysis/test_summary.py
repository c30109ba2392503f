"""The arithmetic of the summary, and its bounded memory, on made-up calls."""

import gc
import itertools
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise._common import words
from rankwise.logging._analysis.rows import percentile, trimmed_mean
from rankwise.logging._model.records import Timing
from rankwise.logging._model.spans import covered, disjoint
from rankwise.logging._model.totals import MAX_SIZES_PER_NAME
from rankwise.logging._recording.recorder import BATCH, MAX_NAMES
from support.feed import Feed


def test_averages_leave_out_a_tenth_at_each_end():
    feed = Feed(100)
    for milliseconds in (1, 2, 2, 2, 2, 4, 4, 4, 4, 500):
        feed.add(10**6, milliseconds * 10**6)
    assert feed.rows()["all_reduce"][10**6] == {
        "count": 10,
        "total_latency_ms": 525,
        "avg_latency_ms": 3,
        "tput_avg_gbps": 3,  # 8 million bits in 2 ms and in 4 ms
        "busbw_avg_gbps": 4.5,
        "msg_size_bytes": 10**6,
        "msg_size_str": "976.56 KB",
        "p50_latency_ms": 3,
        "p99_latency_ms": pytest.approx(455.36),
        "total_bytes": 10**7,
        "untimed": 0,
        "estimated": 0,
    }


def test_beyond_the_window_totals_stay_exact_and_the_rest_close():
    feed, latencies = Feed(50), np.random.default_rng(0).lognormal(13, 1, 5000).astype(int)
    for latency in latencies.tolist():
        feed.add(64, latency)
    row = feed.rows()["all_reduce"][64]
    assert (row["count"], row["total_latency_ms"]) == (5000, pytest.approx(latencies.sum() / 1e6, rel=1e-12))
    assert row["avg_latency_ms"] == pytest.approx(np.sort(latencies)[500:-500].mean() / 1e6, rel=0.01)
    assert row["p99_latency_ms"] == pytest.approx(np.quantile(latencies, 0.99) / 1e6, rel=0.09)
    count, recent, *_ = feed.logger.get_raw_data()["all_reduce"][64]
    assert (count, recent) == (5000, (latencies[-50:] / 1e6).tolist())


def test_sizes_beyond_the_cap_fold_into_ranges_and_nothing_is_lost():
    feed = Feed(10)
    for nbytes in range(1, 5001):
        feed.add(nbytes, 1000)
    rows = feed.rows()["all_reduce"]
    assert list(rows)[:MAX_SIZES_PER_NAME] == list(range(1, 65))
    assert list(rows)[MAX_SIZES_PER_NAME:] == [
        127,
        128,
        255,
        256,
        511,
        512,
        1023,
        1024,
        2047,
        2048,
        4095,
        4096,
        8191,
    ]
    assert (rows[2047]["count"], rows[2047]["msg_size_str"]) == (1023, "1.0 KB to 2.0 KB")
    assert sum(row["total_bytes"] for row in rows.values()) == 5000 * 5001 // 2


def test_memory_is_flat_though_every_call_has_a_new_size_and_name():
    feed, sizes = Feed(1000), itertools.count(10**6)

    def used_after(calls):
        for nbytes in itertools.islice(sizes, calls):
            feed.add(nbytes, 1000, name=f"step {nbytes}")
        gc.collect()  # empties the free lists too
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        settled, later = used_after(2 * BATCH), used_after(12 * BATCH)
    finally:
        tracemalloc.stop()
    assert later - settled < 50_000
    assert len(feed.rows()) <= MAX_NAMES
    assert feed.logger.get_total_operations() == 14 * BATCH


def test_an_unfinished_call_outlives_the_window_and_belongs_to_the_epoch_that_began_it():
    feed = Feed(2)
    call = feed.add(8, 0)
    for _ in range(5):
        feed.add(4, 1000)
    assert (feed.rows()["all_reduce"][8]["count"], feed.rows()["all_reduce"][8]["untimed"]) == (1, 1)
    feed.logger.reset_data()
    call.finish(Timing.FUTURE, time.perf_counter_ns())
    assert feed.rows() == {}


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 30)), min_size=1, max_size=8))
def test_the_window_holds_the_latest_calls_through_any_resizing(rounds):
    feed, expected, sizes = Feed(5), [], itertools.count(1)
    for window, calls in rounds:
        feed.recorder.resize(window)
        for nbytes in itertools.islice(sizes, calls):
            feed.add(nbytes, 1)
            expected.append(nbytes)
        feed.recorder.flush()
        expected = expected[-window:]
        assert feed.recorder.latest(99)["bytes"].tolist() == expected


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(1, 20)), min_size=1), st.floats(0, 1))
def test_weighted_figures_equal_those_of_the_repeated_values(pairs, share):
    values, counts = (np.array(column) for column in zip(*pairs, strict=True))
    repeated = sorted(np.repeat(values, counts).tolist())
    cut = round(len(repeated) * 0.1)
    assert trimmed_mean(values, counts) == pytest.approx(np.mean(repeated[cut : len(repeated) - cut]))
    assert trimmed_mean(np.array(repeated)) == pytest.approx(trimmed_mean(values, counts))
    assert percentile(values, counts, share) == pytest.approx(np.quantile(repeated, share), abs=1e-6)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(-3, 15)), min_size=1))
def test_overlapping_spans_count_each_moment_once(spans):
    begins, ends = np.array([(begin, begin + length) for begin, length in spans]).T
    ticks = {tick for begin, end in zip(begins, ends, strict=True) for tick in range(begin, end)}
    moments = np.arange(-2, 60)
    assert covered(begins, ends, moments).tolist() == [
        sum(tick < moment for tick in ticks) for moment in moments
    ]
    parts = [tick for begin, end in zip(*disjoint(begins, ends), strict=True) for tick in range(begin, end)]
    assert sorted(parts) == sorted(ticks)


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([3], "rank 3"),
        ([1, 0], "ranks 0 and 1"),
        ([0, 1, 2, 5, 7, 8, 9], "ranks 0-2, 5 and 7-9"),
        (range(0, 2000, 2), "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 992 more"),
    ],
)
def test_ranks_read_as_ranges(ranks, text):
    assert words.ranks(ranks) == text
