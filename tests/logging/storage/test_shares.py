"""A job so large that only a share of each rank's log is read gets the verdict that the whole logs give."""

import dataclasses

import numpy as np
import pytest

from rankwise.logging import load
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.records import Timing
from rankwise.logging._storage import shares
from rankwise.logging._storage.liveness import Liveness
from rankwise.logging._storage.reader import read_run
from support.synthetic import Plan, prolonged, rank_log, simulate, write_run

STEPS, WINDOW = 600, 2500
LATE = {5: lambda _: 30}


@pytest.fixture(autouse=True)
def _as_in_the_largest_job(monkeypatch):
    monkeypatch.setattr(shares, "_MAX_CALLS", 0)
    monkeypatch.setattr(shares, "_MAX_ROWS", 0)


def long_run(steps=STEPS, **plan):
    return list(prolonged(simulate(Plan(steps=23, delays_in="input", **plan)), steps, WINDOW))


def whole_and_share(folder):
    runs = read_run(folder, all_calls=True, all_steps=True), read_run(folder)
    return [summary_of(run, analyse(run.job)) for run in runs]


def assert_same_findings(whole, share, within=0.04):
    assert share.stragglers.ranks == whole.stragglers.ranks
    assert [(own.cause, own.ranks) for own in share.findings] == [
        (own.cause, own.ranks) for own in whole.findings
    ]
    assert share.recoverable_share == pytest.approx(whole.recoverable_share, abs=within)


@pytest.mark.parametrize("version", [2, 3])
def test_the_slow_rank_and_the_totals_are_the_same(tmp_path, version):
    write_run(tmp_path, long_run(data=4, tensor=2, buckets=4, delays=LATE), WINDOW, version)
    whole, share = whole_and_share(tmp_path)
    assert share.stragglers.ranks == (5,)
    assert_same_findings(whole, share)
    assert share.summary == whole.summary
    assert sum(row.count for row in share.summary["all_reduce"].values()) == 8 * 6 * STEPS
    assert vars(share.time_s) == pytest.approx(vars(whole.time_s), rel=1e-5)
    assert share.steps.avg_comm_ms == pytest.approx(whole.steps.avg_comm_ms, rel=0.1)
    [note] = share.metadata.notes
    assert note.startswith("Only 128 of each rank's latest calls were read")
    assert not whole.metadata.notes


def test_load_gives_every_call_and_every_row(tmp_path):
    logs = long_run(data=2, buckets=8)
    write_run(tmp_path, logs, WINDOW)
    assert len(load(tmp_path)["rank"]) == 2 * WINDOW
    assert len(load(tmp_path, "steps")["rank"]) == 2 * len(logs[0].profile.history)
    assert all(len(log.profile.history) <= 64 for log in read_run(tmp_path).job.logs)


@pytest.mark.parametrize("delays", [{}, {1: lambda _: 30}])
@pytest.mark.parametrize("calls", [2, 7])
def test_a_pipeline_is_known_from_less_than_a_step(tmp_path, monkeypatch, delays, calls):
    """Its stages differ, and must not be taken for slow ranks; nor its bubbles for transfers."""
    monkeypatch.setattr(shares, "_FEW_CALLS", calls)
    plan = {"data": 2, "tensor": 2, "pipeline": 3, "stage_work": (1, 1.05, 0.9)}
    write_run(tmp_path, simulate(Plan(**plan, steps=100, delays=delays, delays_in="input")))
    whole, share = whole_and_share(tmp_path)
    assert share.stragglers.ranks == tuple(delays)
    assert_same_findings(whole, share, within=0.1)
    assert share.steps.avg_comm_ms is None
    assert "less than a step" in share.metadata.notes[0]


def test_a_slow_link_is_found_though_the_last_calls_are_no_part_of_training(tmp_path):
    logs = []
    for log in long_run(data=2, tensor=4, slow_link=8):
        after = np.repeat(log.calls[-1:], 200)
        after["step"], after["bytes"] = STEPS, 8
        after["number"] += 1 + np.arange(200)
        after["issued"] = after["start"] = after["end"] = log.taken_at + 1000 * np.arange(1, 201)
        longer = rank_log(0, 1, np.concatenate([log.calls, after]), log.groups)
        logs.append(dataclasses.replace(log, calls=longer.calls, bins=longer.bins, taken_at=longer.taken_at))
    write_run(tmp_path, logs, WINDOW)
    whole, share = whole_and_share(tmp_path)
    assert share.findings[0].cause == "link"
    assert_same_findings(whole, share)


@pytest.fixture
def _still_running(monkeypatch):
    monkeypatch.setattr(Liveness, "as_of_now", lambda self, log, state, path: log)


@pytest.mark.usefixtures("_still_running")
def test_a_running_job_is_read_up_to_a_step_that_all_ranks_have_reached(tmp_path):
    """The later logs are 160 calls ahead, so that their latest have nothing in common with the others'."""
    early, late = (long_run(steps, data=8, buckets=8, delays=LATE) for steps in (STEPS, STEPS + 20))
    write_run(tmp_path, [dataclasses.replace(log, status="running") for log in early[:4] + late[4:]], WINDOW)
    assert {int(log.calls["step"][-1]) for log in read_run(tmp_path).job.logs} == {STEPS - 1}
    whole, share = whole_and_share(tmp_path)
    assert share.stragglers.ranks == (5,)
    assert_same_findings(whole, share)
    assert share.steps.avg_comm_ms == pytest.approx(whole.steps.avg_comm_ms, rel=0.1)


@pytest.mark.usefixtures("_still_running")
@pytest.mark.parametrize("kind", ["missing", "mismatch"])
def test_a_hang_is_the_same(tmp_path, kind):
    """The hosts have queued more calls behind the stuck one than are read of those that finished."""
    logs = []
    for log in long_run(data=4, buckets=8):
        calls, is_culprit = log.calls.copy(), log.identity.rank == 2
        calls["end"][-200:], calls["timing"][-200:], calls["queued"][-199:] = 0, Timing.UNFINISHED, 1
        calls["bytes"][-200] += is_culprit
        calls = calls[:-200] if is_culprit and kind == "missing" else calls
        groups = [dataclasses.replace(group, collectives=0) for group in log.groups]
        hung = rank_log(0, 1, calls, groups, status="running", taken_at=log.taken_at + 600 * 10**9)
        kept = {name: getattr(log, name) for name in ("identity", "clock_origin", "steps", "profile")}
        logs.append(dataclasses.replace(hung, **kept))
    write_run(tmp_path, logs, WINDOW)
    whole, share = whole_and_share(tmp_path)
    assert (share.status, [(own.kind, own.ranks) for own in share.problems]) == ("hung", [(kind, (2,))])
    assert share.problems == whole.problems


def test_a_call_that_failed_after_the_last_step_is_read(tmp_path):
    """Rank 2 never made it. The others caught the error, and exited as if all was well."""
    logs = long_run(data=4, buckets=8)
    for log in logs:
        log.calls["step"][-1], log.calls["timing"][-1] = STEPS, Timing.FAILED
    logs[2] = dataclasses.replace(logs[2], calls=logs[2].calls[:-1])
    logs[2].groups[logs[2].calls["group"][-1]].collectives -= 1
    write_run(tmp_path, logs)
    whole, share = whole_and_share(tmp_path)
    assert (share.status, [own.ranks for own in share.problems]) == ("failed", [(2,)])
    assert share.problems == whole.problems
