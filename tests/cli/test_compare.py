"""`rankwise compare`, on synthetic runs whose step times are known."""

import dataclasses
import itertools
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from rankwise.cli import main
from rankwise.logging._model.records import Timing
from support.synthetic import Plan, simulate, write_run

SLOW_LOADER = {"delays": {1: lambda _: 30}, "delays_in": "input"}


@pytest.fixture
def compare(tmp_path, capsys):
    """Takes two plans or lists of logs, and gives the exit status, the output and the errors."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def run(*runs, flags=("--json",)):
        logs = (simulate(own) if isinstance(own, Plan) else own for own in runs)
        status = main(["compare", *(str(write_run(next(folders), own)) for own in logs), *flags])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in flags else out, err

    return run


def test_a_mended_loader_shows_in_the_step_its_phases_and_the_findings(compare):
    slow, mended = Plan(noise=0, spread=0, **SLOW_LOADER), Plan(noise=0, spread=0, delays_in="input")
    status, found, _ = compare(slow, mended)
    assert (status, found["verdict"]) == (0, "faster")
    assert found["step_ms"] == pytest.approx({"before": 133, "after": 103}, abs=0.5)
    assert [found["phases_ms"][run]["input"] for run in ("before", "after")] == pytest.approx(
        [7.5, 0], abs=0.1
    )
    assert found["exposed_comm_ms"] == pytest.approx({"before": 3 + 30 * 3 / 4, "after": 3}, abs=0.5)
    assert [(own["cause"], own["ranks"]) for own in found["findings"]["gone"]] == [("input", [1])]
    assert found["findings"]["new"] == []

    text = compare(mended, slow, flags=())[1]
    assert text.startswith("Slower. A step takes 13")
    assert "New: Rank 1 (node-0) waits 30 ms a step more for the data loader" in text


def test_a_finding_on_another_rank_is_new_unless_the_ranks_were_renumbered(compare):
    moved = {"delays": {3: lambda _: 30}, "delays_in": "input"}
    assert compare(Plan(**SLOW_LOADER), Plan(seed=1, **SLOW_LOADER))[1]["findings"] == {"new": [], "gone": []}
    assert compare(Plan(**SLOW_LOADER), Plan(data=8, **moved))[1]["findings"] == {"new": [], "gone": []}
    findings = compare(Plan(**SLOW_LOADER), Plan(**moved))[1]["findings"]
    assert [findings[key][0]["ranks"] for key in ("gone", "new")] == [[1], [3]]


def test_rows_line_up_across_lengths_bucket_sizes_backends_and_numbers_of_ranks(compare):
    after = simulate(Plan(data=4, tensor=4, buckets=3, steps=25))
    after = [
        dataclasses.replace(log, identity=dataclasses.replace(log.identity, backend="mpi")) for log in after
    ]
    before = Plan(data=2, tensor=2)
    found = compare(before, after)[1]
    # A step has two calls of 256 KB among the tensor ranks, and 16 MB for each bucket.
    sums = [found["operations"][run]["all_reduce"] for run in ("before", "after")]
    assert [(own["count"], own["bytes"] / 2**20) for own in sums] == [(3, 16.5), (5, 48.5)]
    assert any("from 4 to 16" in note for note in found["notes"])
    assert "The backend went from gloo to mpi." in found["notes"]
    rows = [" ".join(line.split()) for line in compare(before, after, flags=())[1].splitlines()]
    assert "2 ranks, 2 apart (2) → 4 ranks, 4 apart (4) calls 1.00 3.00 +2.00 +200.0%" in rows


def drifting(seed, step_ms=100):
    """Every rank's steps drift together by 5 ms, and each step keeps 90% of the drift of the one before."""
    shocks = np.random.default_rng(seed).normal(0, 5 * (1 - 0.9**2) ** 0.5, 200)
    drift = list(itertools.accumulate(shocks, lambda last, shock: 0.9 * last + shock))[100:]
    delays = dict.fromkeys(range(2), lambda step: 20 + drift[step])
    return Plan(data=2, steps=100, step_ms=step_ms, seed=seed, delays=delays)


def test_drift_is_noise_and_a_change_beyond_it_is_not(compare):
    assert {compare(drifting(seed), drifting(seed + 50))[1]["verdict"] for seed in range(12)} == {"noise"}
    assert {compare(drifting(seed), drifting(seed + 50, 125))[1]["verdict"] for seed in range(6)} == {
        "slower"
    }
    assert compare(drifting(0), drifting(1), flags=())[1].startswith("Within the noise.")


