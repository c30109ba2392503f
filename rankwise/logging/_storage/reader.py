"""Reads a run from a log folder, while it is being written or after any kind of end."""

import dataclasses
import os
import time
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rankwise import _process, _words
from rankwise._errors import InputError
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import RECORD, RankLog, Status, Table, Timing
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._storage import format1
from rankwise.logging._storage.decoding import Damaged, Newer, State, decode_state
from rankwise.logging._storage.format import HEADER, LATEST_AT, MAGIC, RING_AT, RUN_NAME, STATE_NAME, VERSION

_MAX_STATE_BYTES = 256 * 2**20
_LEAST_SILENCE_SECONDS = 3.0
_MAX_NAMED = 10


@dataclass(frozen=True)
class Run:
    folder: Path
    job: Job
    remarks: list[str]
    """Which run this is, and how it stands."""
    faults: list[str]
    """What could not be read."""


def read_run(log_dir: str | os.PathLike[str], stuck_after: float = STUCK_AFTER_SECONDS) -> Run:
    """The newest run in a log folder, or the run whose own folder is given."""
    folder, remarks = _choose(Path(log_dir).expanduser())
    faults: list[str] = []
    logs, unread = deque[RankLog](), set()
    for path in sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name)):
        if named := STATE_NAME.fullmatch(path.name):
            try:
                logs.append(_read_rank(path, int(named[1]), stuck_after, faults))
            except (Damaged, OSError) as error:
                faults.append(f"{path.name} is left out: {getattr(error, 'strerror', None) or error}.")
                unread.add(int(named[1]))
            except Newer as newer:
                raise InputError(
                    f"{path} has log format {newer}, and this rankwise reads up to {VERSION}: upgrade it."
                ) from None
        elif path.suffix not in (".calls", ".draft") or not STATE_NAME.fullmatch(f"{path.stem}.json"):
            faults.append(f"{path.name} is ignored: it is not a rankwise log.")
    if not logs:
        raise InputError(f"{folder} holds no log that can be read. {' '.join(faults[:_MAX_NAMED])}".strip())
    size = Counter(log.identity.world_size for log in logs).most_common(1)[0][0]
    for log in logs:
        if log.identity.world_size != size:
            faults.append(f"rank{log.identity.rank}.json is left out: it is from a job of another size.")
            unread.add(log.identity.rank)
    taken = (logs.popleft() for _ in range(len(logs)))  # so that no log is in memory twice
    job = Job.of(log for log in taken if log.identity.world_size == size)
    if len(faults) > _MAX_NAMED:
        faults[_MAX_NAMED:] = [f"{len(faults) - _MAX_NAMED:,} more files are damaged or foreign."]
    if absent := sorted(set(range(size)) - job.positions.keys() - unread):
        files = f"rank{absent[0]}.json{' and others are' if absent[1:] else ' is'}"
        faults.append(f"{files} missing, so {_words.ranks(absent)} cannot be ruled out as the cause.")
    return Run(folder, job, remarks + _standing(job), faults)


def _choose(folder: Path) -> tuple[Path, list[str]]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read the log folder {folder}: {error.strerror}.") from None
    runs = [entry for entry in entries if RUN_NAME.fullmatch(entry.name) and entry.is_dir()]
    if not runs:
        if not any(STATE_NAME.fullmatch(entry.name) for entry in entries):
            advice = "Run the job with RANKWISE_LOG_DIR set to this folder."
            raise InputError(f"{folder} holds no rankwise logs. {advice}")
        return folder, []
    chosen = next((run for run in reversed(runs) if any(run.glob("rank*.json"))), runs[-1])
    remarks = [f"{run.name} is newer, but holds no logs." for run in runs if run > chosen][:_MAX_NAMED]
    if (count := runs.index(chosen) + 1) > 1:
        others = "To see an earlier one, name its folder."
        remarks.insert(0, f"This is {chosen.name}, the newest of {count} runs in {folder}. {others}")
    if strays := [entry.name for entry in entries if entry not in runs and entry.stem != "report"]:
        remarks.append(f"Not part of any run, and ignored: {', '.join(strays[:_MAX_NAMED])}.")
    return chosen, remarks


