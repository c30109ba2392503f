"""What this environment has for each backend, found without loading a library into this process."""

import json
import os
import platform
import shutil
import site
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from rankwise._common.errors import SetupError

INSTALL_MPI = (
    "Install it with `pip install 'rankwise[mpich]'`, "
    "or with `pip install 'rankwise[mpi]'` to use an MPI that this machine already has."
)
INSTALL_CCL = (
    "Install it with `pip install 'rankwise[ccl]'` (Linux on x86-64), in an environment without mpich."
)
SHM_FOLDER = Path("/dev/shm")

_DESCRIBE_MPI = """
import json, re, sys, mpi4py
mpi4py.rc.initialize = False
try:
    from mpi4py import MPI
except Exception as error:
    sys.exit("; ".join(str(error).splitlines()[:3]))
import psutil
maps = getattr(psutil.Process(), "memory_maps", list)()
paths = [m.path for m in maps if re.search(r"/libmpi(ch|_abi)?[.][^/]*$", m.path)]
print(json.dumps([MPI.Get_library_version(), paths]))
"""


@dataclass(frozen=True)
class Availability:
    """Whether a backend can start here. `reason` says what was found, or what to install."""

    name: str
    available: bool
    reason: str


@dataclass(frozen=True)
class MpiLibrary:
    """The library that mpi4py loads. `family` is openmpi, impi or mpich (with its derivatives)."""

    family: str
    version: str
    path: Path | None


def availability() -> list[Availability]:
    """Each of mpi, ccl and shm, with the reason that it can or cannot start. Never raises."""
    found = []
    for name, describe in {"mpi": _describe_mpi, "ccl": _describe_ccl, "shm": _describe_shm}.items():
        try:
            found.append(Availability(name, True, describe()))
        except SetupError as error:
            found.append(Availability(name, False, str(error)))
    return found


def torch_availability(name: str) -> Availability:
    """The same for a backend that is built into torch, or that a vendor's package registers with it."""
    import torch.distributed as dist

    if name in ("gloo", "nccl", "xccl", "ucc", "mpi"):
        found = getattr(dist, f"is_{name}_available")()
        return Availability(name, found, "built into torch" if found else "torch was built without it")
    found = name in dist.Backend.backend_list
    return Availability(name, found, f"{'a' if found else 'no'} vendor's package registered it")


def clash() -> str | None:
    """An error message if the mpich and impi-rt wheels share an environment, which pip allows."""
    try:
        mpich, impi = metadata.distribution("mpich"), metadata.distribution("impi-rt")
    except metadata.PackageNotFoundError:
        return None
    if mpich.locate_file("") != impi.locate_file(""):
        return None
    return (
        f"mpich {mpich.version} and impi-rt {impi.version} are both installed, and overwrite each other's "
        "mpiexec and libmpi. Run `pip uninstall mpich impi-rt`, then install either 'rankwise[mpich]' or "
        "'rankwise[ccl,mpi]' (Intel MPI serves both backends)."
    )


def mpi_library() -> MpiLibrary:
    """Ask a child process which MPI mpi4py loads: a broken library may crash whoever loads it."""
    if find_spec("mpi4py") is None:
        raise SetupError(f"The mpi backend needs mpi4py, which is not installed. {INSTALL_MPI}")
    if problem := clash():
        raise SetupError(problem)
    try:
        child = subprocess.run(
            [sys.executable, "-c", _DESCRIBE_MPI], capture_output=True, text=True, timeout=60
        )
    except subprocess.TimeoutExpired:
        raise SetupError("mpi4py did not finish loading its MPI library in 60 s.") from None
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise SetupError(f"mpi4py could not load an MPI library ({cause}). {INSTALL_MPI}")
    banner, paths = json.loads(child.stdout.splitlines()[-1])
    version = mpi_name(banner)
    family = "openmpi" if "Open MPI" in version else "impi" if "Intel" in version else "mpich"
    return MpiLibrary(family, version, Path(paths[0]) if paths else None)


def mpi_name(banner: str) -> str:
    """The name and version at the start of `MPI.Get_library_version()`."""
    return " ".join(banner.strip("\0").splitlines()[0].split(",")[0].split())


def mpiexec(library: MpiLibrary) -> Path:
    """The launcher that belongs to `library`. Any other would start several jobs of one rank each."""
    folders = [str(parent / "bin") for parent in (library.path.parents[1:4] if library.path else ())]
    for folder in [*folders, *os.get_exec_path()]:
        for name in (f"mpiexec.{library.family}", "mpiexec", "mpirun"):
            candidate = shutil.which(name, path=folder)
            if candidate and _launcher_family(candidate) == library.family:
                return Path(candidate)
    raise SetupError(
        f"No mpiexec for {library.version} was found beside {library.path or 'the library'} or on PATH. "
        "Add that MPI's bin folder to PATH, or `pip install 'rankwise[mpich]'`, which brings its own."
    )


def _launcher_family(program: str) -> str | None:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    marks = {"Intel(R) MPI": "impi", "HYDRA": "mpich", "Open MPI": "openmpi", "OpenRTE": "openmpi"}
    return next((family for mark, family in marks.items() if mark in said), None)


def ccl_folder() -> Path:
    """The folder of oneCCL's C interface: a wheel's, or that of a oneAPI installation named by CCL_ROOT."""
    prefixes = [sys.prefix, site.getuserbase(), os.environ.get("CCL_ROOT"), sys.base_prefix]
    for prefix in filter(None, prefixes):
        if Path(prefix, "lib", "libccl.so.2").exists():
            return Path(prefix, "lib")
    raise SetupError(
        f"The ccl backend needs oneCCL, and libccl.so.2 is not in {sys.prefix}/lib. {INSTALL_CCL}"
    )


def require_shm() -> None:
    """Refuse a machine on which the shm backend's flags could be seen before the data that they announce."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise SetupError(
            f"The shm backend relies on the memory ordering of x86-64 under Linux, and this is "
            f"{platform.machine()} under {platform.system()}. Use gloo or mpi."
        )
    if not os.access(SHM_FOLDER, os.W_OK):
        raise SetupError(f"The shm backend needs to write in {SHM_FOLDER}. Mount a tmpfs there, or use gloo.")


def shm_free() -> int:
    return shutil.disk_usage(SHM_FOLDER).free if os.access(SHM_FOLDER, os.W_OK) else 0


def _describe_mpi() -> str:
    library = mpi_library()
    try:
        launcher = f"started by {mpiexec(library)}"
    except SetupError:
        launcher = "no matching mpiexec found, so start it with the cluster's launcher"
    return f"{library.version} through mpi4py; {launcher}"


def _describe_ccl() -> str:
    found = f"oneCCL in {ccl_folder()}"
    return f"{found}. But {problem}" if (problem := clash()) else found


def _describe_shm() -> str:
    require_shm()
    return f"{shutil.disk_usage(SHM_FOLDER).free // 2**20:,} MiB free in {SHM_FOLDER}"
