"""Each fault that was planted on a real H200 gets its reason, its line and its cost.

A log is built from what a trial sampler read there: steps of that length, in which random samples find
the host at each line, and the device idle, as often as they did. A true cost is what a twin program saved.
"""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from rankwise.logging._analysis.findings.series import spells
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from rankwise.logging._model.profile import IDLE, INTERVAL, columns_of
from rankwise.logging._model.records import RECORD
from rankwise.logging._recording.history import History
from rankwise.logging._recording.step_builder import GAP, Boundary, Clocks, Sample, StepBuilder
from support.synthetic import Plan, rank_log, simulate

MS = 10**6
_LINES = (Path(__file__).parents[2] / "support" / "h200_signals.jsonl").read_text().splitlines()
SIGNALS = {own["case"]: own for own in map(json.loads, _LINES)}


class Part(NamedTuple):
    account: str
    where: str
    idle: bool
    ms: float
    kind: str = "model"
    wait: str = ""


# By the trial's name for a place: its account, and the call that the host is in.
_PLACES = {
    "forward:50>forward": ("forward", "sync"),
    "train_step:111>train_step": ("other", "sync"),
    "train_step:111>norm": ("other", ""),
    "train_step:109": ("backward", ""),
    "train_step:115": ("optimizer", ""),
    "run:205": ("other", "sync"),
    "run:193": ("input", ""),
    "__getitem__": ("input", ""),
    "misbehave:140": ("other", "empty_cache"),
    "misbehave:142": ("gc", ""),
    "misbehave:145": ("checkpoint", ""),
    "misbehave:151": ("other", "copy"),
    "misbehave": ("other", ""),
    "<genexpr>": ("evaluation", "sync"),
    "": ("forward", ""),
}


def parts_of(case, step_ms=None):
    """The trial kept the three commonest places. The rest of the time is put into the forward pass."""
    read, parts = SIGNALS[case], []
    ms = (step_ms or read["step_ms"]) / 100
    for idle, share in ((True, read["sampled_idle"]), (False, 100 - read["sampled_idle"])):
        places = read["idle_at" if idle else "busy_at"]
        for place, own in [*places.items(), ("forward:46>forward", max(share - sum(places.values()), 0))]:
            account, wait = next(found for start, found in _PLACES.items() if place.startswith(start))
            account = "evaluation" if case == "evaluation" and idle and own > 5 else account
            kind = "model" if account in ("forward", "evaluation") else "other"
            parts.append(Part(account, place.partition(">")[0], idle, own * ms, kind, wait))
    return parts


def log_of(steps, seed=0, readings=lambda step: {}, counts=(), rank=0, size=1, **facts):
    """`steps` are lists of parts. The device does in the backward pass what the host waits for elsewhere."""
    builder, history, random, now, gc = StepBuilder(), History(), np.random.default_rng(seed), MS, 0
    builder.boundaries.append(Boundary(now, now, "other", Clocks(), 0))
    sampled, pause = now, 6 * MS
    for step, parts in enumerate(steps):
        began, ahead = now, 0
        is_ahead = [not own.idle and own.account in ("input", "other") for own in parts]
        for at in sorted(range(len(parts)), key=lambda at: (is_ahead[at], parts[at].idle)):
            own = parts[at]
            now += (ns := int(own.ms * MS * random.normal(1, 0.02)))
            while pause < now - sampled:
                sampled += pause
                kind = "gc" if own.account == "gc" else own.kind
                call = f"{own.wait}()"
                builder.samples.append(
                    Sample(sampled, pause, own.where, "", kind, own.idle, "", own.wait, call)
                )
                pause = int(6 * MS * random.uniform(0.5, 1.5))
            gc, ahead = gc + ns * (own.account == "gc"), ahead + ns * is_ahead[at]
            account = "backward" if is_ahead[at] and not own.wait else own.account.replace("gc", "other")
            timed_as = "loading" * (own.where.startswith("__getitem__") and own.idle)
            clocks = Clocks(gc=gc, asked_gc=gc)
            builder.boundaries.append(Boundary(now, now, account, clocks, step, 0, {}, timed_as))
        if ahead:  # the stretch before the waits ends on the device only when the host stops waiting
            first = len(builder.boundaries) - sum(is_ahead) - 1
            builder.boundaries[first] = builder.boundaries[first]._replace(host=now - ahead)
            builder.boundaries.insert(first + 1, Boundary(now - ahead, now, "backward", clocks, step))
        builder.boundaries.append(Boundary(now, now, "other", clocks, step, 1, dict(counts)))
        shares = {"reported": 1, **readings(step)}
        builder.readings.append((now - 1, {name: own * (now - began) for name, own in shares.items()}))
    history.add(*builder.build(np.zeros(0, RECORD), on_device=True, final=True))
    profile = history.profile(True, health={"utilization": 1, "tensor_core_share": 1}, facts=facts)
    return rank_log(rank, size, np.zeros(0, RECORD), [], steps=len(steps), taken_at=now, profile=profile)


