"""The kinds of call that hold a rank up: where each is made, how often and how large it is."""

from typing import NamedTuple

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._analysis.steps import is_cut
from rankwise.logging._model.frames import innermost_of_user
from rankwise.logging._model.operations import OPERATIONS
from rankwise.logging._model.records import Table, exposed_from


class Traffic(NamedTuple):
    op: str
    where: str | None
    calls_per_step: float
    bytes: int
    """Of a typical one."""
    share: float
    """Of the rank's exposed time."""
    largest: int

    def __str__(self) -> str:
        count = f"{self.calls_per_step:,.0f}" if self.calls_per_step >= 10 else f"{self.calls_per_step:.2g}"
        size = words.size(self.largest) if self.largest >= 1024 else f"{self.largest:,} bytes"
        size = f", {'each ' * (count != '1')}of {'up to ' * (self.largest > self.bytes)}{size}" * bool(
            self.largest
        )
        return f"{count} call{'s' * (count != '1')} of {self.op} a step{size}"

    @property
    def evidence(self) -> dict[str, float | str]:
        return {"op": self.op, "calls_per_step": self.calls_per_step, "bytes": self.bytes}


def costliest_calls(ledger: Ledger, max_bytes: int = 2**62) -> Traffic | None:
    """One operation at one line, among the first rank's recent calls up to that size. `share` is of all."""
    log, moments = ledger.job.logs[ledger.positions[0]], ledger.moments[0]
    first = int(np.searchsorted(moments[:-2], log.calls["start"].min(initial=2**62)))
    calls: Table = log.calls[(log.calls["start"] >= moments[first]) & (log.calls["start"] < moments[-1])]
    steps = ledger.steps[first:].sum()
    if is_cut(log) and len(calls):  # they may cover only some steps of an interval
        places = np.interp(calls["start"], moments, np.append(0, ledger.steps.cumsum()))
        begin = ledger.steps[:first].sum() if log.calls["start"][0] <= moments[first] else np.ceil(places[0])
        calls, steps = calls[places >= begin], np.floor(places[-1]) + 1 - begin
    exposed = (calls["end"] - exposed_from(calls)).astype(float)
    total, calls, exposed = (
        exposed.sum(),
        calls[calls["bytes"] <= max_bytes],
        exposed[calls["bytes"] <= max_bytes],
    )
    if not exposed.any():
        return None
    op = int(np.bincount(calls["op"], exposed).argmax())
    own, sites = calls["op"] == op, np.minimum(calls["site"], len(log.sites) - 1)
    site = int(np.bincount(sites[own], exposed[own] * (sites[own] > 0)).argmax())
    with_data = calls["op"][(sites == site) & (calls["bytes"] > 0)]
    if OPERATIONS[op].name == "barrier" and site and 2 * len(with_data) >= (own & (sites == site)).sum():
        op = int(np.bincount(with_data).argmax())  # Lightning puts a barrier before each value
        own = calls["op"] == op
    # When calls come very quickly, only some have their site looked up.
    count = own.sum() * (np.mean(sites[own & (sites > 0)] == site) if site else 1)
    own &= sites == site
    where, sizes = innermost_of_user(log.sites[site]) or None, calls["bytes"][own]
    per_step, share = float(count / steps), exposed.sum() / total
    return Traffic(OPERATIONS[op].name, where, per_step, int(np.median(sizes)), share, int(sizes.max()))
