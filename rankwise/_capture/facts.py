"""Settings and counters that a reason may rest on. Reading them changes nothing and imports nothing."""

import contextlib
import os
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rankwise._capture import _torch
from rankwise._capture.probe import Probe
from rankwise._common import masking, stacks
from rankwise.accelerator._torch import BLOCKING_LAUNCHES
from rankwise.logging._recording.recorder import Recorder

_PERIOD_SECONDS = 1.0
_WARMUP_STEPS = 2
_STACKS = {
    "transformers.trainer": "Trainer",
    "lightning.pytorch": "Lightning",
    "pytorch_lightning": "Lightning",
    "lightning.fabric": "Fabric",
    "lightning_fabric": "Fabric",
    "accelerate.": "Accelerate",
    "deepspeed.": "DeepSpeed",
}
"""By module. The first of them that calls the backward pass counts, since it may call the later ones."""


def of_training_thread() -> dict[str, float | str]:
    """On that thread, as a backward pass begins."""
    modules = {str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())}
    found = (name for start, name in _STACKS.items() if any(own.startswith(start) for own in modules))
    return {"stack": next(found, ""), "threads": torch.get_num_threads()}


class Facts(Probe):
    loss = "some findings have no reason"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._seen: set[str] = set()
        self._recompiles = Counter[str]()

    def poll(self) -> float:
        self._recorder.facts |= _cores() | _debug_modes() | self._recompiling()
        return _PERIOD_SECONDS

    def _recompiling(self) -> dict[str, float | str]:
        """torch keeps only its last 64 compilations, so they are counted as they come."""
        read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", None)
        entries: list[Any] = [own for own in read() if own.co_name] if read else []
        fresh = [own for own in entries if own.recompile_reason and f"{own.compile_id}" not in self._seen]
        self._seen, reasons = {f"{own.compile_id}" for own in entries}, {}
        for own in fresh if self._recorder.step >= _WARMUP_STEPS else ():
            reasons[where := stacks.place(own.co_filename, own.co_firstlineno, own.co_name)] = (
                own.recompile_reason
            )
            self._recompiles[where] += 1
        for where, count in self._recompiles.most_common(1):
            if where in reasons:
                # A guard may quote the program's strings, and is followed by its source.
                guard = masking.error_text(f": {reasons[where].partition('#')[0].splitlines()[0]}")[2:]
                return {"recompiled": where, "recompiles": count, "failed_guard": guard.strip()}
        return {}


def _cores() -> dict[str, float | str]:
    """Those that the process may run on, and how many cores' time its container may use."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    facts: dict[str, float | str] = {"core_mask": f"{sum(1 << core for core in cores):x}"}
    with contextlib.suppress(OSError, ValueError):  # there is no limit
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        facts["core_quota"] = int(quota) / int(period)
    return facts


def _debug_modes() -> dict[str, float | str]:
    is_blocking = (name for name in BLOCKING_LAUNCHES if os.environ.get(name) == "1")
    checks_calls = dist.is_initialized() and _torch.checks_calls()
    return {"blocking_launches": next(is_blocking, ""), "checks_calls": int(checks_calls)}
