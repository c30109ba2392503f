"""Where the ranks' output goes: over the link to the controller, or into a log file for each rank."""

import collections
import contextlib
import datetime
import fcntl
import os
import selectors
import struct
import termios
import time
import tty
from collections.abc import Iterable, Sequence

from rankwise._common.errors import InputError
from rankwise.launcher._common.protocol import HEARTBEAT_INTERVAL, Link, Message

_CHUNK = 1 << 16
_MAX_BACKLOG = 32  # chunks that an exited rank can leave in its pipe; any more come from its children
_TAIL_BYTES = 16384  # how much of a rank's latest output is kept for the failure report
_TIMESTAMP = "%Y%m%d%H%M%S"


class RankLogs:
    """A new `<time>_rank<N>.log` for each rank. If any name is taken, all move on to the next second."""

    def __init__(self, folder: str, ranks: Iterable[int], timestamp: str = "") -> None:
        self.paths: dict[int, str] = {}
        self.fds: dict[int, int] = {}
        moment = datetime.datetime.strptime(timestamp, _TIMESTAMP) if timestamp else datetime.datetime.now()
        while True:
            self.timestamp = moment.strftime(_TIMESTAMP)
            try:
                for rank in ranks:
                    path = os.path.join(folder, f"{self.timestamp}_rank{rank}.log")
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
            size = os.fstat(self.fds[rank]).st_size
            return os.pread(self.fds[rank], _TAIL_BYTES, max(0, size - _TAIL_BYTES))
        except OSError:
            return b""

    def discard(self) -> None:
        """Remove the files of a job that never started."""
        for rank, path in self.paths.items():
            os.close(self.fds[rank])
            with contextlib.suppress(OSError):
                os.unlink(path)
        self.paths, self.fds = {}, {}


class Relay:
    """Sends the ranks' output, the supervisor's reports and the heartbeat to the controller, in order.

    `run()` has its own thread, so a slow console blocks ranks that print but never the supervisor.
    """

    def __init__(self, link: Link, logs: RankLogs | None) -> None:
        self._link, self._logs = link, logs
        self._selector = selectors.DefaultSelector()
        self._reports: collections.deque[Message] = collections.deque()
        self._tails: dict[int, bytes] = collections.defaultdict(bytes)
        self._wake_read, self._wake_write = os.pipe()
        self._selector.register(self._wake_read, selectors.EVENT_READ)

    def open(self, rank: int, stream: int, window: Sequence[int] | None) -> int:
        """The descriptor that a rank writes to: a pseudo-terminal if `window` gives a size, else a pipe."""
        ours, theirs = os.openpty() if window else os.pipe()
        if window:
            tty.setraw(theirs)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *window, 0, 0))
        os.set_blocking(ours, False)
        self._selector.register(ours, selectors.EVENT_READ, (rank, stream))
        return theirs

    def report(self, kind: str, **fields: object) -> None:
        """Queue a message, to be sent after the output written so far. `done` must be the last."""
        self._reports.append({"kind": kind, **fields})
        os.write(self._wake_write, b".")

    def run(self) -> None:
        next_heartbeat = 0.0
        while True:
            for key, _ in self._selector.select(HEARTBEAT_INTERVAL):
                if key.data is None:
                    os.read(self._wake_read, _CHUNK)
                else:
                    self._forward(key)
            while self._reports:
                report = self._reports.popleft()
                if report["kind"] == "exit":
                    rank = report["rank"]
                    self._drain(rank)
                    report["data"] = self._logs.tail(rank) if self._logs else self._tails[rank]
                    report["log"] = self._logs.paths[rank] if self._logs else ""
                elif report["kind"] == "done":
                    self._drain(None)
                self._link.send(**report)
                if report["kind"] == "done":
                    return
            if time.monotonic() >= next_heartbeat:
                self._link.send("heartbeat")
                next_heartbeat = time.monotonic() + HEARTBEAT_INTERVAL

    def _drain(self, rank: int | None) -> None:
        for key in list(self._selector.get_map().values()):
            if key.data is not None and rank in (None, key.data[0]):
                for _ in range(_MAX_BACKLOG):
                    if not self._forward(key):
                        break

    def _forward(self, key: selectors.SelectorKey) -> bool:
        try:
            data = os.read(key.fd, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # a pseudo-terminal raises EIO once its last writer has closed it
            data = b""
        rank, stream = key.data
        if data:
            self._tails[rank] = (self._tails[rank] + data)[-_TAIL_BYTES:]
            self._link.send("output", data, rank=rank, stream=stream)
        else:
            self._selector.unregister(key.fd)
            os.close(key.fd)
        return bool(data)
