"""The table of launchers: which variables each one gives a rank, and how to read them."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping

from rankwise._common.errors import InputError
from rankwise._common.nodelist import shorten

Environ = Mapping[str, str]

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch and interactive shells from here


def text(environ: Environ, name: str) -> str:
    return environ.get(name, "").strip()


def is_set(environ: Environ, name: str) -> bool:
    """Empty means unset, and so does -1, by a convention of training scripts."""
    return text(environ, name) not in ("", "-1")


def number(environ: Environ, name: str, least: int = 0) -> int | None:
    """A variable's whole number, or None if it is unset."""
    if not is_set(environ, name):
        return None
    value = text(environ, name)
    if not re.fullmatch(r"[0-9]{1,18}", value) or int(value) < least:
        raise InputError(f"{name}={shorten(value)} must be a whole number, {least} or more, or be unset.")
    return int(value)


def sagemaker_hosts(environ: Environ) -> list[str]:
    value = text(environ, "SM_HOSTS")
    try:
        hosts = json.loads(value or "[]")
    except (ValueError, RecursionError):
        hosts = None
    if not isinstance(hosts, list) or not all(isinstance(host, str) for host in hosts):
        raise InputError(f'SM_HOSTS={shorten(value)} must be a JSON list such as ["algo-1", "algo-2"].')
    return hosts


def _sagemaker(environ: Environ) -> dict[str, int]:
    """SageMaker starts one process on each host, and its older toolkit gives only the hosts' names."""
    hosts, host = sagemaker_hosts(environ), text(environ, "SM_CURRENT_HOST")
    position = {"rank": hosts.index(host), "world_size": len(hosts)} if host in hosts else {}
    return {"local_rank": 0, "local_size": 1, **position}


def _lightning(environ: Environ) -> dict[str, int]:
    """Lightning gives a rank its node and local rank. Past the first node, the ranks per node are needed."""
    node, local_rank = number(environ, "NODE_RANK") or 0, number(environ, "LOCAL_RANK") or 0
    per_node = number(environ, "LOCAL_WORLD_SIZE", 1) or number(environ, "LOCAL_SIZE", 1)
    if node and not per_node:
        size, nodes = number(environ, "WORLD_SIZE", 1) or 1, number(environ, "SLURM_STEP_NUM_NODES") or 0
        per_node = size // nodes if node < nodes and size % nodes == 0 else None
    return {"rank": node * (per_node or 0) + local_rank} if per_node or not node else {}


