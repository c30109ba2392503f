"""Finds the runs under a path, however their folders were copied or renamed, and chooses one."""

import contextlib
import itertools
import math
import os
import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from rankwise._common import words
from rankwise._common.errors import InputError
from rankwise.logging._storage.decoding import Damaged, Newer, State, read_state
from rankwise.logging._storage.format import RUN_NAME, START_UP_NAME, STATE_NAME
from rankwise.logging._storage.run import MAX_NAMED, capped

_MAX_DEPTH = 4
_MAX_ENTRIES = 500_000  # the path may be a project's, with a data set in it
_OVERLAP_NS = 2 * 10**9
_ARCHIVE = re.compile(r"\.(tar|tgz|tbz2?|txz|zip|gz|bz2|xz|zst|7z|rar)$", re.IGNORECASE)


@dataclass
class Candidate:
    """One run: a folder from each host, the files of ranks that were still starting, or both."""

    name: str
    folders: list[Path] = field(default_factory=list)
    starting: dict[Path, State] = field(default_factory=dict)
    sample: State | None = None
    began: int = 0
    last_heard: int = 0
    earlier: list["Candidate"] = field(default_factory=list)
    """The runs before it that have its script and size, the newest first."""
    damaged: list[Path] = field(default_factory=list)
    """The start-up files that cannot be read, and so may be of any run."""

    @property
    def folder(self) -> Path:
        return Path(os.path.commonpath(self.folders or [path.parent for path in self.starting]))


@dataclass
class Contents:
    """What is under a path, down to the first level that has logs."""

    run_folders: list[Path] = field(default_factory=list)
    start_up_files: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)


def survey(root: Path) -> Contents:
    if root.is_file():
        advice = (
            "Unpack it, and name the folder"
            if _ARCHIVE.search(root.name)
            else "Name the folder that holds it"
        )
        raise InputError(f"{root} is {'an archive' if _ARCHIVE.search(root.name) else 'a file'}. {advice}.")
    found, level, budget = Contents(), [root], _MAX_ENTRIES
    for _ in range(_MAX_DEPTH + 1):
        below, is_last = list[Path](), bool(found.start_up_files)
        for folder in level:
            try:
                with os.scandir(folder) as listing:
                    entries = sorted(
                        itertools.islice(listing, budget), key=lambda own: (len(own.name), own.name)
                    )
                folders = [Path(own) for own in entries if own.is_dir() and not own.name.startswith(".")]
                files = [Path(own) for own in entries if own.is_file()]
            except OSError as error:
                if folder == root:
                    raise InputError(
                        f"Cannot read the log folder {root}: {error.strerror}. {_ADVICE}"
                    ) from None
                continue
            budget -= len(entries)
            has_runs = any(RUN_NAME.fullmatch(own.name) for own in folders)
            if not has_runs and _holds_a_run(folder, files):
                found.run_folders.append(folder)
                continue
            below += folders
            for path in files:
                (found.start_up_files if START_UP_NAME.fullmatch(path.name) else found.other_files).append(
                    path
                )
        if found.run_folders or is_last:
            break
        level = below
    return found


_ADVICE = (
    "A process opens a log when it joins a process group, trains, or has drawn some batches from a "
    "DataLoader, if RANKWISE_LOG_DIR named the folder before the program imported torch. Where that is too "
    "late, as in a notebook, call rankwise.comm.configure(log_dir=...)."
)


def nothing_found(root: Path, found: Contents, faults: list[str]) -> InputError:
    if archives := [path for path in found.other_files if _ARCHIVE.search(path.name) and path.parent == root]:
        faults = [f"If they are in {archives[0].name}, unpack it.", *faults]
    return InputError(
        " ".join(
            [
                f"{root} holds no rankwise logs, flight recorder dumps or profiler traces.",
                *capped(faults),
                _ADVICE,
            ]
        )
    )


