"""Turns the stretches of the training thread's time, its calls and its stack samples into a ledger."""

from collections import Counter, deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.profile import ACCOUNTS, GAUGES, INTERVAL, NO_CORE, Line, Values
from rankwise.logging._model.records import NEVER, RECORD, Table, exposed_from
from rankwise.logging._model.spans import Times, covered

_STOP_NS = 250e6
_MAX_PENDING = 2**16
_SAMPLES_TO_JUDGE = 3


class Clocks(NamedTuple):
    """Running totals of the training thread's, in nanoseconds."""

    compile: int = 0
    gc: int = 0
    asked_gc: int = 0
    without_core: int = 0
    running: int = 0


class Boundary(NamedTuple):
    """The end of a stretch of the training thread's time."""

    host: int
    at: int
    """When the device got there; on the CPU, the same as `host`."""
    account: str
    clocks: Clocks
    step: int
    """The number of the step that the stretch belongs to."""
    steps: int = 0
    """How many steps end here."""
    counts: dict[str, int] = {}  # noqa: RUF012
    """What it adds to gauges."""
    timed_as: str = ""
    """A gauge to which its time is added."""
    site: int = 0
    """For a stretch without gradients: a number for the place in the program that switched them off."""


class Sample(NamedTuple):
    host: int
    ns: int
    """The time that it stands for."""
    where: str
    library: str
    kind: str
    """What the stack was inside: `model`, `torch` (its other code), `other`, or an account."""
    device_idle: bool
    caller: str = ""
    """The line that called the model. For an evaluation it says more than a line of the model's."""


class StepBuilder:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=_MAX_PENDING)
        self.finished_calls: deque[Table] = deque(maxlen=64)
        self.boundaries: list[Boundary] = []
        """The first is the end of the last row that was built."""
        self._calls: Table = np.empty(0, RECORD)
        self._sampled, self._in_model = Counter[int](), Counter[int]()
        """Samples by site."""

    def build(self, unfinished: Table, *, on_device: bool, final: bool) -> tuple[Table, list[Line]]:
        """A row for each step that has ended since the last call and one for the rest, and their samples."""
        fresh = [self.finished_calls.popleft() for _ in range(len(self.finished_calls))]
        self._calls = np.concatenate([self._calls, *fresh])[-_MAX_PENDING:]
        count = len(self.boundaries)
        # What follows an evaluation may yet turn out to lie between two of its batches.
        while not final and count > 1 and _is_loose(self.boundaries[count - 1]):
            count -= 1
        count = count if count and self.boundaries[count - 1].site else len(self.boundaries)
        count = count if len(self.boundaries) - count < 64 else len(self.boundaries)
        if count < 2:
            return np.empty(0, INTERVAL), []
        boundaries, self.boundaries = self.boundaries[:count], self.boundaries[count - 1 :]
        found = dict(zip(Boundary._fields, map(np.array, zip(*boundaries, strict=True)), strict=True))
        host, at = found["host"], np.maximum.accumulate(found["at"])
        calls, self._calls = self._calls, self._calls[self._calls["end"] > at[-1]]
        exposed = _exposed(calls, unfinished, int(at[-1]))

        taken = self._take_samples(host, at, exposed)
        accounts = self._judged(found["account"].astype(object), found["site"], taken)[1:]
        samples = [(stretch, _account_of(own, accounts[stretch]), own) for stretch, own in taken]
        columns = _columns(accounts, at, found["clocks"], exposed, samples, on_device)
        columns |= {name: np.zeros(len(accounts)) for name in GAUGES if name not in columns}
        columns["steps"] = found["steps"][1:]
        for stretch, boundary in enumerate(boundaries[1:]):
            if accounts[stretch] != "evaluation":
                for name, count in boundary.counts.items():
                    columns[name][stretch] += count
                if boundary.timed_as:
                    columns[boundary.timed_as][stretch] += columns[accounts[stretch]][stretch]
        running = np.diff(covered(calls["start"], calls["end"], at)) - columns["communication"]
        columns["overlapped"] = running * (accounts == "backward")

        begins_row = np.concatenate([[True], found["steps"][1:-1] > 0]) | (accounts == "start_up")
        firsts, row_of = np.flatnonzero(begins_row), np.cumsum(begins_row) - 1
        rows, edges = np.zeros(len(firsts), INTERVAL), np.append(at[firsts], at[-1])
        rows["index"], rows["begin"] = found["step"][1:][firsts], edges[:-1]
        for name, values in columns.items():
            rows[name] = np.maximum(np.add.reduceat(values, firsts), 0)
        rows["calls"] = np.histogram(calls["end"] - edges[0], edges - edges[0] + 1)[0]
        return rows, _lines(samples, row_of, np.flatnonzero(accounts == "start_up").max(initial=-1))

    def _take_samples(self, host: Times, at: Times, exposed: tuple[Times, Times]) -> list[tuple[int, Sample]]:
        """Each with its stretch. A host that waits for a call, or for its device to catch up, is no cause."""
        taken = []
        while self.samples and self.samples[0].host < host[-1]:
            sample = self.samples.popleft()
            stretch = int(np.searchsorted(host, sample.host, "right")) - 1
            in_call = sample.device_idle and ((exposed[0] <= sample.host) & (sample.host < exposed[1])).any()
            is_ahead = sample.host < at[stretch] and sample.kind in ("other", "checkpoint", "gc")
            if stretch >= 0 and not is_ahead and (sample.kind == "gc" or not in_call):
                taken.append((stretch, sample))
            elif stretch >= 0 and in_call and sample.library:  # it tells which of a library's functions calls
                taken.append((stretch, sample._replace(kind="communication")))
        return taken

    def _judged(
        self, accounts: NDArray[Any], sites: Times, samples: list[tuple[int, Sample]]
    ) -> NDArray[Any]:
        """Code without gradients is no evaluation if it is never seen in a model, like an update of weights.

        The loader and the code between two batches of an evaluation belong to it.
        """
        for stretch, sample in samples:
            if (site := int(sites[stretch + 1])) and sample.kind not in ("gc", "communication"):
                self._sampled[site] += 1
                self._in_model[site] += sample.kind == "model"
        for site in set(sites.tolist()) - {0}:
            if self._sampled[site] >= _SAMPLES_TO_JUDGE and not self._in_model[site]:
                accounts[(sites == site) & (accounts == "evaluation")] = "other"
        firm = np.flatnonzero((accounts != "input") & (accounts != "other"))
        for before, after in zip(firm.tolist(), firm[1:].tolist(), strict=False):
            if accounts[before] == accounts[after] == "evaluation":
                accounts[before:after] = "evaluation"
        return accounts


