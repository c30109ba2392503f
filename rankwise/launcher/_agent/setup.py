"""Everything that a host works out and checks before any rank of the job starts."""

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence

from rankwise._errors import InputError
from rankwise.launcher._agent.rank_logs import check_folder
from rankwise.launcher._common.cores import Share, share_cores, threads_per_rank
from rankwise.launcher._common.devices import accelerator_under, show_devices
from rankwise.launcher._common.envfile import apply_settings
from rankwise.launcher._common.processes import bind_memory
from rankwise.launcher._common.spec import NodeSpec

# An outer launcher's ties to one process, which would mislead torch or an MPI library in several ranks.
_OUTER_TORCHRUN = ("TORCHELASTIC_", "ROLE_RANK", "ROLE_WORLD_SIZE")
_OUTER_MPI = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "MPI_LOCAL")


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the ranks of one host have in common, and each one's cores if they are bound."""

    environ: Mapping[str, str]
    devices: Mapping[str, str]
    export_prefixes: Sequence[str]
    shares: Sequence[Share]
    warnings: Sequence[str]
    kept_fds: Sequence[int]


def set_up(spec: NodeSpec) -> Setup:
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
    _check_script(spec, environ)

    with accelerator_under(environ) as accelerator:
        devices = show_devices(accelerator, environ, spec.slots)
    shares, warnings = _bind(spec, environ) if spec.bind_cores else ([], [])
    if shares:
        environ["OMP_NUM_THREADS"] = str(len(shares[0].cores))
    elif accelerator.name in ("cpu", "sim") and not environ.get("OMP_NUM_THREADS"):
        environ["OMP_NUM_THREADS"] = str(threads_per_rank(len(spec.slots)))

    if spec.log_dir:
        check_folder(spec.log_dir, "--log_dir")
        environ["RANKWISE_LOG_DIR"] = spec.log_dir
    if spec.rank_log_dir:
        check_folder(spec.rank_log_dir, "--enable_each_rank_log")
    line_to_mpirun = [int(inherited["PMI_FD"])] if inherited.get("PMI_FD", "").isdecimal() else []
    return Setup(environ, devices, accelerator.export_envs(), shares, warnings, line_to_mpirun)


def _check_script(spec: NodeSpec, environ: Mapping[str, str]) -> None:
    if not spec.python:
        if shutil.which(spec.script, path=environ.get("PATH", os.defpath)) is None:
            hint = "Make it executable and give its path" if os.path.exists(spec.script) else "Check its name"
            raise InputError(f"{spec.script!r} is not a program on the PATH. {hint}, or drop --no_python.")
    elif not spec.module and not os.path.exists(spec.script):
        raise InputError(
            f"The script {os.path.abspath(spec.script)} does not exist. "
            "A module needs --module, and another program needs --no_python."
        )


def _bind(spec: NodeSpec, environ: Mapping[str, str]) -> tuple[list[Share], list[str]]:
    if "KMP_AFFINITY" in environ:
        raise InputError("KMP_AFFINITY would undo --bind_cores_to_rank: unset it, or leave the flag out.")
    shares = share_cores(len(spec.slots), spec.core_list)
    if len({share.numa_node for share in shares}) > 1 and not bind_memory(None):
        return shares, ["Cores are bound, but this system does not allow binding memory to NUMA nodes."]
    return shares, []
