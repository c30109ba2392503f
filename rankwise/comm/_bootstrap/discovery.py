"""Which rank this process is, read from the variables of whatever launcher started it."""

import contextlib
import dataclasses
import logging
import os
import weakref
from collections.abc import Iterator
from functools import cache

import psutil
import torch.distributed as dist

from rankwise._common.addresses import is_loopback
from rankwise._common.errors import InputError, SetupError
from rankwise.accelerator._common.planted import DEFAULTS, may_be_planted
from rankwise.comm._bootstrap import master
from rankwise.comm._bootstrap.launchers import (
    LAUNCHERS,
    LIGHTNING,
    TORCH,
    Environ,
    Launcher,
    is_set,
    number,
    text,
)

_LEAST = {"rank": 0, "world_size": 1, "local_rank": 0, "local_size": 1}
_of_running_job: dict[tuple[str, int], int] = {}


@dataclasses.dataclass(frozen=True)
class Placement:
    """A process's place in its job. `local_size` is None where the launcher does not tell."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int | None
    launcher: str | None


@dataclasses.dataclass(frozen=True)
class _Claim:
    """What one launcher's variables say, and the variable that each fact came from."""

    launcher: Launcher
    facts: dict[str, int]
    sources: dict[str, str]

    @property
    def place(self) -> tuple[int | None, int | None]:
        return self.facts.get("rank"), self.facts.get("world_size")

    def quote(self, fact: str) -> str:
        return f"{self.sources.get(fact, fact)}={self.facts[fact]}"


class _Contradiction(SetupError):
    """Variables disagree, so none of the placement's facts can be trusted."""


def discover(environ: Environ = os.environ, *, use_mpi: bool = True) -> Placement:
    """The place that the innermost launcher gave this process: rank 0 of 1 if there is none."""
    environ = _without_planted(environ)
    claims = _innermost(environ, use_mpi)
    if not claims:
        _require_no_peers(environ)
        return Placement(0, 1, number(environ, "LOCAL_RANK") or 0, 1, launcher=None)
    _require_place(claims[0])
    facts = _merge(claims, environ)
    name = next((title for c in claims if (title := c.launcher.title(environ)) != TORCH.name), TORCH.name)
    if "local_rank" not in facts:
        raise SetupError(
            f"{claims[0].quote('rank')} is set, but nothing gives this process's rank on its host: "
            "set LOCAL_RANK (0 if each host runs one process)."
        )
    _report_contradictions(claims[0], facts, environ, use_mpi)
    return Placement(facts["rank"], facts["world_size"], facts["local_rank"], facts.get("local_size"), name)


def find_master(
    placement: Placement, environ: Environ = os.environ, *, default_port: int = master.DEFAULT_PORT
) -> tuple[str, int]:
    """The address and port where the ranks meet. Every rank must call this, since it may ask MPI."""
    environ = _without_planted(environ)
    place = (placement.rank, placement.world_size)
    # RANK and WORLD_SIZE may be a wrapper's copies of what a launcher that knows more has set.
    sources = (c.launcher for c in _claims(environ) if c.place == place and c.launcher is not TORCH)
    info = master.RankInfo(*place, placement.local_size, next(sources, TORCH))
    return master.find(info, environ, default_port)


def describe(environ: Environ = os.environ) -> dict[str, str]:
    """The variables that discovery would read and that are set. It never raises."""
    names = [name for launcher in LAUNCHERS for name in launcher.variables]
    names += "NODE_RANK", "SLURM_STEP_ID", *master.VARIABLES
    return {name: environ[name] for name in names if name in environ}


def get_local_rank_from_launcher() -> int:
    """This process's rank among those on its host. Usable before `init_distributed()`."""
    return _from_launcher("local_rank")


def get_world_rank_from_launcher() -> int:
    """This process's rank in the job. Usable before `init_distributed()`."""
    return _from_launcher("rank")


def get_world_size_from_launcher() -> int:
    """The number of ranks in the job. Usable before `init_distributed()`."""
    return _from_launcher("world_size")


def _from_launcher(fact: str) -> int:
    """Discovery reads a hundred variables, so a running job keeps the answer. Programs ask in their loops."""
    if (known := _of_running_job.get(key := (fact, id(world := dist.group.WORLD)))) is None:
        known = _read(fact)
        if world is not None:
            _of_running_job[key] = known
            weakref.finalize(world, _of_running_job.pop, key, None)  # the next job's group may get its id
    return known