def replayed(case, seed=0, **facts):
    read = SIGNALS[case]
    units = {"utilization": "GRAPHICS_UTIL", "tensor_cores": "ANY_TENSOR_UTIL", "float32_units": "FP32_UTIL"}
    shares = {gauge: read["counters"][name] / 100 for gauge, name in units.items()}
    counts = {
        "device_frees": read["a_step"]["num_device_free"],
        "allocator_retries": read["a_step"]["num_alloc_retries"],
        "syncs": sum(read["syncs"].values()),
        "anomaly_checks": case == "anomaly",
    }
    steps = [parts_of(case)] * min(int(5000 / read["step_ms"]), 200)
    if case == "neighbour":  # 50 steps at the healthy pace, and then the rest of the 5 s
        steps, shares["shared"] = [parts_of("healthy")] * 50 + [parts_of(case, 68)] * 51, 1
    return analyse(Job.of([log_of(steps, seed, lambda _: shares, counts, **facts)]))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("case", "cause", "reason", "line", "true"),
    [
        ("loader", "input", None, "run:193", 59),
        ("hidden_loader", "input", "no_workers", "__getitem__:73", 12),
        ("checkpoint", "code", "checkpoint", "misbehave:145", 24),
        ("copies", "idle", "pageable_copy", "misbehave:151", 55),
        ("collect", "gc", "explicit_collect", "misbehave:142", 84),
        ("syncs", "idle", "host_sync", "forward:50", 21),
        ("grad_norms", "idle", "host_sync", "train_step:111", 38),
        ("empty_cache", "memory", "empty_cache", "misbehave:140", 36),
        ("retries", "memory", "allocator_retries", "misbehave:155", 16),
        ("anomaly", "compute", "debug_mode", None, 76),
        ("small", "idle", "launch_bound", "train_step:109", 88),
        ("float32", "compute", "float32", None, 84),
        ("neighbour", "compute", "shared_device", None, 38),
    ],
)
def test_a_fault_has_one_finding_with_its_reason_its_line_and_its_cost(case, cause, reason, line, true, seed):
    analysis = replayed(case, seed)
    assert [(own.cause, own.reason, own.where) for own in analysis.findings] == [(cause, reason, line)]
    assert analysis.recoverable_share * 100 == pytest.approx(true, abs=10)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", ["healthy", "graphed", "evaluation"])
def test_a_job_without_a_fault_has_no_finding_and_the_devices_own_figures(case, seed):
    analysis, read = replayed(case, seed), SIGNALS[case]
    assert analysis.findings == ()
    assert analysis.mean_steps.avg_step_ms == pytest.approx(read["step_ms"], rel=0.03)
    expected = read["sampled_idle"], read["counters"]["GRAPHICS_UTIL"], read["counters"]["ANY_TENSOR_UTIL"]
    assert np.multiply(dataclasses.astuple(analysis.device), 100) == pytest.approx(expected, abs=4)


def test_findings_quote_their_counters():
    assert replayed("syncs").findings[0].evidence["syncs_per_step"] == 145
    assert "frees 95 blocks a step" in replayed("empty_cache").findings[0].message
    float32 = replayed("float32").findings[0]
    assert ("up to" in float32.message, "changes the numerics" in float32.advice) == (True, True)


def _findings(steps, **options):
    return analyse(Job.of([log_of(steps, **options)])).findings


def test_a_sync_in_each_step_that_leaves_the_device_no_gap_is_no_finding():
    parts = [Part("backward", "a", False, 20), Part("forward", "b", True, 1)]
    assert _findings([[*parts, Part("other", "c", False, 80, "other", "sync")]] * 60) == ()


def test_a_sync_saves_no_more_than_the_host_waits_in_it():
    """The host needs 70 ms for itself, however the two overlap."""
    parts = [Part("backward", "a", False, 20), Part("forward", "b", True, 50)]
    found = _findings([[*parts, Part("other", "c", False, 30, "other", "sync")]] * 60)
    assert {own.reason: own.lost_share for own in found} == pytest.approx(
        {"host_sync": 0.3, "launch_bound": 0.2}, abs=0.05
    )


