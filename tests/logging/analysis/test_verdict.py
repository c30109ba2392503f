"""The verdict on synthetic jobs, whose hosts' clocks are all skewed."""

import dataclasses

import numpy as np
import pytest

from rankwise.logging._analysis.clocks import Timeline
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import NEVER, RECORD, Group, Timing
from rankwise.logging._model.summary import plain
from support.synthetic import MS, Plan, random_plan, rank_log, simulate


def judged(**plan):
    return analyse(Job.of(simulate(Plan(**plan))))


def always(milliseconds):
    return lambda _step: milliseconds


LAYOUTS = [
    {"data": 2},
    {"data": 8, "buckets": 6},
    {"data": 4, "tensor": 2, "per_host": 1},
    {"data": 2, "tensor": 2, "pipeline": 2},
    {"data": 1, "pipeline": 4},
]


@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_late_rank_alone_is_named_and_a_healthy_job_has_none(layout, marks_steps):
    healthy = judged(**layout, marks_steps=marks_steps)
    assert (healthy.stragglers.verdict, healthy.stragglers.ranks, healthy.problems) == ("none", (), ())
    verdict = judged(**layout, marks_steps=marks_steps, delays={0: always(12)}).stragglers
    assert (verdict.verdict, verdict.ranks) == ("straggler", (0,))


@pytest.mark.parametrize("seed", range(12))
def test_seeded_jobs_of_many_shapes_are_judged_rightly(seed):
    plan = random_plan(seed, [2, 4, 8, 16][seed % 4])
    assert analyse(Job.of(simulate(plan))).stragglers.ranks == ()
    delayed = dataclasses.replace(plan, delays={0: always(plan.step_ms / 7)})
    assert analyse(Job.of(simulate(delayed))).stragglers.ranks == (0,)


@pytest.mark.parametrize("seed", [1001, 1003])
def test_among_many_ranks_those_that_stall_most_by_chance_are_not_blamed(seed):
    plan = random_plan(seed, 256)
    assert analyse(Job.of(simulate(plan))).stragglers.ranks == ()
    stopping = dataclasses.replace(plan, delays={0: lambda step: 2 * plan.step_ms * (step % 6 == 0)})
    assert analyse(Job.of(simulate(stopping))).stragglers.ranks == (0,)


@pytest.mark.parametrize("seed", [1101, 1110, 1145, 1160])
def test_a_few_quick_steps_at_the_end_are_no_recovery(seed):
    plan = random_plan(seed, 2)
    late = int(np.random.default_rng(seed).choice(2)) * (plan.data > 1)
    delayed = dataclasses.replace(plan, delays={late: always(plan.step_ms / 9)})
    assert analyse(Job.of(simulate(delayed))).stragglers.ranks == (late,)


@pytest.mark.parametrize(("rank", "cost"), [(0, 20 / 123), (1, None)])
def test_a_delay_costs_nothing_where_it_falls_into_a_pipelines_bubble(rank, cost):
    """The last stage idles for 10 ms at each end of a step."""
    stragglers = judged(data=2, pipeline=2, delays={rank: always(20 - 2 * rank)}).stragglers
    assert stragglers.ranks == ((rank,) if cost else ())
    assert not cost or stragglers.lost_share == pytest.approx(cost, abs=0.03)


def test_the_figures_are_those_that_were_planted():
    analysis = judged(data=4, steps=100, noise=0, spread=0, delays={2: always(20)})
    assert analysis.stragglers.message == (
        "Rank 2 (node-0) is the straggler: last to arrive in 100% of 98 calls with a wait, "
        "typically by 20 ms. The others lost 16% of their time waiting for it."
    )
    by_rank = plain(analysis.stragglers.by_rank)
    assert [entry["waited_ms"] for entry in by_rank] == pytest.approx([98 * 20, 98 * 20, 0, 98 * 20], abs=10)
    assert [entry["caused_wait_ms"] for entry in by_rank] == pytest.approx([0, 0, 3 * 98 * 20, 0], abs=30)
    assert [entry["transfer_ms"] for entry in by_rank] == pytest.approx([98 * 3] * 4, rel=0.05)
    expected = {
        "count": 100,
        "avg_step_ms": 123,
        "avg_comm_ms": 23,
        "avg_wait_ms": 20,
        "comm_share": 23 / 123,
        "exposed_comm_ms": 23,
    }
    steps = plain(analysis.steps_by_rank[0])
    assert (steps.pop("phases_ms"), steps.pop("samples_per_s")) == (None, None)
    assert steps == pytest.approx(expected, rel=0.01)


