"""The probe that starts and ends a profile as the steps go by.

A process can have one profiler, so ours does not start beside another, and ends when the program's begins.
"""

import atexit
import functools
import gzip
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise._capture import patching
from rankwise._capture.probe import Probe
from rankwise._capture.profiling import _torch
from rankwise._capture.run_log import RunLog
from rankwise._capture.training import Training
from rankwise._common.process import reraise_if_from_signal
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._storage.traces.reader import FOLDER

VARIABLE = "RANKWISE_PROFILE_STEPS"
MAX_STEPS = 100  # the profiler keeps every event in memory

_STEPS = re.compile(r"(\d{1,9})(?:\s*(?:[-\u2013:]|\.\.)\s*(\d{1,9}))?")
# What each tool sets for the program that it runs.
_TOOLS = {
    "NSYS_PROFILING_SESSION_ID": "Nsight Systems",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR": "Nsight Compute",
    "CUDA_INJECTION64_PATH": "the tool that CUDA_INJECTION64_PATH names",
    "ROCP_TOOL_LIBRARIES": "rocprof",
    "ROCP_TOOL_LIB": "rocprof",
}
_TIMEOUT_SECONDS = 10.0


def steps_in(text: str) -> range:
    """Raises ValueError. Step 0 has begun before anything shows that the program trains."""
    if not (found := _STEPS.fullmatch(text.strip(" \t\r\n'\""))):
        raise ValueError("expected a step or a range of steps, such as 100-102")
    first, last = int(found[1]), int(found[2] or found[1])
    if last < max(first, 1):
        raise ValueError("expected the earlier step first" if last < first else "step 0 cannot be profiled")
    if last - first >= MAX_STEPS:
        raise ValueError(f"at most {MAX_STEPS} steps can be profiled, and 3 are usually enough")
    return range(max(first, 1), last + 1)


@dataclass
class _Profile:
    profiler: Any
    path: Path
    first: int
    place: dict[str, object] | None
    thread: int
    """torch keeps a profiler's state in the thread that started it, and only that thread can stop it."""
    is_displaced: bool = False


