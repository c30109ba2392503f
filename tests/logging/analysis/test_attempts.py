"""Which runs are attempts of one job, and what the restarts cost, on made-up logs."""

import dataclasses
import json
import math
import random

import pytest

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._storage.follower import Follower
from rankwise.logging._storage.format import (
    HEADER,
    MAGIC,
    RING_AT,
    VERSION,
    encode_state,
    new_run_name,
    with_checksum,
)
from rankwise.logging._storage.reader import read_run
from support.failures import SECOND, ended, history

EPOCH = 1_700_000_000
CRASH = {"error": "ValueError: bad shard"}


def write(folder, began, steps, saves=(), end=None, *, size=2, facts=None, **about):
    """A run whose processes began then. Each rank has its own host, and the last ends as `end` says."""
    profile, name = history(steps, saves, **facts or {}), new_run_name(EPOCH + began + 5)
    (folder / name).mkdir()
    about = {"script": "train.py", "run": name, "opened_at": (EPOCH + began + 5) * SECOND} | about
    for rank in range(size):
        log = ended(
            rank, size, 11 + steps + 2 * len(saves), host=f"node-{rank}", steps=steps, profile=profile
        )
        log = dataclasses.replace(
            log, clock_origin=(EPOCH + began - 1) * SECOND, **(end or {}) if rank == size - 1 else {}
        )
        (folder / name / f"rank{rank}.json").write_bytes(encode_state(log, **about))
        header = HEADER.pack(MAGIC, VERSION, rank, 1, 0).ljust(RING_AT, b"\0")
        (folder / name / f"rank{rank}.calls").write_bytes(header)
    return folder / name


def report(folder):
    run = read_run(folder)
    return summary_of(run, analyse(run.job))


def test_a_restart_costs_the_time_down_and_the_steps_since_the_checkpoint(tmp_path):
    first = write(tmp_path, 0, 90, [50], CRASH)  # it ends after 102 s
    write(tmp_path, 110, 5, script="evaluate.py")
    second = write(tmp_path, 132, 80, [50])
    summary = report(tmp_path)
    assert [(own.run, own.status, own.steps, own.lost_steps) for own in summary.attempts] == [
        (str(first), "failed", 90, 40),
        (str(second), "finished", 80, 0),
    ]
    assert "ValueError: bad shard" in summary.attempts[0].ending
    expected = {"total": 224, "start_up": 20, "forward": 130, "checkpoint": 4, "repeated": 40, "down": 30}
    assert {name: s for name, s in vars(summary.time_s).items() if s} == pytest.approx(expected, abs=1e-3)
    assert summary.goodput == pytest.approx(130 / 224)
    assert (summary.status, summary.steps.count, summary.problems) == ("finished", 80, ())
    joined, interval = summary.notes[1:]
    assert f"2 attempts, {first.name} and {second.name}" in joined
    assert f"save about every {math.sqrt(2 * 2 * 170):.0f} s, or 26 steps" in interval
    assert len(report(second).attempts) == 1


@pytest.mark.parametrize(
    ("earlier", "later", "count"),
    [
        ({}, {}, 2),
        ({"end": None}, {}, 1),
        ({"end": None}, {"restarts": 1}, 2),
        ({"end": {"signal": "SIGTERM"}}, {}, 2),
        ({"script": "other.py"}, {}, 1),
        ({"size": 3}, {}, 1),
        ({}, {"began": 50}, 1),  # while the first still ran
        ({}, {"began": 7 * 86_400}, 1),
        ({}, {"began": 7 * 86_400, "facts": {"has_loaded": 1}}, 2),
    ],
)
def test_runs_are_joined_only_on_evidence(tmp_path, earlier, later, count):
    write(tmp_path, 0, 90, [50], **{"end": CRASH} | earlier)
    write(tmp_path, **{"began": 200, "steps": 80} | later)
    summary = report(tmp_path)
    assert len(summary.attempts) == count
    assert (summary.time_s.repeated > 0, summary.time_s.down > 0) == (count > 1, count > 1)


def test_a_run_that_finished_ends_the_job_before_it(tmp_path):
    for at, end in enumerate([CRASH, None, CRASH, None]):
        write(tmp_path, 100 * at, 10 + at, end=end)
    assert [own.steps for own in report(tmp_path).attempts] == [12, 13]


@pytest.mark.parametrize(
    ("saves", "earlier", "later", "lost"),
    [
        ([], {}, {}, 90),
        ([30, 60], {}, {}, 30),
        ([30, 60], {"torch_saved_step": 60}, {"has_loaded": 0}, 90),
        ([30, 60], {}, {"has_loaded": 0}, 30),  # safetensors, say
        ([30, 60], {}, {"resumed_step": 30}, 60),
        ([30], {"resumed_step": 1000}, {"resumed_step": 1085}, 5),
        ([30], {}, {"resumed_step": 50_000}, 60),
    ],
)
def test_the_steps_lost_depend_on_what_the_next_attempt_loaded(tmp_path, saves, earlier, later, lost):
    write(tmp_path, 0, 90, saves, CRASH, facts=earlier)
    write(tmp_path, 200, 80, facts=later)
    summary = report(tmp_path)
    assert (summary.attempts[0].lost_steps, summary.time_s.repeated) == (lost, pytest.approx(lost))


def test_the_parts_and_the_attempts_add_up_and_a_failing_host_is_named(tmp_path):
    dice, kept = random.Random(0), 0
    for at in range(6):
        steps = dice.randrange(2, 60)
        kept += (saved := dice.randrange(1, steps))
        write(tmp_path, 100 * at, steps, [saved], {"status": "died"})
    write(tmp_path, 600, 20)
    summary = report(tmp_path)
    total, *parts = vars(summary.time_s).values()
    assert total == pytest.approx(630) == sum(parts)
    assert sum(own.down_s + own.duration_s for own in summary.attempts) == pytest.approx(630)
    assert summary.goodput == pytest.approx((kept + 20) / 630)
    assert any("ended 6 of the 7 attempts: node-1." in note for note in summary.notes)


def test_an_earlier_run_that_cannot_be_read_leaves_the_cost_unknown(tmp_path):
    first = write(tmp_path, 0, 90, [50], CRASH)
    for path in first.glob("*.json"):
        state = json.loads(path.read_text())
        del state["checksum"]
        state["profile"]["index"] = "damaged"
        path.write_bytes(with_checksum(state))
    write(tmp_path, 200, 80)
    summary = report(tmp_path)
    assert (summary.time_s.repeated, summary.time_s.down, summary.goodput) == (None, None, None)
    assert first.name in summary.notes[-1]


def test_a_watch_reads_an_earlier_attempt_once(tmp_path):
    first, _ = write(tmp_path, 0, 90, [50], CRASH), write(tmp_path, 200, 80)
    follower = Follower(tmp_path, 10)
    before = summary_of(run := follower.read(), analyse(run.job))
    (first / "rank1.json").unlink()
    run = follower.read()
    assert summary_of(run, analyse(run.job)).attempts == before.attempts
