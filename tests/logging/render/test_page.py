"""The pages, driven in Chromium with no network. `opened` fails a test on a console error or a request."""

import dataclasses
import re
import time

import numpy as np
import pytest

from rankwise.cli import main
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.memory import READING, MemoryLog
from rankwise.logging._model.profile import Line
from rankwise.logging._model.records import RECORD, Timing
from rankwise.logging._model.summary import Attempt, Device, Kernel
from rankwise.logging._render.page import render_page
from rankwise.logging._storage.reader import read_run
from support.browser import CHROMIUM, chromium, opened
from support.dumps import Dump, write
from support.synthetic import ORIGIN, Plan, rank_log, simulate, write_run

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

MARKUP = "</script><b>&lt;%{x}<a href='x'>$y$</a><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as own:
        yield own


def page_of(folder, logs):
    assert main(["report", str(write_run(folder, logs)), "--html", str(folder / "page.html")]) == 0
    return folder / "page.html"


def with_markup(log):
    lines = (Line("input", f"{MARKUP}.py:7 in load", 1e12), *log.profile.lines)
    return dataclasses.replace(
        log,
        names=(MARKUP, *log.names[1:]),
        identity=dataclasses.replace(log.identity, host=f"{MARKUP}{log.identity.rank}"),
        groups=tuple(dataclasses.replace(group, description=MARKUP) for group in log.groups),
        profile=dataclasses.replace(log.profile, lines=lines),
        stack=(f"train.py:3 in main: {MARKUP}",),
    )


@pytest.fixture(scope="module")
def straggler_logs():
    """Rank 2 waits 30 ms a step for data, beside 100 ms of computing."""
    plan = Plan(
        buckets=2, per_host=1, steps=30, noise=0, spread=0, delays={2: lambda _: 30}, delays_in="input"
    )
    return [with_markup(log) for log in simulate(plan)]


@pytest.fixture(scope="module")
def straggler(browser, straggler_logs, tmp_path_factory):
    with opened(browser, page_of(tmp_path_factory.mktemp("straggler"), straggler_logs)) as page:
        yield page


def point(page, chart, across, down):
    """The place at these shares of a chart's plotting area, which is scrolled into view."""
    page.locator(chart).scroll_into_view_if_needed()
    box = page.locator(f"{chart} .nsewdrag").bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def hover(page, chart, across, down):
    page.mouse.move(*point(page, chart, across, down), steps=2)
    return page.locator(f"{chart} .hovertext").text_content()


def column(page, table, number):
    return page.locator(f"{table} tbody td:nth-child({number})").all_text_contents()


def test_the_finding_and_its_advice_come_before_the_charts_and_tables(straggler):
    assert re.search(r"Rank 2 .* data loader.*\s+Check the disk", straggler.inner_text("#diagnosis .finding"))
    assert re.search(r"time lost\s*840 ms\s+per step\s*30 ms", straggler.inner_text(".evidence"))
    assert re.search(r"input 5%\s+forward 3\d%", straggler.inner_text("#account"))
    titles = straggler.locator("h2").all_text_contents()
    assert titles[:6] == [
        "Where the time went",
        "Step time",
        "Ranks against time",
        "Groups",
        "Timeline",
        "Ranks",
    ]


def test_hovering_gives_the_figures_of_a_step_and_of_a_rank(straggler):
    straggler.click("#steps-controls >> text=rank 2")
    assert re.search(
        r"step \d+: 13\d\.\d ms.*forward 50.0 ms.*input 30.0 ms", hover(straggler, "#steps", 0.5, 0.1)
    )
    assert re.fullmatch(
        rf"rank 2 \({re.escape(MARKUP)}2\)step \d+: 2[23]% of the time more than the median rank",
        hover(straggler, "#heat", 0.51, 2.5 / 4),
    )


def test_dragging_zooms_the_timeline(straggler):
    def width():
        return straggler.evaluate(
            "(([a, b]) => b - a)(document.getElementById('timeline').layout.xaxis.range)"
        )

    before = width()
    straggler.mouse.move(*point(straggler, "#timeline", 0.5, 0.5))
    straggler.mouse.down()
    straggler.mouse.move(*point(straggler, "#timeline", 0.75, 0.5), steps=3)
    straggler.mouse.up()
    straggler.wait_for_selector("#timeline .zoombox", state="detached")
    assert width() == pytest.approx(before / 4, rel=0.05)
    straggler.click("#timeline [data-title='Reset axes']")
    assert width() == pytest.approx(before)


