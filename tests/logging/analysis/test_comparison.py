"""`show_straggler` in a job so large that each rank may send only a few of its calls."""

import dataclasses
import pickle
import zlib

import pytest

from rankwise.logging import _comparison
from support.synthetic import Plan, simulate


@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize("has_history", [True, False])
def test_the_history_names_the_slow_rank_and_without_one_the_data_is_too_little(
    monkeypatch, has_history, marks_steps
):
    monkeypatch.setattr(_comparison, "_MAX_CALLS", 0)
    plan = Plan(
        data=8, buckets=50, steps=20, delays={5: lambda _: 30}, delays_in="input", marks_steps=marks_steps
    )
    logs = [log if has_history else dataclasses.replace(log, profile=None) for log in simulate(plan)]
    shared, _ = _comparison._answer([_comparison._encode(log, log) for log in logs])
    stragglers = pickle.loads(zlib.decompress(shared))["stragglers"]
    if has_history:
        assert (stragglers.ranks, stragglers.lost_share) == ((5,), pytest.approx(30 / 133, abs=0.05))
    else:
        assert stragglers.ranks == (5,) or "too little data" in stragglers.message
