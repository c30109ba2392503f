"""The log of a rank that waits in `init_process_group`. Until the ranks have met, they share no run."""

import contextlib
import dataclasses
import math
import os
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from rankwise._common import process
from rankwise._common.background import Background
from rankwise._common.stacks import current_frames
from rankwise.logging._model.records import Identity
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._storage.format import encode_state
from rankwise.logging._storage.writer import TIMEOUT_SECONDS, replace_file

_FIRST_SECONDS = 0.3  # a quicker start writes nothing
_MAX_PAUSE_SECONDS = 1.8  # under the silence that counts as death


@contextlib.contextmanager
def start_up_log(
    log_dir: Path, identity: Identity, helper_of: str, background: Background | None = None
) -> Iterator[None]:
    """Keeps a file in the log folder while the block runs, and leaves it there unless the block succeeds."""
    caller, recorder, opened_at = threading.get_ident(), Recorder(1), time.time_ns()
    accumulator, done = recorder.open_accumulator(), threading.Event()
    failure: list[tuple[tuple[str, ...], str]] = []
    mark = zlib.crc32(f"{identity.host} {os.getpid()}".encode())
    path = log_dir / f"starting-rank{identity.rank}-{mark:08x}.json"

    def write() -> None:
        log = recorder.snapshot(accumulator, identity)
        stack, error = failure[0] if failure else (process.stack_of(current_frames().get(caller)), "")
        log = dataclasses.replace(
            log,
            still_ns=log.taken_at - accumulator.since,
            stage="starting",
            status="exited" if failure else "running",
            stack=stack,
            error=error,
        )
        about = {"process": process.describe(), "script": process.script(), "helper_of": helper_of}
        log_dir.mkdir(parents=True, exist_ok=True)
        replace_file(path, encode_state(log, opened_at=opened_at, **about))

    def poll() -> float:
        is_over = done.is_set()
        with contextlib.suppress(Exception):  # the run's own writer will say if the folder is unusable
            path.unlink() if is_over and not failure else write()
        if is_over:
            written.set()
        waited = (time.time_ns() - opened_at) / 1e9
        return math.inf if is_over else min(max(waited / 2, _FIRST_SECONDS), _MAX_PAUSE_SECONDS)

    background, written = background or Background(), threading.Event()
    background.schedule(poll, _FIRST_SECONDS)
    try:
        yield
    except BaseException as error:
        failure.append(process.fatal_exception(error))
        raise
    finally:
        done.set()
        background.schedule(poll)
        written.wait(TIMEOUT_SECONDS)
