"""Synthetic logs: a small simulator of ranks that compute and communicate, with known answers."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from rankwise.logging._model.operations import CODES, OPERATIONS
from rankwise.logging._model.profile import ACCOUNTS, INTERVAL, Line, lengths_of
from rankwise.logging._model.records import NEVER, RECORD, Group, Identity, RankLog, Timing
from rankwise.logging._model.totals import Totals, bins_of, merge_bins
from rankwise.logging._recording.history import History
from rankwise.logging._storage import older
from rankwise.logging._storage.columns import by_name
from rankwise.logging._storage.format import (
    HEADER,
    MAGIC,
    RING_AT,
    SLOT_SIZE,
    VERSION,
    compact_json,
    encode_slots,
    encode_state,
    seed_of,
    state_of,
    table_text,
)
from rankwise.logging._storage.profiles import _INTERVAL_2, _PHASES_2

MS = 1e6
NAMES = tuple(operation.name for operation in OPERATIONS)
DTYPES = ("", "float32", "int32")
RUN = "run-20260101-000000-000000-0000"
ORIGIN = 1_767_225_600 * 10**9


@dataclass(frozen=True)
class Plan:
    data: int = 4
    tensor: int = 1
    pipeline: int = 1
    steps: int = 60
    step_ms: float = 100.0
    """Of computing, before noise and communication."""
    noise: float = 0.02
    """The standard deviation of a rank's computing time in a step, as a share of it."""
    spread: float = 0.005
    """The same for lasting differences between ranks."""
    stalls: float = 0.0
    """The chance, per rank and step, of a stall that averages a third of a step."""
    buckets: int = 1
    """Of gradients. All but the last are sent while the backward pass goes on."""
    per_host: int = 4
    marks_steps: bool = True
    delays: dict = field(default_factory=dict)
    """Rank to a function of the step that gives its delay in ms."""
    delays_are_gc: bool = False
    delays_in: str | None = None
    """The account that the delays are in. Without it, the logs have no profile."""
    more_delays: tuple = ()
    """Further pairs of an account and its `delays`."""
    noise_is_data: bool = False
    """Whether the batches' sizes vary with the noise."""
    stage_work: tuple = ()
    """Of each pipeline stage, as a multiple of the usual."""
    transfer: float = 0.03
    """The last bucket's time, as a share of `step_ms`."""
    slow_link: float = 1.0
    """How many times as long the first data-parallel group takes for its transfers."""
    seed: int = 0

    @property
    def size(self):
        return self.data * self.tensor * self.pipeline


class _World:
    def __init__(self, plan):
        self.plan, self.random = plan, np.random.default_rng(plan.seed)
        self.grid = np.arange(plan.size).reshape(plan.data, plan.pipeline, plan.tensor)
        self.now = 1e12 + self.random.uniform(0, 500 * MS, plan.size)  # ranks start up at different times
        self.gc_ns, self.step = np.zeros(plan.size), 0
        self.batches, self.groups, self.codes = [], [], {}
        self.counts, self.history = {}, []

    def family(self, name, rows):
        """Make a group of each row of ranks."""
        self.codes[name] = np.zeros(self.plan.size, int)
        for row in rows:
            self.codes[name][row] = len(self.groups)
            self.groups.append((str(len(self.groups)), tuple(row.tolist())))
        return rows

    def record(self, ranks, family, op, nbytes, starts, ends, peers=-1, timing=Timing.HOST, lead=0):
        ranks = ranks.ravel()
        batch = np.zeros(len(ranks), RECORD)
        direction = int(np.sign(np.ravel(peers)[0] - ranks[0])) if op in ("send", "recv") else None
        count = self.counts.setdefault(
            (family, op if direction else None, direction), np.zeros(self.plan.size, int)
        )
        batch["number"], count[ranks] = count[ranks], count[ranks] + 1
        batch["start"], batch["end"], batch["group"] = starts.ravel(), ends.ravel(), self.codes[family][ranks]
        batch["op"] = batch["name"] = CODES[op]
        batch["bytes"], batch["dtype"], batch["peer"], batch["timing"] = nbytes, 1, np.ravel(peers), timing
        batch["step"], batch["lead_us"] = self.step if self.plan.marks_steps else 0, lead
        batch["gc_us"], self.gc_ns[ranks] = self.gc_ns[ranks] / 1e3, 0
        self.batches.append((ranks, batch))

    def transfer(self, shape, share):
        return share * self.plan.step_ms * MS * self.random.lognormal(0, 0.1, shape)

    def all_reduce(self, family, rows, nbytes, share, blocking=True):
        if rows.shape[1] > 1:
            starts = self.now[rows]
            lengths = self.transfer((len(rows), 1), share)
            lengths[0] *= self.plan.slow_link if family == "data" else 1
            ends = starts.max(axis=1, keepdims=True) + lengths
            ends = ends + self.random.exponential(0.03 * MS, rows.shape)
            self.record(rows, family, "all_reduce", nbytes, starts, ends, lead=0 if blocking else NEVER)
            self.now[rows] = ends if blocking else starts


