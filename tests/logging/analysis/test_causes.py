"""Findings on synthetic jobs, and the history that they are read from."""

import dataclasses
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.logging._analysis.findings.series import costliest_run
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import INTERVAL, Line
from rankwise.logging._recording.history import MAX_LINES, MAX_ROWS, RECENT_STEPS, History
from support.planted import CAUSES, healthy_plan, plant, step_ms
from support.synthetic import Plan, simulate


@pytest.mark.parametrize("kind", CAUSES)
def test_the_planted_cause_comes_first_with_its_ranks_and_its_cost(kind):
    job = next(job for seed in range(1, 100) if (job := plant(kind, seed, 8, 0.2 if kind == "cpu" else 0.1)))
    first = analyse(Job.of(job.logs)).findings[0]
    assert (first.cause, first.ranks) == (job.cause, job.ranks)
    assert first.lost_share == pytest.approx(job.cost, abs=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_a_healthy_job_has_no_finding(seed):
    assert analyse(Job.of(simulate(healthy_plan(seed, 8)))).findings == ()


def test_without_a_history_a_stage_is_still_told_and_a_slow_rank_is_unexplained():
    [stage] = analyse(Job.of(simulate(Plan(data=2, pipeline=4, stage_work=(1, 1, 1, 1.6))))).findings
    assert (stage.cause, stage.ranks) == ("stage", (3, 7))
    [slow] = analyse(Job.of(simulate(Plan(delays={2: lambda _: 30})))).findings
    assert (slow.cause, slow.ranks, slow.where) == ("unknown", (2,), None)


def test_a_compute_finding_quotes_the_devices_health():
    logs = simulate(Plan(delays={1: lambda _: 30}, delays_in="backward"))
    health = {"clock_mhz": 1005.0, "max_clock_mhz": 1980.0, "temperature_c": 91.0, "throttled": "thermal"}
    logs[1] = dataclasses.replace(logs[1], profile=dataclasses.replace(logs[1].profile, health=health))
    [finding] = analyse(Job.of(logs)).findings
    assert finding.message.endswith("ran at 1,005 of 1,980 MHz, was at 91 °C and was throttled (thermal).")


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=6))
def test_the_history_stays_bounded_and_loses_no_time(batches):
    history, steps = History(), 0
    for count in batches:
        rows = np.zeros(count, INTERVAL)
        rows["index"], rows["steps"], rows["forward"] = steps + np.arange(count), 1, 8
        history.add(rows, [Line("other", f"line {steps + n}", n) for n in range(min(count, 300))])
        steps += count
    profile = history.profile()
    assert (len(profile.history) <= MAX_ROWS, len(profile.lines) <= MAX_LINES) == (True, True)
    assert (profile.history["steps"].sum(), profile.history["forward"].sum()) == (steps, 8 * steps)
    assert profile.history["index"][1:].tolist() == np.cumsum(profile.history["steps"][:-1]).tolist()
    assert (profile.history["steps"][-RECENT_STEPS:] == 1).all()


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=12))
def test_the_costliest_run_has_the_greatest_sum(values):
    best = max(sum(values[a:b]) for a in range(len(values)) for b in range(a + 1, len(values) + 1))
    assert best <= 0 or sum(values[costliest_run(np.array(values, float))]) == best


@pytest.mark.parametrize("slow_ranks", [(0, 1), (1,)])
def test_after_ten_million_steps_the_history_still_shows_a_slow_hour(slow_ranks):
    """Steps of 200 ms, which take 400 ms for an hour from step 7 million."""
    logs = simulate(Plan(data=2))
    for rank, log in enumerate(logs):
        history, rows = History(), np.zeros(10**5, INTERVAL)
        rows["index"], rows["steps"], rows["backward"] = np.arange(0, 10**7, 100), 100, 100 * 200e6
        rows["input" if rank in slow_ranks else "communication"][70_000:70_090] = 100 * 200e6
        rows["begin"] = rows["index"] * 200e6
        history.add(rows, [])
        logs[rank] = dataclasses.replace(log, profile=history.profile())
        assert len(logs[rank].profile.history) <= MAX_ROWS
    [finding] = analyse(Job.of(logs)).findings
    assert (finding.cause, finding.ranks) == ("input", slow_ranks)
    assert 7 * 10**6 - 2**15 <= finding.since_step <= 7 * 10**6
    assert finding.lost_share == pytest.approx(1800 / 2e6, rel=0.35)