@pytest.mark.parametrize(("host_ms", "saved"), [(0, 0.7), (24, 18 / 42)])
def test_hiding_communication_gains_no_more_than_the_host_allows(host_ms, saved):
    def with_host(log):
        profile = dataclasses.replace(log.profile, on_device=True, facts={"host_step_ns": host_ms * MS})
        return dataclasses.replace(log, profile=profile)

    plan = Plan(data=2, steps=100, step_ms=12.6, transfer=29.4 / 12.6, noise=0, spread=0, delays_in="other")
    (finding,) = analyse(Job.of(map(with_host, simulate(plan)))).findings
    assert (finding.cause, finding.lost_share) == ("communication", pytest.approx(saved, abs=0.03))


@pytest.mark.parametrize(
    ("readings", "facts", "reason", "cost"),
    [
        ({"throttled": 0.3}, {"throttled": "temperature"}, "throttled", 0.3),
        ({"throttled": 0.3}, {"throttled": "power"}, None, 0),
        ({"throttled": 0.5}, {"throttled": "power"}, "throttled", 0.5),
        ({"shared": 1, "others": 0.4}, {"other_processes": 1}, "shared_device", 0.4),
        ({"shared": 1}, {"other_processes": 1}, None, 0),
        ({}, {"float32_flop": 6e12, "float32_flops": 6e13}, "float32", 0.81),
        ({}, {"float32_flop": 6e12, "float32_flops": 0}, None, 0),
        ({}, {"float32_flop": 6e11, "float32_flops": 6e13}, None, 0),
    ],
)
def test_a_device_that_is_slow_throughout_is_judged_by_its_readings(readings, facts, reason, cost):
    found = _findings([parts_of("float32")] * 30, readings=lambda _: readings, **facts)
    expected = [(reason, pytest.approx(cost, abs=0.03), True)] if reason else []
    assert [(own.reason, own.lost_share, own.evidence["is_bound"]) for own in found] == expected


@pytest.mark.parametrize(
    ("later", "facts", "reason"),
    [
        ({"throttled": 0.5}, {"throttled": "power"}, "throttled"),
        ({"shared": 1}, {"knows_others": 1}, None),
        ({}, {}, None),
    ],
)
def test_a_slowdown_has_a_reason_only_if_a_reading_changed_with_it(later, facts, reason):
    steps = [parts_of("healthy")] * 60 + [parts_of("healthy", 61)] * 60
    (found,) = _findings(steps, readings=lambda step: later if step >= 60 else {}, **facts)
    assert (found.cause, found.reason, found.since_step) == ("compute", reason, 60)
    assert found.advice.endswith("set RANKWISE_PROFILE_STEPS=100-102.") == (reason is None)


@pytest.mark.parametrize("seed", range(5))
def test_sampled_idle_time_keeps_its_total_and_fits_into_each_row(seed):
    random, rows = np.random.default_rng(seed), np.zeros(200, INTERVAL)
    rows["steps"], rows["forward"] = 1, random.lognormal(16, 1, 200)
    rows["idle"] = rows["idle_forward"] = random.poisson(rows["forward"] * 0.7 / 25e6) * 25e6
    idle = columns_of(rows)[IDLE["forward"]]
    assert idle.sum() == pytest.approx(min(rows["idle"].sum(), rows["forward"].sum()), rel=1e-4)
    assert (idle <= rows["forward"] * (1 + 1e-6)).all()


def test_the_loggers_own_pause_between_steps_is_in_no_row():
    builder, ends = StepBuilder(), [("other", 0, 0), ("forward", 10, 1), (GAP, 5000, 0), ("forward", 5010, 1)]
    for place, (account, ms, steps) in enumerate(ends):
        builder.boundaries.append(Boundary(ms * MS, ms * MS, account, Clocks(), place // 2, steps))
    builder.samples.append(Sample(MS * 100, MS * 4000, "train.py:1 in f", "", "other", True))
    rows, lines = builder.build(np.zeros(0, RECORD), on_device=True, final=True)
    assert (rows["forward"].tolist(), rows["other"].sum(), lines) == ([10 * MS] * 2, 0, [])


def test_noise_before_a_slow_spell_is_no_part_of_it():
    def first_of(seed):
        excess = np.random.default_rng(seed).normal(3, 5, 40) + 100 * (np.arange(40) >= 18)
        return next(spells(excess, 4.5, 5))[0].start

    assert sum(first_of(seed) == 18 for seed in range(100)) >= 70


@pytest.mark.parametrize(("where", "model_ms"), [("", 20), ("train.py:9", 1)])
def test_a_device_that_idles_outside_the_model_is_never_passed_over(where, model_ms):
    """No line is known, or the model is too small a part of the step to be told from other code."""
    step = [Part("forward", "train.py:5", False, model_ms), Part("other", where, True, 60, "other")]
    [found] = analyse(Job.of([log_of([step] * 60)])).findings
    assert (found.cause, found.where) == ("idle", where or None)
    assert found.lost_share == pytest.approx(60 / (60 + model_ms), abs=0.1)
