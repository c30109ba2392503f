"""Turns the stretches of the training thread's time, its calls and its stack samples into a ledger."""

from collections import Counter, deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.logging._model.profile import ACCOUNTS, GAUGES, IDLE, INTERVAL, NO_CORE, WAITS, Line, Values
from rankwise.logging._model.records import NEVER, RECORD, Table, exposed_from
from rankwise.logging._model.spans import Times, covered
from rankwise.logging._recording.estimates import Estimates
from rankwise.logging._recording.host_pace import HostPace

_STOP_NS = 250e6
_MAX_PENDING = 2**16
_SAMPLES_TO_JUDGE = 3
_CAUGHT_UP_NS = 1e6
GAP = "gap"
"""In place of an account, for a stretch between two steps that is the logger's own and is left out."""


class Clocks(NamedTuple):
    """Running totals of the training thread's: nanoseconds, and the operators that autograd has recorded."""

    compile: int = 0
    gc: int = 0
    asked_gc: int = 0
    without_core: int = 0
    running: int = 0
    operators: int = 0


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
    is_timed: bool = True
    """False in a step that the device does not time, where `at` has to be estimated."""


class Sample(NamedTuple):
    host: int
    ns: int
    """The time that it stands for."""
    where: str
    library: str
    kind: str
    """What the stack was inside: `model`, `torch` (its other code), `other`, an account, or `unseen`."""
    device_idle: bool | None
    """None if that could not be told. It is true on the CPU."""
    caller: str = ""
    """The line that called the model. For an evaluation it says more than a line of the model's."""
    wait: str = ""
    """One of `WAITS`, or `asleep`, if it was in such a call."""
    call: str = ""


Seen = list[tuple[int, Sample]]
"""Samples, each with its stretch."""


class StepBuilder:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=_MAX_PENDING)
        self.finished_calls: deque[Table] = deque(maxlen=64)
        self.readings: deque[tuple[int, dict[str, float]]] = deque(maxlen=_MAX_PENDING)
        """What the device's readings add to gauges, each at a moment on the host's clock."""
        self.pace, self._estimates = HostPace(), Estimates()
        self.boundaries: list[Boundary] = []
        """The first is the end of the last row that was built."""
        self._calls: Table = np.empty(0, RECORD)
        self._sampled, self._in_model = Counter[int](), Counter[int]()
        """Samples by site."""

    def build(
        self, unfinished: Table, *, on_device: bool, final: bool, is_sampled: bool = False
    ) -> tuple[Table, list[Line]]:
        """A row for each step that has ended since the last call and one for the rest, and their samples.

        `is_sampled` is for a device that times only some of the steps.
        """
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
        in_calls, is_gap = np.diff(covered(*exposed, at)).astype(float), found["account"][1:] == GAP
        if is_sampled:
            at, in_calls = self._estimates.fill(found, covered(*exposed, at))

        seen = self._take_samples(host, exposed, is_gap)
        taken = [own for own in _telling(seen, host, at) if not (is_sampled and own[1].wait in WAITS)]
        names = np.where(found["account"] == GAP, "other", found["account"]).astype(object)
        accounts = self._judged(names, found["site"], taken)[1:]
        samples = [(stretch, _account_of(own, accounts[stretch]), own) for stretch, own in taken]
        felt = _felt(found["clocks"], at - host, seen) if on_device else 1
        columns = _columns(accounts, at, found["clocks"], in_calls, samples, felt, on_device)
        listed = _listed_again(seen, accounts) if on_device else []
        columns |= _idle_gauges(seen, accounts, at) if on_device else {}
        if is_sampled:
            _give_waits_to_the_model(columns, seen, self._estimates.shares())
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
        begins_row |= is_gap | np.append(False, is_gap[:-1])
        firsts, row_of = np.flatnonzero(begins_row), np.cumsum(begins_row) - 1
        rows, edges = np.zeros(len(firsts), INTERVAL), np.append(at[firsts], at[-1])
        rows["index"], rows["begin"] = found["step"][1:][firsts], edges[:-1]
        for name, values in columns.items():
            rows[name] = np.maximum(np.add.reduceat(values, firsts), 0)
        rows["calls"] = np.histogram(calls["end"] - edges[0], edges - edges[0] + 1)[0]
        self._add_readings(rows, np.append(host[firsts], host[-1]))
        if rows["watched"].any():
            # A row that goes on from the last batch may be only the end of a step.
            is_whole = (rows["steps"] == 1) & (rows["start_up"] == 0) & (found["steps"][firsts] > 0)
            self.pace.add(*np.add.reduceat(_on_the_host(found, seen, accounts), firsts, axis=1)[:, is_whole])
        start_up = np.flatnonzero(accounts == "start_up").max(initial=-1)
        return rows[~is_gap[firsts]], _lines(samples + listed, row_of, start_up)

    def _add_readings(self, rows: Table, edges: Times) -> None:
        """One that comes after its row has been built goes into the next."""
        for _ in range(len(self.readings)):
            moment, gauges = reading = self.readings.popleft()
            if moment >= edges[-1]:
                self.readings.append(reading)
                continue
            for name, value in gauges.items():
                rows[name][max(int(np.searchsorted(edges, moment)) - 1, 0)] += value

    def _take_samples(self, host: Times, exposed: tuple[Times, Times], is_gap: NDArray[np.bool_]) -> Seen:
        """Each with its stretch. A host that waits for a call is in `communication`."""
        seen = []
        while self.samples and self.samples[0].host < host[-1]:
            sample = self.samples.popleft()
            stretch = int(np.searchsorted(host, sample.host, "right")) - 1
            in_call = ((exposed[0] <= sample.host) & (sample.host < exposed[1])).any()
            if stretch >= 0 and not is_gap[stretch]:
                is_held = in_call and sample.device_idle is not False and sample.kind != "gc"
                seen.append((stretch, sample._replace(kind="communication") if is_held else sample))
        return seen

    def _judged(self, accounts: NDArray[Any], sites: Times, samples: Seen) -> NDArray[Any]:
        """Code without gradients is no evaluation if it is never seen in a model, like an update of weights.

        The loader and the code between two batches of an evaluation belong to it.
        """
        for stretch, sample in samples:
            if (site := int(sites[stretch + 1])) and sample.kind not in ("gc", "communication", "unseen"):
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


