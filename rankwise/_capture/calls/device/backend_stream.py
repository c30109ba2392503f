"""Finds the stream on which NCCL or XCCL runs a group's asynchronous calls, to mark their ends there.

torch does not name that stream, but takes it from its pool, so it is found by elimination: a stream that is
idle while a call is incomplete does not run that call. The first call usually leaves a single one.

The other ways to an end do harm. A future, or a wait on a stream of our own, changes when memory is reused.
The backend's own timing cannot be switched off again, and makes torch 2.16 keep every call's outputs.
"""

from collections.abc import Callable
from typing import Any

from torch.distributed import Work


class StreamPool:
    """The pooled streams of one device, and what is known of their users."""

    def __init__(self, list_streams: Callable[[], list[Any]]) -> None:
        self.users: dict[int, int | None] = {}
        """By `stream_id`: the code of the group that runs there, or None for one of the program's own."""
        self._list_streams = list_streams
        self._streams: list[Any] | None = None

    @property
    def streams(self) -> list[Any]:
        if self._streams is None:
            self._streams = self._list_streams()
        return self._streams


class BackendStream:
    def __init__(self, pool: StreamPool, group: int) -> None:
        self.found: Any = None
        """The stream, once it is the only candidate."""
        self._pool, self._group, self._candidates = pool, group, pool.streams

    def narrow(self, work: Work) -> Any:
        """The stream that runs `work`, which has just been issued; None if that is not known yet."""
        if not self._candidates or work.is_completed():
            return None
        self._candidates = [own for own in self._candidates if not own.query() or work.is_completed()]
        if len(self._candidates) == 1:
            self.found = self._candidates[0]
            self._pool.users[self.found.stream_id] = self._group
        # Others may be busy all the time. Until they are ruled out, those with a known user are passed over.
        users = self._pool.users
        likely = [own for own in self._candidates if users.get(own.stream_id, self._group) == self._group]
        return likely[0] if len(likely) == 1 else None

    def rule_out(self, stream: Any) -> None:
        self.found, self._candidates = None, [own for own in self._candidates if own is not stream]