def _under_lightning(environ: Environ) -> bool:
    given = {name for name in ("RANK", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE") if is_set(environ, name)}
    return given == {"NODE_RANK", "LOCAL_RANK", "WORLD_SIZE"}


def _slurm(environ: Environ) -> dict[str, int]:
    """The number of tasks on this node, from counts such as `2(x3),1`."""
    node, counts = number(environ, "SLURM_NODEID"), text(environ, "SLURM_STEP_TASKS_PER_NODE")
    if node is None or not counts:
        return {}
    for item in counts.split(","):
        run = re.fullmatch(r"([1-9][0-9]{0,8})(?:\(x([0-9]{1,9})\))?", item)
        if run is None:
            break
        node -= int(run[2] or 1)
        if node < 0:
            return {"local_size": int(run[1])}
    raise InputError(
        f"SLURM_STEP_TASKS_PER_NODE={shorten(counts)} must be counts such as 2(x3),1 "
        f"that reach node {environ['SLURM_NODEID']} (SLURM_NODEID)."
    )


def _in_slurm_step(environ: Environ) -> bool:
    """A batch script has a task's variables too, but no peers will ever join it."""
    step = text(environ, "SLURM_STEP_ID")
    ordinary = re.fullmatch(r"[0-9]{1,10}", step) is not None and int(step) < _FIRST_SPECIAL_STEP
    return ordinary and bool(text(environ, "SLURM_STEP_NUM_TASKS"))


@dataclasses.dataclass(frozen=True)
class Launcher:
    """One family of launchers. Each fact lists the variables that may hold it, the best first."""

    name: str
    rank: tuple[str, ...]
    world_size: tuple[str, ...]
    local_rank: tuple[str, ...] = ()
    local_size: tuple[str, ...] = ()
    job_id: tuple[str, ...] = ()
    # Members of the family, each with the variable that gives it away.
    members: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_mpi: bool = False
    present: Callable[[Environ], bool] | None = None
    derive: Callable[[Environ], dict[str, int]] = lambda environ: {}

    @property
    def variables(self) -> tuple[str, ...]:
        return (*self.rank, *self.world_size, *self.local_rank, *self.local_size, *self.members.values())

    def is_present(self, environ: Environ) -> bool:
        if self.present is not None:
            return self.present(environ)
        return any(is_set(environ, name) for name in self.rank)

    def title(self, environ: Environ) -> str:
        return next((name for name, mark in self.members.items() if text(environ, mark)), self.name)


def _prefixed(name: str, prefix: str, *job_id: str, is_mpi: bool = True) -> Launcher:
    rank, size, local_rank, local_size = (
        (f"{prefix}_{fact}",) for fact in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    return Launcher(name, rank, size, local_rank, local_size, job_id, is_mpi=is_mpi)


TORCH = Launcher(
    "the environment",
    ("RANK",),
    ("WORLD_SIZE",),
    ("LOCAL_RANK",),
    ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
    members={"torchrun": "TORCHELASTIC_RUN_ID", "rankwise run": "RANKWISE_JOB_ID", "deepspeed": "CROSS_RANK"},
)
LIGHTNING = dataclasses.replace(
    TORCH, name="Lightning", rank=(), members={}, present=_under_lightning, derive=_lightning
)
OPEN_MPI = _prefixed("Open MPI", "OMPI_COMM_WORLD", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
HYDRA = Launcher(
    "MPICH",
    ("PMI_RANK", "PMI_ID"),
    ("PMI_SIZE",),
    ("MPI_LOCALRANKID",),
    ("MPI_LOCALNRANKS",),
    ("I_MPI_HYDRA_UUID",),
    members={"Intel MPI": "I_MPI_HYDRA_UUID"},
    is_mpi=True,
    present=lambda environ: bool(text(environ, "MPI_LOCALRANKID")),  # srun and PALS set PMI_RANK too
)
SLURM = Launcher(
    "Slurm",
    ("SLURM_PROCID",),
    ("SLURM_STEP_NUM_TASKS",),
    ("SLURM_LOCALID",),
    job_id=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    present=_in_slurm_step,
    derive=_slurm,
)
LSF = _prefixed("LSF", "JSM_NAMESPACE", "LSB_JOBID", is_mpi=False)

# In the order in which launchers usually nest, the innermost first.
LAUNCHERS = (
    TORCH,
    LIGHTNING,
    OPEN_MPI,
    _prefixed("MVAPICH", "MV2_COMM_WORLD", "MPIRUN_ID"),
    _prefixed("MVAPICH", "MVP_COMM_WORLD", "MPIRUN_ID"),
    HYDRA,
    Launcher(
        "Cray PALS",
        ("PALS_RANKID",),
        ("PMI_SIZE", "WORLD_SIZE"),
        ("PALS_LOCAL_RANKID",),
        ("PALS_LOCAL_SIZE",),
        ("PALS_APID",),
        is_mpi=True,
    ),
    SLURM,
    LSF,
    Launcher("PMI", ("PMI_RANK",), ("PMI_SIZE",), ("PMI_LOCAL_RANK",), ("PMI_LOCAL_SIZE",), is_mpi=True),
    Launcher(
        "SageMaker",
        ("SM_CURRENT_HOST_RANK",),
        ("SM_HOST_COUNT",),
        present=lambda environ: bool(
            text(environ, "SM_CURRENT_HOST_RANK") or text(environ, "SM_CURRENT_HOST")
        ),
        derive=_sagemaker,
    ),
)