def simulate(plan):
    """Every rank's log of a job with data, tensor and pipeline parallel groups."""
    world = _World(plan)
    grid, random, now = world.grid, world.random, world.now
    everyone = world.family("world", grid.reshape(1, -1))
    replicas = world.family("data", grid.reshape(plan.data, -1).T)
    world.family("tensor", grid.reshape(-1, plan.tensor))
    world.family("pipeline", grid.transpose(0, 2, 1).reshape(-1, plan.pipeline))
    micro = 1 if plan.pipeline == 1 else 4
    piece = plan.step_ms * MS / (2 * (micro + plan.pipeline - 1))
    speed = 1 + random.normal(0, plan.spread, plan.size)
    for stage, factor in enumerate(plan.stage_work):
        speed[grid[:, stage]] *= factor

    def sweep(stages, work):
        """Each micro-batch passes through the stages in turn."""
        for _ in range(micro):
            sent = None
            for at, stage in enumerate(stages):
                ranks = grid[:, stage]
                if sent is not None:
                    ends = np.maximum(now[ranks], sent) + world.transfer(ranks.shape, 0.001)
                    world.record(ranks, "pipeline", "recv", 2**16, now[ranks], ends, grid[:, stages[at - 1]])
                    now[ranks] = ends
                now[ranks] += work[ranks]
                world.all_reduce("tensor", ranks, 2**18, 0.002)
                if at + 1 < len(stages):
                    sent = now[ranks]
                    world.record(ranks, "pipeline", "send", 2**16, sent, sent + 2e4, grid[:, stages[at + 1]])
                    now[ranks] += 3e4

    world.all_reduce("world", everyone, 4, 0.001)
    for world.step in range(plan.steps):
        work = piece * speed * np.maximum(1 + random.normal(0, plan.noise, plan.size), 0.1)
        work *= random.uniform(1, 4, plan.size) if world.step < 2 else 1  # warming up
        row = np.zeros(plan.size, INTERVAL)
        row["index"], row["begin"], row["steps"], row["batches"] = world.step, now, 1, 1
        row["forward"] = row["backward"] = row["sampled"] = micro * work
        row["input"] = (random.random(plan.size) < plan.stalls) * random.exponential(
            plan.step_ms * MS / 3, plan.size
        )
        now += row["input"]
        row["elements"] = 1e4 * (work / piece / speed if plan.noise_is_data else 1)
        for account, delays in ((plan.delays_in or "input", plan.delays), *plan.more_delays):
            for rank, delay in delays.items():
                now[rank] += delay(world.step) * MS
                world.gc_ns[rank] += delay(world.step) * MS * (plan.delays_are_gc or account == "gc")
                row[account][rank] += delay(world.step) * MS
        row["blocked"] = row["other"]
        sweep(range(plan.pipeline), work)
        sweep(range(plan.pipeline)[::-1], work / plan.buckets)
        for _ in range(plan.buckets - 1):
            world.all_reduce("data", replicas, 2**24, 0.005, blocking=False)
            now += work * micro / plan.buckets
        world.all_reduce("data", replicas, 2**24, plan.transfer)
        row["communication"] = np.maximum(now - row["begin"] - lengths_of(row), 0)
        world.history.append(row)
    return _logs(world)


