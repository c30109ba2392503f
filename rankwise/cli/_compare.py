"""`rankwise compare`: whether a change made the job faster, from the logs of two runs."""

import argparse
import json
import math
import sys
from pathlib import Path

from rankwise._common.errors import InputError
from rankwise.logging._analysis.compare.comparison import Comparison, compare
from rankwise.logging._analysis.compare.measurement import Measurement, measure
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._render.comparison import as_json, print_comparison
from rankwise.logging._render.output import write_whole
from rankwise.logging._storage.reader import read_run


def _percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more, such as 5")
    return percent


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankwise compare",
        description="Say whether a change made the job faster, from two runs with RANKWISE_LOG_DIR set, "
        "or two traces of torch.profiler.",
    )
    add = parser.add_argument
    add(
        "before",
        metavar="BEFORE",
        help="a log folder (its newest run is read), one run's folder, or profiler traces",
    )
    add("after", metavar="AFTER", help="the same, for the run after the change")
    add("--json", action="store_true", help="print the comparison as JSON, and nothing else")
    add("--html", metavar="FILE", type=Path, help="also write a page that works offline")
    add(
        "--max-slowdown",
        metavar="PERCENT",
        type=_percent,
        help="exit with status 3 if a step, or a sample where batches differ, takes longer by more than this",
    )
    return parser


def _measured(log_dir: str) -> Measurement:
    run = read_run(log_dir)
    analysis = analyse(run.job)
    return measure(summary_of(run, analysis), analysis)


def _check(found: Comparison, percent: float) -> int:
    """Noise never excuses a slowdown, and a run that cannot be measured never passes."""
    change, noise = found.change_share, found.noise_share
    if change is not None and change * 100 > percent:
        is_sure = found.verdict == "slower" or found.doubt == "broken"
        doubt = "" if is_sure else " That may be noise: run longer, or on quieter hosts."
        unit = "sample" if found.scale else "step"
        print(
            f"A {unit} takes {change:.1%} longer, beyond --max-slowdown {percent:g}.{doubt}", file=sys.stderr
        )
        return 3
    if found.after.is_broken:
        raise InputError(
            "--max-slowdown cannot pass a run that hung, failed or has a problem. "
            "`rankwise report AFTER` explains it."
        )
    if change is None:
        raise InputError(
            "--max-slowdown needs steps that can be compared. Log more steps, and end each with "
            "an optimizer's step() or rankwise.comm.step()."
        )
    if noise is None or (change + noise) * 100 > percent:
        doubt = "they have few steps" if noise is None else f"their noise is ±{noise:.1%}"
        print(f"These runs are within --max-slowdown {percent:g}, but {doubt}.", file=sys.stderr)
    return 0


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    found = compare(_measured(options.before), _measured(options.after))
    if options.json:
        print(json.dumps(as_json(found), indent=2, allow_nan=False), flush=True)
    else:
        print_comparison(found)
    if options.html:
        from rankwise.logging._render.page import render_comparison

        write_whole(options.html, [render_comparison(found)])
        print(f"Page: {options.html}", file=sys.stderr if options.json else sys.stdout)
    return 0 if options.max_slowdown is None else _check(found, options.max_slowdown)
