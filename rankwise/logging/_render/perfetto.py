"""The job as a trace in Chrome's JSON format, which Perfetto opens: a track for each rank, on one clock."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rankwise.logging._analysis.clocks import Timeline
from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._model.operations import OPERATIONS
from rankwise.logging._model.records import Timing

MAX_EVENTS = 1_000_000
"""About 250 MB, which a browser still opens. In a larger job each rank shows its latest calls."""


def trace_lines(analysis: Analysis) -> Iterator[str]:
    timeline = Timeline(analysis.job, analysis.matches)
    yield '{"displayTimeUnit":"ms","traceEvents":[\n'
    separator = ""
    for position in range(len(analysis.job.logs)):
        for event in _events(analysis, timeline, position):
            yield separator + json.dumps(event, separators=(",", ":"))
            separator = ",\n"
    yield "\n]}\n"


def _events(analysis: Analysis, timeline: Timeline, position: int) -> Iterator[dict[str, Any]]:
    job = analysis.job
    log, latest = job.logs[position], slice(-max(MAX_EVENTS // len(job.logs), 1), None)
    calls, waits = log.calls[latest], analysis.attribution.waits[job.part(position)][latest]
    pid = log.identity.rank + 1  # Perfetto takes process 0 for the kernel's idle task
    title = f"rank {log.identity.rank} ({log.identity.host})"
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
    yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}

    starts = timeline.of(position, calls["start"]).tolist()
    ends = timeline.of(position, np.where(calls["end"] == 0, log.taken_at, calls["end"])).tolist()
    free_from: list[int] = []  # the slices of one row may not overlap, as asynchronous calls do
    for call, start, end, wait in zip(calls, starts, ends, waits.tolist(), strict=True):
        row = next((row for row, moment in enumerate(free_from) if moment <= start), len(free_from))
        tid = pid + row * (job.world_size + 1)
        if row == len(free_from):
            name = "overlapping calls" if row else "calls"
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
        free_from[row : row + 1] = [end]
        details = {name: int(call[name]) for name in ("number", "bytes", "peer", "step")}
        details_text = {
            "dtype": job.dtypes[call["dtype"]],
            "group": job.groups[call["group"]].name,
            "timing": Timing(call["timing"]).name.lower(),
        }
        yield {
            "ph": "X",
            "name": job.names[call["name"]],
            "cat": OPERATIONS[call["op"]].name,
            "pid": pid,
            "tid": tid,
            "ts": start / 1e3,
            "dur": max(end - start, 0) / 1e3,
            "args": {**details, **details_text, "waited_ms": round(wait / 1e6, 3)},
        }
