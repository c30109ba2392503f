"""Reads log formats 1 and 2, which have fixed columns, no checksums and source lines as they were typed."""

import dataclasses
import re

import numpy as np

from rankwise._common import masking
from rankwise.logging._model.records import NEVER, Frames, RankLog, Table, Timing, timed

RING_AT = 128
LATEST_AT = {1: 64, 2: 32}


def _columns(names: str, codes: str) -> dict[str, str]:
    return {name: np.dtype(f"<{code}").str for name, code in zip(names.split(), codes, strict=True)}


_SHARED = "start number bytes group peer tag step gc_us lead_us name dtype"
CALLS = {
    1: _columns(f"end {_SHARED} op timing uneven overtakes", "qqqqIiiIIIHHBBBB"),
    2: _columns(f"issued {_SHARED} site op uneven timing queued end", "qqqqIiiIIIHBBBBBBq"),
}
TOTALS = _columns("name size bucket count bytes latency tput busbw smallest largest", "qqqqddddqq")


def upgrade(calls: Table, old: Table) -> Table:
    """Format 1 had no `Timing.BOUNDED`, and marked a call that nobody waited for on the call after it."""
    calls["timing"] += (old["timing"] >= Timing.BOUNDED) & (old["timing"] <= Timing.UNFINISHED)
    order = np.argsort(old["start"], kind="stable")
    overtaken = order[np.flatnonzero(old["overtakes"][order][1:])]
    calls["lead_us"][overtaken[old["timing"][overtaken] != Timing.WAIT]] = NEVER
    return calls


def masked(log: RankLog) -> RankLog:
    def without_strings(frames: Frames) -> Frames:
        parts = (re.split(r"(:\d+ in [^:]*): ", frame, maxsplit=1) for frame in frames)
        return tuple(
            f"{''.join(own[:2])}: {masking.lone_line(''.join(own[2:]))}".removesuffix(": ") for own in parts
        )

    threads, workers = (tuple(map(without_strings, stacks)) for stacks in (log.threads, log.workers))
    stack, error = without_strings(log.stack), log.error and masking.error_text(log.error)
    return dataclasses.replace(log, stack=stack, threads=threads, workers=workers, error=error)


def agrees_with_totals(log: RankLog) -> bool:
    """The totals count the same calls, so they show most damage to a name, a size or a time."""
    calls, bins = log.calls, log.bins
    finished = calls["end"] != 0
    latency = np.where(timed(calls), np.maximum(calls["end"] - calls["start"], 1), 0)
    is_whole = np.count_nonzero(finished) >= bins["count"].sum()
    for column, values in (("count", 1), ("bytes", calls["bytes"]), ("latency", latency)):
        own = np.bincount(calls["name"], values * finished, len(log.names))
        total = np.bincount(bins["name"], bins[column], len(log.names))
        if ((abs(own - total) if is_whole else own - total) > 1e-9 * total).any():
            return False
    return True