def _read(fact: str) -> int:
    """One fact of the placement. It is given even if another one is missing."""
    try:
        return int(getattr(discover(), fact))
    except _Contradiction:
        raise
    except SetupError:
        environ = _without_planted(os.environ)
        claims = _innermost(environ, use_mpi=True)
        known = claims[0].facts.get(fact) if claims else number(environ, getattr(TORCH, fact)[0])
        if known is None:
            raise
        return known


def _claims(environ: Environ) -> list[_Claim]:
    claims = []
    for launcher in LAUNCHERS:
        if launcher.is_present(environ):
            facts, sources = launcher.derive(environ), {}
            for fact, least in _LEAST.items():
                for name in reversed(getattr(launcher, fact)):
                    if (value := number(environ, name, least)) is not None:
                        facts[fact], sources[fact] = value, name
            claims.append(_Claim(launcher, facts, sources))
    # Job scripts export Lightning's variables too. A launcher that started every rank knows the ranks better.
    sizes = [claim.place[1] for claim in claims]
    return [claim for claim in claims if claim.launcher is not LIGHTNING or sizes.count(claim.place[1]) == 1]


def _innermost(environ: Environ, use_mpi: bool) -> list[_Claim]:
    """The innermost launcher's claim, then those that agree with it and so may fill its gaps."""
    claims = _by_depth(_claims(environ), environ)
    if not use_mpi and claims and claims[0].launcher.is_mpi:
        if claims[0].facts.get("world_size") != 1:
            logging.getLogger("rankwise").warning(
                "rankwise: auto_mpi_discovery=False, so the ranks that %s gave out are ignored.",
                claims[0].launcher.title(environ),
            )
        claims = [claim for claim in claims if claim.launcher in (TORCH, LIGHTNING)]
    unsized = number(environ, "WORLD_SIZE", 1) is None
    if unsized and len(claims) > 1 and claims[0].launcher is TORCH and None not in claims[1].place:
        del claims[0]  # a lone RANK says less than a launcher does
    return [claim for claim in claims if claim.place == claims[0].place]


def _require_no_peers(environ: Environ) -> None:
    """Part of a launcher's variables, as in a container, must not turn one job into many of one rank."""
    if (size := number(environ, "WORLD_SIZE", 1)) not in (None, 1):
        raise SetupError(f"WORLD_SIZE={size} is set but RANK is not: set RANK too, or unset WORLD_SIZE.")
    absent = [name for name in ("SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS") if not text(environ, name)]
    if absent and (task := number(environ, "SLURM_PROCID")):
        raise SetupError(
            f"SLURM_PROCID={task} is a task of srun, but its step is not described: "
            f"pass on {' and '.join(absent)} too, or set RANK and WORLD_SIZE."
        )


def _report_contradictions(chosen: _Claim, facts: dict[str, int], environ: Environ, use_mpi: bool) -> None:
    """Raise or warn if variables disagree in a way that one launcher inside another does not explain."""
    used = f"rank {facts['rank']} of {facts['world_size']}, local rank {facts['local_rank']}"
    title = chosen.launcher.title(environ)
    names = {"rank": "RANK", "world_size": "WORLD_SIZE", "local_rank": "LOCAL_RANK"}
    given = {fact: number(environ, name) for fact, name in names.items()}
    overruled = [fact for fact, value in given.items() if value not in (None, facts[fact])]
    found = " ".join(f"{names[fact]}={given[fact]}" for fact in overruled)
    # A task that starts processes of its own would otherwise become several copies of one rank.
    has_children = facts["world_size"] == 1 or "local_rank" in overruled
    if has_children and given["rank"] is None and (given["world_size"] or 0) > facts["world_size"]:
        raise _Contradiction(
            f"Found {found} without RANK, but {title} gives {used}: set RANK too, or unset WORLD_SIZE."
        )
    if overruled:
        _warn_once(f"ignoring {found}, since {title} gives {used}. Unset or correct what is ignored.")
    elif title in (TORCH.name, LIGHTNING.name):
        for outer in _claims(environ):
            # A launcher around this one would have started fewer processes than the job has.
            encloses = (outer.place[1] or 0) < facts["world_size"] or outer.place == chosen.place
            if not encloses and outer.place[0] is not None and (use_mpi or not outer.launcher.is_mpi):
                _warn_once(
                    f"ignoring {outer.quote('rank')} {outer.quote('world_size')}, since {title} gives "
                    f"{used}. To use {outer.launcher.title(environ)}'s ranks, unset RANK and WORLD_SIZE."
                )


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("rankwise").warning("rankwise: %s", message)


