"""Real jobs on gloo that hang in each of the known ways. They start together, and each test reads one."""

import shutil
import sysconfig
import time

import pytest

from rankwise._common.errors import InputError
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._storage.reader import read_run
from support.hung_jobs import JOBS, line, start
from support.ranks import Ranks


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """`report(name, ready)`: that job's summary, once it is `ready`."""

    def summary(name, ready):
        deadline, last = time.monotonic() + 90, None
        while time.monotonic() < deadline:
            try:
                run = read_run(root / name, 1.0)
                if ready(last := summary_of(run, analyse(run.job, 1.0))):
                    return last
            except InputError:  # no log yet
                pass
            time.sleep(0.2)
        pytest.fail(f"the report never became as expected: {last and (last.problems, last.notes)}")

    root, started = tmp_path_factory.mktemp("hung"), []
    try:
        for name, (_, size, _) in JOBS.items():
            started.append(Ranks(size, {"RANKWISE_LOG_DIR": root / name}))
            started[-1].send(start, name, root)
        yield summary
    finally:
        for ranks in started:
            ranks.close()


def says(kind, ranks, *texts):
    """That is the one problem, and its message has those texts."""
    return lambda summary: (
        [(problem.kind, list(problem.ranks)) for problem in summary.problems] == [(kind, ranks)]
        and all(text in summary.problems[0].message for text in texts)
    )


def stack_of(summary, rank):
    return "\n".join(
        frame for stack in summary.problems[0].stacks if rank in stack.ranks for frame in stack.frames
    )


@pytest.mark.slow
def test_ranks_that_all_block_outside_a_call_are_grouped_by_line(report):
    summary = report(
        "blocked", says("stalled", [0, 1, 2], line("a read"), "Ranks 1 and 2 are at ", line("a poll"))
    )
    assert summary.status == "hung"


def test_an_evaluation_that_makes_progress_is_no_stall(report):
    def has_lasted(summary):
        assert (summary.problems, summary.status) == ((), "running")
        seconds = [
            note.split()[7] for note in summary.notes if note.startswith("No rank has made a call for")
        ]
        return seconds and seconds[0].isdigit() and 5 <= int(seconds[0]) < 1000

    assert line("a batch") in report("evaluating", has_lasted).notes[0]


def test_a_rank_that_writes_to_a_slow_file_while_another_waits_is_at_work(report):
    summary = report("saving", lambda own: any("At work on rank 0" in note for note in own.notes))
    assert (summary.problems, summary.status) == ((), "running")
    assert all(text in summary.notes[0] for text in ("writing", line("the checkpoint"), "rank 1 waited"))


def test_a_rank_that_cannot_write_its_log_is_not_taken_for_hung(report):
    summary = report("over_quota", lambda own: any("No news from rank 1" in note for note in own.notes))
    assert (summary.problems, summary.status) == ((), "running")


def test_a_job_that_ends_well_with_no_room_for_its_log_has_finished(report):
    assert report("ending_over_quota", lambda own: own.status != "running").status == "finished"


def test_c_calls_that_hold_the_gil_one_after_another_are_no_stall(report):
    summary = report("passing_the_gil", lambda own: any("No news from" in note for note in own.notes))
    assert (summary.problems, summary.status) == ((), "running")


def test_a_single_process_stalls_at_the_line_of_the_thread_that_trains(report):
    summary = report("alone", says("stalled", [0], "the process made no progress", line("a lock")))
    assert "rank" not in summary.problems[0].message.lower().replace("rankwise", "")


@pytest.mark.slow
def test_a_rank_that_never_starts_its_group_is_named(report):
    assert report("late", says("start_up", [2], "never reached init_process_group")).status == "hung"


def test_a_rank_that_never_exits_is_still_alive_at_its_line(report):
    assert report("lingering", says("stalled", [1], "still alive", line("an upload"))).status == "hung"


def test_a_tie_shows_both_sides_with_their_lines(report):
    summary = report(
        "validating_alone", says("mismatch", [0, 1], line("the validation"), line("the barrier"))
    )
    assert line("the validation") in stack_of(summary, 0)
    assert line("the barrier") in stack_of(summary, 1)


def test_a_mismatch_that_ends_the_process_has_each_sides_call_site(report):
    summary = report("extra_metric", says("mismatch", [0, 1]))
    assert line("the metric") in stack_of(summary, 0)
    assert line("the gradients") in stack_of(summary, 1)


def test_the_stack_is_that_of_the_thread_that_made_the_call(report):
    summary = report("racing", lambda own: says("mismatch", [0, 1])(own) and "_bootstrap" in stack_of(own, 0))
    assert line("the save") in stack_of(summary, 0)
    assert "racing" not in stack_of(summary, 0)
    assert "rankwise/comm" not in stack_of(summary, 0)


def test_a_stuck_loader_worker_shows_its_own_line(report):
    report("loading", says("missing", [1], "for batch in", line("the sample")))


def test_py_spy_finds_the_line_of_c_code_that_holds_the_gil(report):
    if not shutil.which("py-spy", path=sysconfig.get_path("scripts")):
        pytest.skip("py-spy is not installed")
    report("holding_the_gil", says("missing", [1], "holds the GIL, at ", line("the C code")))


def test_without_py_spy_the_last_sampled_line_is_called_that(report, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    report("holding_the_gil", says("missing", [1], "the last sampled line is ", line("just before")))


def test_an_exception_in_a_spawned_worker_is_reported_with_its_line(report):
    assert (
        report("spawning", says("failed", [1], "KeyError: 'label'", line("the exception"))).status == "failed"
    )


def test_a_helper_processs_run_is_only_noted(report):
    summary = report("with_a_helper", lambda own: any("helper processes" in note for note in own.notes))
    assert list(summary.summary) == ["all_reduce"]
