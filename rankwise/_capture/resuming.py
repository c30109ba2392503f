"""Notes where a program saves and whether it resumes, so that the steps which a restart loses are known."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from rankwise._capture import _torch
from rankwise._capture.patching import Function, leave_out_this_frame, wrap
from rankwise.logging._recording.recorder import Recorder

_SAVE, _LOAD = (torch.serialization, "_save"), (torch.serialization, "_load")
"""Inside `torch.save` and `torch.load`. Pickling a tensor takes another path."""


def note_resuming(recorder: Recorder, *, is_early: bool) -> None:
    """`is_early` says that the program cannot have called `torch.load` yet."""
    facts = recorder.facts
    if is_early:
        facts["has_loaded"] = 0

    def saved(*_: Any, **__: Any) -> None:
        if recorder.step != facts.get("torch_saved_step", 0) and not _is_in_a_collective():
            facts["torch_saved_step"] = recorder.step
            recorder.on_news()

    def loaded(*_: Any, **__: Any) -> None:
        if not (facts.get("has_loaded") or _is_in_a_collective()):
            facts["has_loaded"] = 1

    def restored(self: Any, state_dict: Any) -> None:
        step = next(iter(state_dict["state"].values()))["step"]
        # Reading a device's tensor would wait for the device.
        if not isinstance(step, torch.Tensor) or (type(step) is torch.Tensor and step.is_cpu):
            facts["resumed_step"] = min(max(int(step), 0), 2**53)

    restore = torch.optim.Optimizer, "load_state_dict", _followed_by(restored)
    wrap((*_SAVE, _followed_by(saved)), (*_LOAD, _followed_by(loaded)), restore, recursively=False)


def _followed_by(note: Function) -> Callable[[Function], Function]:
    _torch.never_compile(note, recursively=True)

    def make(original: Function) -> Function:
        @functools.wraps(original)
        def noted(*args: Any, **options: Any) -> Any:
            try:
                result = original(*args, **options)
            except Exception as error:
                leave_out_this_frame(error)
                raise
            with contextlib.suppress(Exception):  # not every optimizer counts its steps
                note(*args, **options)
            return result

        return noted

    return make


def _is_in_a_collective() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename.endswith("distributed_c10d.py") for frame, _ in frames)
