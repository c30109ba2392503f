"""Reads a run from a log folder, while it is being written or after any kind of end."""

import dataclasses
import functools
import os
import re
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rankwise._common import process, words
from rankwise._common.errors import InputError
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern
from rankwise.logging._model.records import RECORD, RankLog, Table, Timing, ended
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._storage import discovery, older
from rankwise.logging._storage.decoding import Damaged, Newer, State, left_out, read_state
from rankwise.logging._storage.format import START_UP_NAME, STATE_NAME, VERSION
from rankwise.logging._storage.liveness import Liveness, caught_up
from rankwise.logging._storage.ring import RingReader
from rankwise.logging._storage.run import EarlierRun, Run, capped
from rankwise.logging._storage.shares import share_of_calls
from rankwise.logging._storage.stack_file import with_stacks
from rankwise.logging._storage.traces.reader import read_traces, with_kernels

_CLOCK_SLACK_NS = 60 * 10**9
_CALLS_OF_AN_END = 256  # of each rank, which is enough to tell how an earlier run ended
_LAST_CALLS = 8  # enough to tell whether a rank is getting on
_RECENT_NS = 600 * 10**9
_OOM_COUNTER = re.compile(r"/proc/vmstat|/sys/fs/cgroup/(?!.*\.\./)[^\0]*memory\.(events|oom_control)")
_COMPANION = re.compile(r"rank\d+\.(calls|live|stacks|draft)|traces")


def read_run(
    log_dir: str | os.PathLike[str],
    stuck_after: float = STUCK_AFTER_SECONDS,
    *,
    has_ended: bool = False,
    all_calls: bool = False,
    all_steps: bool = False,
) -> Run:
    """The newest run under a folder or, if there is none, the flight recorder's dumps or the traces there.

    Of a large job, it takes each rank's share of the calls and of the history's rows, unless told otherwise.
    """
    root, faults = Path(log_dir).expanduser(), list[str]()
    if root.is_file() and (run := read_traces(root, [root], faults)) is not None:
        return run
    found = discovery.survey(root)
    # Dumps in the very folder that was named come before logs that lie far below it.
    is_near = any(root in (path, path.parent) for path in (*found.run_folders, *found.start_up_files))
    has_logs = bool(found.run_folders or found.start_up_files)
    if not is_near:
        from rankwise.logging._storage.flight_recorder.reader import read_dumps

        files = [path for path in found.other_files if path.parent == root or not has_logs]
        if (run := read_dumps(root, files, faults) or read_traces(root, files, faults)) is not None:
            return run
    if not has_logs:
        raise discovery.nothing_found(root, found, faults)
    chosen, remarks = discovery.choose(root, found)
    liveness = Liveness(stuck_after, has_ended=has_ended)
    liveness.listen(state_paths(chosen))
    rings = RingReader(most=2**62 if all_calls else None)
    run = read_chosen(chosen, remarks, liveness, rings, all_steps)
    if rings.cut_to:
        run = dataclasses.replace(run, remarks=[*remarks, _on_few_calls(run.job, rings.cut_to)])
    return with_kernels(run, chosen.folders)


def state_paths(run: discovery.Candidate) -> list[Path]:
    paths = (path for folder in run.folders for path in folder.iterdir() if STATE_NAME.fullmatch(path.name))
    return [*paths, *(path for path, state in run.starting.items() if state.status == "running")]


