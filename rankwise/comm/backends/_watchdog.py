"""Looks after every open group of the process: time-outs, Ctrl-C, fork and exit."""

import atexit
import contextlib
import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

from rankwise._process import uncaught_exception
from rankwise.comm.backends._calls import ROUND_SECONDS, Calls


class _Watchdog:
    def __init__(self) -> None:
        self._open: dict[Calls, None] = {}
        self._last_acts: list[Callable[[], None]] = []
        self._signals: tuple[socket.socket, socket.socket] | None = None
        self._inspecting = threading.RLock()
        atexit.register(self._exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def keep(self, calls: Calls) -> None:
        """Look after `calls` at fork and exit only: enough for blocking calls that poll."""
        self._open[calls] = None

    def watch(self, calls: Calls) -> None:
        self.keep(calls)
        if self._signals is None:
            self._signals = reader, writer = socket.socketpair()
            reader.settimeout(ROUND_SECONDS)
            writer.setblocking(False)
            self._swap_wakeup(-1, writer.fileno())
            threading.Thread(
                target=self._patrol, args=(reader,), name="rankwise-watchdog", daemon=True
            ).start()

    def close(self, calls: Calls, *, drain: bool) -> None:
        try:
            calls.close(drain=drain)
        finally:
            with self._inspecting:
                self._open.pop(calls, None)

    def at_exit(self, act: Callable[[], None]) -> None:
        """Run `act` at exit, once the groups are closed, and never in a forked child."""
        self._last_acts.append(act)

    def _patrol(self, signals: socket.socket) -> None:
        while True:
            try:
                if signal.SIGINT in signals.recv(64):
                    self._interrupt()
            except TimeoutError:
                pass
            except OSError:
                time.sleep(ROUND_SECONDS)  # the program has closed descriptors that it did not open
            self._inspect()

    def _inspect(self) -> None:
        with self._inspecting:
            for calls in list(self._open):
                try:
                    calls.inspect()
                except Exception as error:
                    calls.fail("A call", error)

    def _interrupt(self) -> None:
        """DDP waits for its futures in C++, where Python cannot raise KeyboardInterrupt until they fail."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        caught = [(calls, work) for calls in list(self._open) for work in list(calls.pending)]
        time.sleep(1)
        for calls, work in caught:
            if not work.done and work.started is not None:
                calls.fail(work.op, KeyboardInterrupt())

    @staticmethod
    def _swap_wakeup(old: int, new: int) -> None:
        """Have signals reported on `new` in place of `old`, unless another party listens (an event loop)."""
        with contextlib.suppress(ValueError):  # off the main thread
            if (found := signal.set_wakeup_fd(new, warn_on_full_buffer=False)) != old:
                signal.set_wakeup_fd(found)

    def _exit(self) -> None:
        with contextlib.ExitStack() as steps:
            for act in self._last_acts:
                steps.callback(act)
            for calls in list(self._open):
                steps.callback(self.close, calls, drain=uncaught_exception() is None)

    def _forked(self) -> None:
        for calls in self._open:
            calls.disown()
            # Never freed here: a library's destructor would wait for threads that only the parent has.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(calls))
        if self._signals is not None:
            self._swap_wakeup(self._signals[1].fileno(), -1)
            for end in self._signals:
                end.close()
        self._open, self._last_acts, self._signals, self._inspecting = {}, [], None, threading.RLock()


watchdog = _Watchdog()