def with_history(plan, **gauges):
    """Its logs, with these gauges in each step."""
    logs = simulate(dataclasses.replace(plan, delays_in=plan.delays_in or "input"))
    for log in logs:
        for name, value in gauges.items():
            log.profile.history[name] = value
    return logs


@pytest.mark.parametrize("account", ["checkpoint", "evaluation", "other"])
def test_what_is_periodic_is_no_noise_and_its_account_is_named(compare, account):
    def plan(seed, ms, steps=100):
        delays = dict.fromkeys(range(2), lambda step: ms * (step % 30 == 29))
        return Plan(data=2, steps=steps, seed=seed, delays=delays, delays_in=account)

    found = compare(plan(0, 1500), plan(1, 0))[1]
    assert (found["verdict"], found["noise_share"] < 0.05) == ("faster", True)
    [move] = found["moved"]
    assert (move["account"], move["is_periodic"]) == (account, True)
    assert (move["before"], move["after"]) == pytest.approx((3 * 1500 / 98, 0), abs=0.1)
    assert found["steady_ms"] == pytest.approx({"before": 104, "after": 104}, abs=2)
    assert compare(plan(0, 1500), plan(1, 1500))[1]["verdict"] == "noise"
    assert compare(plan(0, 1500), plan(1, 1500, steps=25))[1]["verdict"] == "noise"


def test_one_chance_stop_is_no_change(compare):
    stop = Plan(delays={0: lambda step: 3000 * (step == 20)}, delays_in="other")
    assert compare(stop, Plan(delays_in="other"))[1]["verdict"] == "noise"


def test_the_speed_of_shared_cores_is_not_put_down_to_the_change(compare):
    def plan(step_ms, loader_ms=0):
        crowding = (("backward_without_core", dict.fromkeys(range(4), lambda _: 1)),)
        loader = dict.fromkeys(range(4), lambda _: loader_ms)
        return Plan(step_ms=step_ms, delays=loader, delays_in="input", more_delays=crowding)

    found = compare(plan(100), plan(120))[1]
    assert (found["verdict"], "the speed of the host's shared cores" in found["message"]) == ("noise", True)
    assert compare(plan(100), plan(100, loader_ms=20))[1]["verdict"] == "slower"
    assert compare(plan(100), plan(170))[1]["verdict"] == "slower"
    assert compare(Plan(delays_in="input"), Plan(step_ms=120, delays_in="input"))[1]["verdict"] == "slower"


def test_other_batches_or_ranks_are_judged_by_samples_a_second(compare):
    small, large = with_history(Plan(), samples=8), with_history(Plan(step_ms=480), samples=64)
    status, found, _ = compare(small, large, flags=("--json", "--max-slowdown", "5"))
    assert (status, found["verdict"], found["judged_by"]) == (0, "faster", "samples")
    assert found["change_share"] == pytest.approx(4.8 / 8 - 1, abs=0.01)
    assert found["samples_per_s"]["before"] == pytest.approx(4 * 8 / 0.105, rel=0.02)
    assert "1.67 times as many" in found["message"]
    assert compare(large, small, flags=("--max-slowdown", "5"))[0] == 3
    wider = compare(small, with_history(Plan(data=8, step_ms=125), samples=8))[1]
    assert (wider["verdict"], wider["change_share"]) == ("faster", pytest.approx(1.25 / 2 - 1, abs=0.02))
    assert compare(small, small)[1]["judged_by"] == "step"

    blind = compare(with_history(Plan(), activations=10), with_history(Plan(step_ms=480), activations=80))[1]
    assert (blind["verdict"], blind["samples_per_s"]["after"]) == ("slower", None)
    assert "supposes equal batches" in blind["message"]
    assert any("8 times as large" in note for note in blind["notes"])


def test_a_run_that_hung_is_not_faster(compare, tmp_path):
    hung = simulate(Plan(step_ms=50))
    for at, log in enumerate(hung):
        log.calls["end"][-1], log.calls["timing"][-1] = 0, Timing.UNFINISHED
        hung[at] = dataclasses.replace(log, status="running", taken_at=log.taken_at + 60 * 10**9)
    found = compare(Plan(), hung, flags=("--json", "--html", str(tmp_path / "page.html")))[1]
    assert (found["verdict"], found["change_share"]) == ("unknown", pytest.approx(-0.5, abs=0.02))
    assert found["message"].startswith("No verdict, since the run after hung. Until then, a step takes 5")
    assert '<span class="status failed">the run after hung<' in (tmp_path / "page.html").read_text()


