"""Lets a data loader's worker note in its rank's files where a batch takes long, and whether it works."""

import contextlib
import itertools
import os
import threading
import time
from typing import Any

from rankwise._capture._torch import LOADER_FETCH
from rankwise._capture.stalls.progress import MainThread, ThreadProgress
from rankwise._common import process
from rankwise._common.background import start_thread
from rankwise._common.stacks import stacks_of
from rankwise.logging._storage.stack_file import note_worker

VARIABLE = "_RANKWISE_STACKS"
"""The path of that file, for the processes that a rank starts."""
_PERIOD_SECONDS = 1.0
_LONG_PERIODS = 2


class WorkerWatcher:
    def __init__(self) -> None:
        self._pid = self._batches = 0

    def watch(self, worker: int, fetcher: Any) -> None:
        """In the worker's process. A persistent worker comes here in every epoch."""
        if not (path := os.environ.get(VARIABLE)):
            return
        original = fetcher.fetch

        def fetch(*args: Any) -> Any:
            self._batches += 1
            return original(*args)

        fetcher.fetch = fetch
        if self._pid != os.getpid():
            self._pid = os.getpid()
            with contextlib.suppress(RuntimeError):  # the process can start no thread
                start_thread(self._run, path, worker, threading.current_thread())

    def _run(self, path: str, worker: int, thread: threading.Thread) -> None:
        progress, periods = ThreadProgress(thread, MainThread()), 0
        while True:
            batches = self._batches
            time.sleep(_PERIOD_SECONDS)
            # A forked worker's outer frames are its rank's.
            whole = stacks_of([thread])[thread] if batches == self._batches else ()
            stack = tuple(itertools.dropwhile(lambda own: LOADER_FETCH not in own.code.co_filename, whole))
            periods = periods + 1 if stack else 0
            is_at_work = bool(stack and progress.sample(stack))
            if periods >= _LONG_PERIODS:
                note_worker(path, worker, process.lines_of(stack), is_at_work)