def test_buckets_that_overlap_the_backward_pass_do_not_multiply_the_wait():
    waited = judged(
        data=2, steps=100, buckets=10, noise=0, spread=0, delays={1: always(2)}
    ).attribution.waited
    assert waited[0] / 1e6 == pytest.approx(98 * 2, rel=0.05)


def test_blame_passes_through_a_rank_that_waited_elsewhere():
    analysis = judged(data=4, tensor=4, noise=0.005, spread=0, delays={5: always(30)})
    caused = analysis.attribution.caused
    assert caused[5] > 0.9 * caused.sum()
    assert caused.sum() == pytest.approx(analysis.attribution.waited.sum())


@pytest.mark.parametrize("size", [2, 4, 32])
def test_a_rank_that_is_late_on_a_quarter_of_the_steps_is_named(size):
    assert judged(data=size, steps=40, delays={1: lambda step: 20 * (step % 4 == 0)}).stragglers.ranks == (1,)


@pytest.mark.parametrize("size", [2, 4, 32])
@pytest.mark.parametrize("is_gc", [False, True])
def test_lateness_that_rotates_is_imbalance(size, is_gc):
    turn = np.random.default_rng(1).integers(size, size=60)
    delays = {rank: lambda step, rank=rank: 60 * (turn[step] == rank) for rank in range(size)}
    verdict = judged(data=size, delays=delays, delays_are_gc=is_gc).stragglers
    assert (verdict.verdict, verdict.ranks) == ("imbalance", ())
    assert ("Garbage collection" in verdict.message) == is_gc


@pytest.mark.parametrize("delay", [lambda step: 500 * (step < 8), lambda step: 5000 * (step == 30)])
def test_a_slow_start_or_one_stall_is_no_evidence(delay):
    assert judged(delays={1: delay}).stragglers.verdict == "none"


def test_a_small_lasting_difference_amid_great_jitter_is_no_straggler():
    assert judged(steps=800, noise=0.15, spread=0, delays={1: always(6)}).stragglers.ranks == ()
    assert judged(steps=800, noise=0.15, spread=0, delays={1: always(15)}).stragglers.ranks == (1,)


def test_it_says_since_when():
    verdict = judged(steps=100, delays={3: lambda step: 25 * (step >= 70)}).stragglers
    assert (verdict.ranks, verdict.since_step) == ((3,), 70)
    assert "This began at step 70" in verdict.message
    assert verdict.lost_share == pytest.approx(25 / 128, rel=0.15)


def test_a_host_whose_ranks_are_slow_together_is_named():
    verdict = judged(data=4, tensor=4, delays=dict.fromkeys(range(8, 12), always(20))).stragglers
    assert (verdict.ranks, verdict.hosts) == ((8, 9, 10, 11), ("node-2",))
    assert "All ranks on node-2 are slow together" in verdict.message


def test_calls_timed_on_a_device_are_compared_by_duration_alone():
    logs = simulate(Plan(delays={2: always(20)}))
    for rank, log in enumerate(logs):
        log.calls["timing"] = Timing.DEVICE
        for column in ("start", "end"):
            log.calls[column] += (3 - rank) * 10**6  # the host's guess of when the device got there is off
    analysis = analyse(Job.of(logs))
    assert analysis.attribution.waited == pytest.approx(
        judged(delays={2: always(20)}).attribution.waited, abs=1e7
    )


