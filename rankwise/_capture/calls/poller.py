"""The background thread that looks for finished calls, so that no code of ours runs on a backend's thread.

A future's callback would be more exact, but it needs the GIL. It deadlocks against a process group's
destructor, which holds the GIL while it joins the backend's threads, and it aborts a process that is exiting.
"""

import math
import queue
import threading
from collections.abc import Callable

_STOP_SECONDS = 1.0


class Poller:
    """Calls `poll`, which returns the seconds until it should be called again, or infinity."""

    def __init__(self, poll: Callable[[], float]) -> None:
        self._poll = poll
        self._interval = math.inf
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def request(self, seconds: float) -> None:
        """Poll within about this time."""
        if seconds < self._interval:
            self._interval = seconds
            self._wake.put(None)
            if self._thread is None and self._starting.acquire(blocking=False):
                self._thread = threading.Thread(target=self._run, name="rankwise-poller", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        """For good. A daemon thread that is inside torch while Python shuts down can abort the process."""
        self._starting.acquire(blocking=False)
        thread, self._thread = self._thread, None
        if thread is not None and thread.is_alive():
            self._wake.put(None)
            thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        while self._thread is not None:
            try:
                self._wake.get(timeout=None if self._interval == math.inf else self._interval)
            except queue.Empty:
                self._interval = math.inf
                self._interval = min(self._poll(), self._interval)  # a request may come during the poll
