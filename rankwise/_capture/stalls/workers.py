"""Lets a data loader's worker say where it is stuck, in its rank's file of stacks."""

import contextlib
import itertools
import os
import threading
import time
import traceback

from rankwise._capture._torch import LOADER_FETCH
from rankwise._capture.stalls.stillness import was_seen
from rankwise._common import process
from rankwise._common.stacks import current_frames
from rankwise.logging._storage.stack_file import note_worker

VARIABLE = "_RANKWISE_STACKS"
"""The path of that file, for the processes that a rank starts."""
_PERIOD_SECONDS = 1.0
_STUCK_PERIODS = 2

_THREAD = "rankwise-worker-watcher"


def watch(worker: int) -> None:
    """In the worker's process. A persistent worker comes here in every epoch."""
    path = os.environ.get(VARIABLE)
    if path and not any(thread.name == _THREAD for thread in threading.enumerate()):
        arguments = path, worker, threading.get_ident()
        with contextlib.suppress(RuntimeError):  # the process can start no thread
            threading.Thread(target=_run, args=arguments, name=_THREAD, daemon=True).start()


def _run(path: str, worker: int, thread: int) -> None:
    periods = 0
    while True:
        time.sleep(_PERIOD_SECONDS)
        periods = periods + 1 if _is_in_the_same_batch(thread) else 0
        if periods >= _STUCK_PERIODS:
            stack = process.stack_of(current_frames().get(thread))
            # A forked worker's outer frames are its rank's.
            note_worker(path, worker, tuple(itertools.dropwhile(lambda own: LOADER_FETCH not in own, stack)))


def _is_in_the_same_batch(thread: int) -> bool:
    innermost = current_frames().get(thread)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    fetching = [frame for frame in frames if frame.f_code.co_filename.endswith(LOADER_FETCH)]
    return bool(fetching) and was_seen(fetching[-1])
