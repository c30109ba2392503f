"""Everything that a host works out and checks before any rank of the job starts."""

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence

from rankwise._common import loopback
from rankwise._common.addresses import loopback_address
from rankwise._common.errors import InputError
from rankwise.launcher._common.cores import CoreSet, split_cores, threads_per_rank
from rankwise.launcher._common.devices import accelerator_under, limit_devices
from rankwise.launcher._common.envfile import apply_settings
from rankwise.launcher._common.processes import bind_memory
from rankwise.launcher._common.protocol import AgentSpec

# An enclosing launcher sets these for one process. Inherited by several ranks, they mislead torch or MPI.
_OUTER_TORCHRUN = ("TORCHELASTIC_", "ROLE_RANK", "ROLE_WORLD_SIZE")
_OUTER_MPI = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "MPI_LOCAL")


@dataclasses.dataclass(frozen=True)
class HostSetup:
    """What the ranks of one host have in common, and each one's cores if they are bound."""

    environ: dict[str, str]
    devices: Mapping[str, str]
    export_prefixes: Sequence[str]
    core_sets: Sequence[CoreSet]
    warnings: Sequence[str]
    inherited_fds: Sequence[int]


def set_up(spec: AgentSpec) -> HostSetup:
    """Enter the job's folder and check that the ranks can start there."""
    try:
        os.chdir(spec.folder)
    except OSError as error:
        raise InputError(
            f"The working folder {spec.folder} cannot be entered ({error.strerror}). Every host needs it."
        ) from None
    outer = _OUTER_TORCHRUN + (_OUTER_MPI if spec.task is None else ())
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    if spec.link_timeout is not None:
        inherited["PWD"] = spec.folder
    environ = apply_settings(spec.settings, {**inherited, **spec.variables})
    environ.setdefault("PYTHONUNBUFFERED", "1")  # -u does not reach a Python that a wrapper starts
    if spec.num_nodes == 1 and environ.get(loopback.VARIABLE) != "0" and loopback_address(spec.master_addr):
        environ = loopback.variables() | environ
    _check_script(spec, environ)

    with accelerator_under(environ) as accelerator:
        devices = limit_devices(accelerator, environ, spec.slots)
    core_sets, warnings = _bind(spec, environ) if spec.bind_cores else ([], [])
    if core_sets:
        environ["OMP_NUM_THREADS"] = str(len(core_sets[0].cores))
    elif accelerator.name in ("cpu", "sim") and not environ.get("OMP_NUM_THREADS"):
        environ["OMP_NUM_THREADS"] = str(threads_per_rank(len(spec.slots)))

    if spec.log_dir:
        _check_folder(spec.log_dir, "--log_dir")
        environ["RANKWISE_LOG_DIR"] = spec.log_dir
    if spec.rank_log_dir:
        _check_folder(spec.rank_log_dir, "--enable_each_rank_log")
    mpirun_fds = [int(inherited["PMI_FD"])] if inherited.get("PMI_FD", "").isdecimal() else []
    return HostSetup(environ, devices, accelerator.export_envs(), core_sets, warnings, mpirun_fds)


def _check_script(spec: AgentSpec, environ: Mapping[str, str]) -> None:
    if not spec.python:
        if shutil.which(spec.script, path=environ.get("PATH", os.defpath)) is None:
            hint = "Make it executable and give its path" if os.path.exists(spec.script) else "Check its name"
            raise InputError(f"{spec.script!r} is not a program on the PATH. {hint}, or drop --no_python.")
    elif not spec.module and not os.path.exists(spec.script):
        raise InputError(
            f"The script {os.path.abspath(spec.script)} does not exist. "
            "A module needs --module, and another program needs --no_python."
        )


def _bind(spec: AgentSpec, environ: Mapping[str, str]) -> tuple[list[CoreSet], list[str]]:
    if "KMP_AFFINITY" in environ:
        raise InputError("KMP_AFFINITY would undo --bind_cores_to_rank: unset it, or leave the flag out.")
    core_sets = split_cores(len(spec.slots), spec.core_list)
    if len({cores.numa_node for cores in core_sets}) > 1 and not bind_memory(None):
        return core_sets, ["Cores are bound, but this system does not allow binding memory to NUMA nodes."]
    return core_sets, []


def _check_folder(folder: str, flag: str) -> None:
    """Create the folder, and check that a file can be created in it."""
    probe = os.path.join(folder, f".rankwise-{os.urandom(8).hex()}")
    try:
        os.makedirs(folder, exist_ok=True)
        os.close(os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        os.unlink(probe)
    except FileExistsError:
        raise InputError(f"{flag} needs a folder, but {folder} is a file.") from None
    except OSError as error:
        raise InputError(f"{flag} needs a folder to write in, but {folder}: {error.strerror}.") from None
    if not os.stat(folder).st_mode & 0o222:  # root can write to a read-only folder, but should not
        raise InputError(f"{flag} needs a folder to write in, but {folder} is read-only.")
