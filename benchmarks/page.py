"""The page's size, and how long Chromium takes to open it and draw every chart, from 2 ranks to 4,096.

python benchmarks/page.py
"""

import dataclasses
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.profile import Line
from rankwise.logging._render.page import render_page
from rankwise.logging._storage.reader import read_run
from support.browser import chromium, opened
from support.synthetic import Plan, simulate, write_run

OPENINGS = 5
LAYOUTS = [{"data": 2}, {"data": 8, "tensor": 2, "pipeline": 4}, {"data": 512, "tensor": 8}]


def with_text(log):
    """As much text as a real rank has: many sampled lines, and a stack of 30 frames."""
    frames = [f"/home/user/model/layer{n}.py:{n + log.identity.rank % 16} in forward" for n in range(30)]
    lines = tuple(Line("forward", frame, 1e9 / (n + 1)) for n, frame in enumerate(frames))
    return dataclasses.replace(
        log, stack=tuple(frames), profile=dataclasses.replace(log.profile, lines=lines)
    )


def write_page(plan: Plan, folder: Path) -> float:
    """The seconds that the page adds to a report."""
    run = read_run(write_run(folder, map(with_text, simulate(plan))))
    analysis = analyse(run.job)
    summary, began = summary_of(run, analysis), time.perf_counter()
    (folder / "page.html").write_text(render_page(summary, analysis), "utf-8")
    return time.perf_counter() - began


def opening_seconds(browser, path: Path) -> float:
    """From the navigation's start until the frame after the last chart, in a new browser context."""
    with opened(browser, path) as page:
        return (
            page.evaluate("new Promise(done => requestAnimationFrame(() => done(performance.now())))") / 1e3
        )


def main() -> None:
    with chromium() as browser:
        for layout in LAYOUTS:
            plan = Plan(**layout, per_host=8, steps=200, delays={1: lambda _: 30}, delays_in="input")
            with tempfile.TemporaryDirectory() as name:
                writing, path = write_page(plan, Path(name)), Path(name, "page.html")
                times = [opening_seconds(browser, path) for _ in range(OPENINGS)]
                print(
                    f"{plan.size:>5,} ranks: {path.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s, "
                    f"opened in {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
