"""Root causes, from synthetic logs."""

import dataclasses
import random

import numpy as np
import pytest

from rankwise.logging._analysis.hangs.root_causes import problems_of
from rankwise.logging._analysis.hangs.status import notes_on, status_of
from rankwise.logging._analysis.hangs.waits import closed_cycles
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import CODES, OPERATIONS
from rankwise.logging._model.records import NEVER, RECORD, Group, Timing
from rankwise.logging._render.problems import stack_lines
from support.failures import history
from support.synthetic import rank_log

SECOND = 10**9
WORLD = (0, 1, 2, 3)
DEVICE_LAG = 10**6  # a host is ahead of its device, and a queued call has only the time of its issue


def call(op="all_reduce", group=WORLD, state="done", **fields):
    return op, group, state, fields


def stuck(op="all_reduce", group=WORLD, **fields):
    return call(op, group, "open", **fields)


def log(rank, *calls, status="running", age=60, **fields):
    """One finished call in the world group, then `calls`. The log was written `age` seconds later."""
    groups, records, counts = [], np.zeros(len(calls) + 1, RECORD), {}
    for at, (op, members, state, own) in enumerate([call(), *calls]):
        if members not in groups:
            groups.append(members)
        channel = (members, op, own["peer"]) if op in ("send", "recv") else members
        counts[channel] = counts.get(channel, -1) + 1
        issued = SECOND + at * 1000
        start = issued + (0 if own.get("queued") else DEVICE_LAG)
        timing = {"done": Timing.HOST, "open": Timing.UNFINISHED, "failed": Timing.FAILED}[state]
        values = {"start": start, "end": 0 if state == "open" else start + 500, "timing": timing, "peer": -1}
        values |= {
            "issued": own.get("start", issued),
            "op": CODES[op],
            "name": CODES[op],
            "group": groups.index(members),
            "number": counts[channel],
        }
        for name, value in {
            **values,
            "bytes": 16,
            "dtype": 1,
            "uneven": OPERATIONS[CODES[op]].uneven,
            **own,
        }.items():
            records[name][at] = value
    records = records[np.argsort(records["start"], kind="stable")]  # as a reader gives them
    tables = [Group("0" if members == WORLD else str(members), members) for members in groups]
    return rank_log(rank, 4, records, tables, status=status, taken_at=int((1 + age) * SECOND), **fields)


def problems(*logs):
    return list(analyse(Job.of(logs)).problems)


def causes(*logs):
    return [(problem.kind, list(problem.ranks)) for problem in problems(*logs)]


def test_the_absent_rank_is_named_with_its_own_line_of_code():
    stack = ("train.py:40 in main: next(loader)", "/env/lib/python3.11/site-packages/torch/data.py:9 in get")
    [problem] = problems(log(0, stuck()), log(1, stuck()), log(2, stack=stack), log(3, stuck()))
    assert problem.message == (
        "Rank 2 (node-0) never reached all_reduce #1 (16.0 B of float32) in the world group; ranks 0, 1 "
        "and 3 waited 60 s. Rank 2 is at train.py:40 in main: next(loader)."
    )


def test_a_young_call_is_not_stuck_unless_its_process_has_died():
    assert causes(log(0, stuck(), age=3), *(log(rank, age=3) for rank in (1, 2, 3))) == []
    assert causes(log(0, stuck(), age=3, status="died"), *(log(r, age=3) for r in (1, 2, 3))) == [
        ("missing", [1, 2, 3])
    ]


def test_a_healthy_job_that_was_killed_singles_out_no_rank():
    logs = [log(rank, *[stuck()] * (rank < 2), age=0.01, status="died") for rank in WORLD]
    assert causes(*logs) == [("failed", [])]


def test_a_chain_of_waits_has_one_root():
    logs = log(0, stuck()), log(1, stuck(group=(1, 2))), log(2, stuck("recv", peer=3)), log(3)
    assert causes(*logs) == [("missing", [3])]


@pytest.mark.parametrize("age", [1.5, 9.5])
def test_a_chain_is_followed_through_calls_too_young_to_be_stuck(age):
    between = log(1, stuck(group=(1, 2)), age=age), log(2, stuck("recv", peer=3), age=age)
    assert causes(log(0, stuck(), age=10.2), *between, log(3, age=10.2)) == [("missing", [3])]


