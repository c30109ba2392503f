"""`show_straggler` in a job so large that each rank may send only a few of its calls."""

import dataclasses
import gc

import pytest

from rankwise.logging import _comparison
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from rankwise.logging._model.members import compact
from rankwise.logging._storage import shares
from support.synthetic import Plan, simulate


@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize("has_history", [True, False])
def test_the_history_names_the_slow_rank_and_without_one_the_data_is_too_little(
    monkeypatch, has_history, marks_steps
):
    monkeypatch.setattr(shares, "_MAX_CALLS", 0)
    plan = Plan(
        data=8, buckets=50, steps=20, delays={5: lambda _: 30}, delays_in="input", marks_steps=marks_steps
    )
    logs = [log if has_history else dataclasses.replace(log, profile=None) for log in simulate(plan)]
    shared, _ = _comparison._answer([_comparison._encode(_comparison._reduced(log), log) for log in logs])
    stragglers = _comparison._unpacked(shared)["stragglers"]
    if has_history:
        assert (stragglers.ranks, stragglers.lost_share) == ((5,), pytest.approx(30 / 133, abs=0.05))
    else:
        assert stragglers.ranks == (5,) or "too little data" in stragglers.message


def test_each_rank_works_out_the_figures_that_a_report_has_for_it():
    """The world group is no `range`, and must still be one group once it has been sent."""
    logs = simulate(Plan(data=4, tensor=2, steps=20, delays={5: lambda _: 30}, delays_in="input"))
    for log in logs:
        log.groups[0].ranks = compact([0, 1, 4, 5, 2, 3, 6, 7])
    sent = list(map(_comparison._reduced, logs))
    shared, parts = _comparison._answer([_comparison._encode(log, log) for log in sent])
    analysis = analyse(Job.of(logs))
    assert _comparison._unpacked(shared)["stragglers"] == analysis.stragglers
    for at, (log, part) in enumerate(zip(sent, parts, strict=True)):
        own = _comparison._own_figures(log, part + bytes(16))
        assert own["steps"] == analysis.steps_by_rank[at]
        assert sum(row.count for row in own["straggler_analysis"]["all_reduce"].values()) == 1 + 3 * 20
    assert gc.isenabled()
