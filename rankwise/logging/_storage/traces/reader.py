"""Finds the traces of one job and one window of steps among a folder's files, and makes a run of them.

Every report imports this module, so the parser is imported only once there is a file for it.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rankwise._common import words
from rankwise._common.errors import InputError
from rankwise.logging._storage.decoding import Damaged
from rankwise.logging._storage.run import Run, capped

if TYPE_CHECKING:
    from rankwise.logging._storage.traces.assembly import RankTrace

FOLDER = "traces"
"""In a run's folder, for the profiles that `RANKWISE_PROFILE_STEPS` takes."""

_NAME = re.compile(
    r"[^.].*\.(?:json|trace)(?: ?\(\d+\))?(?:\.gz|\.zst|\.txt)?|(?!.*\.tar\.)[^.].*trace.*\.(?:gz|zst)",
    re.IGNORECASE,
)
_SLACK_NS = 60 * 10**9  # between hosts' clocks
_MAX_PROFILES = 8
_WORTH_A_NOTE = 0.02

_Result = TypeVar("_Result")


def read_traces(root: Path, files: Sequence[Path], faults: list[str]) -> Run | None:
    """None if none of these files is a trace. `root` is their folder, or the one file that was named."""
    is_named = root.is_file()
    if not (paths := [path for path in files if is_named or _NAME.fullmatch(path.name)]):
        return None
    from rankwise.logging._storage.traces.assembly import job_of, read_rank
    from rankwise.logging._storage.traces.kernels import costliest
    from rankwise.logging._storage.traces.loading import NotATrace

    folder = root.parent if is_named else root
    traces = list(_each(read_rank, paths, errors := dict[Path, Exception]()))
    foreign = {path for path, error in errors.items() if isinstance(error, NotATrace)}
    if is_named and errors:
        if foreign and not _NAME.fullmatch(root.name):
            return None
        advice = " If it is a log or a dump, name the folder that holds it." * bool(foreign)
        raise InputError(f"Cannot read {root}: {errors[root]}.{advice}")
    # Other JSON is news only beside traces. What is said of a file replaces what the reader of dumps said.
    paths = [path for path in paths if traces or path not in foreign]
    names = {str(path.relative_to(folder)) for path in paths}
    faults[:] = [own for own in faults if own.partition(" is left out: ")[0] not in names]
    faults += _faults(folder, {path: errors[path] for path in paths if path in errors})
    if not traces:
        return None
    chosen, remarks = _newest(folder, traces)
    started, kernels = min(own.origin for own in chosen), costliest(own.kernels for own in chosen)
    job = job_of(chosen)
    remarks += _notes(chosen, job.world_size)
    return Run(root, job, remarks, capped(faults), 0, chosen[0].script, started or None, kernels=kernels)


def with_kernels(run: Run, folders: Sequence[Path] = ()) -> Run:
    """A logged run, with the kernels of the steps that it profiled. A few ranks stand for a large job."""
    paths = [path for folder in folders or [run.folder] for path in folder.glob(f"{FOLDER}/rank*.json.gz")]
    if not paths:
        return run
    from rankwise.logging._storage.traces.assembly import read_kernels
    from rankwise.logging._storage.traces.kernels import costliest

    paths.sort(key=lambda path: (len(path.name), path.name))
    read = [paths[at * len(paths) // _MAX_PROFILES] for at in range(_MAX_PROFILES)]
    read, errors = list(dict.fromkeys(read)), dict[Path, Exception]()
    kernels = costliest(_each(read_kernels, read, errors))
    remark = f"The kernels are those of {len(read)} of the {len(paths):,} ranks that were profiled."
    remarks = run.remarks + [remark] * (len(read) < len(paths))
    return dataclasses.replace(
        run, kernels=kernels, remarks=remarks, faults=run.faults + _faults(run.folder, errors)
    )


def _each(
    read: Callable[[Path], _Result], paths: list[Path], errors: dict[Path, Exception]
) -> Iterator[_Result]:
    """One at a time, so that a job of any size needs the memory of its largest trace."""
    for path in paths:
        try:
            yield read(path)
        except (Damaged, OSError) as error:
            # A new error, since the frames of this one hold the file's contents.
            errors[path] = type(error)(getattr(error, "strerror", None) or str(error))


def _faults(folder: Path, errors: dict[Path, Exception]) -> list[str]:
    return [f"{path.relative_to(folder)} is left out: {error}." for path, error in errors.items()]


def _newest(folder: Path, traces: list["RankTrace"]) -> tuple[list["RankTrace"], list[str]]:
    """The newest trace, and for each other rank the newest of the same job and the same steps."""
    traces = sorted(traces, key=lambda own: -own.end)
    newest, by_rank = traces[0], dict[int, "RankTrace"]()
    for own in traces:
        sizes = {each.identity.world_size if each.identity.backend else 0 for each in (own, newest)}
        overlaps = own.steps.start < newest.steps.stop and newest.steps.start < own.steps.stop
        if len(sizes) == 1 and overlaps and own.end > newest.origin - _SLACK_NS:
            by_rank.setdefault(own.identity.rank, own)
    chosen, remarks = [by_rank[rank] for rank in sorted(by_rank)], []
    if others := [
        str(own.path.relative_to(folder)) for own in traces if by_rank.get(own.identity.rank) is not own
    ]:
        listed = words.listed(others[:3] + [f"{len(others) - 3:,} more"] * (len(others) > 3))
        remarks.append(
            f"This is {newest.path.relative_to(folder)}{' with its peers' * (len(chosen) > 1)}, "
            f"the newest there. Of other steps or jobs, and ignored: {listed}. To see one, name it."
        )
    return chosen, remarks


def _notes(traces: list["RankTrace"], world_size: int) -> list[str]:
    notes, ranks = [], defaultdict[str, list[int]](list)
    if (
        share := sum(float(own.profile.facts.get("profiler_share", 0)) for own in traces) / len(traces)
    ) >= _WORTH_A_NOTE:
        notes.append(
            f"A profiler slows the host, so idle time that makes up {share:.0%} of these steps may be the "
            "profiler's own, and no saving is promised from it. To measure the job without a profiler, run "
            "it with RANKWISE_LOG_DIR set."
        )
    if absent := sorted(set(range(world_size)) - {own.identity.rank for own in traces}):
        notes.append(f"There is no trace of {words.ranks(absent)}, which cannot be ruled out as the cause.")
    for own in traces:
        for note in own.notes:
            ranks[note].append(own.identity.rank)
    for note, own_ranks in ranks.items():
        notes.append(
            note if len(own_ranks) == len(traces) else f"{words.ranks(own_ranks).capitalize()}: {note}"
        )
    return capped(notes)
