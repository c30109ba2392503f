"""One log file for each rank, `<time>_rank<N>.log`, never shared with another job."""

import contextlib
import datetime
import os
from collections.abc import Iterable

from rankwise._errors import InputError

TAIL_BYTES = 16384
_STAMP = "%Y%m%d%H%M%S"


def check_folder(folder: str, flag: str) -> None:
    """Make the folder, and prove that a file can be made in it."""
    probe = os.path.join(folder, f".rankwise-{os.urandom(8).hex()}")
    try:
        os.makedirs(folder, exist_ok=True)
        os.close(os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        os.unlink(probe)
    except FileExistsError:
        raise InputError(f"{flag} needs a folder, but {folder} is a file.") from None
    except OSError as error:
        raise InputError(f"{flag} needs a folder to write in, but {folder}: {error.strerror}.") from None
    if not os.stat(folder).st_mode & 0o222:  # root could write there, but was asked not to
        raise InputError(f"{flag} needs a folder to write in, but {folder} is read-only.")


class RankLogs:
    """Newly made files for these ranks. If a name is taken, the time in all of them moves on by a second."""

    def __init__(self, folder: str, ranks: Iterable[int], stamp: str = "") -> None:
        self.paths: dict[int, str] = {}
        self.fds: dict[int, int] = {}
        moment = datetime.datetime.strptime(stamp, _STAMP) if stamp else datetime.datetime.now()
        while True:
            self.stamp = moment.strftime(_STAMP)
            try:
                for rank in ranks:
                    path = os.path.join(folder, f"{self.stamp}_rank{rank}.log")
                    self.fds[rank] = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)
                    self.paths[rank] = path
            except OSError as error:
                self.discard()
                if not isinstance(error, FileExistsError):
                    raise InputError(f"The log {path} cannot be made: {error.strerror}.") from None
                moment += datetime.timedelta(seconds=1)
            else:
                return

    def tail(self, rank: int) -> bytes:
        try:
            return os.pread(self.fds[rank], TAIL_BYTES, max(0, os.fstat(self.fds[rank]).st_size - TAIL_BYTES))
        except OSError:
            return b""

    def discard(self) -> None:
        """Remove the files of a job that never started."""
        for rank, path in self.paths.items():
            os.close(self.fds[rank])
            with contextlib.suppress(OSError):
                os.unlink(path)
        self.paths, self.fds = {}, {}