def _holds_a_run(folder: Path, files: list[Path]) -> bool:
    names = {path.name for path in files}
    states = [path for path in files if STATE_NAME.fullmatch(path.name)]
    has_ring = any(f"{path.stem}.calls" in names for path in states)
    return bool(RUN_NAME.fullmatch(folder.name) or has_ring or _sample(states))


def _sample(paths: list[Path]) -> State | None:
    for path in paths[:3]:
        with contextlib.suppress(Damaged, Newer, OSError):
            return read_state(path)
    return None


def choose(root: Path, found: Contents) -> tuple[Candidate, list[str]]:
    """The newest run that has logs and is no part of another, and remarks on the rest."""
    runs = sorted(_candidates(found), key=lambda run: (run.began, run.name))
    if not runs:
        raise nothing_found(root, found, [f"{path.name} cannot be read." for path in found.start_up_files])
    jobs = sorted(runs, key=lambda run: _is_alone(run.sample))
    owners = {run.name: next((job for job in jobs if _is_part_of(run, job)), None) for run in runs}
    parts, runs = runs, [run for run in runs if not owners[run.name]] or runs
    chosen = next((run for run in reversed(runs) if run.starting or _has_states(run)), runs[-1])
    chosen.damaged = [path for path in found.start_up_files if not any(path in run.starting for run in parts)]
    remarks, count = [], runs.index(chosen) + 1
    chosen.earlier = [run for run in reversed(runs[: count - 1]) if _is_alike(run.sample, chosen.sample)]
    if count > 1:
        which = _place(root, chosen) if chosen.folders else "a job that is still in start-up or never left it"
        remarks.append(
            f"This is {which}, the newest of {count} runs in {root}. To see an earlier one, name its folder."
        )
    remarks += [f"{_place(root, run)} is newer, but holds no logs." for run in runs[count:]]
    opened_at = (chosen.sample and chosen.sample.opened_at) or math.inf
    beside = [run for run in runs[: count - 1] if _is_alone(run.sample) and run.last_heard > opened_at]
    for others, what in (
        (
            [run for run in parts if owners[run.name] is chosen],
            "Its helper processes, and others that ran with it,",
        ),
        (beside, "Other processes that ran at the same time"),
    ):
        if names := [_place(root, run) for run in reversed(others) if run.folders]:
            listed = words.listed(names[:3] + [f"{len(names) - 3:,} more"] * (len(names) > 3))
            remarks.append(f"{what} have their own logs: {listed}. To see one, name its folder.")
    if any(folder.parent == root for folder in chosen.folders) and RUN_NAME.fullmatch(chosen.folders[0].name):
        ours = {*found.run_folders, *found.start_up_files}
        strays = [
            own.name
            for own in sorted(root.iterdir())
            if own not in ours and own.stem != "report" and own.suffix != ".draft"
        ]
        remarks += [f"Not part of any run, and ignored: {', '.join(strays[:MAX_NAMED])}."] * bool(strays)
    return chosen, capped(remarks)


def _is_alike(first: State | None, second: State | None) -> bool:
    if first is None or second is None or not first.script:
        return False
    return (first.script, first.identity.world_size) == (second.script, second.identity.world_size)


def _is_alone(state: State | None) -> bool:
    """Whether it is of a process that had no group."""
    return bool(state and state.identity.world_size == 1 and not state.identity.backend)


def _is_part_of(run: Candidate, job: Candidate) -> bool:
    """Whether `job` is the one that a user means, even if `run` is newer."""
    own, theirs = run.sample, job.sample
    if own is None or theirs is None or run is job:
        return False
    if own.helper_of == job.name:  # as `dcp.async_save` starts one; but a sweep's children are the jobs
        if _is_alone(theirs):
            return _is_alone(own) and own.steps < theirs.steps
        return own.identity.world_size <= theirs.identity.world_size
    if not _is_alone(own):
        return False
    is_outlived = run.last_heard < job.last_heard + _OVERLAP_NS * (theirs.status == "running")
    if _is_alone(theirs):
        return (
            job.began < run.began and is_outlived and own.status == "exited" and own.script != theirs.script
        )
    if run.began < job.began:  # a rank that trained before it joined the group, or the ranks' parent
        has_joined = (own.status, own.stage) == ("exited", "job") and own.script == theirs.script
        return has_joined or theirs.helper_of == run.name
    # The parent may evaluate once its ranks are done. When a process began is known to a second.
    is_parent = own.script == theirs.script and own.process and (own.process.began + 1) * 1e9 < job.began
    return bool(is_outlived or is_parent)


