"""Turns phase boundaries, finished calls and stack samples into the rows of a rank's history."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from rankwise.logging._model.profile import COMMUNICATION, FORWARD, INTERVAL, OTHER, PHASES, Line
from rankwise.logging._model.records import NEVER, RECORD, Table, exposed_from
from rankwise.logging._model.spans import covered

_STOP_NS = 250e6
_MAX_PENDING = 2**16


class Boundary(NamedTuple):
    """The end of a stretch of the training thread's time."""

    host: int
    at: int
    """When the device got there; on the CPU, the same as `host`."""
    phase: int
    batches: int = 0
    """1 if the stretch fetched a batch, or ran a backward pass in a program without a data loader."""
    closes: int | None = None
    """The number of the step that ends here, if one does; 0 for a slice of time."""
    is_step: bool = True
    without_core: int = 0
    """How long the thread has waited for a core since it began."""


class Sample(NamedTuple):
    host: int
    ns: int
    """The time since the sample before it, which it stands for."""
    where: str
    in_model: bool
    device_idle: bool


class StepBuilder:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=_MAX_PENDING)
        self.finished_calls: deque[Table] = deque(maxlen=64)
        self._boundaries: list[Boundary] = []
        """The first is the end of the last row that was built."""
        self._calls: Table = np.empty(0, RECORD)

    def add(self, boundary: Boundary) -> None:
        if self._boundaries or boundary.closes is not None:
            self._boundaries.append(boundary)
        if len(self._boundaries) > _MAX_PENDING:  # a long evaluation: its many stretches count as one
            del self._boundaries[1:-1]
            self._boundaries[-1] = boundary._replace(phase=OTHER)

    def build(self, unfinished: Table) -> tuple[Table, list[Line]]:
        """The rows that have ended since the last call, and their samples by line."""
        fresh = [self.finished_calls.popleft() for _ in range(len(self.finished_calls))]
        self._calls = np.concatenate([self._calls, *fresh])[-_MAX_PENDING:]
        closing = [at for at, boundary in enumerate(self._boundaries) if boundary.closes is not None]
        # What precedes the first step is start-up, however it was sliced.
        while (
            len(closing) > 1 and self._boundaries[closing[0]].is_step < self._boundaries[closing[-1]].is_step
        ):
            del closing[0]
        if len(closing) < 2:
            return np.empty(0, INTERVAL), []
        boundaries, self._boundaries = (
            self._boundaries[closing[0] : closing[-1] + 1],
            self._boundaries[closing[-1] :],
        )
        ends = np.array(closing) - closing[0]
        host, at, phase, batches = np.array([boundary[:4] for boundary in boundaries]).T
        at, phase = np.maximum.accumulate(at), phase[1:]
        row_of = np.searchsorted(ends, np.arange(len(phase)), "right") - 1

        calls, self._calls = self._calls, self._calls[self._calls["end"] > at[-1]]
        blocked = unfinished[(unfinished["lead_us"] != NEVER) & (unfinished["queued"] == 0)]
        blocked_from = blocked["start"] + blocked["lead_us"].astype(np.int64) * 1000
        begins = np.concatenate([exposed_from(calls), blocked_from])
        exposed = begins, np.concatenate([calls["end"], np.maximum(blocked_from, at[-1])])
        in_calls = np.diff(covered(*exposed, at))

        rows, edges = np.zeros(len(ends) - 1, INTERVAL), at[ends]
        closers = [boundaries[end] for end in ends]
        rows["index"], rows["begin"] = [boundary.closes for boundary in closers[1:]], edges[:-1]
        rows["steps"] = closers[-1].is_step
        rows["cpu"] = np.maximum(np.diff([boundary.without_core for boundary in closers]), 0)
        rows["batches"] = np.bincount(row_of, batches[1:], len(rows))
        for code, name in enumerate(PHASES):
            ns = in_calls if code == COMMUNICATION else (np.diff(at) - in_calls) * (phase == code)
            rows[name] = np.bincount(row_of, ns, len(rows))
        rows["calls"] = np.histogram(calls["end"] - edges[0], edges - edges[0] + 1)[0]
        gc_ns = calls["gc_us"] * 1e3
        rows["gc"] = np.histogram(calls["start"] - edges[0], edges - edges[0], weights=gc_ns)[0]

        by_row: dict[int, Counter[tuple[int, str]]] = {}
        while self.samples and self.samples[0].host < host[-1]:
            sample = self.samples.popleft()
            stretch = int(np.searchsorted(host, sample.host, "right")) - 1
            # A host that waits for a call, or for its device to finish an earlier phase, is not the cause.
            if stretch < 0 or sample.host < at[stretch]:
                continue
            if sample.device_idle and ((exposed[0] <= sample.host) & (sample.host < exposed[1])).any():
                continue
            row, own = int(row_of[stretch]), int(phase[stretch])
            if own == FORWARD:
                rows["sampled"][row] += sample.ns
                if not sample.in_model and sample.device_idle:
                    rows["outside"][row] += sample.ns
                    own = OTHER
            by_row.setdefault(row, Counter())[own, sample.where] += sample.ns
        return rows, [line for sampled in by_row.values() for line in _lines(sampled)]


def _lines(sampled: Counter[tuple[int, str]]) -> list[Line]:
    """One row's samples. If other code held the rank for long, its hottest line is charged with a stop."""
    other = {key: ns for key, ns in sampled.items() if key[0] == OTHER}
    stopped = max(other, key=other.__getitem__) if sum(other.values()) >= _STOP_NS else None
    return [Line(*key, ns, int(key == stopped)) for key, ns in sampled.items()]