def test_a_chain_is_followed_when_stuck_means_less_than_a_logs_lag():
    logs = log(0, stuck(), age=1.4), log(1, stuck(group=(1, 2)), age=0.7), log(2, age=1.4), log(3, stuck())
    assert [problem.ranks for problem in analyse(Job.of(logs), 1.0).problems] == [(2,)]


def test_a_cycle_is_a_deadlock_as_soon_as_one_of_its_calls_is_stuck():
    logs = log(0, stuck("recv", peer=1), age=10.2), log(1, stuck("recv", peer=0), age=9.5), log(2), log(3)
    assert causes(*logs) == [("deadlock", [0, 1])]


def test_a_rank_that_is_busy_in_another_group_is_itself_the_absent_one():
    logs = log(0, stuck(group=(0, 1))), log(1, stuck(group=(1, 2)), age=0.5), log(2), log(3)
    assert causes(*logs) == [("missing", [1])]


def test_a_young_call_that_holds_up_no_stuck_one_is_no_problem():
    logs = log(0, stuck(group=(0, 1))), log(1), log(2, stuck(group=(2, 3)), age=5), log(3)
    assert causes(*logs) == [("missing", [1])]


@pytest.mark.parametrize("age", [-0.5, 5])
def test_a_death_explains_a_quick_failure_though_a_living_rank_had_yet_to_come(age):
    failed = call(state="failed")
    logs = log(0, failed), log(1, status="died", age=0), log(2, age=age), log(3, failed)
    assert causes(*logs) == [("missing", [1])]


def test_a_living_rank_that_let_a_call_time_out_is_named_beside_a_dead_one():
    failed = call(state="failed", end=31 * SECOND)
    assert causes(log(0, failed), log(1, status="died"), log(2), log(3, failed)) == [("missing", [1, 2])]


def test_two_separate_faults_are_two_problems():
    logs = log(0, stuck(group=(0, 1))), log(1), log(2, stuck("recv", peer=3)), log(3, stuck("recv", peer=2))
    assert causes(*logs) == [("missing", [1]), ("deadlock", [2, 3])]


def test_a_rank_with_no_file_is_a_suspect():
    [problem] = problems(log(0, stuck()), log(1, stuck()), log(3, stuck()))
    assert problem.ranks == (2,)
    assert "left no log" in problem.message


@pytest.mark.parametrize(("waited", "is_doubted"), [(0.3, True), (60, False)])
def test_a_job_killed_after_a_short_wait_in_start_up_has_no_certain_cause(waited, is_doubted):
    [problem] = problems(log(1, stage="starting", status="died", still_ns=int(waited * SECOND)))
    assert (problem.kind, problem.ranks) == ("start_up", (0, 2, 3))
    assert ("cannot tell" in problem.message) == is_doubted


def test_closed_cycles_are_those_that_the_transitive_closure_gives():
    chance = random.Random(0)
    for _ in range(300):
        needs = {node: chance.sample(range(9), chance.choice([0, 1, 1, 1, 2])) for node in range(9)}
        steps = np.array([[to == node or to in needs[node] for to in needs] for node in needs])
        leads = np.linalg.matrix_power(steps, 9)
        closed = {tuple(np.flatnonzero(row)) for node, row in enumerate(leads) if leads[row, node].all()}
        assert sorted(tuple(sorted(own)) for own in closed_cycles(needs)) == sorted(
            own for own in closed if len(own) > 1
        )


def test_ranks_behind_a_deadlock_are_not_blamed():
    logs = log(0, stuck("send", peer=1)), log(1, stuck("send", peer=0)), log(2, stuck()), log(3, stuck())
    assert causes(*logs) == [("deadlock", [0, 1])]


def test_calls_queued_on_a_device_in_opposite_orders_are_a_deadlock():
    one, other = stuck(group=(0, 1)), stuck(group=(0, 1, 2))
    [problem] = problems(log(0, one, other), log(1, other, one), log(2, other), log(3))
    assert (problem.kind, problem.ranks) == ("deadlock", (0, 1))