def test_tables_sort_by_value_in_both_directions(straggler):
    straggler.click("#ranks th >> text=Waited ms")
    assert column(straggler, "#ranks", 1)[-1] == "2"
    straggler.click("#ranks th >> text=Waited ms")
    assert column(straggler, "#ranks", 1)[0] == "2"
    calls = "section:has(h2:text('Calls summed'))"
    straggler.click(f"{calls} th >> text=Size")
    assert column(straggler, calls, 2) == ["16.0 MB", "4.0 B"]
    straggler.click(f"{calls} th >> text=Size")
    assert column(straggler, calls, 2) == ["4.0 B", "16.0 MB"]


def test_a_click_shows_a_ranks_phases_lines_and_stack_and_all_stay_text(straggler):
    straggler.mouse.click(*point(straggler, "#heat", 0.3, 2.5 / 4))
    details = straggler.inner_text("#rank[open]")
    assert "Rank 2" in details
    assert re.search(r"input\s+(29\.9|30\.0)\d\s+0\.00", details)
    assert f"{MARKUP}.py:7 in load" in details
    assert f"train.py:3 in main: {MARKUP}" in details
    assert straggler.locator("main :is(b, a, img, script)").count() == 0
    straggler.keyboard.press("Escape")
    assert straggler.inner_text("#diagnosis").count(MARKUP) >= 2
    assert MARKUP[:30] in straggler.text_content("#bandwidth-key")


def test_a_click_on_a_label_shows_its_rank(straggler):
    for chart in ("#heat", "#timeline"):
        straggler.click(f"{chart} .ytick >> text=rank 1")
        assert "Rank 1" in straggler.inner_text("#rank[open]")
        straggler.keyboard.press("Escape")


def test_the_panel_of_a_dumped_rank_has_its_stack(browser, tmp_path):
    ranks = [Dump(rank, {"default_pg": range(4)}).add() for rank in range(4)]
    for dump in ranks[1:]:
        dump.stuck()
    assert main(["report", str(write(tmp_path / "dumps", ranks)), "--html", str(tmp_path / "page.html")]) == 0
    with opened(browser, tmp_path / "page.html") as page:
        for rank in (0, 3):
            page.click(f"#ranks tr[data-position='{rank}']")
            assert "/code/train.py:30 in <module>" in page.inner_text("#rank[open] pre")
            page.keyboard.press("Escape")


@pytest.mark.slow
def test_a_dark_phone_shows_the_device_memory_attempts_and_kernels_and_scrolls(
    browser, straggler_logs, tmp_path
):
    readings = np.array([(10**9 * n, n, 1, 2**30 + n * 2**26, 0, 0, 2**30, 2**31) for n in range(9)], READING)
    logs = [
        dataclasses.replace(log, memory=MemoryLog(readings, device_total=2**32)) for log in straggler_logs
    ]
    run = read_run(write_run(tmp_path, logs))
    analysis = analyse(run.job)
    summary = dataclasses.replace(
        summary_of(run, analysis),
        device=Device(0.32),
        kernels=(Kernel(MARKUP * 9, "matrix product", 3, 4.5, 1.0),),
        attempts=(
            Attempt("a", "failed", None, 90, 30, f"{MARKUP}.", lost_steps=40, lost_s=10),
            Attempt("b", "finished", None, 30, 60, down_s=10),
        ),
    )
    (tmp_path / "page.html").write_text(render_page(summary, analysis), "utf-8")
    with opened(
        browser, tmp_path / "page.html", 390, has_touch=True, is_mobile=True, color_scheme="dark"
    ) as page:
        assert "idle 32%" in page.inner_text("#device")
        assert MARKUP * 9 in page.inner_text("#kernels")
        assert "90 steps in 30 s, 40 of them done again" in page.inner_text("#attempts")
        widths = [own.bounding_box()["width"] for own in page.locator("#attempts .strip span").all()]
        assert np.array(widths) / sum(widths) == pytest.approx([0.2, 0.1, 0.1, 0.6], abs=0.01)
        assert "limit, 4 GB" in page.inner_text("#memory-key")
        page.click("#memory-controls >> text=host")
        page.wait_for_function("() => document.getElementById('memory').data[0].y.at(-1) == 1.5")
        assert page.locator("main :is(b, a, img, script)").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate("document.getElementById('steps').layout.paper_bgcolor") == "#1a2029"
        key, chart = (page.locator(own).bounding_box() for own in ("#timeline-key", "#timeline"))
        assert key["y"] + key["height"] <= chart["y"] + 0.5

        (x, y), touch = point(page, "#steps", 0.5, 0.5), page.context.new_cdp_session(page)
        top = page.evaluate("scrollY")
        for kind, up in (("touchStart", 0), ("touchMove", 40), ("touchMove", 80), ("touchEnd", None)):
            points = [] if up is None else [{"x": x, "y": y - up}]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.wait_for_function(f"() => scrollY > {top}")