def read_chosen(
    run: discovery.Candidate,
    remarks: list[str],
    liveness: Liveness,
    rings: RingReader,
    all_steps: bool = False,
) -> Run:
    folder = run.folder
    faults: list[str] = []
    states, unread = _states(run, folder, faults, all_steps)
    if not states:
        raise InputError(f"{folder} holds no log that can be read. {' '.join(capped(faults))}".strip())
    first, damaged = states[0][1], set[int]()
    restarts = max(state.restarts for _, state in states)
    opened = [state.opened_at for _, state in states if state.opened_at]
    started = min(opened, default=discovery.started(run.name))
    is_large = any(state.written > share_of_calls(state.identity.world_size) for _, state in states)
    step = _common_step(states, liveness) if is_large and not rings.most else None

    def logs() -> Iterator[RankLog]:
        while states:  # so that no log is in memory twice
            path, state = states.popleft()
            try:
                log, is_whole = _read_rank(path, state, rings, step, liveness, faults)
                yield log
            except Damaged as error:
                faults.append(_unknown(path.relative_to(folder), error))
                is_whole = False
            if not is_whole:
                damaged.add(state.identity.rank)

    job = Job.of(logs())
    if not job.logs:
        raise InputError(f"{folder} holds no log that can be read. {' '.join(capped(faults))}")
    faults = capped(faults)
    absent = sorted(set(range(job.world_size)) - job.positions.keys() - unread)
    if absent and run.folders:
        files = f"rank{absent[0]}.json{' and others are' if absent[1:] else ' is'}"
        faults.append(f"{files} missing, so {words.ranks(absent)} cannot be ruled out as the cause.")
    unknown = damaged | (unread - job.positions.keys()) | _seen_by_others(job, absent)
    job = dataclasses.replace(job, unknown=frozenset(rank for rank in unknown if rank < job.world_size))
    earlier = tuple(
        EarlierRun(own.name, functools.partial(_read_ended, own, liveness.stuck_after)) for own in run.earlier
    )
    return Run(folder, job, remarks, faults, liveness.stuck_after, first.script, started, earlier, restarts)


def _common_step(states: Sequence[tuple[Path, State]], liveness: Liveness) -> int | None:
    """The step that all ranks have reached. None if the job may be in trouble, which its last calls explain.

    The very last calls may be no part of training and, while a job runs, differ from one log to the next.
    """
    for path, state in states:
        if not state.steps or state.stage == "starting" or state.error or state.signal:
            return None
        try:
            log = state.log(RingReader(_LAST_CALLS).read(path.with_suffix(".calls"), state)[0])
        except (Damaged, OSError):
            return None
        status, calls = liveness.as_of_now(log, state, path).status, log.calls
        is_open = calls["end"] == 0
        # It has either waited for its oldest unfinished call, or been quiet since its last.
        waited = log.ran_since(int(calls["issued"][is_open].min(initial=calls["issued"].max(initial=0))))
        is_running = status == "running" and waited < liveness.stuck_after * 1e9
        has_finished = status == "exited" and not is_open.any() and log.steps == states[0][1].steps
        if (calls["timing"] == Timing.FAILED).any() or not (is_running or has_finished):
            return None
    return min(state.first_step + state.steps for _, state in states)


def _on_few_calls(job: Job, count: int) -> str:
    note = (
        f"Only {count:,} of each rank's latest calls were read, since the job is large. Totals and the "
        "steps' accounts cover the whole run; figures for groups, waits and mismatches cover those calls."
    )
    if any(log.steps and len(log.calls) == count and not np.ptp(log.calls["step"]) for log in job.logs):
        note += (
            " They are less than a step, so a slow link or time lost in transfers may go unnoticed, and a "
            "pipeline's costs are upper bounds."
        )
    return note


def _read_ended(run: discovery.Candidate, stuck_after: float) -> Run:
    return read_chosen(run, [], Liveness(stuck_after, has_ended=True), RingReader(most=_CALLS_OF_AN_END))


def _states(
    run: discovery.Candidate, folder: Path, faults: list[str], all_steps: bool
) -> tuple[deque[tuple[Path, State]], set[int]]:
    """The state of each rank, in order, and the ranks whose file was of no use."""
    found, unread = list[tuple[Path, State]](), set[int]()
    for path in sorted(
        (path for own in run.folders for path in own.iterdir()), key=lambda own: (len(own.name), own.name)
    ):
        if named := STATE_NAME.fullmatch(path.name):
            try:
                if (state := read_state(path)).identity.rank != int(named[1]):
                    raise Damaged(f"it is the log of rank {state.identity.rank}")
                if state.stale:  # it is from the rank's start, and would show a rank that did nothing
                    raise Damaged(f"its newer state, {path.stem}.live, {state.stale}")
                if not all_steps:
                    state.condense()
                found.append((path, state))
            except (Damaged, OSError) as error:
                faults.append(_unknown(path.relative_to(folder), error))
                unread.add(int(named[1]))
            except Newer as newer:
                raise _too_new(path, newer) from None
        elif not _COMPANION.fullmatch(path.name):
            faults.append(f"{path.relative_to(folder)} is ignored: it is not a rankwise log.")
    for path in run.damaged:
        faults.append(f"{path.name} is left out: it is damaged, or from a newer rankwise.")
        unread.update(map(int, START_UP_NAME.findall(path.name)))
    jobs = Counter((state.run, state.identity.world_size) for _, state in found)
    job = max(jobs, key=lambda own: (jobs[own], own), default=None)
    by_rank = {state.identity.rank: (path, state) for path, state in run.starting.items()}
    if job is not None:
        by_rank = {
            rank: (path, state)
            for rank, (path, state) in by_rank.items()
            if state.identity.world_size == job[1]
        }
    for path, state in sorted(
        found, key=lambda entry: entry[1].last_heard
    ):  # of two copies, the later counts
        if (state.run, state.identity.world_size) == job:
            by_rank[state.identity.rank] = path, state
        else:
            other = "another run" if job and state.run != job[0] else "a job of another size"
            faults.append(f"{path.relative_to(folder)} is left out: it is from {other}.")
            unread.add(state.identity.rank)
    faults += _too_early(found)
    return deque(by_rank[rank] for rank in sorted(by_rank)), unread


