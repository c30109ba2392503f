"""Real jobs on gloo that hang in each of the known ways. They start together, and each test reads one."""

import subprocess
import sys
import time

import psutil
import pytest

from rankwise._capture.stalls import stillness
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


def test_a_child_process_at_work_is_no_stall(fresh_ranks):
    def run():
        stillness._WORKING_SHARE = 0.01  # on a busy machine the child gets little of a core
        background = stillness.Background()
        with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as child:
            while sum(psutil.Process(child.pid).cpu_times()[:2]) < 1:
                time.sleep(0.05)
            busy = background.sample()
            child.kill()
        time.sleep(1)
        return busy, background.sample()

    [(busy, idle)] = fresh_ranks(1).run(run)
    assert (busy, idle >= 1e9) == (0, True)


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


def test_c_code_that_holds_the_gil_is_found_at_its_line(report):
    report("holding_the_gil", says("missing", [1], "holds the GIL", line("the C code")))


def test_an_exception_in_a_spawned_worker_is_reported_with_its_line(report):
    assert (
        report("spawning", says("missing", [1], "KeyError: 'label'", line("the exception"))).status
        == "failed"
    )


def test_a_helper_processs_run_is_only_noted(report):
    summary = report("with_a_helper", lambda own: any("helper processes" in note for note in own.notes))
    assert list(summary.summary) == ["all_reduce"]
