"""oneCCL's C interface through ctypes: its settings, its loading, and its functions."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from functools import cache

from torch.distributed import DistBackendError

from rankwise._common.errors import SetupError
from rankwise.comm.backends._installed import INSTALL_CCL, SHM_FOLDER, ccl_folder
from rankwise.comm.backends._scheduling.watchdog import watchdog

# A wheel's folder is not on the loader's path, so the libraries that oneCCL needs are loaded first.
_LIBRARIES = (
    *("libintlc.so.5", "libimf.so", "libsvml.so", "libirng.so", "libur_loader.so.0", "libsycl.so.9"),
    *("libccl.so.2", "libccl.so.1", "libccl_legacy_cpu.so", "libfabric.so.1"),
)
# libfabric maps a region for each rank, but refuses to start without room for one for each core of the host.
_REGION_BYTES = 64 << 20


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 4096),)


_REDUCING = (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
_MOVING = (c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p)
_SIGNATURES = {
    "GetUniqueId": (POINTER(UniqueId),),
    "CommInitRank": (POINTER(c_void_p), c_size_t, UniqueId, c_int),
    "CommDestroy": (c_void_p,),
    "AllReduce": _REDUCING,
    "Broadcast": _REDUCING,  # with the root in the reduction's place
    "AllGather": _MOVING,
    "AllToAll": _MOVING,
}


def settings(
    environ: Mapping[str, str],
    *,
    loopback: bool,
    one_host: bool,
    local_ranks: int,
    cores: list[int],
    shm_free: int,
) -> dict[str, str]:
    """The variables to add to `environ`. One that the user has set is never among them."""
    wanted = {"CCL_PLUGIN": "ONECCL_LEGACY_CPU", "CCL_ATL_TRANSPORT": "ofi", "CCL_YIELD": "sched_yield"}
    wanted["CCL_LOG_LEVEL"] = "error"
    wanted["CCL_BUFFER_CACHE"] = "0"  # it would keep a scratch buffer for each size of message, for ever
    if local_ranks <= len(cores):
        wanted["CCL_WORKER_OFFLOAD"] = "0"  # our thread drives the call, which saves a thread switch
    else:
        # With more ranks than cores, use oneCCL's worker thread, which yields but needs an affinity.
        workers = local_ranks * int(environ.get("CCL_WORKER_COUNT") or 1)
        wanted["CCL_SPIN_COUNT"] = "1"
        wanted["CCL_WORKER_AFFINITY"] = ",".join(str(cores[index % len(cores)]) for index in range(workers))
    if loopback:
        wanted |= {"CCL_KVS_IFACE": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    provider = environ.get("FI_PROVIDER")
    room = shm_free >= shm_needed(local_ranks)
    if provider == "shm" or (provider is None and one_host and room and environ.get("CCL_ATL_SHM") != "0"):
        wanted |= {"FI_PROVIDER": "shm", "CCL_ATL_SHM": "1"}
    return {name: value for name, value in wanted.items() if name not in environ}


def shm_needed(local_ranks: int) -> int:
    """With a region more for each rank, since the first ranks take theirs before the last have checked."""
    return ((os.cpu_count() or 1) + local_ranks) * _REGION_BYTES


class Library:
    """The loaded oneCCL. Its calls block and cannot be cancelled, so a stuck one is left running."""

    def __init__(self) -> None:
        folder = ccl_folder()
        if (folder / "libfabric").is_dir():
            os.environ.setdefault("FI_PROVIDER_PATH", str(folder / "libfabric"))
        over_mpi = os.environ.get("CCL_ATL_TRANSPORT") == "mpi"
        try:
            for name in (*_LIBRARIES, *["libmpi.so.12"] * over_mpi):
                if (folder / name).exists():
                    ctypes.CDLL(str(folder / name))
            self._library = ctypes.CDLL(str(folder / "libccl.so.2"))
            self._functions = {name: getattr(self._library, f"oneccl{name}") for name in _SIGNATURES}
        except (OSError, AttributeError) as error:
            raise SetupError(f"oneCCL in {folder} could not be loaded ({error}). {INSTALL_CCL}") from error
        for name, parameters in _SIGNATURES.items():
            self._functions[name].argtypes = parameters
        self._library.onecclGetErrorString.restype = self._library.onecclGetLastError.restype = c_char_p
        self.busy = self.broken = self._has_communicator = False
        self._pid = os.getpid()
        watchdog.at_exit(self._end)
        os.register_at_fork(after_in_child=self._skip_destructors)

    def call(self, name: str, *args: object) -> None:
        self.busy = True
        status = self._functions[name](*args)
        self.busy = False
        if status:
            self.broken = True
            texts = self._library.onecclGetErrorString(status), self._library.onecclGetLastError(None)
            detail = ": ".join(text.decode(errors="replace") for text in texts if text)
            raise DistBackendError(f"oneCCL's {name} returned {status} ({detail})")

    def start(self, name: str, *args: object) -> None:
        """Like `call`, but sends to standard error the settings that oneCCL prints when it starts."""
        if self._has_communicator or sys.stdout is None:
            self.call(name, *args)
            return
        sys.stdout.flush()
        output = os.dup(1)
        os.dup2(2, 1)  # standard output is the program's, and may be JSON
        try:
            self.call(name, *args)
        finally:
            os.dup2(output, 1)
            os.close(output)
        self._has_communicator = name == "CommInitRank"

    def unlink_regions(self) -> None:
        """Remove the names of this process's shared memory, which libfabric would leave behind."""
        for region in SHM_FOLDER.glob(f"{self._pid}:{os.getuid()}:*"):
            with contextlib.suppress(OSError):
                region.unlink()

    def _end(self) -> None:
        self.unlink_regions()
        if self.busy or self.broken:
            self._skip_destructors()

    @staticmethod
    def _skip_destructors() -> None:
        """oneCCL's destructors hang or crash beside a call that is stuck, and in a forked child.

        C runs exit handlers in reverse order and passes them the status, so `_exit` runs before them.
        """
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)


@cache
def library() -> Library:
    return Library()
