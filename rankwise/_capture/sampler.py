"""Samples the training thread's stack, which gives each account its lines, and whether its device is idle."""

import functools
import os
import random
import sys
import time
from collections.abc import Callable
from time import perf_counter_ns as now
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from rankwise._capture.probe import Probe
from rankwise._capture.training import Training
from rankwise._capture.waits import FUNCTIONS, Wait, wait_at
from rankwise._common import stacks
from rankwise.accelerator._torch import GRAPH_FILES
from rankwise.logging._recording.step_builder import Sample

_EARLY_PAUSE_NS, _PAUSE_NS, _EARLY_NS = 25e6, 100e6, 20e9  # a short job needs its samples quickly
# On a device, the samples measure idle time. Their pauses begin short, and grow with the time since warmup.
_DEVICE_PAUSE_NS, _AGE_IN_PAUSES, _WARMUP_STEPS = 6e6, 2000, 2
_LATE_NS, _SECOND_LOOK_SECONDS = 1e6, 0.0002
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")

# What a frame shows the thread to be in. Of a stack's kinds, the one that comes first here counts.
_KINDS = "compile", "checkpoint", "model", "torch", "other"
_TORCH_FILES = {
    "compile": ("_dynamo/convert_frame.py", "_inductor/compile_fx.py"),
    "checkpoint": ("distributed/checkpoint/",),
    "model": ("_dynamo/", "_functorch/", *GRAPH_FILES),
    "torch": ("nn/", "autograd/function.py", "amp/", "optim/"),
}
_FUNCTIONS = {"forward": "model", "_call_impl": "model"}
_SAVING = {"save_file", "save_pretrained", "save_checkpoint", "_save_checkpoint", "save_state", "save_model"}
"""As safetensors, transformers, Lightning, DeepSpeed and Accelerate name it."""
_PASSING_ON = "__torch_function__", "__torch_dispatch__"
_Line = tuple[str, int, str]


class _Place(NamedTuple):
    line: _Line | None = None
    """The user's innermost."""
    caller: _Line | None = None
    """The same outside any model."""
    library: str = ""
    kind: str = "unseen"
    instruction: tuple[CodeType, int] | None = None
    """The innermost, unless it is an optimizer's, which reads its step counts from tensors on the host."""
    wait: Wait | None = None
    """If it is inside one of torch's functions that wait."""


class Sampler(Probe):
    loss = "findings have no lines"

    def __init__(self, training: Training, collected_ns: Callable[[], int]) -> None:
        self._training, self._collected_ns, self._chance = training, collected_ns, random.Random()
        training.on_step.append(self._after_step)
        self.start()

    def start(self) -> None:
        self._began = self._sampled = self._due = self._collected = self._warm_since = 0

    after_fork = start

    def _after_step(self, step: int) -> None:
        if not self._warm_since and step >= _WARMUP_STEPS:
            self._warm_since = now()

    def poll(self) -> float:
        training, timer, may_look = self._training, self._training.timer, stacks.may_sample()
        if not may_look and timer is None:
            return _PAUSE_NS / 1e8
        line, caller, library, kind, *_ = place = self._look() if may_look else _Place()
        moment, idle = now(), timer is None or (timer.is_idle() if training.has_one_device else None)
        collected = self._collected_ns() - self._collected
        # The collector holds the GIL, so a sample that falls due during a collection is taken just after it.
        in_collection = collected >= moment - self._due >= _LATE_NS
        if self._began:
            where = training.worker_line or (stacks.place(*line) if line else "")
            library *= not training.worker_line
            wait = self._wait(place, moment, idle) if timer and not in_collection else Wait()
            ns, kind = (
                (collected, "gc") if in_collection else (max(moment - self._sampled - collected, 0), kind)
            )
            called_at = stacks.place(*caller) if caller else ""
            training.builder.samples.append(
                Sample(moment, ns, where, library, kind, idle, called_at, wait.kind, wait.call)
            )
        self._began, self._collected = self._began or moment, self._collected + collected
        mean = _EARLY_PAUSE_NS if moment - self._began < _EARLY_NS else _PAUSE_NS
        if timer and timer.tells_idle and self._warm_since:
            mean = min(max((moment - self._warm_since) / _AGE_IN_PAUSES, _DEVICE_PAUSE_NS), _PAUSE_NS)
        # Random pauses cannot fall into step with the program. A collection's end is no random moment.
        pause = int(mean * self._chance.uniform(0.5, 1.5))
        self._sampled = moment - int(pause * self._chance.random() * in_collection)
        self._due = self._sampled + pause
        return max(self._due - now(), 0) / 1e9

    def _look(self) -> _Place:
        return _locate(stacks.current_frames().get(self._training.thread.ident or 0))

    def _wait(self, place: _Place, moment: int, idle: bool | None) -> Wait:
        """A thread that had to be made to give up the GIL was running Python code, wherever it stopped."""
        wait = place.wait or (wait_at(*place.instruction) if place.instruction else Wait())
        was_forced = moment - self._due >= sys.getswitchinterval() * 1e9
        if wait.kind and not place.wait and (wait.may_be_brief or was_forced):
            time.sleep(_SECOND_LOOK_SECONDS)
            if self._look().instruction != place.instruction:
                return Wait()
        if wait.call == "cpu()" and not idle:  # the copy has yet to begin
            return wait._replace(kind="sync")
        return Wait() if wait.kind == "sync" and wait.may_be_brief and idle else wait


def _locate(frame: FrameType | None) -> _Place:
    """Nothing here may release the GIL: the thread would run on, and the frames keep its tensors alive."""
    line, caller, library, kind, wait = None, None, "", len(_KINDS) - 1, None
    while frame is not None and frame.f_code.co_name in _PASSING_ON and frame.f_back is not None:
        frame = frame.f_back
    is_told = frame is not None and not frame.f_code.co_filename.startswith(f"{_TORCH}optim")
    instruction = (frame.f_code, frame.f_lasti) if frame and is_told else None
    while frame is not None:
        code = frame.f_code
        is_users, function, own = _describe(code.co_filename, code.co_name)
        if is_users and caller is None:
            caller = code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name
            line = line or caller
        elif line is None:
            library, wait = library or function, FUNCTIONS.get(code.co_name, wait)
        caller = None if _KINDS[own] == "model" else caller
        kind, frame = min(kind, own), frame.f_back
    return _Place(line, caller, "" if _KINDS[kind] == "model" else library, _KINDS[kind], instruction, wait)


@functools.lru_cache(8192)
def _describe(filename: str, function: str) -> tuple[bool, str, int]:
    package = stacks.package_of(filename)
    is_users, is_library = stacks.is_users(filename), package not in ("", "torch", "rankwise")
    in_torch = (
        kind for kind, files in _TORCH_FILES.items() if filename.removeprefix(_TORCH).startswith(files)
    )
    kind = "checkpoint" if is_library and function in _SAVING else _FUNCTIONS.get(function, "other")
    kinds = kind, *(in_torch if filename.startswith(_TORCH) else ())
    name = f"{package}'s {function}" if is_library and not function.startswith("<") else ""
    return is_users, name, min(map(_KINDS.index, kinds))