def _unknown(path: Path, error: Exception) -> str:
    return f"{left_out(str(path), error)} What that rank did is unknown."


def _too_early(found: list[tuple[Path, State]]) -> Iterator[str]:
    """Older logs do not name their run. But a rank cannot have ended before another's process began."""
    births = [(own.process.began * 1e9, own) for _, own in found if own.process and not own.run]
    latest = max((began for began, own in births if began <= own.last_heard), default=0)
    for path, state in found:
        if state.last_heard < latest - _CLOCK_SLACK_NS:
            yield f"{path.name} may be from another run: it ends before other ranks' processes began."


def _too_new(path: Path, version: Newer) -> InputError:
    return InputError(
        f"{path} has log format {version}, and this rankwise reads up to {VERSION}: upgrade it."
    )


def _read_rank(
    path: Path, state: State, rings: RingReader, step: int | None, liveness: Liveness, faults: list[str]
) -> tuple[RankLog, bool]:
    """The log, and whether its calls are whole."""
    ring, calls, fault = path.with_suffix(".calls"), np.empty(0, RECORD), ""
    if state.stage == "starting":
        return liveness.as_of_now(state.log(calls), state, path), True
    latest: Table | None = np.zeros(1, RECORD)
    try:
        calls, latest, lost = rings.read(ring, state, step)
        fault = f"{ring.name} is cut short or damaged: {lost:,} of its calls are left out." * bool(lost)
    except (Damaged, OSError) as error:
        fault = left_out(ring.name, error)
    log = liveness.as_of_now(state.log(calls), state, path)
    if log.version < 3 and not (fault or older.agrees_with_totals(log)):
        fault = f"{ring.name} or {path.name} is damaged: they disagree, so this rank's figures may be wrong."
    if log.status in ("died", "frozen", "suspended"):
        if latest is None:
            fault = fault or f"{ring.name} is damaged: the last call that this rank began is unknown."
        elif latest["start"][0] > log.taken_at:
            log = caught_up(log, state, latest)
    faults += filter(None, [fault])
    log = log if log.status == "exited" else with_stacks(log, path.with_suffix(".stacks"), faults)
    return older.masked(log) if log.version < 3 else _with_oom_kill(log, state), not fault


def _with_oom_kill(log: RankLog, state: State) -> RankLog:
    """On its own host, the kernel's count still shows a rank's kill. Much later it could be another's."""
    memory, own = log.memory, state.process
    if (
        log.status != "died"
        or not (memory and own and _OOM_COUNTER.fullmatch(memory.oom_counter))
        or time.time_ns() - state.last_heard > _RECENT_NS
        or own.space != process.pid_space()
        or (process.oom_kills(memory.oom_counter) or 0) <= memory.oom_kills
    ):
        return log
    return dataclasses.replace(log, memory=dataclasses.replace(memory, oom_killed_at=log.taken_at))


def _seen_by_others(job: Job, ranks: list[int]) -> set[int]:
    """Those of these ranks without which a call that has finished could not have."""
    codes = set[int]()
    for log in job.logs if ranks else ():
        needs_all = ended(log.calls) & (PATTERNS[log.calls["op"]] == Pattern.ALL)
        codes.update(np.unique(log.calls["group"][needs_all]).tolist())
    return set(ranks) & {rank for code in codes if job.groups[code].shared for rank in job.groups[code].ranks}
