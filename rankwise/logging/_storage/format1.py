"""Reads the records of log format 1 as today's."""

import numpy as np

from rankwise.logging._model.records import NEVER, RECORD, Table, Timing

LATEST_AT = 64
_NAMES = "end start number bytes group peer tag step gc_us lead_us name dtype op timing uneven overtakes"
RECORD_1 = np.dtype(
    [(name, f"<{code}") for name, code in zip(_NAMES.split(), "qqqqIiiIIIHHBBBB", strict=True)]
)


def upgrade(old: Table) -> Table:
    """Format 1 had no `Timing.BOUNDED`, and marked a call that nobody waited for on the call after it."""
    calls = np.zeros(len(old), RECORD)
    for name in set(RECORD_1.names or ()) - {"overtakes"}:
        calls[name] = old[name]
    calls["issued"] = old["start"]
    calls["timing"] += (old["timing"] >= Timing.BOUNDED) & (old["timing"] <= Timing.UNFINISHED)
    order = np.argsort(old["start"], kind="stable")
    overtaken = order[np.flatnonzero(old["overtakes"][order][1:])]
    calls["lead_us"][overtaken[old["timing"][overtaken] != Timing.WAIT]] = NEVER
    return calls
