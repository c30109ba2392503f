"""The threads that know where a quiet rank is, and whether it moves."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Collection
from typing import Any

from rankwise._common import process
from rankwise._common.stacks import current_frames
from rankwise.logging._model.frames import of_user
from rankwise.logging._recording.gil_alarm import GilAlarm
from rankwise.logging._recording.stillness import Background, Stillness

_PERIOD_SECONDS = 0.5
_MAX_THREADS = 4


class Watcher:
    """`callers` are the ids of the threads that have made calls."""

    def __init__(self, callers: Collection[int], alarm: GilAlarm | None, on_beat: Callable[[], None]) -> None:
        self.is_quiet = False
        """Set while the rank makes no calls. Only then are its threads looked at."""
        self._callers, self._on_beat = callers, on_beat
        self._owner = threading.current_thread()
        self._stillness: dict[threading.Thread, Stillness] = {}
        self._background: Background | None = None
        self._still_ns = 0
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, name="rankwise-watcher", daemon=True)]
        if alarm is not None:  # on a thread of its own, so that only the GIL can ever make it late
            self._threads.append(
                threading.Thread(target=self._postpone, args=(alarm,), name="rankwise-gil-alarm", daemon=True)
            )
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join(2 * _PERIOD_SECONDS)

    def whereabouts(self) -> dict[str, Any]:
        """The fields of a `RankLog` that say where it is."""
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
        return self._owner if self._owner.is_alive() and main.ident not in self._callers else main

    def _postpone(self, alarm: GilAlarm) -> None:
        with contextlib.closing(alarm):
            alarm.postpone()
            while not self._stopping.wait(2 * _PERIOD_SECONDS):
                alarm.postpone()

    def _run(self) -> None:
        try:
            while True:
                self._on_beat()
                if not self.is_quiet:
                    self._stillness, self._background = {}, None
                self._still_ns = self._sample() if self.is_quiet and not process.is_interactive() else 0
                if self._stopping.wait(_PERIOD_SECONDS):
                    return
        except Exception as error:
            self._still_ns = 0
            logging.getLogger("rankwise").warning(
                "rankwise: stalls are not seen (%r). Training goes on.", error
            )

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
