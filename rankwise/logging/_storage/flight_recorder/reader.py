"""Finds the dumps of one job among the files of a folder, and which rank each is from."""

import multiprocessing
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rankwise._common import words
from rankwise._common.process import without_collections
from rankwise.logging._model.frames import of_user
from rankwise.logging._storage.decoding import MAX_WORLD_SIZE, Damaged
from rankwise.logging._storage.flight_recorder.assembly import job_of
from rankwise.logging._storage.flight_recorder.dump import Dump, read_dump
from rankwise.logging._storage.flight_recorder.loading import looks_like_a_dump
from rankwise.logging._storage.run import Run, capped

_NAME = re.compile(r"(.*?)(\d+)(\.[A-Za-z_.]+)?", re.ASCII)
_SCRIPT = re.compile(r"([^/]+\.py):\d+ in <module>$")
_MANY_FILES, _MAX_PROCESSES = 32, 8
_SLACK_NS = 60 * 10**9  # clocks differ, and a dump is written some time after the timeout


def read_dumps(folder: Path, files: list[Path], faults: list[str]) -> Run | None:
    """None if no file is a dump. `faults` gains what could not be read."""
    remarks: list[str] = []
    dumps: dict[int, Dump] = {}
    found = [own for paths in _series(files) if (own := _read_series(folder, paths, faults))]
    for series in sorted(found, key=lambda own: -max(dump.last_issued for dump in own.values())):
        if series.keys().isdisjoint(dumps):
            dumps |= series
        else:
            name = next(iter(series.values())).path.relative_to(folder)
            remarks.append(
                f"{name} and the files named like it are other dumps of the same ranks, and are ignored."
            )
    if not dumps:
        return None
    faults += _drop_other_runs(folder, dumps)
    listed = max(map(_listed_size, dumps.values()))
    job, faults = job_of(dumps, max(listed, max(dumps) + 1)), capped(faults)
    if absent := sorted(set(range(job.world_size)) - dumps.keys()):
        faults.append(f"There is no dump of {words.ranks(absent)}, which cannot be ruled out as the cause.")
    if not listed:
        remarks.append(
            "These dumps do not list the groups' members, so a rank that never used a group, or the last "
            "ranks if they left no dump, cannot be seen."
        )
    if job.logs[0].identity.backend == "gloo":
        remarks.append("gloo records no sends or receives, so a rank that waits in one looks absent.")
    outermost = (frame for dump in dumps.values() for site in dump.sites for frame in of_user(site)[:1])
    script = next((own[1] for own in map(_SCRIPT.search, outermost) if own), "")
    return Run(folder, job, capped(remarks), faults, stuck_after=0, script=script)


def _series(files: list[Path]) -> Iterator[list[Path]]:
    """Files whose names differ only in their last number, if one of them begins as a dump does."""
    by_pattern = defaultdict[tuple[object, ...], list[Path]](list)
    for path in files:
        if named := _NAME.fullmatch(path.name):
            by_pattern[path.parent, named[1], named[3]].append(path)
    return (paths for paths in by_pattern.values() if any(map(_begins_as_a_dump, paths[:16])))


def _begins_as_a_dump(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return looks_like_a_dump(file.read(64))
    except OSError:
        return True  # so that it is named


def _read_all(paths: list[Path]) -> list[Dump | str]:
    """On several cores if there is much to read, and this process is one that may fork."""
    cores = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES) if sys.platform == "linux" else 1
    may_fork = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    if cores == 1 or len(paths) < _MANY_FILES or not may_fork:
        return list(map(_read_one, paths))
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(_read_one, paths, chunksize=8))


@without_collections()
def _read_one(path: Path) -> Dump | str:
    """The dump, or why it cannot be read."""
    try:
        return read_dump(path)
    except (Damaged, OSError) as error:
        return str(getattr(error, "strerror", None) or error)


def _read_series(folder: Path, paths: list[Path], faults: list[str]) -> dict[int, Dump]:
    by_digits: dict[str, Dump] = {}
    for path, outcome in zip(paths, _read_all(paths), strict=True):
        if isinstance(outcome, str):
            faults.append(f"{path.relative_to(folder)} is left out: {outcome}.")
        else:
            by_digits[_NAME.fullmatch(path.name)[2]] = outcome  # type: ignore[index]
    listed = max(map(_listed_size, by_digits.values()), default=0)
    skipped, dumps = _digits_of_the_prefix(list(by_digits), listed or 2 * len(paths) + 2), {}
    for digits, dump in by_digits.items():
        if (rank := int(digits[skipped:])) < MAX_WORLD_SIZE and rank not in dumps and _is_member(rank, dump):
            dumps[rank] = dump
        else:
            faults.append(f"{dump.path.relative_to(folder)} is left out: its name does not end in its rank.")
    return dumps


def _digits_of_the_prefix(numbers: list[str], world_size: int) -> int:
    """torch appends the rank to the prefix, which may itself end in digits, such as a job's id."""
    for count in range(len(os.path.commonprefix([own[:-1] for own in numbers])) + 1):  # noqa: RUF071
        if all(int(own[count:]) < world_size for own in numbers):
            return count
    return 0


def _is_member(rank: int, dump: Dump) -> bool:
    world = [own.ranks for own in dump.groups.values() if own.description == "default_pg" and own.ranks]
    return all(rank < len(ranks) for ranks in world)


def _listed_size(dump: Dump) -> int:
    return max((max(own.ranks, default=-1) for own in dump.groups.values()), default=-1) + 1


def _drop_other_runs(folder: Path, dumps: dict[int, Dump]) -> Iterator[str]:
    """torch writes every job's dumps to the same paths, so a rank that left none may have an old one."""

    def world(dump: Dump) -> int:
        return sum(len(own.ranks) for own in dump.groups.values() if own.description == "default_pg")

    newest = max(dumps.values(), key=lambda dump: dump.last_issued)
    latest = newest.last_issued
    has_dates = newest.path.stat().st_mtime_ns > latest - _SLACK_NS
    for rank, dump in sorted(dumps.items()):
        name, age = dump.path.relative_to(folder), latest - dump.last_issued
        is_old = len(dump.calls) and age > 2 * dump.timeout_ns + _SLACK_NS
        written_before = has_dates and dump.path.stat().st_mtime_ns < latest - _SLACK_NS
        other_size = world(dump) and world(newest) and world(dump) != world(newest)
        if other_size or written_before or (is_old and (dump.calls["end"] == 0).any()):
            del dumps[rank]
            yield f"{name} is left out: it is from an earlier run than {newest.path.relative_to(folder)}."
        elif is_old:
            yield f"{name} may be from an earlier run: it ends {words.duration(age)} before the others."
