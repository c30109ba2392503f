"""MPI for the whole process: starting it, making a group's communicator, and ending the job."""

import os
import sys
import time
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

from rankwise._common.errors import SetupError
from rankwise._common.process import pid_space, uncaught_exception
from rankwise.comm.backends._installed import INSTALL_MPI, SHM_FOLDER, clash, mpi_name, shm_free
from rankwise.comm.backends._interface.rendezvous import Rendezvous
from rankwise.comm.backends._scheduling.watchdog import watchdog

_HOW_TO_START = (
    "Start it with that library's mpiexec, which `rankwise doctor` names (`mpiexec -n {size} python ...`), "
    "with srun, or with `rankwise run --launcher mpich --force_multi` (or openmpi, impi). "
    "Or keep this launcher and choose gloo, shm or ccl."
)


class Library:
    """The loaded MPI. It can be started only once, so it outlives every group and ends with the process."""

    def __init__(self) -> None:
        self._ours = "mpi4py.MPI" not in sys.modules
        try:
            import mpi4py

            if self._ours:
                # mpi4py would start MPI before the launcher is checked, and finalize in a forked child.
                mpi4py.rc.initialize = mpi4py.rc.finalize = False
            from mpi4py import MPI
        except (ImportError, RuntimeError, OSError) as error:
            cause = str(error).splitlines()[0]
            raise SetupError(
                clash() or f"The mpi backend could not load mpi4py ({cause}). {INSTALL_MPI}"
            ) from error
        self.mpi: Any = MPI
        self.abandoned: list[object] = []  # buffers of failed calls, which MPI may yet write to
        self._retiring: list[tuple[Any, list[Any], object]] = []
        self._long_types: dict[int, Any] = {}
        self._broken = False
        watchdog.at_exit(self._end)

    def start(self) -> None:
        mpi = self.mpi
        if mpi.Is_finalized():
            raise SetupError(
                "MPI has been finalized and cannot start again. Remove the call of MPI.Finalize()."
            )
        if not mpi.Is_initialized():
            mpi.Init_thread(mpi.THREAD_MULTIPLE)
            self._ours = True
            mpi.COMM_WORLD.Set_errhandler(mpi.ERRORS_RETURN)
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise SetupError(
                "The mpi backend needs MPI_THREAD_MULTIPLE. Leave mpi4py.rc.thread_level at its default, "
                "and use an MPI that was built with thread support."
            )

    def long_type(self, nbytes: int, block_bytes: int) -> Any:
        """A datatype of `nbytes` bytes, made of blocks so that no count overflows."""
        if nbytes not in self._long_types:
            blocks, rest = divmod(nbytes, block_bytes)
            block = self.mpi.BYTE.Create_contiguous(block_bytes)
            whole = self.mpi.Datatype.Create_struct(
                [blocks, rest], [0, nbytes - rest], [block, self.mpi.BYTE]
            )
            self._long_types[nbytes] = whole.Commit()
            block.Free()
        return self._long_types[nbytes]

    def retire(self, comm: Any, requests: list[Any], buffers: object, *, clean: bool) -> None:
        """Free a closed group's communicator once its last requests have ended."""
        if clean:
            self._retiring.append((comm, requests, buffers))
            self._sweep()
        else:
            self.abandoned.append(buffers)
            self._broken = True

    def _sweep(self) -> None:
        for entry in self._retiring.copy():
            if self.mpi.Request.Testall(entry[1]):
                self._retiring = [other for other in self._retiring if other is not entry]
                entry[0].Free()

    def _end(self) -> None:
        """Finalizing waits for every rank. After a failure some never come, so the job is aborted instead."""
        from mpi4py.run import set_abort_status

        if not self.mpi.Is_initialized() or self.mpi.Is_finalized():
            return
        error = uncaught_exception()
        if error is None and self._broken:
            print("rankwise: a call on the mpi backend failed, so MPI is ending the job.", file=sys.stderr)
        try:
            while self._retiring and error is None and not self._broken:
                time.sleep(0.002)
                self._sweep()
        except KeyboardInterrupt as interrupt:
            error = interrupt
        if (error is not None or self._broken) and self.mpi.COMM_WORLD.size > 1:
            set_abort_status(error or 1)  # mpi4py aborts last of all, after logs are flushed
            return
        for datatype in self._long_types.values():
            datatype.Free()
        if self._ours:
            self.mpi.Finalize()


@cache
def library() -> Library:
    return Library()


def shm_needed(banner: str, local_ranks: int, environ: Mapping[str, str]) -> int:
    """The least of /dev/shm that a library runs in, given its version text. 0 if it is told to use none."""
    if "Open MPI" in banner:
        transports = environ.get("OMPI_MCA_btl", "^")
        listed = bool({"vader", "sm"} & set(transports.lstrip("^").split(",")))
        shares, mebibytes = listed != transports.startswith("^") and local_ranks > 1, 4 + local_ranks / 4
    elif "Intel(R) MPI" in banner:
        shares = "shm" in environ.get("I_MPI_FABRICS", "shm") and environ.get("I_MPI_SHM") != "off"
        mebibytes = 6 + local_ranks / 4
    else:
        shares, mebibytes = True, local_ranks * (5.2 if "ch4:ucx" in banner else 1)
    return int(mebibytes * 2**20) if shares else 0


def _require_room(banner: str, rendezvous: Rendezvous) -> None:
    """MPI does not reserve the shared memory that it maps, and so dies of SIGBUS when that runs out."""
    free = shm_free() if os.access(SHM_FOLDER, os.W_OK) else None  # without it, MPI takes another folder
    members = rendezvous.exchange([pid_space(), free])
    hosts = Counter(host for host, _ in members)
    for rank, (host, room) in enumerate(members):
        count = hosts[host]
        if room is not None and room < (needed := shm_needed(banner, count, os.environ)):
            raise SetupError(
                f"{SHM_FOLDER} is too small for rank {rank}: {mpi_name(banner)} needs at least "
                f"{needed / 2**20:.1f} MiB for {count} on its host, and {room / 2**20:.1f} MiB is free. "
                "Enlarge it (in Docker, --shm-size=1g), or use gloo."
            )


def communicator(rendezvous: Rendezvous) -> tuple[Library, Any]:
    """A communicator of exactly the rendezvous's members, in their order. Other ranks take no part."""
    loaded = library()
    mpi, advice = loaded.mpi, _HOW_TO_START.format(size=rendezvous.size)
    name = mpi_name(mpi.Get_library_version())
    if not mpi.Is_initialized():
        if rendezvous.size > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
            raise SetupError(
                f"torchrun cannot start an MPI job: to {name}, each rank would be alone. {advice}"
            )
        if not rendezvous.whole_job:
            raise SetupError("Every rank must start MPI together. Make the first mpi group one of all ranks.")
        _require_room(mpi.Get_library_version(), rendezvous)
    loaded.start()
    members = rendezvous.exchange(mpi.COMM_WORLD.rank)
    if len(set(members)) < rendezvous.size:
        raise SetupError(
            f"This job has {rendezvous.size} ranks, but {name} sees jobs of {mpi.COMM_WORLD.size}: "
            f"the ranks were not started by its launcher. {advice}"
        )
    world = mpi.COMM_WORLD.Get_group()
    group = world.Incl(members)
    comm = mpi.COMM_WORLD.Create_group(group)
    comm.Set_errhandler(mpi.ERRORS_RETURN)
    group.Free()
    world.Free()
    return loaded, comm
