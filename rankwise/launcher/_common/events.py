"""The queue from which the controller and the supervisor take their events."""

import collections

from rankwise._common.wakeup import Wakeup
from rankwise.launcher._common.protocol import Message


class Events:
    """Any thread or signal handler may put, and one thread gets."""

    def __init__(self) -> None:
        self._waiting: collections.deque[Message] = collections.deque()
        self._wakeup = Wakeup()

    def put(self, event: Message) -> None:
        self._waiting.append(event)
        self._wakeup.set()

    def get(self, timeout: float) -> Message:
        """The oldest event, or one of the kind `nothing` within the timeout."""
        if not self._waiting:
            self._wakeup.wait(timeout)
        return self._waiting.popleft() if self._waiting else {"kind": "nothing"}
