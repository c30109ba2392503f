"""Events as columns, and the arithmetic on their spans of time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.records import Table
from rankwise.logging._model.spans import Times

Index = NDArray[np.intp]
Mask = NDArray[np.bool_]
Spans = tuple[Times, Times]

EVENT = np.dtype([(name, "<i8") for name in ("begin", "end", "name", "thread", "link", "source")])
"""Times are nanoseconds from the trace's first event. `link` is shared by a kernel and its launch, and is -1
if there is none. `source` is the event's position in the file. On a device, `thread` is the stream."""

MAX_NS, MAX_THREADS = 2**48, 2**14


@dataclass(frozen=True)
class Track:
    """Events of one kind, which nest within each thread."""

    rows: Table
    """By thread and then by time, each before those that it contains."""

    @classmethod
    def of(cls, rows: Table) -> "Track":
        return cls(rows[np.lexsort((-rows["end"], rows["begin"], rows["thread"]))])

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, wanted: Mask) -> "Track":
        return Track(self.rows[wanted])

    @property
    def spans(self) -> Spans:
        return self.rows["begin"], self.rows["end"]

    @cached_property
    def _in_line(self) -> Spans:
        """The spans with the threads laid end to end, so that one search serves all of them."""
        offsets = self.rows["thread"] * MAX_NS
        return offsets + self.rows["begin"], offsets + self.rows["end"]

    @cached_property
    def outermost(self) -> "Track":
        ends = self._in_line[1]
        return self.where(ends > np.maximum.accumulate(np.append(-1, ends))[:-1])

    @cached_property
    def parents(self) -> Index:
        """For each event, the one that directly contains it; -1 for none."""
        parents, open_events, ends = [], list[int](), self._in_line[1].tolist()
        for position, end in enumerate(ends):
            while open_events and ends[open_events[-1]] < end:
                open_events.pop()
            parents.append(open_events[-1] if open_events else -1)
            open_events.append(position)
        return np.array(parents, np.intp)

    def at(self, threads: Times | int, moments: Times) -> Index:
        """The innermost event that each thread was in at each moment; -1 for none."""
        (begins, ends), wanted = self._in_line, threads * MAX_NS + moments
        found = np.searchsorted(begins, wanted, "right") - 1
        reach = np.append(np.maximum.accumulate(ends), -1)
        found[reach[found] <= wanted] = -1
        pending = np.flatnonzero(found >= 0)
        while len(pending := pending[(found[pending] >= 0) & (ends[found[pending]] <= wanted[pending])]):
            found[pending] = self.parents[found[pending]]
        return found

    def names_at(self, threads: Times | int, moments: Times) -> Times:
        """The same events' names. 0 is the empty name."""
        return np.append(self.rows["name"], 0)[self.at(threads, moments)]


def union(*parts: Spans) -> Spans:
    """Sorted spans that do not touch each other, and cover the same time."""
    begins, ends = (np.concatenate([part[side] for part in parts]) for side in (0, 1))
    order = np.argsort(begins, kind="stable")
    begins, reach = begins[order], np.maximum.accumulate(ends[order])
    is_first = begins > np.append(-1, reach)[:-1]
    return begins[is_first], reach[np.roll(is_first, -1)]


def inside(spans: Spans, moments: Times) -> Mask:
    """`spans` are a union."""
    is_inside: Mask = moments < np.append(spans[1], -1)[np.searchsorted(spans[0], moments, "right") - 1]
    return is_inside