def _is_loose(boundary: Boundary) -> bool:
    return boundary.account in ("input", "other") and not boundary.steps


def _exposed(finished: Table, unfinished: Table, until: int) -> tuple[Times, Times]:
    blocked = unfinished[(unfinished["lead_us"] != NEVER) & (unfinished["queued"] == 0)]
    since = blocked["start"] + blocked["lead_us"].astype(np.int64) * 1000
    begins = np.concatenate([exposed_from(finished), since])
    return begins, np.concatenate([finished["end"], np.maximum(since, until)])


def _account_of(sample: Sample, stretch: str) -> str:
    if sample.kind in ("gc", "compile", "communication") or (
        sample.kind == "checkpoint" and stretch in ("forward", "other")
    ):
        return sample.kind
    return "other" if stretch == "forward" and sample.kind == "other" and sample.device_idle else stretch


def _columns(
    accounts: NDArray[Any],
    at: Times,
    clocks: Times,
    exposed: tuple[Times, Times],
    samples: list[tuple[int, str, Sample]],
    on_device: bool,
) -> dict[str, Values]:
    """Divides each stretch. Each part is carved out of what is left, so no moment counts twice."""
    lengths, has_begun = np.diff(at).astype(float), accounts != "start_up"
    spent = Clocks(*np.maximum(np.diff(clocks, axis=0), 0).T)
    left, columns = lengths.copy(), {name: np.zeros(len(lengths)) for name in ACCOUNTS}
    seen = {name: np.zeros(len(lengths)) for name in ACCOUNTS}
    for stretch, account, sample in samples:
        seen[account][stretch] += sample.ns

    def carve(name: str, ns: Any) -> None:
        columns[name] += (ns := np.minimum(ns, left))
        left[:] -= ns

    # A device hides the host's pauses for as long as it has work.
    idle = sum(
        sample.ns for _, account, sample in samples if sample.device_idle and account != "communication"
    )
    felt = min(idle / max(np.sum(spent.gc + spent.without_core), 1), 1) if on_device else 1
    carve("communication", np.diff(covered(*exposed, at)) * has_begun)
    carve("compile", spent.compile)
    carve("gc", spent.gc * felt * has_begun * (1 - columns["compile"] / np.maximum(lengths, 1)))
    sampled = seen["forward"] + seen["other"]
    carve("checkpoint", left * seen["checkpoint"] / np.maximum(sampled + seen["checkpoint"], 1))
    part_left, is_forward = left / np.maximum(lengths, 1), accounts == "forward"
    blocked = np.minimum(lengths - columns["communication"] - spent.running - spent.without_core, left)
    for name, carved in NO_CORE.items():
        carve(carved, spent.without_core * felt * part_left * (accounts == name))
    for name in set(accounts):
        columns[name] += left * (accounts == name)
    return columns | {
        # The host's samples say nothing of the time in which a device works ahead of it.
        "sampled": (lengths - columns["communication"] if on_device else sampled) * is_forward,
        "asked_gc": np.asarray(spent.asked_gc, float),
        "outside": seen["other"] * is_forward,
        "blocked": blocked * (is_forward | (accounts == "other")) * (not on_device),
    }


def _lines(samples: list[tuple[int, str, Sample]], row_of: Times, start_up: int) -> list[Line]:
    """If an account outside training held the rank for long, its hottest line is charged with a stop."""
    by_row: dict[tuple[int, str], Counter[tuple[str, str]]] = {}
    for stretch, account, sample in samples:
        if stretch > start_up:
            where = (account == "evaluation" and sample.caller) or sample.where
            by_row.setdefault((row_of[stretch], account), Counter())[where, sample.library] += sample.ns
    lines = []
    for (_, account), own in by_row.items():
        stops = account in ("other", "checkpoint", "evaluation") and own.total() >= _STOP_NS
        for place, ((where, library), ns) in enumerate(own.most_common()):
            lines.append(Line(account, where, ns, int(stops and not place), library))
    return lines
