"""Handles time-outs, Ctrl-C, fork and exit for every open group of the process."""

import atexit
import contextlib
import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

from rankwise._common.background import start_thread, stay_unlisted
from rankwise._common.process import uncaught_exception
from rankwise._common.signal_notices import notices
from rankwise.comm.backends._scheduling.scheduler import ROUND_SECONDS, Scheduler


class _Watchdog:
    def __init__(self) -> None:
        self._open: dict[Scheduler, None] = {}
        self._exit_hooks: list[Callable[[], None]] = []
        self._signals: tuple[socket.socket, socket.socket] | None = None
        self._inspecting = threading.RLock()
        atexit.register(self._exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def keep(self, scheduler: Scheduler) -> None:
        """Handle fork and exit without starting the thread, which blocking calls that poll do not need."""
        self._open[scheduler] = None

    def watch(self, scheduler: Scheduler) -> None:
        self.keep(scheduler)
        if self._signals is None:
            self._signals = reader, writer = socket.socketpair()
            reader.settimeout(ROUND_SECONDS)
            writer.setblocking(False)
            notices.listen_on(writer.fileno())
            start_thread(self._run, reader)

    def close(self, scheduler: Scheduler, *, drain: bool) -> None:
        try:
            scheduler.close(drain=drain)
        finally:
            with self._inspecting:
                self._open.pop(scheduler, None)

    def at_exit(self, hook: Callable[[], None]) -> None:
        """Run `hook` at exit, once the groups are closed, and never in a forked child."""
        self._exit_hooks.append(hook)

    def _run(self, signals: socket.socket) -> None:
        while True:
            try:
                notices.pass_on(numbers := signals.recv(64))
                if signal.SIGINT in numbers:
                    self._interrupt()
            except TimeoutError:
                pass
            except OSError:
                time.sleep(ROUND_SECONDS)  # the program has closed descriptors that it did not open
            self._inspect()
            stay_unlisted()

    def _inspect(self) -> None:
        with self._inspecting:
            for scheduler in list(self._open):
                try:
                    scheduler.inspect()
                except Exception as error:
                    scheduler.fail("A call", error)

    def _interrupt(self) -> None:
        """DDP waits for its futures in C++, where Python cannot raise KeyboardInterrupt until they fail."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        caught = [(scheduler, work) for scheduler in list(self._open) for work in list(scheduler.pending)]
        time.sleep(1)
        for scheduler, work in caught:
            if not work.done and work.started is not None:
                scheduler.fail(work.op, KeyboardInterrupt())

    def _exit(self) -> None:
        with contextlib.ExitStack() as steps:
            for hook in self._exit_hooks:
                steps.callback(hook)
            for scheduler in list(self._open):
                steps.callback(self.close, scheduler, drain=uncaught_exception() is None)

    def _forked(self) -> None:
        for scheduler in self._open:
            scheduler.disown()
            # Never freed here: a backend's destructor would wait for threads that only the parent has.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(scheduler))
        if self._signals is not None:
            notices.listen_on(-1)
            for end in self._signals:
                end.close()
        self._open, self._exit_hooks, self._signals, self._inspecting = {}, [], None, threading.RLock()


watchdog = _Watchdog()