@pytest.mark.parametrize("layout", [{}, {"buckets": 4}, {"tensor": 2}, {"pipeline": 2}], ids=str)
def test_the_pattern_of_calls_gives_the_step_that_marks_give(layout):
    marked, unmarked = (
        analyse(Job.of(simulate(Plan(**layout, marks_steps=marks)))).mean_steps for marks in (True, False)
    )
    assert unmarked.avg_step_ms == pytest.approx(marked.avg_step_ms, rel=0.02)


@pytest.mark.parametrize("since", [0, 30])
@pytest.mark.parametrize("stopped", [0, 1, 2])
def test_one_long_stop_does_not_hide_a_slow_rank(stopped, since):
    delays = {1: lambda step: 30 * (step >= since)}
    delays[stopped] = lambda step: 13_000 * (step == 60) + 30 * (stopped == 1 and step >= since)
    analysis = analyse(Job.of(simulate(Plan(data=3, steps=100, delays=delays, delays_in="other"))))
    stop, steady = analysis.findings
    assert (stop.ranks, "stops for 13 s once" in stop.message) == ((stopped,), True)
    assert (steady.ranks, steady.since_step, "ms a step" in steady.message) == ((1,), since or None, True)
    assert steady.lost_share == pytest.approx((100 - since) * 30 / ((100 - since) * 133 + 13_000), abs=0.02)


def findings_beyond_the_window(delay, data=2):
    """Of 400 steps of 103 ms, the window holds the last 100. Rank 1 has the delay."""
    logs = simulate(Plan(data=data, steps=400, noise=0.005, delays={1: delay}, delays_in="backward"))
    logs = [dataclasses.replace(log, calls=log.calls[log.calls["step"] >= 300]) for log in logs]
    return analyse(Job.of(logs)).findings


def share_of(delay, first_step, cost=None):
    """The true share of the time since `first_step` that `cost`, a part of `delay`, takes."""
    steps = range(first_step, 400)
    return sum(map(cost or delay, steps)) / sum(103 + delay(step) for step in steps)


def ms_a_step(finding):
    return float(re.search(r"([\d.]+) ms a step", finding.message)[1])


@pytest.mark.parametrize("data", [2, 8])
@pytest.mark.parametrize(
    ("spell", "extra", "since", "steady"),
    [
        (range(2, 100), 400, 0, 10),
        (range(100, 200), 400, 0, 10),
        (range(2, 290), 100, 0, 10),
        (range(2, 100), 400, 340, 15),
        (range(2, 60), 100, 280, 100),
    ],
    ids=str,
)
def test_a_rank_that_is_slow_now_does_not_hide_its_earlier_spell(spell, extra, since, steady, data):
    def then(step):
        return extra * (step in spell)

    def now(step):
        return steady * (step >= since)

    def delay(step):
        return then(step) + now(step)

    findings = findings_beyond_the_window(delay, data)
    present, past = sorted(findings, key=lambda own: "of the whole run" in own.message)
    assert f"all in steps {spell[0]} to {spell[-1]}" in past.message
    assert past.lost_share == pytest.approx(share_of(delay, 2, then), abs=0.02)
    assert present.lost_share == pytest.approx(share_of(delay, max(since, 2), now), abs=0.02)
    assert (ms_a_step(past), ms_a_step(present)) == pytest.approx((extra, steady), rel=0.15)
    assert present.since_step == (since or None)


@pytest.mark.parametrize(("before", "now"), [(60, 100), (100, 60)])
def test_a_share_is_of_the_steps_that_the_finding_names(before, now):
    def delay(step):
        return before if step < 300 else now

    [finding] = findings_beyond_the_window(delay)
    assert "of steps 2 to 399" in finding.message
    assert finding.lost_share == pytest.approx(share_of(delay, 2), abs=0.02)


