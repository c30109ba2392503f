"""Reads how much memory the process, its workers and its device use, and how much is left.

The device's figures are its allocator's own counts. They are read on the training thread between two steps,
since another thread would wait for the allocator's lock while the allocator waits for the device.
"""

import contextlib
import multiprocessing.process
import os
import re
import threading
from pathlib import Path
from time import perf_counter_ns as now
from time import thread_time_ns
from typing import Any

from rankwise._capture.probe import Probe
from rankwise._capture.training import Training
from rankwise._common import process
from rankwise.accelerator import AcceleratorError
from rankwise.accelerator._common.host_memory import _control_groups
from rankwise.logging._model.memory import Reading
from rankwise.logging._recording.recorder import Recorder

_STEP_PERIOD_NS, _POLL_SECONDS = 300_000_000, 1.0
_EARLY_STEPS = 2, 4, 8, 16  # a quick leak can fill a device before the period has passed twice
_WORKERS_SHARE = 0.005  # of a core, for which the kernel may walk their page tables
_CHANGE = 0.02
_CGROUP_FILES = {  # by the file of the limit: that of the use, the prefix of its parts, and that of the kills
    "memory.max": ("memory.current", "", "memory.events"),
    "memory.limit_in_bytes": ("memory.usage_in_bytes", "total_", "memory.oom_control"),
}


class MemoryProbe(Probe):
    loss = "memory is not followed"

    def __init__(self, training: Training, recorder: Recorder) -> None:
        self._training, self._recorder, self._is_on = training, recorder, False
        training.on_step.append(self._on_step)
        recorder.before_end = self._before_end
        self.after_fork()

    def start(self) -> None:
        self._is_on = True

    def stop(self) -> None:
        self._is_on = False

    def after_fork(self) -> None:
        self._limits: Limits | None = None
        self._last, self._workers = Reading(0, 0, 0, 0, 0), _Workers()
        self._step_read_at = self._announced = 0
        self._fault: Exception | None = None

    def poll(self) -> float:
        self._workers.read_next()
        self._read_limits()
        if now() - self._step_read_at > _POLL_SECONDS * 1e9:
            self._read(self._recorder.step, ends_step=False)
        with self._recorder.lock:
            self._recorder.memory.gather()
        if self._fault is not None:
            raise self._fault
        return _POLL_SECONDS

    def _on_step(self, step: int) -> None:
        if self._is_on and (step in _EARLY_STEPS or now() - self._step_read_at >= _STEP_PERIOD_NS):
            self._step_read_at = now()
            try:
                self._read(step, ends_step=True)
            except Exception as error:  # the next poll has the session warn of it
                process.reraise_if_from_signal(error)
                self._fault, self._is_on = error.with_traceback(None), False

    def _before_end(self) -> None:
        if self._is_on:
            self._read_limits()
            self._read(self._recorder.step, ends_step=False, is_last=True)

    def _read(self, step: int, *, ends_step: bool, is_last: bool = False) -> None:
        last, history, (resident, own, peak) = self._last, self._recorder.memory, _resident()
        is_between_steps = (ends_step or is_last) and threading.current_thread() is self._training.thread
        device = self._of_device() if is_between_steps else None
        used = resident + self._workers.total
        # The log of a rank that hangs should stay the same, since it is then cheap to write.
        if ends_step or is_last or _differ(used, last.host + last.workers):
            device = device or (last.device, last.device_peak)
            self._last = Reading(now(), step, ends_step, resident, own, self._workers.total, *device)
            history.fresh.append(self._last)
        history.figures["host_peak"] = max(history.figures.get("host_peak", 0), used, peak)
        if used > self._announced * (1 + _CHANGE):  # a rank that grows may be killed before its next write
            self._announced = used
            self._recorder.on_news()

    def _of_device(self) -> tuple[int, int] | None:
        figures, timer = self._recorder.memory.figures, self._training.timer
        if timer is None:
            return None
        accelerator, index = timer._accelerator, timer._device.index
        try:
            used, peak = accelerator.memory_allocated(index), accelerator.max_memory_allocated(index)
            figures["device_total"] = figures.get("device_total") or accelerator.total_memory(index)
        except (AcceleratorError, NotImplementedError):  # its module has no such figures
            return None
        return used, max(peak, self._last.device_peak)  # the program may reset torch's peak

    def _read_limits(self) -> None:
        limits = self._limits = self._limits or Limits()
        figures, (free, limit) = self._recorder.memory.figures, limits.free_and_limit()
        if _differ(free, figures.get("host_free", 0)):
            figures |= {"host_free": free, "host_limit": limit}
        if (kills := process.oom_kills(limits.oom_counter)) is not None:
            if kills > figures.get("oom_kills", kills):
                figures["oom_killed_at"] = now()
            figures |= {"oom_kills": kills, "oom_counter": limits.oom_counter}