def _telling(seen: Seen, host: Times, at: Times) -> Seen:
    """A host that waits for its device to catch up is no cause. One in a call tells which function calls.

    A device that cannot be asked is taken for idle in a stretch at whose end it had caught up with the host.
    """
    has_caught_up = ((at - host)[1:] < _CAUGHT_UP_NS).tolist()
    return [
        (stretch, own._replace(device_idle=has_caught_up[stretch]) if own.device_idle is None else own)
        for stretch, own in seen
        if not (own.host < at[stretch] and own.kind in ("other", "checkpoint", "gc"))
        and (own.kind != "communication" or own.library)
        and own.kind != "unseen"
    ]


def _account_of(sample: Sample, stretch: str) -> str:
    if sample.kind in ("gc", "compile", "communication") or (
        sample.kind == "checkpoint" and stretch in ("forward", "other")
    ):
        return sample.kind
    return "other" if stretch == "forward" and sample.kind == "other" and sample.device_idle else stretch


def _felt(clocks: Times, leads: Times, seen: Seen) -> float | Values:
    """The part of the host's pauses that a device's work did not hide."""
    if all(sample.device_idle is None for _, sample in seen):
        return (leads[1:] < _CAUGHT_UP_NS).astype(float)
    spent = Clocks(*np.maximum(np.diff(clocks, axis=0), 0).T)
    idle = sum(sample.ns for _, sample in seen if sample.device_idle and sample.kind != "communication")
    return float(min(idle / max(np.maximum(spent.gc, spent.without_core).sum(), 1), 1))


def _idle_gauges(seen: Seen, accounts: NDArray[Any], at: Times) -> dict[str, Values]:
    gauges = {name: np.zeros(len(accounts)) for name in ("watched", "idle", *IDLE.values())}
    for stretch, sample in seen:
        gauges["watched"][stretch] += sample.ns * (sample.device_idle is not None)
        if sample.device_idle and sample.kind != "communication":
            # A collection is sampled at its end, and the device may have had work when it began.
            most = max(sample.host - at[stretch], 0) if sample.kind == "gc" else sample.ns
            gauges["idle"][stretch] += min(sample.ns, most)
            if gauge := IDLE.get(_account_of(sample, accounts[stretch])):
                gauges[gauge][stretch] += sample.ns
    return gauges


def _listed_again(seen: Seen, accounts: NDArray[Any]) -> list[tuple[int, str, Sample]]:
    """The samples of the training steps in which the device was idle, or the host waited for it."""
    listed = []
    for stretch, sample in seen:
        if (account := _account_of(sample, accounts[stretch])) in IDLE and sample.kind != "unseen":
            if sample.device_idle:
                listed.append((stretch, "idle", sample))
            if sample.wait in WAITS or (sample.wait and sample.device_idle and account != "other"):
                listed.append((stretch, sample.wait, sample._replace(library=sample.call)))
    return listed


def _on_the_host(found: dict[str, NDArray[Any]], seen: Seen, accounts: NDArray[Any]) -> Values:
    """For each stretch, the figures that `HostPace` takes."""
    lengths, (waiting, certain) = np.diff(found["host"]), np.zeros((2, len(accounts)))
    for stretch, own in seen:
        is_waiting = own.kind in ("communication", "unseen") or (own.wait in WAITS and not own.device_idle)
        waiting[stretch] += own.ns * is_waiting
        certain[stretch] += own.ns * (not is_waiting and bool(own.device_idle or own.wait))
    operators = np.maximum(np.diff(Clocks(*found["clocks"].T).operators), 0)
    return np.stack([lengths, waiting, np.where(accounts == "input", lengths, certain), operators])


def _give_waits_to_the_model(columns: dict[str, Values], seen: Seen, shares: dict[str, float]) -> None:
    """Where the device took longer than estimated, that shows only in the line that waits for it."""
    waiting, sampled = np.zeros((2, len(columns["other"])))
    for stretch, sample in seen:
        sampled[stretch] += sample.ns
        waiting[stretch] += sample.ns * (sample.wait in WAITS)
    moved = columns["other"] * waiting / np.maximum(sampled, 1)
    columns["other"] -= moved
    for name, share in shares.items():
        columns[name] += moved * share


def _columns(
    accounts: NDArray[Any],
    at: Times,
    clocks: Times,
    in_calls: Values,
    samples: list[tuple[int, str, Sample]],
    felt: float | Values,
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

    carve("communication", in_calls * has_begun)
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