def test_a_device_that_never_starts_a_call_is_named():
    others = [log(rank, stuck()) for rank in (0, 1, 3)]
    [problem] = problems(*others, log(2, stuck(queued=1)))
    assert (problem.kind, problem.ranks) == ("device", (2,))
    assert problem.message.startswith(
        "Rank 2 (node-0) issued all_reduce #1 (16.0 B of float32) in the world group, but the device never "
        "started it; ranks 0, 1 and 3 waited 60 s."
    )


def test_a_stopped_device_and_a_stopped_host_are_both_named():
    logs = log(0, stuck()), log(1), log(2, stuck(queued=1)), log(3, stuck())
    assert causes(*logs) == [("device", [2]), ("missing", [1])]


def test_a_call_that_is_queued_behind_a_stuck_one_blames_neither_the_device_nor_its_peers():
    behind = log(0, stuck(group=(0, 1)), stuck(group=(0, 2), queued=1), stuck(group=(0, 3), queued=1))
    assert causes(behind, log(1), log(2, stuck(group=(0, 2))), log(3)) == [("missing", [1])]


def test_of_a_groups_calls_the_one_that_began_is_stuck_and_not_those_queued_behind_it():
    ahead = [log(rank, stuck(), stuck(queued=1), stuck("broadcast", queued=1)) for rank in (0, 1, 3)]
    [problem] = problems(*ahead, log(2))
    assert (problem.kind, problem.ranks) == ("missing", (2,))
    assert "all_reduce #1" in problem.message


def test_when_no_device_starts_a_call_the_network_is_not_suspected():
    assert causes(*(log(rank, stuck(queued=1)) for rank in WORLD)) == [("device", [0, 1, 2, 3])]


def test_a_rank_that_was_killed_with_calls_in_its_queue_is_missing():
    others = [log(rank, stuck()) for rank in (0, 1, 3)]
    assert causes(*others, log(2, stuck(queued=1), status="died", age=2)) == [("missing", [2])]


def test_a_healthy_job_that_was_killed_ahead_of_its_devices_singles_out_no_rank():
    assert causes(*(log(rank, stuck(queued=1), status="died", age=2) for rank in WORLD)) == [("failed", [])]


def test_a_rank_that_stopped_inside_the_call_is_found():
    others = [log(rank, stuck()) for rank in (0, 1, 2)]
    [problem] = problems(*others, log(3, stuck(), status="frozen", age=0.1))
    assert problem.ranks == (3,)
    assert "stopped inside" in problem.message


def test_when_all_came_and_agree_the_network_is_suspected():
    [problem] = problems(*(log(rank, stuck()) for rank in WORLD))
    assert "Suspect the network" in problem.message


def test_an_exception_on_one_rank_explains_the_failures_that_follow():
    failed = call(state="failed")
    culprit = log(1, status="exited", error="KeyError: 'label'", stack=("train.py:7 in step",))
    [problem] = problems(culprit, *(log(rank, failed, status="exited") for rank in (0, 2, 3)))
    assert problem.message.endswith("Rank 1 ended with KeyError: 'label' at train.py:7 in step.")


def test_a_receive_posted_ahead_is_no_hang():
    ahead = stuck("recv", peer=1, lead_us=NEVER)
    assert causes(log(0, ahead, call()), *(log(rank, call()) for rank in (1, 2, 3))) == []


@pytest.mark.parametrize(
    ("usual", "odd", "aspect"),
    [
        (stuck(), stuck("barrier", dtype=0, bytes=0), "operation"),
        (stuck(), stuck(bytes=32), "size"),
        (stuck(), stuck(dtype=2), "dtype"),
        (stuck("broadcast", peer=0), stuck("broadcast", peer=1), "root"),
        (stuck("all_gather", uneven=0), stuck("all_gather", uneven=0, bytes=8), "size"),
    ],
)
def test_a_mismatch_names_the_minority(usual, odd, aspect):
    [problem] = problems(log(0, usual), log(1, odd), log(2, usual), log(3, usual))
    assert (problem.kind, problem.ranks) == ("mismatch", (1,))
    assert f"disagree on the {aspect} of call #1" in problem.message


