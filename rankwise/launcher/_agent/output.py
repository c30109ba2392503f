"""Where the ranks' output goes: over the link to the controller, into a log file for each rank, or both."""

import collections
import contextlib
import datetime
import fcntl
import os
import selectors
import struct
import termios
import threading
import tty
from collections.abc import Iterable, Sequence

from rankwise._common.errors import InputError
from rankwise.launcher._common.processes import start_thread
from rankwise.launcher._common.protocol import HEARTBEAT_INTERVAL, Link, Message
from rankwise.launcher._common.sink import Sink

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
                    self.fds[rank] = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)
                    self.paths[rank] = path
            except OSError as error:
                self.discard()
                if not isinstance(error, FileExistsError):
                    raise InputError(f"The log {path} cannot be made: {error.strerror}.") from None
                moment += datetime.timedelta(seconds=1)
            else:
                return

    def discard(self) -> None:
        """Remove the files of a job that never started."""
        for rank, path in self.paths.items():
            os.close(self.fds[rank])
            with contextlib.suppress(OSError):
                os.unlink(path)
        self.paths, self.fds = {}, {}


class Relay:
    """Sends the ranks' output, the supervisor's reports and the heartbeat to the controller, in order.

    `run()` has its own thread, so a slow console or disk blocks ranks that print but never the supervisor.
    Rank logs are written here too: a rank that wrote its own would die of a full disk, unable to say why.
    """

    def __init__(self, link: Link, logs: RankLogs | None, tee: bool) -> None:
        self._link, self._logs, self._tee = link, logs, tee
        self._sinks = (
            {rank: Sink(logs.fds[rank], path, self._warn) for rank, path in logs.paths.items()}
            if logs
            else {}
        )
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
        ended = threading.Event()
        start_thread(self._send_heartbeats, ended)  # a log folder that stalls must not look like a lost host
        try:
            self._relay()
        finally:
            ended.set()

    def _send_heartbeats(self, ended: threading.Event) -> None:
        while not ended.wait(HEARTBEAT_INTERVAL):
            self._link.send("heartbeat")

    def _warn(self, text: str) -> None:
        self._link.send("notice", text=text)

    def _relay(self) -> None:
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
                    report["data"] = self._tails[rank]
                    report["log"] = self._logs.paths[rank] if self._logs else ""
                elif report["kind"] == "done":
                    self._drain(None)
                    report["losses"] = [loss for sink in self._sinks.values() if (loss := sink.finish())]
                self._link.send(**report)
                if report["kind"] == "done":
                    return
            for sink in self._sinks.values():
                sink.write()  # a disk that was full may have room again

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
            if self._sinks:
                self._sinks[rank].write(data)
            if self._tee or not self._sinks:
                self._link.send("output", data, rank=rank, stream=stream)
        else:
            self._selector.unregister(key.fd)
            os.close(key.fd)
        return bool(data)
