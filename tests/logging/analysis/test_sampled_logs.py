"""Logs in which only bursts of calls have times, as on Gaudi."""

import dataclasses

import numpy as np
import pytest

from rankwise._capture.calls.device.sampled_timer import is_sampled
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import Timing
from support.synthetic import Plan, simulate


def sampled(log):
    calls = log.calls.copy()
    has_time = np.vectorize(is_sampled)(calls["number"])
    calls["timing"] = np.where(has_time, Timing.DEVICE, Timing.UNTIMED)
    calls["end"] = np.where(has_time, calls["end"], calls["start"] + 1)
    return dataclasses.replace(log, calls=calls, profile=None)


LAYOUTS = [
    {"data": 2},
    {"data": 4, "buckets": 6},
    {"data": 4, "buckets": 25},
    {"data": 2, "tensor": 2},
    {"data": 2, "tensor": 2, "pipeline": 2},
    {"data": 1, "pipeline": 4},
]


@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_sample_gives_the_verdict_that_all_calls_give(layout, marks_steps):
    plan = Plan(**layout, steps=400, marks_steps=marks_steps)
    healthy = analyse(Job.of(list(map(sampled, simulate(plan)))))
    assert (healthy.stragglers.verdict, healthy.problems, healthy.findings) == ("none", (), ())
    logs = simulate(
        dataclasses.replace(plan, delays={0: lambda step: 30 if plan.size == plan.pipeline else 15})
    )
    whole, sample = analyse(Job.of(logs)), analyse(Job.of(list(map(sampled, logs))))
    assert sample.stragglers.ranks == whole.stragglers.ranks == (0,)
    if "pipeline" not in layout:  # a sample cannot be replayed, so there the cost is an upper bound
        assert sample.stragglers.lost_share == pytest.approx(whole.stragglers.lost_share, rel=0.4)
    if marks_steps:
        assert sample.mean_steps.avg_step_ms == pytest.approx(whole.mean_steps.avg_step_ms, rel=0.05)
        assert sample.mean_steps.comm_share is None