def _differ(size: int, earlier: int) -> bool:
    return abs(size - earlier) > _CHANGE * earlier


def _sizes(path: str | Path, names: str) -> dict[str, int]:
    """The lines of one of Linux's tables whose names match, in bytes."""
    lines = re.findall(rf"^({names}):?\s+(\d+)( kB)?$", process.kernel_text(path), re.MULTILINE)
    return {name: int(number) << 10 * bool(unit) for name, number, unit in lines}


def _resident() -> tuple[int, int, int]:
    """A reading's `host` and `own`, and the peak of the first."""
    sizes = _sizes("/proc/self/status", "VmRSS|VmHWM|VmSwap|RssFile")
    if not (resident := sizes.get("VmRSS")):
        import psutil

        resident = psutil.Process().memory_info().rss
    return resident, resident - sizes.get("RssFile", 0) + sizes.get("VmSwap", 0), sizes.get("VmHWM", 0)


class _Workers:
    """A forked worker's resident set stays the same while it copies its parent's pages, so its private
    pages are counted instead. That is slow for a large process, so the workers take turns."""

    def __init__(self) -> None:
        self.total = self._due = 0
        self._sizes: dict[int, int] = {}

    def read_next(self) -> None:
        children: Any = vars(multiprocessing.process)["_children"].copy()  # `active_children` would reap them
        with contextlib.suppress(ValueError):  # the program has just closed one
            pids = {child.pid for child in children if child.daemon and child.pid}
            known = {pid: size for pid, size in self._sizes.items() if pid in pids}
            self._sizes = dict.fromkeys(pids - known.keys(), 0) | known
        self._due = max(self._due, now() - int(_POLL_SECONDS * 1e9))
        for pid in list(self._sizes):
            if self._due <= now():
                began = thread_time_ns()
                del self._sizes[pid]  # so that it goes to the end
                self._sizes[pid] = sum(_sizes(f"/proc/{pid}/smaps_rollup", "Private_Dirty").values())
                self._due += int((thread_time_ns() - began) / _WORKERS_SHARE)
        self.total = sum(self._sizes.values())


class Limits:
    """The host's memory, and the limits of the process's control groups."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._groups = [(folder, files.limit) for folder, files in _control_groups(root)]
        counters = [folder / _CGROUP_FILES[name][2] for folder, name in self._groups]
        self.oom_counter = str(
            next((path for path in counters if os.path.exists(path)), root / "proc/vmstat")
        )

    def free_and_limit(self) -> tuple[int, int]:
        """Of whichever has the least left. Cached files count as free, since the kernel drops them first."""
        import psutil

        machine = psutil.virtual_memory()
        found = [(machine.available, machine.total)]
        for folder, name in self._groups:
            usage, prefix, _ = _CGROUP_FILES[name]
            limit = process.kernel_text(folder / name).strip()
            if limit.isdecimal() and int(limit) < machine.total:
                cached = sum(_sizes(folder / "memory.stat", f"{prefix}(?:in)?active_file").values())
                used = int(process.kernel_text(folder / usage) or 0) - cached
                found.append((max(int(limit) - used, 1), int(limit)))
        return min(found)
