"""Catches the controller's signals for the whole job, so that none is missed between two attempts."""

import contextlib
import signal
import threading
import time

from rankwise.launcher._common.events import Events
from rankwise.launcher._common.processes import FORWARDED_SIGNALS, STOP_SIGNALS


class Signals(contextlib.ExitStack):
    """Each signal becomes a `caught` event. `stop` is the first signal that asked the job to end."""

    def __init__(self) -> None:
        super().__init__()
        self.stop: signal.Signals | None = None
        self._events = Events()

    def __enter__(self) -> "Signals":
        numbers = [*STOP_SIGNALS, *FORWARDED_SIGNALS, signal.SIGTSTP]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            numbers.remove(signal.SIGHUP)
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(number, self._catch)
            self.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        return self

    def new_events(self) -> Events:
        """An attempt's own queue, which the late messages of an earlier attempt's agents do not reach."""
        self._events = Events()
        if self.stop:
            self._catch(self.stop, None)
        return self._events

    def sleep(self, seconds: float) -> None:
        """Returns early if the job is asked to end."""
        deadline = time.monotonic() + seconds
        while not self.stop and time.monotonic() < deadline:
            self._events.get(timeout=0.1)

    def _catch(self, number: int, _: object) -> None:
        if number in STOP_SIGNALS:
            self.stop = self.stop or signal.Signals(number)
        self._events.put({"kind": "caught", "number": number})
