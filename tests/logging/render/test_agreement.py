"""Whatever the job, a figure that two outputs or two parts of the page show is the same in both."""

import dataclasses
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.logging import load, scalars
from rankwise.logging._analysis.compare.comparison import compare
from rankwise.logging._analysis.compare.measurement import measure
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.summary import plain
from rankwise.logging._render import overview, tables
from rankwise.logging._render.page import charts
from rankwise.logging._render.page.ranks import rank_details
from rankwise.logging._storage.reader import read_run
from support.synthetic import Plan, random_plan, simulate, write_run


@st.composite
def plans(draw):
    plan = random_plan(draw(st.integers(0, 10**6)), draw(st.sampled_from([2, 4])))
    ms, first = plan.step_ms * draw(st.floats(0, 1)), draw(st.sampled_from([0, 20]))
    every, account = draw(st.sampled_from([1, 7])), draw(st.sampled_from(["input", "other", "checkpoint"]))
    delays = {1: lambda step: ms * every * (step >= first and step % every == 0)}
    return dataclasses.replace(plan, steps=40, marks_steps=True, delays=delays, delays_in=account)


def analysed(plan, folder):
    run = read_run(write_run(Path(folder), simulate(plan)))
    analysis = analyse(run.job)
    return summary_of(run, analysis), analysis


@settings(max_examples=20)
@given(plans())
def test_the_outputs_agree(plan):
    with tempfile.TemporaryDirectory() as folder:
        (summary, analysis), steps = analysed(plan, folder), load(folder, "steps")
    step_ms, flat = summary.steps.avg_step_ms, scalars(plain(summary))
    near = {"abs": step_ms / 100}

    # The chart, the ranks' panels, the headline and `compare`.
    details, chart = rank_details(summary, analysis), charts.step_times(analysis.ledger, [])
    panels = dict(
        zip(details["phases"], np.array([own["phases"] for own in details["ranks"]]).T, strict=True)
    )
    for name, values in chart["views"][0]["parts"].items():
        assert np.average(values, weights=np.diff(chart["edges"])) == pytest.approx(
            panels[name].mean(), **near
        )
        assert min(*values, *panels[name]) >= 0
        if name not in ("other", "checkpoint"):
            assert panels[name].mean() == pytest.approx(getattr(summary.steps.phases_ms, name), **near)
    assert sum(own.mean() for own in panels.values()) == pytest.approx(step_ms, **near)
    run = measure(summary, analysis)
    assert [run.step_ms, run.accounts.mean(run.accounts.times_ms)] == pytest.approx([step_ms] * 2, **near)
    assert (compare(run, run).verdict, compare(run, run).change_share) == ("noise", 0)

    # The account of time.
    assert sum(overview.time_shares(summary).values()) == pytest.approx(1)
    for name in ("total", "input", "forward", "communication", "checkpoint", "other"):
        assert steps[f"{name}_ms"].sum() / plan.size / 1e3 == pytest.approx(flat[f"time_s/{name}"], abs=1e-4)

    # A finding claims no more than its phase holds, and the straggler costs what its findings do.
    for finding in summary.findings:
        if finding.cause == "input" and finding.since_step is None:
            assert finding.evidence["ms_per_step"] <= panels["input"][list(finding.ranks)].mean() + 0.01
    if summary.stragglers.verdict == "straggler":
        shares = [
            own.lost_share for own in summary.findings if set(own.ranks) & set(summary.stragglers.ranks)
        ]
        assert min(shares) <= summary.stragglers.lost_share <= sum(shares) + 1e-9

    # The tables.
    rows = [row for sizes in summary.summary.values() for row in sizes.values()]
    for key in ("count", "total_bytes", "total_latency_ms"):
        assert sum(getattr(own, key) for own in summary.groups) == pytest.approx(
            sum(getattr(own, key) for own in rows)
        )
    cells = [cell for sheet in tables.sheets(summary) for row in sheet.rows for cell in row]
    assert not [cell for cell in cells if re.match(r"-\d", cell)]


@pytest.mark.parametrize("seed", range(3))
def test_a_group_has_the_bus_bandwidth_of_its_calls_though_tiny_ones_are_among_them(tmp_path, seed):
    summary = analysed(Plan(steps=12, stalls=0.1, seed=seed), tmp_path)[0]
    of_calls = summary.summary["all_reduce"][2**24].busbw_avg_gbps
    [group] = summary.groups
    assert group.busbw_avg_gbps == pytest.approx(of_calls)
    assert scalars(plain(summary))["comm/all_reduce/busbw_avg_gbps"] == pytest.approx(of_calls)