def test_a_spell_is_found_though_it_fills_most_of_the_run():
    logs = simulate(Plan(data=2, steps=400, delays={1: lambda step: 50 * (step < 350)}, delays_in="input"))
    logs = [dataclasses.replace(log, calls=log.calls[log.calls["step"] >= 360]) for log in logs]
    [finding] = analyse(Job.of(logs)).findings
    assert (finding.cause, finding.ranks, "all in steps 2 to 349" in finding.message) == ("input", (1,), True)
    assert finding.lost_share == pytest.approx(348 * 50 / (398 * 103 + 348 * 50), abs=0.02)


def test_a_slowdown_too_recent_for_a_coarse_history_is_not_given_to_the_whole_run():
    """100,000 steps, of which the window holds the last 60. Rank 1 is slow in those alone."""
    logs, steps = simulate(Plan(data=2, delays={1: lambda _: 50})), 10**5
    for rank, log in enumerate(logs):
        history, rows = History(), np.zeros(steps, INTERVAL)
        rows["index"], rows["steps"], rows["backward"] = np.arange(steps), 1, 100e6
        rows["input" if rank else "communication"][-60:] = 50e6
        rows["begin"] = rows["index"] * 150e6
        history.add(rows, [])
        log.calls["step"] += steps - 60
        logs[rank] = dataclasses.replace(log, steps=steps, profile=history.profile())
    [finding] = analyse(Job.of(logs)).findings
    assert (finding.cause, "since step 99,940" in finding.message) == ("input", True), finding.message
    assert (finding.lost_share, ms_a_step(finding)) == pytest.approx((50 / 153, 50), rel=0.1)


def test_a_steady_delay_is_no_spell_because_every_rank_slowed_down_later():
    delays = {0: lambda step: 400 * (step >= 200), 1: lambda step: 60 + 400 * (step >= 200)}
    logs = simulate(Plan(data=2, steps=400, delays=delays, delays_in="input"))
    logs = [dataclasses.replace(log, calls=log.calls[log.calls["step"] >= 300]) for log in logs]
    shared, own = analyse(Job.of(logs)).findings
    assert (shared.ranks, shared.since_step, own.ranks, own.since_step) == ((0, 1), 200, (1,), None)
    assert ms_a_step(own) == pytest.approx(60, rel=0.05)


def always(ms, since=0):
    return lambda step: ms * (step >= since)


EVERYONE = range(4)
FAULTS = {
    "two that begin at different steps": [("input", {1: always(120, 20)}), ("other", {2: always(150, 60)})],
    "two on one rank": [("input", {1: always(50, 20)}), ("backward", {1: always(70, 60)})],
    "a slow loader that gets slower": [
        ("input", dict.fromkeys(EVERYONE, lambda step: 60 + 130 * (step > 50)))
    ],
    "a loader that keeps slowing": [("input", dict.fromkeys(EVERYONE, lambda step: 30 + 2 * step))],
    "three of four ranks": [("backward", dict.fromkeys((0, 1, 3), always(50)))],
    "two ranks that hide each other": [("input", {0: always(40)}), ("backward", {1: always(40)})],
    "three at once": [
        ("input", {1: always(40)}),
        ("gc", dict.fromkeys(EVERYONE, always(30))),
        ("checkpoint", {0: lambda step: 900 * (step % 25 == 24)}),
    ],
}


@pytest.mark.parametrize("layout", [{}, {"data": 2, "tensor": 2}, {"data": 2, "pipeline": 2}], ids=str)
@pytest.mark.parametrize("faults", FAULTS)
def test_what_can_be_saved_is_what_the_mended_job_saves(faults, layout):
    if "pipeline" in layout and faults == "three of four ranks":
        pytest.skip("a whole stage that is slower is a heavy stage, whose work does not go away")
    healthy = Plan(**layout, steps=100, delays_in="input")
    logs = simulate(dataclasses.replace(healthy, more_delays=tuple(FAULTS[faults])))
    analysis = analyse(Job.of(logs))
    true = 1 - step_ms(simulate(healthy)) / step_ms(logs)
    assert analysis.recoverable_share == pytest.approx(true, abs=0.05), analysis.findings
    assert {rank for own in analysis.findings for rank in own.ranks} >= {*FAULTS[faults][0][1]}


