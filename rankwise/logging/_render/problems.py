"""The lines of a report on the run's status and its problems, for the terminal and for the page."""

import time
from collections.abc import Iterator
from datetime import datetime

from rankwise._common import words
from rankwise.logging._model.frames import library_of, of_user, shortened
from rankwise.logging._model.records import Frames
from rankwise.logging._model.summary import Problem, RunMetadata, Summary

_MAX_FRAMES = 8
_MAX_STACKS = 6
_DAY_SECONDS = 86_400
REASONS = {
    "exception": "an exception",
    "killed": "killed",
    "out_of_memory": "out of memory",
    "device_error": "a device error",
    "skipped_backward": "a skipped backward pass",
}


def is_trace(summary: Summary) -> bool:
    """Only traces and dumps cannot tell how a job stands, and dumps have no times to make findings from."""
    return summary.status == "unknown" and summary.findings is not None


def heading(summary: Summary) -> list[str]:
    """Which run this is, so that an old one is not taken for today's. A job's own summary needs none."""
    metadata = summary.metadata
    if not isinstance(metadata, RunMetadata):
        return []
    size = f" on {metadata.world_size:,} ranks" * (metadata.world_size > 1)
    if is_trace(summary):
        script = f" of {words.printable(metadata.script)}" if metadata.script else ""
        taken = f", taken {_when(metadata.started)}" if metadata.started else ""
        return [f"A profiler's trace{script}{size}{taken}."]
    if metadata.started is None:
        times = f"Last heard from {_when(metadata.timestamp)}"
    else:
        times = f"Started {_when(metadata.started)}; last heard from {_ago(metadata.timestamp)}"
    return [f"{words.printable(metadata.script or 'A job')}{size}: {status_and_reason(summary)}. {times}."]


def status_and_reason(summary: Summary) -> str:
    reason = next((REASONS[own.reason] for own in summary.problems if own.reason), None)
    return f"{summary.status} ({reason})" if reason else summary.status


def _when(date: str) -> str:
    return f"{datetime.fromisoformat(date):%Y-%m-%d %H:%M:%S %Z}, {_ago(date)}"


def _ago(date: str) -> str:
    seconds = time.time() - datetime.fromisoformat(date).timestamp()
    if seconds >= 2 * _DAY_SECONDS:
        return f"{seconds / _DAY_SECONDS:,.0f} days ago"
    return f"{words.duration(seconds * 1e9)} ago" if seconds >= 2 else "just now"


def stack_lines(problem: Problem) -> Iterator[str]:
    for stack in problem.stacks[:_MAX_STACKS]:
        label = f" ({stack.label})" if stack.label else ""
        yield f"{words.ranks(stack.ranks).capitalize()}{label}, innermost first:"
        yield from (f"  {words.printable(line)}" for line in _folded(stack.frames))
    if len(problem.stacks) > _MAX_STACKS:
        yield "More stacks are in the JSON output."


def _folded(frames: Frames) -> Iterator[str]:
    """The user's frames, and then one line for the library code that the innermost of them has called."""
    own = of_user(frames)
    yield from own[::-1][:_MAX_FRAMES] or map(shortened, frames[::-1][:_MAX_FRAMES])
    if own and (called := frames[len(frames) - frames[::-1].index(own[-1]) :]):
        libraries = words.listed(list(dict.fromkeys(map(library_of, called))))
        yield f"(the first line is inside {libraries}, at {shortened(called[-1])})"