def _standing(job: Job) -> list[str]:
    remarks = {
        "running": "Still running",
        "died": "Ended without closing the log",
        "frozen": "Not responding",
    }
    ranks = {status: [log.identity.rank for log in job.logs if log.status == status] for status in remarks}
    lines = [f"{text}: {_words.ranks(ranks[status])}." for status, text in remarks.items() if ranks[status]]
    errors: dict[str, list[int]] = {}
    for log in sorted(job.logs, key=lambda log: log.taken_at + log.clock_origin):
        if log.error:
            errors.setdefault(log.error, []).append(log.identity.rank)
    crashes = [f"{_words.ranks(own).capitalize()} ended with {error}" for error, own in errors.items()]
    return crashes[:3] + lines


def _read_rank(path: Path, rank: int, stuck_after: float, faults: list[str]) -> RankLog:
    if not path.is_file() or path.stat().st_size > _MAX_STATE_BYTES:
        raise Damaged("it is not a rankwise log")
    state = decode_state(path.read_bytes())
    if state.identity.rank != rank:
        raise Damaged(f"it is the log of rank {state.identity.rank}")
    ring_path, calls, latest = path.with_suffix(".calls"), np.empty(0, RECORD), np.empty(0, RECORD)
    try:
        calls, latest, lost = _read_ring(ring_path, state)
        if lost:
            faults.append(f"{ring_path.name} is cut short or damaged: {lost:,} of its calls are left out.")
    except (Damaged, OSError) as error:
        faults.append(f"{ring_path.name} is left out: {getattr(error, 'strerror', None) or error}.")
    log = dataclasses.replace(state.log(calls), status=_status(state, stuck_after))
    if log.status in ("died", "frozen") and len(latest) and latest["start"][0] > log.taken_at:
        return _caught_up(log, state, latest)
    return log


def _read_ring(path: Path, state: State) -> tuple[Table, Table, int]:
    """The finished calls that `state` covers, the call that began last, and how many calls are lost."""
    if path.exists() and not path.is_file():
        raise Damaged("it is not a file")
    with path.open("rb", buffering=0) as file:
        slots = max(os.fstat(file.fileno()).st_size - RING_AT, 0) // state.stored_record.itemsize
        ring = np.fromfile(file, state.stored_record, min(slots, state.written), offset=RING_AT)
        # Read last, the header covers whatever a running writer has replaced in the meantime.
        head = os.pread(file.fileno(), RING_AT, 0)
    if len(head) < RING_AT:
        raise Damaged("it is cut short")
    magic, version, rank, capacity, announced = HEADER.unpack_from(head)
    if magic != MAGIC or rank != state.identity.rank or not capacity:
        raise Damaged("it is not this rank's log")
    if version > VERSION:
        raise Newer(version)
    expected = min(max(state.written - max(max(announced, state.written) - capacity, 0), 0), capacity)
    if state.written > capacity or expected < len(ring):
        age = (state.written - 1 - np.arange(min(len(ring), capacity))) % min(capacity, 2**62)
        ring = ring[: len(age)][age < expected]
    ring = state.upgraded(ring)
    sound = state.sound(ring) & (ring["end"] != 0)
    calls = ring if sound.all() else ring[sound]
    latest_at = format1.LATEST_AT if state.version == 1 else LATEST_AT
    latest = state.upgraded(np.frombuffer(head, state.stored_record, 1, latest_at).copy())
    return calls, latest, expected - len(calls)


def _status(state: State, stuck_after: float) -> Status:
    if state.status != "running":
        return state.status
    process = state.process
    alive = None if process is None else _process.is_alive(process.pid, process.began, process.space)
    silence = (time.time_ns() - state.clock_origin - state.taken_at) / 1e9
    if silence < max(stuck_after, _LEAST_SILENCE_SECONDS):
        return "died" if alive is False else "running"
    return "frozen" if alive else "died"


def _caught_up(log: RankLog, state: State, latest: Table) -> RankLog:
    """Add the call that a stopped rank began after its last flush. Calls open then lose their time."""
    if latest["name"][0] >= len(log.names):
        latest["name"] = latest["op"]
    if not state.sound(latest).all():
        return log
    call, calls, groups = latest[0], log.calls.copy(), tuple(group.copy() for group in log.groups)
    earlier = calls["end"] == 0
    calls["end"][earlier], calls["timing"][earlier] = call["start"], Timing.UNTIMED
    groups[call["group"]].set_issued(int(call["op"]), int(call["peer"]), int(call["number"]) + 1)
    calls = np.concatenate([calls, latest])
    return dataclasses.replace(log, calls=calls, groups=groups, taken_at=int(call["start"]), stack=())