@pytest.mark.parametrize("period", [20, 25])
@pytest.mark.parametrize("account", ["other", "input", "checkpoint"])
def test_a_period_is_exact(account, period):
    delays = {0: lambda step: 800 * (step % period == period - 1)}
    [finding] = analyse(Job.of(simulate(Plan(steps=110, delays=delays, delays_in=account)))).findings
    assert f"every {period} steps" in finding.message
    assert finding.evidence["stop_ms"] == pytest.approx(800, rel=0.02)


def test_evaluation_is_a_saving_only_while_ranks_wait_for_it():
    def findings(ranks):
        delays = dict.fromkeys(ranks, lambda step: 2000 * (step % 20 == 19))
        return analyse(Job.of(simulate(Plan(steps=100, delays=delays, delays_in="evaluation")))).findings

    [alone] = findings([0])
    assert (findings(EVERYONE), alone.reason, alone.ranks) == ((), "evaluation", (0,))
    assert alone.lost_share == pytest.approx(7500 / (98 * 105 + 10_000), abs=0.02)


@pytest.mark.parametrize(
    ("noise", "is_data", "causes"), [(0.1, False, []), (0.1, True, ["imbalance"]), (0.3, False, ["unknown"])]
)
def test_advice_about_data_needs_batches_that_differ(noise, is_data, causes):
    analysis = analyse(Job.of(simulate(Plan(noise=noise, noise_is_data=is_data, delays_in="input"))))
    assert [own.cause for own in analysis.findings] == causes
    assert any("pack" in own.advice for own in analysis.findings) == is_data


def test_uneven_batches_in_a_pipeline_with_a_heavy_stage_are_priced_together():
    even = Plan(data=16, pipeline=2, noise=0, delays_in="input")
    logs = simulate(dataclasses.replace(even, noise=0.2, noise_is_data=True, stage_work=(0.8, 1.2)))
    analysis = analyse(Job.of(logs))
    assert {own.cause for own in analysis.findings} == {"imbalance", "stage"}
    assert analysis.recoverable_share == pytest.approx(1 - step_ms(simulate(even)) / step_ms(logs), abs=0.05)


@pytest.mark.parametrize("size", [2, 4])
def test_without_the_slow_ranks_log_the_network_is_not_blamed(size):
    logs = simulate(Plan(data=size, delays={1: always(60)}, delays_in="input"))
    analysis = analyse(Job.of(logs[:1] + logs[2:]))
    [finding] = analysis.findings
    assert (finding.cause, "rank 1, for which there is no usable log" in finding.message) == ("unknown", True)
    assert (analysis.stragglers.ranks, analysis.attribution.transfer.sum()) == ((), pytest.approx(0, abs=1e4))
    assert "no calls of rank 1" in analysis.stragglers.message


@pytest.mark.parametrize("layout", [{}, {"pipeline": 2}, {"tensor": 2}, {"tensor": 2, "pipeline": 2}])
def test_a_batch_that_several_ranks_load_is_counted_once(layout):
    logs = simulate(Plan(data=2, steps=20, delays_in="input", **layout))
    for log in logs:
        log.profile.history["samples"] = 8 * log.profile.history["steps"]
        for group in log.groups:
            is_tensor = "tensor" in layout and tuple(group.ranks) in {(at, at + 1) for at in range(0, 8, 2)}
            group.description = "mesh_tp" * is_tensor
    steps = analyse(Job.of(logs)).mean_steps
    assert steps.samples_per_s == pytest.approx(2 * 8 / steps.avg_step_ms * 1e3, rel=0.05)
