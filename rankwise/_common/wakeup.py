"""Lets any thread or signal handler wake the one thread that waits for work."""

import contextlib
import threading


class Wakeup:
    """`threading.Event` and `queue.Queue` are not safe in a signal handler.

    `SimpleQueue` is, but its `get` blocks for ever if the timeout runs out just as it begins, as when the
    process is suspended there.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # the thread has been woken already
            self._lock.release()

    def wait(self, timeout: float | None = None) -> None:
        """It may return early, so the caller must look for its work again."""
        self._lock.acquire(timeout=-1 if timeout is None else timeout)
