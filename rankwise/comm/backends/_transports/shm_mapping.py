"""The memory that the ranks of one host share: a file in /dev/shm that never has a name.

The kernel frees it when the last rank ends, however that happens, and only the same user can reach it.
"""

import contextlib
import errno
import mmap
import os
import shutil
import sys
import tempfile

from torch.distributed import DistBackendError

from rankwise._common.errors import SetupError
from rankwise.comm.backends._installed import SHM_FOLDER
from rankwise.comm.backends._interface.rendezvous import Rendezvous

if sys.platform != "win32":
    import fcntl


class Mapping:
    """`nbytes` of zeroed memory, mapped by all of `rendezvous`. All succeed, or all raise SetupError.

    `spare` more bytes follow, which take no memory until they are reserved.
    """

    def __init__(self, rendezvous: Rendezvous, nbytes: int, spare: int = 0) -> None:
        with contextlib.ExitStack() as on_failure:
            problem = path = None
            if rendezvous.rank == 0:
                try:
                    self._file = on_failure.enter_context(tempfile.TemporaryFile(dir=SHM_FOLDER, buffering=0))
                    # Reserved now, since touching a page that does not fit would end the process with SIGBUS.
                    os.posix_fallocate(self._file.fileno(), 0, nbytes)
                    self._file.truncate(nbytes + spare)
                    path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
                except OSError as error:
                    problem = _explain(error, nbytes, rendezvous.size)
            path, problem = rendezvous.exchange([path, problem])[0]
            if problem is None:
                try:
                    if rendezvous.rank:
                        self._file = on_failure.enter_context(open(path, "r+b", buffering=0))
                    self.memory = mmap.mmap(self._file.fileno(), nbytes + spare, mmap.MAP_SHARED)
                    # This lock is released when the process dies, and a forked child does not inherit it.
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rendezvous.rank)
                except OSError as error:
                    problem = (
                        f"Rank {rendezvous.ranks[rendezvous.rank]} could not map the shared memory "
                        f"({error}). Run all ranks as one user, or use gloo."
                    )
                problem = next(filter(None, rendezvous.exchange(problem)), None)
            if problem is not None:
                raise SetupError(problem)
            on_failure.pop_all()

    def reserve(self, offset: int, nbytes: int) -> None:
        try:
            os.posix_fallocate(self._file.fileno(), offset, nbytes)
        except (OSError, ValueError) as error:
            raise DistBackendError(
                f"{SHM_FOLDER} has no room for a message ({error}). Enlarge it (in Docker, --shm-size=1g)"
            ) from None

    def holds(self, peer: int) -> bool:
        """Whether another rank is alive and has not closed the mapping."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
        except (OSError, ValueError):
            return True
        return False

    def close(self) -> None:
        """Let the peers see that this rank has left. The pages are freed with their last view."""
        self._file.close()


def _explain(error: OSError, nbytes: int, ranks: int) -> str:
    if error.errno != errno.ENOSPC:
        return f"The shm backend cannot write in {SHM_FOLDER} ({error}). Mount a tmpfs there, or use gloo."
    return (
        f"{SHM_FOLDER} is too small: a group of {ranks} needs {nbytes / 2**20:.1f} MiB, and "
        f"{shutil.disk_usage(SHM_FOLDER).free / 2**20:.1f} MiB is free. "
        "Enlarge it (in Docker, --shm-size=1g), or use gloo."
    )
