"""Notes where a program saves and whether it resumes, so that the steps which a restart loses are known."""

import contextlib
import functools
import sys
import traceback
from typing import Any

import torch

from rankwise._capture.patching import Function, wrap
from rankwise.logging._recording.recorder import Recorder

_SAVE, _LOAD = (torch.serialization, "_save"), (torch.serialization, "_load")
"""Inside `torch.save` and `torch.load`. Pickling a tensor takes another path."""


def note_resuming(recorder: Recorder, *, is_early: bool) -> None:
    """`is_early` says that the program cannot have called `torch.load` yet."""
    facts = recorder.facts
    if is_early:
        facts["has_loaded"] = 0

    def make_save(original: Function) -> Function:
        @functools.wraps(original)
        def save(*args: Any, **options: Any) -> Any:
            step, result = recorder.step, original(*args, **options)
            if step != facts.get("torch_saved_step", 0) and not _is_in_a_collective():
                facts["torch_saved_step"] = step
                recorder.on_news()
            return result

        return save

    def make_load(original: Function) -> Function:
        @functools.wraps(original)
        def load(*args: Any, **options: Any) -> Any:
            loaded = original(*args, **options)
            if not (facts.get("has_loaded") or _is_in_a_collective()):
                facts["has_loaded"] = 1
            return loaded

        return load

    def make_restore(original: Function) -> Function:
        @functools.wraps(original)
        def load_state_dict(optimizer: Any, state_dict: Any, *args: Any, **options: Any) -> Any:
            with contextlib.suppress(Exception):  # not every optimizer counts its steps
                step = next(iter(state_dict["state"].values()))["step"]
                # Reading a device's tensor would wait for the device.
                if not isinstance(step, torch.Tensor) or (type(step) is torch.Tensor and step.is_cpu):
                    facts["resumed_step"] = min(max(int(step), 0), 2**53)
            return original(optimizer, state_dict, *args, **options)

        return load_state_dict

    restore = torch.optim.Optimizer, "load_state_dict", make_restore
    wrap((*_SAVE, make_save), (*_LOAD, make_load), restore, recursively=False)


def _is_in_a_collective() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename.endswith("distributed_c10d.py") for frame, _ in frames)
