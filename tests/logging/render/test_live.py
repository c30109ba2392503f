"""The live view, as the text that a terminal shows."""

import dataclasses
import io

import pytest
from rich.console import Console

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.summary import Problem
from rankwise.logging._render.live import live_view
from rankwise.logging._render.trend import trend_of
from rankwise.logging._storage.reader import read_run
from support.synthetic import Plan, simulate, write_run


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """64 ranks, of which rank 37 makes a step of 100 ms twice as long from the middle of the run on."""
    plan = Plan(data=64, delays={37: lambda step: 100 * (step >= 30)}, delays_in="input")
    run = read_run(write_run(tmp_path_factory.mktemp("logs"), simulate(plan)))
    return summary_of(run, analyse(run.job)), trend_of(run.job)


def shown(summary, trend, encoding="utf-8"):
    console = Console(file=io.TextIOWrapper(io.BytesIO(), encoding), width=80, height=24)
    console.print(live_view(summary, trend, "", console))
    console.file.seek(0)
    return console.file.read().splitlines()


def test_the_worst_rank_comes_first_and_the_view_fits_the_terminal(job):
    lines = shown(*job)
    header = next(at for at, line in enumerate(lines) if line.startswith("Rank  Host"))
    assert lines[header + 1].split()[:3] == ["37", "node-9", "input"]
    assert lines[-1] == f"The worst {len(lines) - header - 2} of 64 ranks."
    assert len(lines) < 24


def test_the_trend_shows_when_steps_became_slow(job):
    (bars,) = (line.split()[1] for line in shown(*job) if line.startswith("Trend"))
    assert set(bars[:25]) <= set("▄▅")
    assert set(bars[-25:]) == {"█"}
    assert job[1].recent_ms == pytest.approx(205, rel=0.05)
    assert any(line.endswith("####") for line in shown(*job, encoding="ascii"))


def test_a_hung_job_shows_its_problem_as_text_and_no_step_time(job):
    problem = Problem("missing", (5,), "all_reduce", "Rank 5 is in [bold]\x1b[2J.")
    text = "\n".join(shown(dataclasses.replace(job[0], status="hung", problems=(problem,)), job[1]))
    assert "Rank 5 is in [bold]\\x1b[2J." in text
    assert "step" not in text
    assert text.partition("Waited ms\n")[2].split()[:3] == ["5", "node-1", "missing"]