class Profiling(Probe):
    loss = "no profile is taken"

    def __init__(self, training: Training, recorder: Recorder, log: RunLog) -> None:
        self._training, self._recorder, self._log = training, recorder, log
        self._steps, self._undo = range(0), list[patching.Undo]()
        self._profile: _Profile | None = None
        self._lock = threading.RLock()
        self._trains_in: int | None = None
        self._has_own = False
        """Whether the program's own profiler is warming up or running."""

    def start(self) -> None:
        if not (text := os.environ.get(VARIABLE, "")).strip():
            return
        try:
            self._steps = steps_in(text)
        except ValueError as error:
            _warn(f"it is {text!r:.80}; {error}")
            return
        callbacks: list[Any] = self._training.on_step
        self._undo = [
            _torch.follow_profilers(self._as_one_starts, self._as_one_stops),
            functools.partial(callbacks.remove, self._on_step),
        ]
        callbacks.append(self._on_step)

    def stop(self) -> None:
        self._guarded(self._end)
        while self._undo:
            self._undo.pop()()

    def after_fork(self) -> None:
        self._profile, self._lock = None, threading.RLock()

    def _on_step(self, number: int) -> bool:
        """Returns whether it held the program up, which is then no part of any step."""
        if self._trains_in != os.getpid():
            self._trains_in = os.getpid()
            atexit.register(self._at_exit)  # after the session's, so that it runs first
        if self._profile is None and (not self._steps or number < self._steps.start):
            return False
        timer = self._training.timer
        if (self._profile is not None and number in self._steps) or (timer and timer.is_capturing()):
            return False
        return self._guarded(self._end if self._profile else functools.partial(self._begin, number))

    def _guarded(self, action: Callable[[], bool]) -> bool:
        try:
            with self._lock:
                return action()
        except Exception as error:
            reraise_if_from_signal(error)
            self._give_up(f"torch's profiler failed with {error!r}")
            return True

    def _give_up(self, why: str) -> None:
        self._steps = range(0)
        _warn(why)

    def _at_exit(self) -> None:
        if self._trains_in == os.getpid() and self._profile is not None:
            self._guarded(self._end)
        elif self._trains_in == os.getpid() and self._steps:
            self._give_up(f"the program ended before step {self._steps.start:,}")

    # Our profile

    def _begin(self, number: int) -> bool:
        writer, timer = self._log.writer, self._training.timer
        other = next((tool for name, tool in _TOOLS.items() if os.environ.get(name)), "")
        if other or self._has_own or _torch.is_profiling():
            self._give_up(f"{other or 'the program'} is profiling already")
            return False
        if writer is None or number not in self._steps:
            self._give_up("logging was not on at those steps")
            return False
        path = writer.stacks_path.parent / FOLDER / f"{writer.stacks_path.stem}.trace.json.gz"
        place: dict[str, object] | None = None
        if dist.is_initialized():
            place = {
                "backend": dist.get_backend(),
                "rank": dist.get_rank(),
                "world_size": dist.get_world_size(),
            }
        self._wait_for_device()
        own = _torch.start(timer._device.type if timer else None)
        self._profile, self._has_own = _Profile(own, path, number, place, threading.get_ident()), False
        return True

    def _end(self) -> bool:
        profile = self._profile
        if (
            profile is None
            or profile.thread != threading.get_ident()
            or (profile.is_displaced and self._has_own)
        ):
            return False
        self._profile, self._steps = None, range(0)
        if profile.is_displaced:
            _torch.discard(profile.profiler)
            return True
        self._wait_for_device()
        steps = [profile.first, max(self._recorder.step - 1, profile.first)]
        _torch.stop(profile.profiler, {"rankwiseSteps": steps, "distributedInfo": profile.place})
        _save(profile)
        return True

    def _wait_for_device(self) -> None:
        """So that the profile holds whole steps, though the host runs ahead."""
        timer, deadline = self._training.timer, time.monotonic() + _TIMEOUT_SECONDS
        while timer and not timer.is_capturing() and not timer.current_stream().query():
            if time.monotonic() > deadline:
                return
            time.sleep(0.001)

    # The program's profiler

    def _as_one_starts(self) -> None:
        with self._lock:
            if (profile := self._profile) is not None and profile.thread == threading.get_ident():
                if not profile.is_displaced:
                    _warn("the program has started its own profiler", outcome="the profile ends early")
                self._guarded(self._end)
            elif profile is not None and not profile.is_displaced:
                profile.is_displaced = True
                self._give_up("another thread has started the program's own profiler")
            self._has_own = True

    def _as_one_stops(self) -> None:
        self._has_own = False


def _save(profile: _Profile) -> None:
    """Another thread writes to the log folder, whose disk may not answer."""
    scratch = tempfile.TemporaryDirectory(prefix="rankwise-")
    profile.profiler.export_chrome_trace(source := os.path.join(scratch.name, "trace.json"))

    def write() -> None:
        draft = profile.path.with_suffix(".draft")
        try:
            with scratch, open(source, "rb") as plain:
                draft.parent.mkdir(exist_ok=True)
                with gzip.open(draft, "wb", compresslevel=1) as packed:
                    shutil.copyfileobj(plain, packed)
            draft.replace(profile.path)
        except OSError as error:
            _warn(f"{profile.path} cannot be written: {error.strerror}")

    (thread := threading.Thread(target=write, name="rankwise-profile", daemon=True)).start()
    thread.join(_TIMEOUT_SECONDS)


def _warn(why: str, outcome: str = Profiling.loss) -> None:
    logging.getLogger("rankwise").warning("rankwise: %s: %s, so %s.", VARIABLE, why, outcome)
