"""Which small calls on a device are timed, and what the others are taken to have cost."""

import random

import numpy as np
import pytest

from rankwise._capture.calls.device.budget import Runs, Sample, in_sample
from rankwise.logging._model.operations import CODES
from rankwise.logging._model.records import NEVER, Call

US, MS = 10**3, 10**6


def call(issued=1, nbytes=16, group=0, op="all_reduce", latency=0, lead_us=0):
    made = Call(issued, issued, 0, nbytes, group, -1, 0, 0, 0, lead_us, 0, 0, CODES[op], 0)
    made.end = issued + latency if latency else 0
    return made


class Feed:
    """Timed calls that follow each other on the device."""

    def __init__(self):
        self.sample, self.now = Sample(), 1

    def add(self, count, gap=50 * US, latency=20 * US, calls=1, **fields):
        for _ in range(count):
            self.now += gap
            self.sample.add(call(self.now - latency, latency=latency, **fields), gap, calls)
        return self.sample.suffices

    def estimate(self):
        end = self.sample.estimate(made := call(self.now), self.now + 7)
        assert made.start == self.now + 7
        return end - made.start, made.lead_us


@pytest.mark.parametrize("period", [1, 2, 3, 7, 63, 64, 100, 128, 256])
def test_the_sample_meets_each_position_of_a_step_equally_often(period):
    first = random.Random(period).randrange(10**9)
    taken = np.array([in_sample(first + index) for index in range(period * 3200)]).reshape(-1, period)
    assert taken.mean() == pytest.approx(1 / 64, rel=0.02)
    assert taken.sum(axis=0) == pytest.approx(np.full(period, 50), rel=0.3)


@pytest.mark.parametrize(
    ("second", "continues"),
    [
        ({}, True),
        ({"nbytes": 2**16}, True),
        ({"nbytes": 2**16 + 1}, False),
        ({"issued": 300 * US}, False),
        ({"group": 1}, False),
        ({"op": "send"}, False),
        ({"op": "barrier"}, False),
    ],
)
def test_only_small_collectives_close_behind_another_continue_a_run(second, continues):
    runs = Runs()
    assert not runs.is_continued_by(call())
    assert runs.is_continued_by(call(**second)) == continues


def test_one_setting_has_every_call_timed(monkeypatch):
    monkeypatch.setenv("RANKWISE_TIME_ALL_CALLS", "1")
    runs = Runs()
    assert [runs.is_continued_by(call()) for _ in range(3)] == [False] * 3


def test_a_sample_suffices_once_it_is_full_and_its_calls_are_dense():
    assert [(feed := Feed()).add(1023), feed.add(1)] == [False, True]
    assert not feed.add(1024, gap=600 * US)


@pytest.mark.parametrize(("lead_us", "estimated"), [(0, 0), (5, 5), (NEVER, NEVER)])
def test_an_estimate_has_the_samples_latency_and_exposed_time(lead_us, estimated):
    (feed := Feed()).add(1024, lead_us=lead_us)
    assert feed.estimate() == (20 * US, estimated)


def test_one_hiccup_is_not_scaled_up_but_a_wait_that_recurs_is():
    (feed := Feed()).add(1, gap=MS, latency=MS)
    feed.add(1023)
    assert feed.estimate()[0] == 20 * US
    for _ in range(16):
        feed.add(1, gap=MS, latency=660 * US)
        feed.add(63)
    assert feed.estimate()[0] == 30 * US


def test_a_pause_among_counted_calls_has_every_call_timed_for_fifty_times_as_long():
    (feed := Feed()).add(1024)
    assert feed.add(1, gap=64 * 50 * US + 5 * MS, calls=64)
    assert not feed.add(1, gap=100 * MS, calls=64)
    assert not feed.add(3500 * MS // (50 * US))
    assert feed.add(1000 * MS // (50 * US))
