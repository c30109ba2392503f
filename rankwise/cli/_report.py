"""`rankwise report`: the verdict on a finished, running, hung or killed job."""

import argparse
import json
import math
import sys
from pathlib import Path

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._model.summary import plain
from rankwise.logging._render.output import write_whole
from rankwise.logging._render.terminal import print_summary
from rankwise.logging._storage.reader import read_run


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 10")
    return seconds


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankwise report",
        description="Say why a job is slow, hangs or died: from a run with RANKWISE_LOG_DIR=PATH, "
        "the dumps of torch's flight recorder, or traces of torch.profiler.",
    )
    parser.add_argument(
        "log_dir",
        metavar="PATH",
        help="a folder with logs in or below it (the newest run is read), dumps or traces; or one trace",
    )
    parser.add_argument(
        "--tables",
        action="store_true",
        help="print every finding, and the tables of kernels, groups, calls and ranks",
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON, and nothing else")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page that works offline")
    parser.add_argument(
        "--perfetto", metavar="FILE", type=Path, help="also write a trace for ui.perfetto.dev"
    )
    parser.add_argument(
        "--stuck-after",
        metavar="SECONDS",
        type=_seconds,
        default=STUCK_AFTER_SECONDS,
        help="how long a call must be unfinished to count as stuck (default: %(default)g)",
    )
    parser.add_argument(
        "--fail-on",
        choices=("problem", "finding"),
        help="exit with 3 if the job has a problem or, with `finding`, also if it has a finding",
    )
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    run = read_run(options.log_dir, options.stuck_after)
    analysis = analyse(run.job, options.stuck_after)
    summary = summary_of(run, analysis)
    if options.json:
        print(json.dumps(plain(summary), indent=2, allow_nan=False), flush=True)
    else:
        print_summary(summary, tables=options.tables)
    if options.perfetto:
        from rankwise.logging._render.perfetto import trace_lines

        write_whole(options.perfetto, trace_lines(analysis))
        print(f"Trace: {options.perfetto}", file=sys.stderr if options.json else sys.stdout)
    if options.html:
        from rankwise.logging._render.page import render_page

        write_whole(options.html, [render_page(summary, analysis)])
        print(f"Page: {options.html}", file=sys.stderr if options.json else sys.stdout)
    fails = options.fail_on and (summary.problems or (options.fail_on == "finding" and summary.findings))
    return 3 if fails else 0
