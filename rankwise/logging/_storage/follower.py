"""Follows a run that is being written, reading only what is new."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise._common.errors import InputError
from rankwise.logging._storage import discovery
from rankwise.logging._storage.liveness import Liveness
from rankwise.logging._storage.reader import read_chosen, state_paths
from rankwise.logging._storage.ring import RingReader
from rankwise.logging._storage.run import EarlierRun, Run

_MAX_CALLS = 500_000  # of all ranks together
_FEW_CALLS = 32
_SURVEY_SECONDS = 5.0


@dataclass(frozen=True)
class Pulse:
    folder: Path
    """The newest run's. It changes when the job restarts."""
    ranks: int
    """How many have files."""
    world_size: int
    ended: bool
    """No rank is writing any more."""
    progress: int
    """It grows whenever a rank finishes a call or a step."""
    quiet_seconds: float
    """The longest that a rank has gone without finishing one."""
    starting: bool
    """No rank has left `init_process_group` yet."""
    has_silent: bool
    """Some rank has stopped writing without closing its log."""


class Follower:
    def __init__(self, log_dir: str | os.PathLike[str], stuck_after: float) -> None:
        self._root, self.liveness = Path(log_dir).expanduser(), Liveness(stuck_after)
        self._rings: dict[bool, RingReader] = {}
        self._run: tuple[discovery.Candidate, list[str]] | None = None
        self._paths: list[Path] = []
        self._names, self._surveyed = list[str](), 0.0
        self._calls: dict[Path, int] = {}
        self._earlier: dict[str, EarlierRun] = {}

    def _chosen(self) -> tuple[discovery.Candidate, list[str]]:
        """Listing every folder is costly, so a complete run is kept until the log folder changes."""
        try:
            names = sorted(os.listdir(self._root))
        except OSError:
            names = []
        run = self._run and self._run[0]
        is_complete = (
            run and run.sample and not run.starting and len(self._paths) >= run.sample.identity.world_size
        )
        if (
            self._run
            and is_complete
            and names == self._names
            and time.monotonic() < self._surveyed + _SURVEY_SECONDS
        ):
            return self._run
        found = discovery.survey(self._root)
        if not (found.run_folders or found.start_up_files):
            raise discovery.nothing_found(self._root, found, [])
        self._run, self._names, self._surveyed = discovery.choose(self._root, found), names, time.monotonic()
        if not run or run.name != self._run[0].name:
            self._rings, self._calls = {}, {}
        self._paths = state_paths(self._run[0])
        return self._run

    def pulse(self) -> Pulse:
        """Reads one header for each rank. Raises InputError while there is no run."""
        run, _ = self._chosen()
        if run.sample is None:
            raise InputError(f"{run.folder} holds no log yet.")
        liveness, waits = self.liveness, [own.still_ns / 1e9 for own in run.starting.values()]
        liveness.listen(self._paths)
        for path, heard in liveness.heard.items():
            if beat := heard.beat:
                self._calls[path] = beat.progress
                waits.append((beat.written_at - beat.progress_at) / 1e9 + liveness.now - heard.written)
        silent = list(map(liveness.is_silent, liveness.heard.values()))
        ranks, size = len({*self._paths, *run.starting}), run.sample.identity.world_size
        quiet = max(waits, default=0) if liveness.heard else 0
        starting = ranks == len(run.starting)
        return Pulse(
            run.folder, ranks, size, all(silent), sum(self._calls.values()), quiet, starting, any(silent)
        )

    def read(self, *, calls: bool = True) -> Run:
        """The run with each rank's latest calls or, without `calls`, only its last few."""
        run, remarks = self._chosen()
        most = max(_MAX_CALLS // max(len(self._paths), 1), _FEW_CALLS) if calls else _FEW_CALLS
        rings = self._rings.setdefault(calls, RingReader(remembers=True))
        rings.most = most
        read = read_chosen(run, remarks, self.liveness, rings)
        self._earlier = {own.name: self._earlier.get(own.name, own) for own in read.earlier}
        return replace(read, earlier=tuple(self._earlier.values()))
