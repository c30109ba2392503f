"""The link between the front process and a node process: a line of JSON for each message, then its bytes."""

import contextlib
import json
import os
import select
import threading
from typing import Any

Message = dict[str, Any]

BEAT_INTERVAL = 0.5
# Precedes a node's first message, since a login script may have printed anything before it.
GREETING = b"rankwise-node "
TOKEN_VARIABLE = "RANKWISE_LINK_TOKEN"


class LinkLost(Exception):
    """The other side is gone or has fallen silent."""


class Link:
    """Any thread may send. One thread at a time may receive. The descriptors stay their owner's to close."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd
        self._buffer = bytearray()
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(read_fd, select.POLLIN)

    def depend_on(self, fd: int) -> None:
        """Count the link as lost once nobody reads from the far end of `fd`."""
        self._poll.register(fd, 0)

    def send(self, kind: str, data: bytes = b"", **fields: object) -> None:
        """Never raises: the thread that receives is the one that learns of a lost link."""
        # Arguments and variables travel as their bytes, so that hosts need not agree on a locale.
        header = os.fsencode(json.dumps({"kind": kind, "size": len(data), **fields}, ensure_ascii=False))
        with self._sending, contextlib.suppress(OSError):
            write_all(self._write_fd, (GREETING if kind == "hello" else b"") + header + b"\n" + data)

    def receive(self, timeout: float | None) -> Message:
        message = _decode(self._read_line(timeout))
        while len(self._buffer) < message["size"]:
            self._fill(timeout)
        message["data"] = self._take(message["size"])
        return message

    def receive_hello(self, timeout: float | None, noise: bytearray) -> Message:
        """A node's first message. What came before it is added to `noise`."""
        while len(noise) < 1 << 20:
            before, greeting, hello = self._read_line(timeout, limit=1 << 20).partition(GREETING)
            noise += before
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
        # Waits are counted, not the clock: a job that a scheduler suspends as a whole has lost nobody.
        waited = 0.0
        while not (ready := dict(self._poll.poll(BEAT_INTERVAL * 1000))):
            if timeout is not None and (waited := waited + BEAT_INTERVAL) >= timeout:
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
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # another process that shares the descriptor made it non-blocking
            poll = select.poll()
            poll.register(fd, select.POLLOUT)
            poll.poll()
