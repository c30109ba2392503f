"""A node's one voice: it carries the ranks' output and the node's reports to the front process, in order."""

import collections
import fcntl
import os
import selectors
import struct
import termios
import time
import tty
from collections.abc import Sequence

from rankwise.launcher._agent.rank_logs import TAIL_BYTES, RankLogs
from rankwise.launcher._common.protocol import BEAT_INTERVAL, Link, Message

_CHUNK = 1 << 16
_MAX_BACKLOG = 32  # chunks that an ended rank can have left in its pipe; more would be its children's


class Relay:
    """`run()` may block on a slow console, which holds up ranks that print but never their supervision."""

    def __init__(self, link: Link, logs: RankLogs | None) -> None:
        self._link, self._logs = link, logs
        self._selector = selectors.DefaultSelector()
        self._reports: collections.deque[Message] = collections.deque()
        self._tails: dict[int, bytes] = collections.defaultdict(bytes)
        self._wake_read, self._wake_write = os.pipe()
        self._selector.register(self._wake_read, selectors.EVENT_READ)

    def open(self, rank: int, stream: int, window: Sequence[int] | None) -> int:
        """The end that a rank writes to: a terminal of that size if the console is one, else a pipe."""
        ours, theirs = os.openpty() if window else os.pipe()
        if window:
            tty.setraw(theirs)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *window, 0, 0))
        os.set_blocking(ours, False)
        self._selector.register(ours, selectors.EVENT_READ, (rank, stream))
        return theirs

    def report(self, kind: str, **fields: object) -> None:
        """Send a message after the output that came before it. `done` is the last."""
        self._reports.append({"kind": kind, **fields})
        os.write(self._wake_write, b".")

    def run(self) -> None:
        next_beat = 0.0
        while True:
            for key, _ in self._selector.select(BEAT_INTERVAL):
                if key.data is None:
                    os.read(self._wake_read, _CHUNK)
                else:
                    self._pass_on(key)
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
            if time.monotonic() >= next_beat:
                self._link.send("beat")
                next_beat = time.monotonic() + BEAT_INTERVAL

    def _drain(self, rank: int | None) -> None:
        for key in list(self._selector.get_map().values()):
            if key.data is not None and rank in (None, key.data[0]):
                for _ in range(_MAX_BACKLOG):
                    if not self._pass_on(key):
                        break

    def _pass_on(self, key: selectors.SelectorKey) -> bool:
        try:
            data = os.read(key.fd, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal says that its last writer is gone
            data = b""
        rank, stream = key.data
        if data:
            self._tails[rank] = (self._tails[rank] + data)[-TAIL_BYTES:]
            self._link.send("output", data, rank=rank, stream=stream)
        else:
            self._selector.unregister(key.fd)
            os.close(key.fd)
        return bool(data)