def test_every_recorded_twin_is_faster_by_what_its_stopwatch_shows(tmp_path, capsys):
    with tarfile.open(Path(__file__).parents[1] / "support/known_faults/recorded.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    twins = [(own.with_name("faulty"), own) for own in sorted(tmp_path.glob("*/mended"))]
    assert len(twins) >= 16
    for runs in twins:
        assert main(["compare", *(str(own / "logs") for own in runs), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        before, after = (float((own / "loop.txt").read_text()) for own in runs)
        assert (found["verdict"], found["noise_share"] < 0.15) == ("faster", True), found["message"]
        assert found["change_share"] == pytest.approx(after / before - 1, abs=0.05)


def test_a_wait_for_cores_is_not_put_down_to_the_change(compare):
    crowded = Plan(delays=dict.fromkeys(range(4), lambda _: 20), delays_in="backward_without_core")
    found = compare(Plan(delays_in="backward_without_core"), crowded)[1]
    assert found["verdict"] == "unknown"
    assert "the wait for a core went from 0.0 to 20.0 ms" in found["message"]


def test_a_short_run_gets_no_verdict_and_loses_no_finding(compare):
    found = compare(Plan(**SLOW_LOADER), Plan(steps=6))[1]
    assert (found["verdict"], found["noise_share"], found["findings"]["gone"]) == ("unknown", None, [])
    assert found["message"].startswith("Too few steps to tell.")
    assert found["phases_ms"]["after"] is None


def test_logs_without_phases_do_not_clear_a_cause_that_they_cannot_show(compare):
    delays = dict.fromkeys(range(4), lambda _: 30)
    before = Plan(delays=delays, delays_in="input")
    assert [own["cause"] for own in compare(before, Plan(delays_in="input"))[1]["findings"]["gone"]] == [
        "input"
    ]
    found = compare(before, Plan(delays=delays))[1]
    assert found["findings"]["gone"] == []
    assert any("after hold no phases" in note for note in found["notes"])


def test_one_bucket_is_not_taken_for_a_faster_step(compare):
    whole = Plan(marks_steps=False)
    assert compare(whole, Plan(marks_steps=False, step_ms=80))[1]["verdict"] == "faster"
    in_buckets = simulate(Plan(marks_steps=False, step_ms=25))  # as four evenly spaced buckets would look
    for log in in_buckets:
        log.calls["bytes"] //= 4
    found = compare(whole, in_buckets)[1]
    assert (found["verdict"], found["change_share"]) == ("unknown", None)
    assert "do not carry the same data" in found["message"]


def test_the_history_is_used_when_the_window_holds_few_steps(compare):
    def cut(plan):
        return [dataclasses.replace(log, calls=log.calls[-5:]) for log in simulate(plan)]

    found = compare(cut(Plan(delays_in="input")), cut(Plan(**SLOW_LOADER)))[1]
    assert found["verdict"] == "slower"
    assert found["step_ms"]["after"] == pytest.approx(133, abs=1.5)


@pytest.mark.parametrize(("step_ms", "limit", "expected"), [(110, "5", 3), (110, "15%", 0), (80, "0", 0)])
def test_max_slowdown_sets_the_exit_status(compare, step_ms, limit, expected):
    status, _, err = compare(Plan(), Plan(step_ms=step_ms), flags=("--json", "--max-slowdown", limit))
    assert (status, "10.0% longer" in err) == (expected, expected == 3)


def test_max_slowdown_never_passes_what_it_cannot_judge(compare):
    flags = ("--max-slowdown", "5")
    status, out, err = compare(Plan(), Plan(steps=1), flags=flags)
    assert (status, "No whole steps were timed after" in out, "Log more steps" in err) == (1, True, True)
    mismatched = simulate(Plan())
    mismatched[1].calls["bytes"][-1] = 8
    status, _, err = compare(Plan(), mismatched, flags=flags)
    assert (status, "hung, failed or has a problem" in err) == (1, True)


def test_bad_arguments_are_explained(tmp_path, capsys):
    assert main(["compare", str(tmp_path), str(tmp_path)]) == 1
    assert "holds no rankwise logs" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["compare", "a", "b", "--max-slowdown", "nan"])
    assert "not a percentage" in capsys.readouterr().err
