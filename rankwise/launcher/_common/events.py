"""The queue from which the controller and the supervisor take their events."""

import collections
import contextlib
import threading

from rankwise.launcher._common.protocol import Message


class Events:
    """Any thread or signal handler may put, and one thread gets.

    `queue.Queue` is not safe in a signal handler, and `SimpleQueue.get` blocks for ever if its timeout runs
    out just as it begins, as when the process is suspended there.
    """

    def __init__(self) -> None:
        self._waiting: collections.deque[Message] = collections.deque()
        self._idle = threading.Lock()

    def put(self, event: Message) -> None:
        self._waiting.append(event)
        with contextlib.suppress(RuntimeError):  # the reader has been woken already
            self._idle.release()

    def get(self, timeout: float) -> Message:
        """The oldest event, or one of the kind `nothing` within the timeout."""
        if not self._waiting:
            self._idle.acquire(timeout=timeout)
        return self._waiting.popleft() if self._waiting else {"kind": "nothing"}
