"""Knows where a quiet rank is, and whether it moves."""

import os
import threading
from collections.abc import Collection
from typing import Any

from rankwise._capture.probe import Probe
from rankwise._capture.stalls.stillness import Background, Stillness
from rankwise._common import process
from rankwise._common.stacks import current_frames
from rankwise.logging._model.frames import of_user

_PERIOD_SECONDS = 0.5
_MAX_THREADS = 4


class Watcher(Probe):
    """`callers` are the ids of the threads that have made calls."""

    loss = "stalls are not seen"

    def __init__(self, callers: Collection[int]) -> None:
        self._callers = callers
        self.after_fork()

    def start(self) -> None:
        self._owner = threading.current_thread()

    def after_fork(self) -> None:
        self._is_quiet, self._owner, self._still_ns = False, threading.main_thread(), 0
        self._stillness: dict[threading.Thread, Stillness] = {}
        self._background: Background | None = None

    def poll(self) -> float:
        self._still_ns = 0
        if not self._is_quiet:
            self._stillness, self._background = {}, None
        elif not process.is_interactive():
            self._still_ns = self._sample()
        return _PERIOD_SECONDS

    def locate(self, is_quiet: bool) -> dict[str, Any]:
        """The fields of a `RankLog` that say where it is. Its threads are read only while it is quiet."""
        self._is_quiet = is_quiet
        if not is_quiet:
            return {}
        frames, lead = current_frames(), self._lead()
        others = {
            thread: process.stack_of(frames.get(thread.ident or 0))
            for thread in threading.enumerate()
            if thread is not lead and (thread.ident in self._callers or not thread.daemon)
        }
        threads = [
            stack for thread, stack in others.items() if thread.ident in self._callers or of_user(stack)
        ]
        return {
            "stack": process.stack_of(frames.get(lead.ident or 0)),
            "threads": tuple(dict.fromkeys(threads))[:_MAX_THREADS],
            "still_ns": self._still_ns,
        }

    def _lead(self) -> threading.Thread:
        """The main thread, unless the job runs on another, as under Ray."""
        main = threading.main_thread()
        if main.ident in self._callers:
            return main
        callers = (thread for thread in threading.enumerate() if thread.ident in self._callers)
        return next(callers, self._owner if self._owner.is_alive() else main)

    def _sample(self) -> int:
        frames, lead = current_frames(), self._lead()
        self._stillness = {
            thread: self._stillness.get(thread) or Stillness(_native_id(thread))
            for thread in threading.enumerate()
            if (thread is lead or not thread.daemon) and thread.ident in frames
        }
        times = [own.sample(frames[thread.ident or 0]) for thread, own in self._stillness.items()]
        del frames  # they hold the program's tensors
        if min(times, default=0) < _PERIOD_SECONDS * 1e9:
            self._background = None
            return 0
        self._background = self._background or Background()
        return min(*times, self._background.sample())


def _native_id(thread: threading.Thread) -> int:
    """After a fork, the main thread's `native_id` is still its parent's."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0