def test_a_hang_is_drawn_at_its_length_and_blames_only_its_cause(browser, tmp_path):
    """Rank 2 never makes the last call, in which the others have waited for 15 s. Rank 0 started late."""
    logs, stack = [], tuple(f"train.py:{line} in f{line}: {'x' * 200}" for line in range(1, 21))
    for log in simulate(Plan(steps=20, delays={0: lambda step: 5000 * (step == 0)})):
        rank, calls = log.identity.rank, log.calls.copy()
        calls["end"][-1], calls["timing"][-1] = 0, Timing.UNFINISHED
        groups = [dataclasses.replace(group, collectives=0) for group in log.groups]
        fields = {"taken_at": int(calls["start"][-1]) + 15 * 10**9, "steps": 19, "status": "running"}
        logs.append(rank_log(rank, 4, calls[: -1 if rank == 2 else None], groups, stack=stack, **fields))
    with opened(browser, page_of(tmp_path, logs), width=700) as page:
        assert "Rank 2" in page.inner_text(".problem")
        assert "No straggler" not in page.inner_text("main")
        assert "train.py:1 in f1" in page.inner_text(".problem pre")
        assert page.evaluate(
            "[...document.querySelectorAll('html, pre')].every(e => e.scrollWidth <= e.clientWidth)"
        )
        assert re.search(r"all_reduce #19.*unfinished: 15\.0 s", hover(page, "#timeline", 0.5, 0.5 / 4))
        bars = page.evaluate(
            "document.getElementById('timeline').data.filter(own => own.marker.color == RED)"
        )
        assert [(bar["y"], np.round(bar["x"]).tolist()) for bar in bars] == [([2], [15])]
        assert column(page, "#ranks", 1)[0] == page.inner_text("#ranks .named button") == "2"
        page.mouse.click(*point(page, "#timeline", 0.5, 2.5 / 4))
        assert "Rank 2" in page.inner_text("#rank[open]")


@pytest.mark.slow
def test_a_wide_job_says_what_it_leaves_out_and_every_rank_can_be_reached(browser, tmp_path):
    plan = Plan(data=100, pipeline=2, per_host=8, steps=12, delays={77: lambda _: 60})
    host = "a-long-name-of-a-cluster-{}.example.com".format
    logs = [
        dataclasses.replace(log, identity=dataclasses.replace(log.identity, host=host(log.identity.host)))
        for log in simulate(plan)
    ]
    with opened(browser, page_of(tmp_path, logs)) as page:
        assert "32 of 200 ranks" in page.inner_text("section:has(#timeline)")
        assert "rank 77" in page.text_content("#timeline .yaxislayer-above")
        assert "stage 1" in page.text_content("#heat")
        page.click("#heat-controls >> text=by host")
        rows = page.locator("#heat .ytick").all_text_contents()
        [row] = [at for at, label in enumerate(rows) if "rank 77 " in label]
        page.mouse.click(*point(page, "#heat", 0.5, (row + 0.5) / len(rows)))
        page.wait_for_selector("#heat-caption >> text=4 of 200 ranks")
        assert re.findall(r"rank (\d+)", page.text_content("#heat")) == ["76", "77", "78", "79"]
        assert "…node-9…" in page.text_content("#heat")
        for wanted, ranks in (("Rank 77", [77]), ("NODE-24.", range(192, 200)), ("rank 200", [])):
            page.fill("#rank-filter", wanted)
            assert column(page, "#ranks", 1) == list(map(str, ranks))
        page.fill("#rank-filter", "199")
        page.click("#ranks tbody tr")
        assert "Rank 199" in page.inner_text("#rank[open]")


def test_a_job_that_never_started_has_no_invented_figures(browser, tmp_path):
    waiting = {
        "stage": "starting",
        "status": "running",
        "still_ns": 60 * 10**9,
        "taken_at": time.time_ns() - ORIGIN,
    }
    with opened(browser, page_of(tmp_path, [rank_log(0, 2, np.zeros(0, RECORD), [], **waiting)])) as page:
        assert "in init_process_group" in page.inner_text("#ranks")
        assert "0.00" not in page.inner_text("main")
        assert page.locator(".chart").count() == 0


@pytest.mark.slow
def test_the_page_of_a_comparison(browser, straggler_logs, tmp_path):
    before = write_run(tmp_path / "before", straggler_logs)
    after = write_run(tmp_path / "after", simulate(Plan(data=8, steps=30)))
    assert main(["compare", str(before), str(after), "--html", str(tmp_path / "page.html")]) == 0
    with opened(browser, tmp_path / "page.html") as page:
        assert page.inner_text(".status") == "faster"
        assert f"Gone Rank 2 ({MARKUP}2) waits" in page.inner_text(".finding")
        assert page.locator("main :is(b, a, img, script)").count() == 0
        assert re.search(r"forward: 50.0 ms", hover(page, "#phases", 0.2, 0.25))
