"""Where the host waited for its device, and how much idle time the profiler may have caused."""

import re
from dataclasses import dataclass

import numpy as np

from rankwise.logging._model.records import Table
from rankwise.logging._model.spans import Times, covered
from rankwise.logging._storage.traces.host import LOADER, Host
from rankwise.logging._storage.traces.tracks import Index, Mask, Spans, union

_SYNC = re.compile(r"Synchronize|^ur(?:EventWait|QueueFinish)$|MemcpyWithStream|^(?:cuda|hip)Memcpy$")
_FOR_ALL = re.compile(r"DeviceSynchronize|^urQueueFinish$")
_FREE = re.compile(r"^(?:cuda|hip)Free$|MemUnmap$|^urUSMFree$")
_ALLOCATION = re.compile(r"^(?:cuda|hip)Malloc$|Mem(?:Create|Map|SetAccess|Release)$|^urUSMDeviceAlloc$")
_PAGEABLE = re.compile(r"Pageable|Memcpy (?:M2D|D2M)")
_TO_OR_FROM_HOST = re.compile(r"HtoD|DtoH|Host")
_TO_HOST = re.compile(r"DtoH|D2M")
_LAUNCHES_TO_REFILL = 4  # about what one line of a program launches
_LONG_COPY_NS = 100_000  # a shorter one costs its wait, and not its bytes

# The most of the host's time that may be the profiler's. On an H200, recording operators made the host take
# 2.0 to 2.3 times as long, and recording the device alone 1.2 times. Python's calls add to that.
_OVERHEAD_OF_DEVICE, _OVERHEAD_OF_OPERATORS, _OVERHEAD_OF_STACKS = 0.2, 0.6, 0.7


@dataclass(frozen=True)
class Waits:
    """Masks over `rows`, which are the host's calls of the runtime within the steps."""

    rows: Table
    is_sync: Mask
    is_counted: Mask
    """A read of a value may wait both in its copy and in the call after that, and is one sync."""
    is_copy: Mask
    is_free: Mask
    is_retry: Mask
    """The allocator frees from inside an operator when memory is short, and the program from outside."""
    is_allocation: Mask
    copies: Spans
    """On the device, of the pageable copies that the host waited for."""

    @classmethod
    def of(cls, host: Host) -> "Waits":
        trace, rows = host.trace, host.runtime.rows
        launched = trace.runtime.rows["begin"][trace.launches[trace.launches >= 0]]
        first, last = host.steps.edges[[0, -1]]
        if len(launched):  # the profiler waits for the device as it stops, and benchmarks do as they start
            first, last = max(first, launched.min()), min(last, launched.max())
        is_outside = (rows["begin"] < first) | (rows["begin"] > last)
        rows = rows[~(is_outside & trace.matching(_FOR_ALL, rows))]
        rows = rows[(rows["begin"] >= host.steps.edges[0]) & (rows["begin"] < host.steps.edges[-1])]
        is_counted, copies = trace.matching(_SYNC, rows), trace.work[trace.is_copy & (trace.launches >= 0)]
        is_pageable = trace.matching(_PAGEABLE, copies)
        blocks = is_pageable | trace.matching(_TO_OR_FROM_HOST, copies) & np.isin(
            copies["link"], rows["link"][is_counted]
        )
        long = copies[blocks & (copies["end"] - copies["begin"] >= _LONG_COPY_NS)]
        long = long[np.isin(long["link"], rows["link"])]
        reads = copies[is_pageable & trace.matching(_TO_HOST, copies)]
        is_copy, is_free = np.isin(rows["link"], long["link"]), trace.matching(_FREE, rows)
        is_sync = (is_counted | np.isin(rows["link"], reads["link"])) & ~is_copy
        in_operator = host.operators.at(rows["thread"], rows["begin"]) >= 0
        return cls(
            rows, is_sync, is_counted & is_sync, is_copy, is_free, is_free & in_operator,
            trace.matching(_ALLOCATION, rows) & is_free.any(), union((long["begin"], long["end"])),
        )  # fmt: skip

    @property
    def drains(self) -> Mask:
        """The calls after which the device has nothing queued."""
        return self.is_sync | self.is_copy | self.is_free

    def just_before(self, host: Host, moments: Times) -> Index:
        """For each moment, the latest sync, if the host has since launched little; otherwise -1."""
        trace, syncs = host.trace, np.flatnonzero(self.is_sync)
        syncs = syncs[np.argsort(self.rows["begin"][syncs])]
        latest = np.append(syncs, -1)[np.searchsorted(self.rows["begin"][syncs], moments, "right") - 1]
        launched = np.sort(trace.runtime.rows["begin"][trace.launches[trace.launches >= 0]])
        since = np.append(self.rows["end"], 0)[latest]
        launches = np.searchsorted(launched, moments) - np.searchsorted(launched, since)
        return np.where((launches < _LAUNCHES_TO_REFILL) & bool(len(launched)), latest, -1)


def _overhead_of(host: Host) -> float:
    trace = host.trace
    if not len(trace.operators):
        return _OVERHEAD_OF_DEVICE
    return _OVERHEAD_OF_STACKS if trace.has_stacks else _OVERHEAD_OF_OPERATORS


def _blocked(waits: Waits) -> Spans:
    calls = waits.rows[waits.drains | waits.is_allocation]
    return calls["begin"], calls["end"]


def _unslowed(host: Host, waits: Waits) -> Spans:
    """When the host waited, or ran code that the profiler does not record."""
    return union(_blocked(waits), host.pauses, host.marked(LOADER).spans)


def host_alone(host: Host, waits: Waits) -> float:
    """The least that the host would need for the steps, without the profiler and without waiting."""
    edges = host.steps.edges[[0, -1]]
    blocked, unslowed = (np.ptp(covered(*own, edges)) for own in (_blocked(waits), _unslowed(host, waits)))
    return float((np.ptp(edges) - unslowed) * (1 - _overhead_of(host)) + unslowed - blocked)


def without_profiler(host: Host, waits: Waits, idle: Spans) -> tuple[Times, Times]:
    """How much shorter each idle span might be without the profiler, and how much longer each wait.

    The host would get ahead by the time that the profiler took. That lead closes the device's gaps, and what
    is left of it is spent when the host next waits for the device.
    """
    unslowed, drains = _unslowed(host, waits), np.flatnonzero(waits.drains)
    moments = np.append(idle[1], waits.rows["end"][drains])
    order = np.argsort(moments, kind="stable")
    moments = np.clip(np.append(0, moments[order]), *host.steps.edges[[0, -1]])
    gains = np.diff(moments - covered(*unslowed, moments)) * _overhead_of(host)
    room = np.append(idle[1] - idle[0], np.full(len(drains), np.inf))
    lead, spent = 0.0, []
    for gain, most in zip(gains.tolist(), room[order].tolist(), strict=True):
        spent.append(own := min(lead + gain, most))
        lead += gain - own
    result, longer = np.zeros(len(room), np.int64), np.zeros(len(waits.rows), np.int64)
    result[order] = spent
    longer[drains] = result[len(idle[0]) :]
    return result[: len(idle[0])], longer