def test_only_the_first_mismatch_is_reported_not_its_consequences():
    usual = call("broadcast", peer=0), call(), stuck("barrier")
    assert causes(log(0, call(), call("barrier"), status="exited"), *(log(r, *usual) for r in (1, 2, 3))) == [
        ("mismatch", [0])
    ]


def test_in_a_tie_both_sides_are_named_with_their_lines():
    sites = ((), ("train.py:5 in validate",), ("train.py:9 in main",))
    calls = [stuck(site=1), stuck("barrier", site=2)]
    [problem] = problems(*(log(rank, calls[rank // 2], sites=sites) for rank in WORLD))
    assert (problem.kind, problem.ranks) == ("mismatch", WORLD)
    assert {stack.ranks: stack.frames for stack in problem.stacks} == {(0, 1): sites[1], (2, 3): sites[2]}
    assert all(text in problem.message for text in ("cannot tell", *sites[1], *sites[2]))


@pytest.mark.parametrize("op", ["all_to_all_single", "all_to_all", "all_gather"])
def test_sizes_that_may_differ_are_no_mismatch(op):
    assert causes(*(log(rank, call(op, bytes=rank * 4)) for rank in WORLD)) == []


def test_a_send_and_a_receive_with_different_tags_are_a_mismatch():
    logs = log(0, stuck("send", peer=1, tag=1)), log(1, stuck("recv", peer=0, tag=2)), log(2, stuck()), log(3)
    assert causes(*logs) == [("mismatch", [0, 1]), ("missing", [3])]


def test_a_receive_too_small_for_a_send_that_finished_is_a_mismatch():
    sender, receiver = (
        log(0, call("send", peer=1, bytes=800), stuck()),
        log(1, stuck("recv", peer=0), status="died"),
    )
    assert causes(sender, receiver, log(2, stuck()), log(3, stuck())) == [("mismatch", [0, 1])]


def test_a_crash_is_named_though_the_others_were_stopped_before_they_waited():
    crashed = log(1, status="exited", error="ValueError: bad batch", stack=("train.py:7 in step",))
    [problem] = problems(crashed, *(log(rank, status="died") for rank in (0, 2, 3)))
    assert problem.message == "Rank 1 (node-0) ended with ValueError: bad batch at train.py:7 in step."


@pytest.mark.parametrize(
    ("seconds_before_ctrl_c", "expected"), [(0.01, [("failed", list(WORLD))]), (30, [("missing", [1])])]
)
def test_ctrl_c_blames_a_rank_only_if_the_others_had_long_been_waiting(seconds_before_ctrl_c, expected):
    ending = {"status": "exited", "error": "KeyboardInterrupt", "age": seconds_before_ctrl_c}
    assert (
        causes(log(1, **ending), *(log(rank, call(state="failed"), **ending) for rank in (0, 2, 3)))
        == expected
    )


def test_ranks_that_hang_together_in_their_own_group_are_not_called_absent_from_another():
    inside = [log(rank, stuck(group=(0, 1))) for rank in (0, 1)]
    [problem] = problems(*inside, log(2, stuck()), log(3, stuck()))
    assert (problem.kind, problem.ranks) == ("deadlock", (0, 1))


def test_a_host_that_waits_for_its_stopped_device_is_a_device_problem():
    behind = log(1, stuck("send", peer=0, queued=1))
    assert causes(log(0, call("recv", peer=1), stuck()), behind, log(2, stuck()), log(3, stuck())) == [
        ("device", [1])
    ]


@pytest.mark.parametrize("op", [{}, {"op": "recv", "peer": 2}])
def test_an_untimed_call_that_a_party_never_made_is_stuck(op):
    untimed = call(timing=Timing.UNTIMED, **op)
    assert causes(log(0, untimed), *(log(r, *[untimed] * (r != 2 and not op)) for r in (1, 2, 3))) == [
        ("missing", [2])
    ]
    assert causes(log(0, untimed, age=3), *(log(rank, age=3) for rank in (1, 2, 3))) == []


def test_untimed_calls_that_every_party_made_are_not_stuck():
    assert causes(*(log(rank, call(timing=Timing.UNTIMED)) for rank in WORLD)) == []


@pytest.mark.parametrize(
    ("still", "pause", "expected"),
    [(60, 1, [("stalled", list(WORLD))]), (60, 30, []), (5, 0, []), (0, 0, [])],
)
def test_a_stall_lasts_far_longer_than_the_jobs_earlier_pauses(still, pause, expected):
    later = call(start=(2 + pause) * SECOND, end=(2 + pause) * SECOND + 1)
    assert causes(*(log(rank, later, age=100, still_ns=still * SECOND) for rank in WORLD)) == expected


def test_one_rank_at_work_means_no_stall():
    assert causes(*(log(rank, still_ns=60 * SECOND * (rank != 2)) for rank in WORLD)) == []


@pytest.mark.parametrize(
    ("logs", "expected"),
    [
        ([{}] * 4, "running"),
        ([{"status": "exited"}] * 4, "finished"),
        ([{"status": "died"}] * 4, "failed"),
        ([{"status": "exited", "error": "KeyError"}] + [{"status": "died"}] * 3, "failed"),
        ([{"status": "died", "still_ns": 60 * SECOND}] * 4, "hung"),
        ([{"stage": "ended"}] + [{"status": "exited"}] * 3, "running"),
    ],
)
def test_the_status_follows_from_how_the_ranks_stand(logs, expected):
    job = Job.of(log(rank, **fields) for rank, fields in enumerate(logs))
    assert status_of(job, analyse(job).problems, 10) == expected


def test_a_stack_opens_with_the_users_frames_and_folds_the_libraries():
    packages = "/env/lib/python3.11/site-packages"
    stack = (
        "train.py:60 in <module>",
        "train.py:40 in save",
        *[f"{packages}/deepspeed/runtime/engine.py:{line} in save_checkpoint" for line in range(9)],
        f"{packages}/torch/distributed/c10d.py:7 in barrier",
        f"{packages}/rankwise/comm/_capture/kernels.py:3 in kernel",
    )
    [problem] = problems(log(0, stack=stack), *(log(rank, stuck()) for rank in (1, 2, 3)))
    assert list(stack_lines(problem)) == [
        "Rank 0, innermost first:",
        "  train.py:40 in save",
        "  train.py:60 in <module>",
        "  (the first line is inside deepspeed and torch, at torch/distributed/c10d.py:7 in barrier)",
    ]


def test_a_rank_that_waits_alone_is_shown_beside_those_that_never_came():
    saving, training = ("train.py:40 in save: engine.save_checkpoint()",), ("train.py:9 in main",)
    alone = log(0, stuck("barrier", site=1), sites=((), ("train.py:40 in save",)), stack=saving)
    [problem] = problems(alone, *(log(rank, stack=training) for rank in (1, 2, 3)))
    assert [(own.ranks, own.frames) for own in problem.stacks] == [((1, 2, 3), training), ((0,), saving)]


def test_a_job_whose_ranks_all_stop_responding_is_hung():
    frozen = [log(rank, stuck(), status="frozen", age=0.001, still_ns=60 * SECOND) for rank in WORLD]
    analysis = analyse(Job.of(frozen))
    assert [(problem.kind, problem.ranks) for problem in analysis.problems] == [("stalled", WORLD)]
    assert status_of(analysis.job, analysis.problems, 10) == "hung"


def verdict(*logs):
    job = Job.of(logs)
    found = analyse(job).problems
    return status_of(job, found, 10), [(own.kind, list(own.ranks), own.reason) for own in found]


def working(rank, seconds_ago=0.5, age=60, **fields):
    return log(rank, age=age, worked_at=int((1 + age - seconds_ago) * SECOND), work="batches", **fields)


def test_a_rank_at_work_is_only_noted():
    job = Job.of([working(0, stack=("train.py:7 in test",)), *(log(rank, stuck()) for rank in (1, 2, 3))])
    assert verdict(*job.logs) == ("running", [])
    assert list(notes_on(job, (), 10)) == [
        "At work on rank 0 (node-0): going through batches. Rank 0 is at train.py:7 in test. So far, "
        "ranks 1-3 waited 60 s in all_reduce #1 (16.0 B of float32) in the world group."
    ]


@pytest.mark.parametrize(
    ("idle", "waited", "timeout", "is_hung"),
    [(11, 60, 1800, True), (9.5, 10.1, 1800, True), (1, 60, 65, True), (1, 60, 70, False), (1, 550, 0, True)],
)
def test_work_is_a_hang_once_it_stops_or_the_timeout_is_near(idle, waited, timeout, is_hung):
    logs = [working(0, idle, waited), *(log(rank, stuck(), age=waited) for rank in (1, 2, 3))]
    for own in logs:
        own.groups[0].timeout = timeout
    assert verdict(*logs) == (("hung", [("missing", [0], None)]) if is_hung else ("running", []))


def test_a_rank_at_work_hides_neither_a_hung_one_nor_its_own_death():
    waiting = [log(rank, stuck()) for rank in (2, 3)]
    assert verdict(working(0), log(1), *waiting) == ("hung", [("missing", [1], None)])
    killed = working(0, age=30, status="died")
    assert verdict(killed, log(1, stuck()), *waiting) == ("hung", [("missing", [0], "killed")])


def test_a_job_that_was_cancelled_while_a_rank_worked_was_not_hung():
    logs = working(0, status="died"), *(log(rank, stuck(), status="died") for rank in (1, 2, 3))
    assert verdict(*logs) == ("failed", [("failed", [], "killed")])


def test_a_rank_that_finishes_calls_in_another_group_is_at_work():
    own = call(group=(0, 1), start=60 * SECOND, end=60 * SECOND + 1)
    assert verdict(
        *(log(rank, own, worked_at=SECOND) for rank in (0, 1)), log(2, stuck()), log(3, stuck())
    ) == ("running", [])


def test_time_in_which_a_rank_was_suspended_is_no_wait():
    pauses = ((3 * SECOND, 58 * SECOND),)
    assert verdict(log(0), *(log(rank, stuck(), pauses=pauses) for rank in (1, 2, 3))) == ("running", [])


@pytest.mark.parametrize(
    ("status", "others", "expected"),
    [("died", "running", "running"), ("frozen", "running", "running"), ("died", "exited", "finished")],
)
def test_peers_whose_calls_finish_prove_a_silent_rank_alive(status, others, expected):
    later = call(), call(start=50 * SECOND, end=50 * SECOND + 1)
    job = Job.of(
        log(1, stuck(), status=status, age=1) if r == 1 else log(r, *later, status=others) for r in WORLD
    )
    assert verdict(*job.logs) == (expected, [])
    assert next(notes_on(job, (), 10)).startswith("No news from rank 1:")


@pytest.mark.parametrize("offset", [-60, 0, 60])
def test_the_first_rank_to_fail_does_not_depend_on_the_hosts_clocks(offset):
    logs = [log(rank, status="died", age=20 if rank == 2 else 40) for rank in WORLD]
    for rank in (2, 3):
        logs[rank] = dataclasses.replace(logs[rank], clock_origin=logs[rank].clock_origin + offset * SECOND)
    assert verdict(*logs) == ("failed", [("failed", [2], "killed")])


@pytest.mark.parametrize(("last_came", "worked", "is_hung"), [(30, 0, True), (3, 0, False), (30, 61, False)])
def test_start_up_goes_on_while_ranks_come_or_work(last_came, worked, is_hung):
    first = log(0, stage="starting", still_ns=60 * SECOND, worked_at=worked * SECOND)
    last = log(1, stage="starting", still_ns=last_came * SECOND)
    assert verdict(first, last) == (("hung", [("start_up", [2, 3], None)]) if is_hung else ("running", []))


def test_a_job_that_has_failed_always_has_a_problem():
    chance, failures = random.Random(0), 0
    ends = [{"status": own} for own in ("running", "exited", "died", "frozen", "suspended", "unheard")]
    ends += [{"status": "exited", "error": own} for own in ("KeyError", "KeyboardInterrupt")]
    for _ in range(150):
        calls = [], [], [stuck()], [call(state="failed")]
        kinds = chance.sample(ends, chance.choice([1, 2, 3]))
        job = Job.of(
            log(rank, *chance.choice(calls), age=chance.choice([0.1, 3, 60]), **chance.choice(kinds))
            for rank in WORLD
        )
        found = problems_of(job, [], 10)
        failures += (has_failed := status_of(job, found, 10) == "failed")
        assert found or not has_failed
    assert failures > 30


LOST = {"status": "exited", "error": "RuntimeError: Connection closed by peer [10.0.0.1]:9"}
STOPPED, KILLED = {"status": "died", "signal": "SIGTERM"}, {"status": "died"}


def test_the_rank_that_was_killed_is_named_alone_wherever_the_others_logs_end():
    """Each log ends at some moment of the last second, inside a call or before it."""
    chance = random.Random(0)
    for _ in range(300):
        victim, logs = chance.choice(WORLD), []
        for rank in WORLD:
            end = (
                KILLED if rank == victim else chance.choice([LOST, STOPPED, STOPPED | {"signal": "SIGABRT"}])
            )
            calls = [call(state="failed")] if end is LOST else chance.choice([[], [stuck()]])
            logs.append(log(rank, *calls, age=chance.random(), **end))
        assert [(own.ranks, own.reason) for own in problems(*logs)] == [((victim,), "killed")]


@pytest.mark.parametrize(
    ("ends", "ranks", "reason"),
    [
        ([STOPPED] * 4, [], "killed"),
        ([LOST, KILLED, KILLED, LOST], [], "killed"),  # the launcher may have killed one of the two
        ([STOPPED, {"status": "exited"}, LOST, LOST], [], "killed"),
        ([LOST, STOPPED, LOST, LOST], [1], "killed"),
        ([LOST, STOPPED, KILLED | {"signal": "SIGSEGV"}, STOPPED], [2], "killed"),
        ([LOST, KILLED, KILLED, STOPPED | {"error": "KeyError"}], [], "killed"),
        ([LOST, STOPPED, STOPPED, STOPPED | {"error": "KeyError"}], [3], "exception"),
        ([LOST, KILLED, KILLED, {"status": "exited", "error": "KeyError"}], [3], "exception"),
    ],
)
def test_no_rank_is_named_for_being_stopped_or_for_losing_its_peer(ends, ranks, reason):
    logs = (log(rank, age=1 + rank / 10, **end) for rank, end in enumerate(ends))
    assert verdict(*logs) == ("failed", [("failed", ranks, reason)])


@pytest.mark.parametrize(
    ("skips", "first", "ranks", "text"),
    [
        ([0, 0, 1, 1], 17, (2, 3), "skipped the backward pass in step 17,"),
        ([3, 3, 5, 5], 2, (2, 3), "skipped the backward pass 2 more times than the others"),
        ([3, 3, 3, 3], 2, WORLD, "cannot tell which is wrong"),
        ([0, 0, 1, 1], 99, WORLD, "cannot tell which is wrong"),
    ],
)
def test_the_side_that_skipped_more_backward_passes_is_at_fault(skips, first, ranks, text):
    profiles = (history(60, skipped_backward=count, first_skipped_backward=first) for count in skips)
    ops = "all_reduce", "all_reduce", "barrier", "barrier"
    [found] = problems(*(log(r, stuck(ops[r], step=59), profile=own) for r, own in enumerate(profiles)))
    assert (found.ranks, found.reason) == (ranks, None if ranks == WORLD else "skipped_backward")
    assert text in found.message


@pytest.mark.parametrize(
    ("fields", "reason"), [({"status": "exited", "stage": "ended"}, "skipped_backward"), ({}, None)]
)
def test_a_skip_explains_a_rank_that_has_left_but_not_one_that_is_stuck(fields, reason):
    skipper = log(3, profile=history(60, skipped_backward=1, first_skipped_backward=17), **fields)
    others = (log(rank, stuck(step=59), profile=history(60)) for rank in range(3))
    assert verdict(*others, skipper) == ("hung", [("missing", [3], reason)])


def test_the_ranks_of_a_host_that_has_gone_are_named():
    logs = (log(rank, age=1, host=f"node-{rank // 2}", **(KILLED if rank > 1 else STOPPED)) for rank in WORLD)
    assert verdict(*logs) == ("failed", [("failed", [2, 3], "killed")])
