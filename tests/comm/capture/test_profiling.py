"""`RANKWISE_PROFILE_STEPS` profiles those steps into the run's folder, and gives way to other profilers."""

import logging
import os
import threading

import pytest

from rankwise._capture.profiling.probe import steps_in
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._storage.reader import read_run


def report(path):
    run = read_run(path)
    return summary_of(run, analyse(run.job))


def train(logs, steps, own=None, variables=(), on_thread=False):
    """The program's own profiler is prepared, started and stopped at the steps in `own`.

    Returns rankwise's warnings, and the matrix products that the program's profiler saw.
    """
    import torch

    import rankwise.comm as dist

    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("rankwise").addHandler(handler)
    os.environ.update(variables, RANKWISE_PROFILE_STEPS=steps)
    dist.configure(log_dir=logs)
    if int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_distributed("gloo", verbose=False)
    model, theirs = torch.nn.Linear(8, 8), torch.profiler.profile()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def elsewhere():
        with theirs:
            model(torch.ones(2, 8))

    for step in range(10):
        for at, action in zip(
            own or (), (theirs.prepare_trace, theirs.start_trace, theirs.stop_trace), strict=False
        ):
            if step == at:
                action()
        if on_thread and step == 5:
            (thread := threading.Thread(target=elsewhere)).start()
            thread.join()
        model(torch.ones(2, 8)).sum().backward()
        if dist.is_initialized():
            dist.all_reduce(model.weight.grad)
        optimizer.step()
    dist.configure(enabled=False, log_dir=logs / "unused")  # which closes the log
    assert not torch.autograd._profiler_enabled()
    return warnings, sum(
        event.name == "aten::addmm" for event in theirs.events()
    ) if own or on_thread else None


def products(summary):
    return [(own.kind, own.count) for own in summary.kernels or () if own.name == "aten::addmm"]


def test_those_steps_are_profiled_on_every_rank_and_the_report_has_their_kernels(fresh_ranks, tmp_path):
    assert fresh_ranks(2).run(train, tmp_path, "4-6") == [([], None)] * 2
    logged = report(tmp_path)
    assert products(logged) == [("matrix product", 6)]
    assert not [note for note in logged.notes if "ignored" in note]

    run = read_run(next(tmp_path.glob("run-*/traces")))
    assert [(log.identity.rank, log.first_step, log.steps) for log in run.job.logs] == [(0, 4, 3), (1, 4, 3)]
    assert [log.calls["number"].tolist() for log in run.job.logs] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("options", "warning", "ours", "theirs"),
    [
        ({"own": (1, 2, 8)}, "the program is profiling already", None, 6),
        ({"own": (3, 6, 8)}, "the program is profiling already", None, 2),  # it was still warming up
        ({"own": (6, 6, 8)}, "the profile ends early", 2, 2),
        ({"own": (1, 1, 3)}, None, 3, 2),
        ({"on_thread": True}, "another thread", None, 1),
        (
            {"variables": {"NSYS_PROFILING_SESSION_ID": "1"}},
            "Nsight Systems is profiling already",
            None,
            None,
        ),
    ],
)
def test_it_gives_way_to_another_profiler(fresh_ranks, tmp_path, options, warning, ours, theirs):
    [(warnings, seen)] = fresh_ranks(1).run(lambda: train(tmp_path, "4-6", **options))
    assert [warning in own for own in warnings] == [True] * bool(warning)
    assert (products(report(tmp_path)), seen) == ([("matrix product", ours)] * bool(ours), theirs)


def test_a_profile_that_ends_early_keeps_the_steps_that_ran(fresh_ranks, tmp_path):
    fresh_ranks(1).run(train, tmp_path, "8-20")
    assert products(report(tmp_path)) == [("matrix product", 2)]


def test_a_bad_value_costs_one_warning_and_leaves_the_log_whole(fresh_ranks, tmp_path):
    [([warning], _)] = fresh_ranks(1).run(train, tmp_path, "soon")
    assert "RANKWISE_PROFILE_STEPS: it is 'soon'; expected a step or a range of steps" in warning
    summary = report(tmp_path)
    assert (summary.steps.count, summary.kernels) == (10, None)


@pytest.mark.parametrize(
    ("text", "steps"),
    [("100-102", (100, 101, 102)), (" 7 ", (7,)), ("'0 \u2013 2'\r", (1, 2)), ("5:6", (5, 6))],
)
def test_steps_as_people_write_them(text, steps):
    assert tuple(steps_in(text)) == steps


@pytest.mark.parametrize(
    ("text", "why"),
    [("9-5", "earlier step first"), ("0", "step 0"), ("1-500", "at most 100"), ("1,5", "such as")],
)
def test_steps_that_cannot_be_profiled(text, why):
    with pytest.raises(ValueError, match=why):
        steps_in(text)
