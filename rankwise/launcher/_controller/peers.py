"""Keeps the launchers of a `--no_ssh` job in step during one attempt, so that they stop and restart together.

A launcher sends `stop` when its part of the job fails, and `finished` when its ranks have ended. The first
host passes a `stop` on to the others, and sends its own `finished` once it has all of theirs.
"""

import contextlib
import dataclasses
import socket
import threading
from collections.abc import Sequence

from rankwise.launcher._common.processes import start_thread
from rankwise.launcher._common.protocol import LinkLost
from rankwise.launcher._controller.meeting import Peer


@dataclasses.dataclass(frozen=True)
class Stop:
    """Why the attempt ends. If `is_final`, no restart follows. `signal` is the one that ended it, if any."""

    status: int
    reason: str
    is_final: bool = False
    signal: str = ""


class Peers:
    """With no links it stands for a launcher that has the whole job to itself."""

    def __init__(self, links: Sequence[Peer] = (), is_first: bool = True, timeout: float = 0) -> None:
        self.stop: Stop | None = None
        self._links, self._is_first, self._timeout = links, is_first, timeout
        self._unfinished = set(links)
        self._has_finished = False
        self._lock = threading.Lock()
        self._readers = [start_thread(self._read, link) for link in links]

    def __bool__(self) -> bool:
        return bool(self._links)

    def send(self, kind: str) -> None:
        for link in self._links:
            link.send(kind)

    def announce(self, stop: Stop, source: Peer | None = None) -> None:
        """The first reason stands, unless a later one rules out a restart."""
        with self._lock:
            if self.stop is None or stop.is_final > self.stop.is_final:
                self.stop = stop
                for link in self._links:
                    if link is not source:
                        link.send("stop", stop=vars(stop))

    def finish(self) -> bool:
        """Say that this host's ranks have ended. True once those of every host have."""
        have_others = not self._unfinished
        if not self._has_finished and (have_others or not self._is_first):
            self._has_finished = True
            self.send("finished")
        return have_others

    def close(self) -> None:
        for link in self._links:
            with contextlib.suppress(OSError):
                link.connection.shutdown(socket.SHUT_RDWR)
        for reader in self._readers:
            reader.join()
        for link in self._links:
            link.connection.close()

    def _read(self, link: Peer) -> None:
        try:
            while True:
                message = link.receive(self._timeout)
                if message["kind"] == "stop":
                    self.announce(Stop(**message["stop"]), link)
                elif message["kind"] == "finished":
                    self._unfinished.discard(link)
        except LinkLost as error:
            if link in self._unfinished:
                self.announce(Stop(1, f"The job lost the launcher of node {link.node_rank}: {error}."), link)
        finally:
            self._unfinished.discard(link)