def _require_place(claim: _Claim) -> None:
    rank, size = claim.place
    if rank is None or size is None:
        absent = " and ".join(name for name, fact in (("RANK", rank), ("WORLD_SIZE", size)) if fact is None)
        meaning = "rank" if rank is None else "number of ranks"
        seen = " ".join(claim.quote(fact) for fact in claim.sources) or claim.launcher.name
        raise SetupError(f"Found {seen}, but nothing gives the {meaning}: set {absent}.")
    if rank >= size:
        raise InputError(
            f"{claim.quote('rank')} must be below {claim.quote('world_size')}: ranks count from 0."
        )


def _merge(claims: list[_Claim], environ: Environ) -> dict[str, int]:
    facts = {fact: value for claim in reversed(claims) for fact, value in claim.facts.items()}
    sources = {fact: name for claim in reversed(claims) for fact, name in claim.sources.items()}
    merged = _Claim(claims[0].launcher, facts, sources)
    if "local_rank" not in facts:
        if (given := number(environ, "LOCAL_RANK")) is not None:
            facts["local_rank"], sources["local_rank"] = given, "LOCAL_RANK"
        elif facts.get("local_size") == 1:
            facts["local_rank"] = 0
        elif facts["world_size"] in (1, facts.get("local_size")) or (
            "local_size" not in facts and is_loopback(text(environ, "MASTER_ADDR"))
        ):
            facts |= {"local_rank": facts["rank"], "local_size": facts["world_size"]}
    if facts["world_size"] == 1:
        facts["local_size"] = 1  # LOCAL_RANK may still pick the device of a lone process
    elif facts.get("local_size", 1) > facts["world_size"]:
        raise InputError(f"{merged.quote('local_size')} cannot be above {merged.quote('world_size')}.")
    elif "local_size" in facts and facts.get("local_rank", 0) >= facts["local_size"]:
        raise InputError(f"{merged.quote('local_rank')} must be below {merged.quote('local_size')}.")
    return facts


def _by_depth(claims: list[_Claim], environ: Environ) -> list[_Claim]:
    """The innermost first: its variables are inherited from the fewest ancestors. The table breaks ties."""
    if len({claim.place for claim in claims}) < 2 or not isinstance(environ, _OwnEnviron):
        return claims
    ancestors = list(_ancestor_environs())

    def depth(claim: _Claim) -> int:
        names = claim.launcher.variables
        same = [all(older.get(name) == environ.get(name) for name in names) for older in ancestors]
        return [*same, False].index(False)

    return sorted(claims, key=depth)


def _ancestor_environs() -> Iterator[Environ]:
    """The environments that this process and its ancestors began with, as far as they can be read."""
    with contextlib.suppress(psutil.Error, OSError):
        process: psutil.Process | None = psutil.Process()
        while process is not None:
            yield process.environ()
            process = process.parent()


class _OwnEnviron(dict[str, str]):
    """Marks a copy of this process's own environment, which can be compared with its ancestors'."""


def _without_planted(environ: Environ) -> Environ:
    """A copy without the defaults that a vendor's package has set."""
    own = environ is os.environ
    kept = _OwnEnviron(environ) if own else dict(environ)
    if may_be_planted(environ, own):
        at_start = next(_ancestor_environs(), {}) if own else {}
        planted = {n for n, value in DEFAULTS.items() if environ.get(n) == value != at_start.get(n)}
        if [launcher for launcher in LAUNCHERS if launcher.is_present(environ)] == [TORCH]:
            planted.clear()  # with RANK alone these defaults are all there is, and they work on one host
        elif TORCH.is_present(environ) and is_set(environ, "LOCAL_RANK"):
            planted.discard("WORLD_SIZE")
        for name in planted:
            del kept[name]
    return kept
