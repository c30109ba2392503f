"""What the program was doing at each moment of a trace: which step, which phase, and where in its code."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankwise.logging._model.spans import Times
from rankwise.logging._storage.traces.kernels import ATTENTION, CONVOLUTION, PRODUCT, kinds_of
from rankwise.logging._storage.traces.trace import Trace
from rankwise.logging._storage.traces.tracks import Index, Spans, Track, inside, union

PHASES = "input", "forward", "backward", "optimizer", "other"
INPUT, FORWARD, BACKWARD, OPTIMIZER, OTHER = range(len(PHASES))

_STEP = re.compile(r"^ProfilerStep#(\d{1,9})$")
LOADER = re.compile(r"^enumerate\(DataLoader\)#")
_OPTIMIZER = re.compile(r"^Optimizer\.step#")
_BACKWARD = re.compile(
    r"^autograd::engine::|Backward\d*$|^torch::autograd::|ddp\.reducer::|^torch::distributed::"
)
_PAUSE_NS = 10**6
_ALIKE = 0.9  # of the kernels' names recur in every step
_MIN_KERNELS = 8


@dataclass(frozen=True)
class Steps:
    first: int
    edges: Times
    """On the host's clock."""
    note: str = ""
    """How they were found, if the trace does not mark them."""


@dataclass(frozen=True)
class Host:
    trace: Trace

    @cached_property
    def thread(self) -> int:
        """The one that trains."""
        trace = self.trace
        marks = (trace.named(pattern, trace.labels) for pattern in (_STEP, _OPTIMIZER, LOADER))
        forward = trace.operators.outermost.where(~trace.matching(_BACKWARD, trace.operators.outermost.rows))
        found = next((own for own in (*marks, forward, trace.runtime, trace.labels) if len(own)), None)
        return 0 if found is None else int(np.bincount(found.rows["thread"]).argmax())

    def marked(self, pattern: re.Pattern[str]) -> Track:
        """The outermost such labels of the thread that trains."""
        labels = self.trace.named(pattern, self.trace.labels)
        return labels.where(labels.rows["thread"] == self.thread).outermost

    @cached_property
    def _backward(self) -> Track:
        return self.trace.named(_BACKWARD, self.trace.operators).outermost

    def _training(self, track: Track) -> Track:
        """Without the events of threads that pin memory, poll or log. Autograd has threads of its own."""
        return track.where(
            np.isin(track.rows["thread"], np.append(self._backward.rows["thread"], self.thread))
        )

    @cached_property
    def operators(self) -> Track:
        """The outermost ones."""
        return self._training(self.trace.operators.outermost)

    @cached_property
    def runtime(self) -> Track:
        runtime = self.trace.runtime
        return self._training(runtime) if len(self.trace.operators) else runtime

    @cached_property
    def extent(self) -> tuple[int, int]:
        """From the first operator, launch or kernel to the last."""
        work = self.trace.work
        spans = self.operators.spans, self.marked(LOADER).spans, (work["begin"], work["end"])
        begins, ends = union(*spans)
        begins, ends = (
            (begins, ends) if len(begins) else union(self.trace.labels.spans, self.trace.operators.spans)
        )
        return int(begins[0]), max(int(ends[-1]), int(begins[0]) + 1)

    # Steps

    @cached_property
    def steps(self) -> Steps:
        (begin, end), asked = self.extent, self.trace.document.rankwise_steps
        if len(marks := self._whole(self.marked(_STEP))):
            number = int(self.trace.names[marks.rows["name"][0]].partition("#")[2])
            return Steps(number, np.append(marks.rows["begin"], marks.rows["end"][-1]))
        first, count = (asked[0] % 10**9, asked[1] - asked[0] + 1) if asked else (0, 0)
        updates, batches = self.marked(_OPTIMIZER).rows, self._whole(self.marked(LOADER), until=end).rows
        if len(updates):
            ends = updates["end"][updates["name"] == updates["name"][-1]]
            edges, note = np.append(min(begin, ends[0]), ends), "each step of the optimizer ends one"
        elif len(batches):
            edges, note = np.append(batches["begin"], end), "each batch from the loader begins one"
        elif len(edges := self._repeats(count)) > 2:
            note = "they are inferred from how its kernels repeat"
        else:
            edges, note = np.array([begin, end]), "all of it counts as one"
        return Steps(first, edges, "" if len(edges) == count + 1 else f"The trace marks no steps, so {note}.")

    def _whole(self, marks: Track, until: int | None = None) -> Track:
        """Without a last step in which nothing happened, as when the loop ended while the profiler ran."""
        if len(marks) < 2:
            return marks
        begins = np.sort(np.append(self.operators.spans[0], self.runtime.spans[0]))
        counts = np.diff(np.searchsorted(begins, np.append(marks.spans[0], until or marks.spans[1][-1])))
        return Track(marks.rows[:-1]) if counts[-1] * 10 < np.median(counts[:-1]) else marks

    def _repeats(self, count: int) -> Times:
        """Whole steps launch nearly every kernel a multiple of their number of times."""
        trace, (begin, end) = self.trace, self.extent
        launches = trace.launches[trace.launches >= 0]
        counts = np.unique(trace.work["name"][trace.launches >= 0], return_counts=True)[1]
        if not count and len(counts) >= _MIN_KERNELS:
            likely = np.unique(counts)[:16].tolist()
            count = max((own for own in likely if np.mean(counts % own == 0) >= _ALIKE), default=1)
        if not 1 < count <= len(launches):
            return np.array([begin, end])
        moments = np.sort(trace.runtime.rows["begin"][launches])
        firsts = moments[np.arange(count) * len(moments) // count]
        return np.append(firsts, max(end, firsts[-1]))

    # Phases

    @cached_property
    def phases(self) -> tuple[Times, Index]:
        """The moments at which the phase changes, and the phase before, between and after them."""
        marks = {OPTIMIZER: self.marked(_OPTIMIZER).spans, INPUT: self.marked(LOADER).spans}
        marks = {BACKWARD: self._backward_passes(), **marks}
        edges = np.unique(np.concatenate([side for spans in marks.values() for side in spans]))
        phases = np.full(len(edges) + 1, OTHER)
        for phase, spans in marks.items():
            phases[1:][inside(union(spans), edges)] = phase
        operators = self._training(self.trace.operators).rows
        products = operators[
            np.isin(kinds_of(self.trace, operators["name"]), (ATTENTION, CONVOLUTION, PRODUCT))
        ]
        has_model = np.bincount(np.searchsorted(edges, products["begin"], "right"), minlength=len(phases)) > 0
        has_model |= np.append(phases[1:] == BACKWARD, False) | (not len(self._backward))
        phases[(phases == OTHER) & has_model] = FORWARD
        return edges, phases

    def _backward_passes(self) -> Spans:
        """A pass lasts until the thread that trains does something else."""
        begins, ends = union(self._backward.spans)
        own = self.operators.where(self.operators.rows["thread"] == self.thread)
        others = np.sort(
            np.concatenate([own.spans[0], self.marked(LOADER).spans[0], self.marked(_OPTIMIZER).spans[0]])
        )
        joins = np.searchsorted(others, ends[:-1]) == np.searchsorted(others, begins[1:])
        return union((begins, ends), (ends[:-1][joins], begins[1:][joins]))

    @cached_property
    def pauses(self) -> Spans:
        """Long spans without any operator, in which the program ran other code than torch's."""
        if not (len(self.operators) or len(self.runtime)):
            return self.operators.spans
        edges = self.steps.edges[[0, -1]]
        begins, ends = union(self.operators.spans, self.runtime.spans, (edges, edges))
        is_long = begins[1:] - ends[:-1] >= _PAUSE_NS
        return ends[:-1][is_long], begins[1:][is_long]

    def places(self, moments: Times) -> Times:
        """The name of the program's innermost function at each moment or, without one, of the operator."""
        trace, found = self.trace, np.zeros(len(moments), np.int64)
        autograd = np.unique(self._backward.rows["thread"]).tolist()[:16]
        labels = trace.labels.where(~trace.matching(_STEP, trace.labels.rows))
        tracks = trace.functions, self.marked(LOADER), self.operators, labels, self.runtime
        for track, thread in ((own, thread) for own in tracks for thread in (*autograd, self.thread)):
            found[found == 0] = track.names_at(thread, moments[found == 0])
        return found
