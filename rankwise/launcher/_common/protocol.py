"""What the controller and an agent send each other. A message is a line of JSON, then its binary payload.

Start-up is `hello`, `spec`, `ready`, `start` and `started`. After that the agent sends `output`, an `exit`
for each rank, any `notice`, and `done`. Both ends must be the same version of rankwise.
"""

import contextlib
import dataclasses
import json
import os
import select
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from rankwise.launcher._common.envline import Setting

Message = dict[str, Any]

HEARTBEAT_INTERVAL = 0.5
# Marks the start of an agent's first message, since a login script may have printed anything before it.
GREETING = b"rankwise-node "
TOKEN_VARIABLE = "RANKWISE_LINK_TOKEN"


class LinkLost(Exception):
    """The other end closed the connection, timed out, or sent something that is not a message."""


class Link:
    """Any thread may send, and one thread at a time may receive. The caller closes the descriptors."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd
        self._buffer = bytearray()
        self._send_lock = threading.Lock()
        self._poll = select.poll()
        self._poll.register(read_fd, select.POLLIN)

    def depend_on(self, fd: int) -> None:
        """Treat the link as lost as soon as the other end of `fd` is closed."""
        self._poll.register(fd, 0)

    def send(self, kind: str, data: bytes = b"", **fields: object) -> None:
        """Never raises. A lost link is reported by `receive`."""
        # Arguments and variables travel as their bytes, so that hosts need not agree on a locale.
        header = os.fsencode(json.dumps({"kind": kind, "size": len(data), **fields}, ensure_ascii=False))
        with self._send_lock, contextlib.suppress(OSError):
            write_all(self._write_fd, (GREETING if kind == "hello" else b"") + header + b"\n" + data)

    def receive(self, timeout: float | None) -> Message:
        message = _decode(self._read_line(timeout))
        while len(self._buffer) < message["size"]:
            self._fill(timeout)
        message["data"] = self._take(message["size"])
        return message

    def receive_hello(self, timeout: float | None, preamble: bytearray) -> Message:
        """An agent's first message. Whatever was printed before it is appended to `preamble`."""
        while len(preamble) < 1 << 20:
            before, greeting, hello = self._read_line(timeout, limit=1 << 20).partition(GREETING)
            preamble += before
            if greeting:
                return _decode(hello)
        raise LinkLost("it printed too much before it started")

    def _read_line(self, timeout: float | None, limit: int = 1 << 28) -> bytes:
        while (end := self._buffer.find(b"\n")) < 0:
            if len(self._buffer) > limit:
                raise LinkLost("it sent something that is not a message")
            self._fill(timeout)
        return self._take(end + 1)

    def _take(self, size: int) -> bytes:
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

    def _fill(self, timeout: float | None) -> None:
        # Count polls instead of reading the clock, so that time spent suspended does not cause a timeout.
        waited = 0.0
        while not (ready := dict(self._poll.poll(HEARTBEAT_INTERVAL * 1000))):
            if timeout is not None and (waited := waited + HEARTBEAT_INTERVAL) >= timeout:
                raise LinkLost(f"nothing came from it for {timeout:g} s (see --link_timeout)")
        try:
            data = os.read(self._read_fd, 1 << 18) if ready.keys() == {self._read_fd} else b""
        except OSError:
            data = b""
        if not data:
            raise LinkLost("the connection closed")
        self._buffer += data


def _decode(line: bytes) -> Message:
    try:
        message = json.loads(os.fsdecode(line))
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict) or "kind" not in message or not isinstance(message.get("size"), int):
        raise LinkLost(f"it sent {line[:80]!r}, which is not a message")
    return message


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[write_some(fd, view) :]


def write_some(fd: int, data: bytearray | memoryview) -> int:
    while True:
        try:
            return os.write(fd, data)
        except BlockingIOError:  # another process that shares the descriptor made it non-blocking
            poll = select.poll()
            poll.register(fd, select.POLLOUT)
            poll.poll()


@dataclasses.dataclass(frozen=True)
class AgentSpec:
    """One host's part of a job, which the controller sends to the agent as JSON."""

    host: str
    node_rank: int
    num_nodes: int
    first_rank: int
    world_size: int
    slots: Sequence[int]  # positions in the list of devices that the host can see

    job_id: str
    master_addr: str
    master_port: int | None  # None until the first host has picked one

    folder: str
    python: str  # empty to execute the script itself
    module: bool
    script: str
    arguments: Sequence[str]
    pass_local_rank: bool
    variables: Mapping[str, str]
    settings: Sequence[Setting]
    log_dir: str

    bind_cores: bool
    core_list: str
    rank_log_dir: str
    tee: bool
    grace_on_signal: float
    grace_on_failure: float
    max_restarts: int
    link_timeout: float | None  # None for a local agent, whose link cannot fail silently

    # Under mpirun or srun, each agent starts only this one local rank. None if it starts all of the host's.
    task: int | None = None
    restarts: int = 0
    timestamp: str = ""  # in the names of the rank logs; empty until the first host has picked one
    # The descriptor of each of the controller's output streams, and its rows and columns if it is a terminal.
    streams: Sequence[tuple[int, Sequence[int] | None]] = ()

    @property
    def local_ranks(self) -> range:
        return range(len(self.slots)) if self.task is None else range(self.task, self.task + 1)

    @property
    def ranks(self) -> range:
        return range(self.first_rank + self.local_ranks.start, self.first_rank + self.local_ranks.stop)

    def command(self, local_rank: int) -> list[str]:
        interpreter = [self.python, "-u", *(["-m"] if self.module else [])] if self.python else []
        own = [f"--local_rank={local_rank}"] if self.pass_local_rank else []
        return [*interpreter, self.script, *own, *self.arguments]

    def placement(self, local_rank: int) -> dict[str, str]:
        """The variables that tell a rank where it is: DeepSpeed's, then torchrun's."""
        values = {
            "RANK": self.first_rank + local_rank,
            "LOCAL_RANK": local_rank,
            "WORLD_SIZE": self.world_size,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            "LOCAL_SIZE": len(self.slots),
            "CROSS_RANK": self.node_rank,
            "CROSS_SIZE": self.num_nodes,
            "LOCAL_WORLD_SIZE": len(self.slots),
            "GROUP_RANK": self.node_rank,
            "GROUP_WORLD_SIZE": self.num_nodes,
            "RANKWISE_JOB_ID": self.job_id,
            "TORCHELASTIC_RESTART_COUNT": self.restarts,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
        }
        return {name: str(value) for name, value in values.items()}