def _has_states(run: Candidate) -> bool:
    return any(any(folder.glob("rank*.json")) for folder in run.folders)


def _place(root: Path, run: Candidate) -> str:
    return str(run.folders[0].relative_to(root)) if len(run.folders) == 1 else run.name


def _candidates(found: Contents) -> list[Candidate]:
    runs: dict[str, Candidate] = {}
    for folder in found.run_folders:
        state = _sample(sorted(folder.glob("rank*.json")))
        # Older logs do not name their run, so the folder's name has to do.
        name = (state and state.run) or (folder.name if RUN_NAME.fullmatch(folder.name) else str(folder))
        run = runs.setdefault(name, Candidate(name))
        run.folders.append(folder)
        run.sample = run.sample or state
        run.began = started(name) or (state.last_heard if state else 0)
        run.last_heard = max(run.last_heard, state.last_heard if state else 0)
    attempts = _attempts(found.start_up_files)
    for attempt in attempts[:]:
        # Some backends let a rank leave `init_process_group` while others wait in it.
        for run in runs.values():
            if (
                _is_same_job(run, attempt)
                and run.began < attempt.last_heard + _OVERLAP_NS
                and not run.starting
            ):
                run.starting = attempt.starting
                attempts.remove(attempt)
                break
    return [*runs.values(), *attempts]


def _attempts(paths: list[Path]) -> list[Candidate]:
    """Ranks that were starting at the same time, in jobs of one size, were starting the same job."""
    states = {path: state for path in paths if (state := _sample([path]))}
    attempts: list[Candidate] = []
    for path, state in sorted(states.items(), key=lambda entry: entry[1].opened_at):
        own = Candidate(path.name, [], {path: state}, state, state.opened_at, state.last_heard)
        last = next((attempt for attempt in reversed(attempts) if _is_same_job(attempt, own)), None)
        if last is None or any(
            other.identity.rank == state.identity.rank for other in last.starting.values()
        ):
            attempts.append(own)
        else:
            last.starting[path], last.last_heard = state, max(last.last_heard, own.last_heard)
    return attempts


def _is_same_job(earlier: Candidate, attempt: Candidate) -> bool:
    if earlier.sample is None or attempt.sample is None:
        return False
    if attempt.began > earlier.last_heard + _OVERLAP_NS and not _were_written_together(earlier, attempt):
        return False
    first, second = earlier.sample, attempt.sample
    has_ended = earlier.folders and first.status != "running" and first.last_heard < attempt.began
    return not has_ended and (first.identity.world_size, first.helper_of) == (
        second.identity.world_size,
        second.helper_of,
    )


def _were_written_together(earlier: Candidate, attempt: Candidate) -> bool:
    """Two hosts' clocks may differ, but one file system dates the files of both."""
    if not (earlier.starting and earlier.sample and attempt.sample):
        return False
    try:
        first, second = (max(path.stat().st_mtime_ns for path in own.starting) for own in (earlier, attempt))
    except OSError:  # a rank has just left start-up
        return False
    return (
        earlier.sample.identity.host != attempt.sample.identity.host and abs(first - second) < 2 * _OVERLAP_NS
    )


def started(run_name: str) -> int | None:
    """In nanoseconds since 1970, if the name tells."""
    with contextlib.suppress(ValueError):
        moment = datetime.strptime(run_name[:-5], "run-%Y%m%d-%H%M%S-%f").replace(tzinfo=timezone.utc)
        return int(moment.timestamp() * 1e9) if 1971 < moment.year < 2200 else None
    return None
