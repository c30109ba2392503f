"""Reads the records of log formats 1 and 2, which have fixed columns and no checksums."""

import numpy as np

from rankwise.logging._model.records import NEVER, Table, Timing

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