def _logs(world):
    plan, random = world.plan, world.random
    owners = np.concatenate([ranks for ranks, _ in world.batches])
    records = np.concatenate([batch for _, batch in world.batches])
    world.batches.clear()
    order = np.argsort(owners, kind="stable")
    hosts = -(-plan.size // plan.per_host)
    # Each host has its own boot time, its clock's own rate, and a wall clock that is up to seconds off.
    boots, rates, errors = (
        random.uniform(0, 1e14, hosts),
        random.normal(1, 3e-5, hosts),
        random.normal(0, 2e9, hosts),
    )
    logs, histories = [], np.stack(world.history)
    for rank, index in enumerate(np.split(order, np.cumsum(np.bincount(owners))[:-1])):
        calls, host = records.take(index), rank // plan.per_host
        for column in ("start", "end"):
            calls[column] = calls[column] * rates[host] + boots[host]
        used, calls["group"] = np.unique(calls["group"], return_inverse=True)
        groups = [Group(*world.groups[code]) for code in used]
        log = rank_log(
            rank, plan.size, calls, groups, host=f"node-{host}", steps=plan.steps * plan.marks_steps
        )
        profile = plan.delays_in and _profile(histories[:, rank], rates[host], boots[host])
        logs.append(
            dataclasses.replace(log, clock_origin=ORIGIN + int(errors[host] - boots[host]), profile=profile)
        )
    return logs


def _profile(rows, rate, boot):
    """Each account has one line, named after it."""
    history, rows = History(), rows[1:].copy()
    rows["begin"] = rows["begin"] * rate + boot
    stops = {name: int((rows[name] > 250 * MS).sum()) * (name == "other") for name in ACCOUNTS}
    sums = {name: float(rows[name].sum()) for name in ACCOUNTS if rows[name].any()}
    history.add(rows, [Line(name, f"train.py:1 in {name}", ns, stops[name]) for name, ns in sums.items()])
    return history.profile()


def rank_log(rank, size, calls, groups, host="node-0", **fields):
    """A log of these calls, with each group's counts filled in. By default a call is issued as it starts."""
    calls["issued"] = np.where(calls["issued"] == 0, calls["start"], calls["issued"])
    channels = (
        calls["group"].astype(np.int64) << 40 | calls["op"].astype(np.int64) << 32 | (calls["peer"] + 1)
    )
    for call in calls[len(calls) - 1 - np.unique(channels[::-1], return_index=True)[1]]:
        group, op, peer = groups[call["group"]], int(call["op"]), int(call["peer"])
        group.set_issued(op, peer, max(group.issued(op, peer), int(call["number"]) + 1))
    totals = Totals()
    totals.add(bins_of(calls[calls["end"] != 0], groups))
    fields = {
        "taken_at": int(calls["end"].max(initial=1)),
        "clock_origin": ORIGIN,
        "status": "exited",
        **fields,
    }
    identity = Identity(rank, size, host, "cpu", "gloo")
    return RankLog(identity, calls, totals.bins, NAMES, DTYPES, tuple(groups), **fields)


def prolonged(logs, steps, window):
    """The logs of a run that repeats these steps, but for the first two and the last, for `steps` steps."""
    period = int(np.median([np.ptp(log.profile.history["begin"][1:]) for log in logs]))
    for log in logs:
        calls = log.calls[(log.calls["step"] >= 2) & (log.calls["step"] < log.steps - 1)]
        rows, count = log.profile.history[1:-1], log.steps - 3
        laps = steps // count
        is_pair = np.isin(calls["op"], (CODES["send"], CODES["recv"]))
        channels = calls["group"] + 2**20 * is_pair * ((calls["peer"].astype(int) + 1) * 32 + calls["op"])
        _, channel, made = np.unique(channels, return_inverse=True, return_counts=True)
        lap, at = np.divmod(np.arange(max(laps * len(calls) - window, 0), laps * len(calls)), len(calls))
        latest = calls.take(at)
        latest["number"] += lap * made[channel[at]]
        latest["step"] = latest["step"] + lap * count - 2
        for column in ("issued", "start", "end"):
            latest[column] += lap * period
        history, rows = History(), rows.take(np.arange(laps * count) % count)
        rows["index"] = np.arange(len(rows))
        rows["begin"] += rows["index"] // count * period
        history.add(rows, [dataclasses.replace(line, ns=line.ns * laps) for line in log.profile.lines])
        bins = merge_bins(bins_of(calls, log.groups))
        for column in ("count", "bytes", "latency", "tput", "busbw"):
            bins[column] *= laps
        longer = rank_log(0, 1, latest, [group.copy() for group in log.groups], steps=len(rows))
        yield dataclasses.replace(
            longer, identity=log.identity, clock_origin=log.clock_origin, bins=bins, profile=history.profile()
        )


def write_run(folder, logs, window=None, version=VERSION):
    """Store logs as a finished job would have, in format 2 or 3, and return the run's folder.

    With a `window`, the rings are of that size and have seen all the calls that the totals count.
    """
    run = folder / RUN
    run.mkdir(parents=True)
    for log in logs:
        rank, finished = log.identity.rank, log.calls[log.calls["end"] != 0]
        written = int(log.bins["count"].sum()) if window else len(finished)
        capacity, first = window or max(written, 1), written - len(finished)
        if version == 2:
            slots, size, ring_at = finished.tobytes(), RECORD.itemsize, older.RING_AT
            state = compact_json(_state_2(log, written))
        else:
            slots, size, ring_at = encode_slots(finished, first, seed_of("", rank)), SLOT_SIZE, RING_AT
            state = encode_state(log, written=written)
        with (run / f"rank{rank}.calls").open("wb") as file:
            before_the_end = (capacity - first % capacity) * size
            file.write(HEADER.pack(MAGIC, version, rank, capacity, written).ljust(ring_at, b"\0"))
            file.write(slots[before_the_end:])
            file.seek(ring_at + first % capacity * size)
            file.write(slots[:before_the_end])
            file.truncate(ring_at + min(written, capacity) * size)
        (run / f"rank{rank}.json").write_bytes(state)
    return run


def _state_2(log, written):
    history = table_text(by_name(log.profile.history, _INTERVAL_2, {}))
    lines = [
        {"phase": _PHASES_2.index(line.account), "where": line.where, "ns": line.ns}
        for line in log.profile.lines
        if line.account in _PHASES_2
    ]
    profile = {"history": history, "width": 1, "lines": lines, "on_device": False, "health": {}}
    state = state_of(log, written=written) | {"version": 2, "profile": profile}
    return {key: own for key, own in state.items() if key not in ("columns", "memory", "last_memory")}


def random_plan(seed, size):
    """A job of `size` ranks with a layout, a length and a level of noise drawn at random."""
    random = np.random.default_rng([seed, size])
    tensor = int(random.choice([n for n in (1, 1, 2, 4, 8) if size % n == 0]))
    pipeline = int(random.choice([n for n in (1, 1, 2, 4) if size // tensor % n == 0]))
    return Plan(
        data=size // tensor // pipeline,
        tensor=tensor,
        pipeline=pipeline,
        steps=int(random.integers(40, 121)),
        step_ms=float(np.exp(random.uniform(np.log(30), np.log(2000)))),
        noise=float(random.uniform(0.005, 0.05)),
        spread=float(random.uniform(0, 0.007)),
        stalls=float(random.choice([0, 0.002, 0.01])),
        buckets=int(random.choice([1, 4])) if pipeline == 1 else 1,
        per_host=int(random.choice([1, 4, 8])),
        marks_steps=bool(random.random() < 0.5),
        seed=seed,
    )
