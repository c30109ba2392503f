"""The rendezvous address of a job, for launchers that set no MASTER_ADDR or MASTER_PORT."""

import contextlib
import dataclasses
import errno
import socket
import zlib

import psutil

from rankwise._common.addresses import free_port, is_loopback
from rankwise._common.errors import InputError, SetupError
from rankwise._common.nodelist import expand
from rankwise.accelerator._common.planted import DEFAULTS
from rankwise.comm._bootstrap.launchers import (
    HYDRA,
    LSF,
    OPEN_MPI,
    SLURM,
    Environ,
    Launcher,
    number,
    sagemaker_hosts,
    text,
)

DEFAULT_PORT = 29500
_PLANTED = DEFAULTS["MASTER_ADDR"], int(DEFAULTS["MASTER_PORT"])
VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "SM_MASTER_ADDR", "SM_MASTER_PORT", "SM_HOSTS"),
    *("AZ_BATCH_MASTER_NODE", "AZ_BATCHAI_MPI_MASTER_NODE"),
    *("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "LSB_DJOB_RANKFILE", "PBS_NODEFILE"),
)
_JOB_PORTS = range(20000, 29400)  # below torch's defaults, and below the ports that the kernel hands out


@dataclasses.dataclass(frozen=True)
class RankInfo:
    """A rank's view of its job, with the launcher that gave out its ranks."""

    rank: int
    world_size: int
    local_size: int | None
    launcher: Launcher

    @property
    def on_one_host(self) -> bool:
        return self.world_size in (1, self.local_size)


def find(info: RankInfo, environ: Environ, default_port: int) -> tuple[str, int]:
    address, port = text(environ, "MASTER_ADDR"), _port(environ, "MASTER_PORT")
    if (address, port) == _PLANTED and info.local_size and not info.on_one_host:
        address, port = "", None  # a vendor's defaults, which cannot serve several hosts
    if port is None and default_port != DEFAULT_PORT:
        port = default_port
    address = address or ("127.0.0.1" if info.on_one_host else _address(info, environ))
    if not address:
        return _ask_mpi(info, port)
    if port is None:
        port = _port(environ, "SM_MASTER_PORT") or _port_of_job(info, environ)
    return address, port


def _port(environ: Environ, name: str) -> int | None:
    port = number(environ, name)
    if port is not None and port > 65535:
        raise InputError(f"{name}={port} must be a port, 65535 at most.")
    return port


def _port_of_job(info: RankInfo, environ: Environ) -> int:
    """A port that all ranks derive alike, and that another job on the same host is unlikely to share."""
    job_id = ".".join(filter(None, (text(environ, name) for name in info.launcher.job_id)))
    if not job_id and info.on_one_host and info.launcher is HYDRA:
        with contextlib.suppress(psutil.Error):  # MPICH names no job, but one proxy starts a host's ranks
            proxies = (p.pid for p in psutil.Process().parents() if p.name().startswith("hydra_pmi_proxy"))
            job_id = str(next(proxies, ""))
    if not job_id:
        return DEFAULT_PORT
    return _JOB_PORTS[zlib.crc32(job_id.encode(errors="replace")) % len(_JOB_PORTS)]


def _address(info: RankInfo, environ: Environ) -> str:
    """Rank 0's host according to the scheduler or the cloud, or nothing if neither tells."""
    if info.launcher is SLURM and (hosts := _slurm_hosts(environ, "SLURM_STEP_NODELIST")):
        return hosts[0]
    if info.launcher is LSF and (hosts := _host_file(environ, "LSB_DJOB_RANKFILE")):
        return hosts[:2][-1]  # jsrun's first line is the launch node, which runs no rank
    cloud = (
        text(environ, "SM_MASTER_ADDR")
        or next(iter(sagemaker_hosts(environ)), "")
        or text(environ, "AZ_BATCH_MASTER_NODE").partition(":")[0]
        or text(environ, "AZ_BATCHAI_MPI_MASTER_NODE")
    )
    if cloud or not info.launcher.is_mpi:
        return cloud
    hosts = (
        _slurm_hosts(environ, "SLURM_JOB_NODELIST")
        or _host_file(environ, "PBS_NODEFILE")
        or _host_file(environ, "LSB_DJOB_RANKFILE")
    )
    # mpirun begins on the allocation's first host unless told otherwise, which only rank 0 can notice.
    if hosts and info.rank == 0 and _is_another_host(hosts[0]):
        raise SetupError(
            f"Rank 0 runs on {socket.gethostname()}, but the other ranks will look for it on {hosts[0]}, "
            "the allocation's first host: set MASTER_ADDR."
        )
    return hosts[0] if hosts else ""


def _is_another_host(name: str) -> bool:
    if name.partition(".")[0] == socket.gethostname().partition(".")[0]:
        return False
    try:
        with socket.socket() as probe:
            probe.bind((name, 0))
    except (OSError, TypeError) as error:
        return getattr(error, "errno", None) == errno.EADDRNOTAVAIL
    return False


def _slurm_hosts(environ: Environ, name: str) -> list[str]:
    try:
        return expand(text(environ, name)) if text(environ, name) else []
    except InputError as error:
        raise InputError(f"{name} cannot be read, so set MASTER_ADDR: {error}.") from None


def _host_file(environ: Environ, name: str) -> list[str]:
    if not (path := text(environ, name)):
        return []
    try:
        with open(path, errors="replace") as file:
            return file.read(1 << 26).split()
    except OSError as error:
        raise SetupError(f"{name}={path!r} cannot be read ({error.strerror}): set MASTER_ADDR.") from None


def _ask_mpi(info: RankInfo, port: int | None) -> tuple[str, int]:
    """Rank 0 tells the others its address, and a free port unless one is given."""
    problem = "Nothing gives the address of rank 0's host: set MASTER_ADDR"
    if not info.launcher.is_mpi:
        raise SetupError(f"{problem}.")
    # The mpi backend's loader makes a failing rank abort the job. Finalizing MPI instead would hang.
    from rankwise.comm.backends._transports.mpi_library import library

    try:
        mpi = library().mpi
    except SetupError as error:
        raise SetupError(f"{problem}, or `pip install 'rankwise[mpi]'` so that MPI can tell it.") from error
    vendor, world = mpi.get_vendor()[0], mpi.COMM_WORLD
    # Another MPI would abort the process as it starts under Open MPI's mpirun.
    if not mpi.Is_initialized() and (info.launcher is not OPEN_MPI or vendor == OPEN_MPI.name):
        library().start()
    if not mpi.Is_initialized() or (world.Get_rank(), world.Get_size()) != (info.rank, info.world_size):
        raise SetupError(
            f"{problem}. MPI cannot tell it, since mpi4py loads {vendor}, "
            f"which cannot join a job that {info.launcher.name} started."
        )
    master: tuple[str, int] = world.bcast((_own_address(), port or free_port()) if info.rank == 0 else None)
    return master


def _own_address() -> str:
    """What this host's name stands for, unless that is the loopback address that many systems give it."""
    addresses = []
    with contextlib.suppress(OSError):
        addresses.append(socket.gethostbyname(socket.gethostname()))
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    for name, entries in psutil.net_if_addrs().items():
        addresses += [entry.address for entry in entries if name in up and entry.family == socket.AF_INET]
    return next((address for address in addresses if not is_loopback(address)), socket.gethostname())