def test_hosts_that_share_a_name_but_not_a_clock_do_not_mislead():
    logs = simulate(Plan(per_host=1, delays={2: always(20)}))
    named = [
        dataclasses.replace(log, identity=dataclasses.replace(log.identity, host="localhost")) for log in logs
    ]
    assert analyse(Job.of(named)).attribution.caused.argmax() == 2


def test_the_timeline_aligns_skewed_and_drifting_clocks():
    analysis = judged(data=4, tensor=2, per_host=1, steps=600)
    timeline = Timeline(analysis.job, analysis.matches)
    ends = np.array([timeline.of(at, log.calls["end"]) for at, log in enumerate(analysis.job.logs)])
    assert np.quantile(np.ptp(ends[::2, 3::3], axis=0), 0.95) < 0.5e6  # one data-parallel group's calls


@pytest.mark.parametrize(
    ("data", "delay", "hinted"),
    [(1, always(20), True), (2, always(20), False), (1, lambda step: 40 * (step >= 50), False)],
)
def test_a_stage_with_nothing_like_it_to_compare_may_just_have_more_work(data, delay, hinted):
    verdict = judged(data=data, pipeline=2, steps=100, delays={0: delay}).stragglers
    assert (verdict.ranks, "check that they have equal work" in verdict.message) == ((0,), hinted)


@pytest.mark.parametrize(("own_ms", "expected"), [((1, 1, 50, 50), ()), ((1, 1, 50, 70), (3,))])
def test_ranks_that_share_no_group_are_not_compared(own_ms, expected):
    logs = []
    for rank, own in enumerate(own_ms):
        pair = (0, 1) if rank < 2 else (2, 3)
        period = max(own_ms[member] for member in pair) + (80 if rank < 2 else 1)
        calls = np.zeros(50, RECORD)
        calls["number"], calls["peer"], calls["bytes"] = np.arange(50), -1, 2**24 if rank < 2 else 16
        calls["start"] = 10**12 + (calls["number"] * period + own) * MS
        calls["end"] = 10**12 + (calls["number"] + 1) * period * MS
        logs.append(rank_log(rank, 4, calls, [Group(str(pair), pair)]))
    assert analyse(Job.of(logs)).stragglers.ranks == expected


def trainer_logs(steps, delay_ms, seed):
    """Long unmarked steps of buckets and small blocking calls. Now and then a bucket counts as waited for."""
    random = np.random.default_rng(seed)
    rows, now = [], np.full(2, 1e12)
    for _ in range(steps):
        now[1] += delay_ms * MS
        for nbytes in (4, 8, 12, 16, *[2**24] * 5, 2**25):
            is_bucket = nbytes >= 2**24
            now += random.uniform(0.5, 1.5, 2) * (300 if is_bucket else 2) * MS
            waited = nbytes != 2**24 or random.random() < 0.15
            rows.append((now.copy(), now.max() + MS, nbytes, 0 if waited else NEVER))
            now[:] = rows[-1][1] if waited else now
    calls = np.zeros((2, len(rows)), RECORD)
    starts, calls["end"], calls["bytes"], calls["lead_us"] = map(np.array, zip(*rows, strict=True))
    calls["start"], calls["number"], calls["peer"] = starts.T, np.arange(len(rows)), -1
    return [rank_log(rank, 2, calls[rank], [Group("0", (0, 1))]) for rank in range(2)]


@pytest.mark.parametrize("seed", range(4))
def test_steps_are_found_though_the_number_of_blocking_calls_varies(seed):
    assert analyse(Job.of(trainer_logs(9, 1500, seed))).stragglers.ranks == (1,)
    assert analyse(Job.of(trainer_logs(9, 0, seed))).stragglers.verdict == "none"


@pytest.mark.parametrize("seed", range(4))
def test_noise_beside_one_ranks_long_delays_is_not_rotation(seed):
    assert analyse(Job.of(trainer_logs(5, 1500, seed))).stragglers.verdict != "imbalance"
