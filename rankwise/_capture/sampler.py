"""Samples the training thread's stack, which gives each account its lines."""

import functools
import math
import os
import random
from collections.abc import Callable
from time import perf_counter_ns as now
from types import FrameType

import torch

from rankwise._capture.probe import Probe
from rankwise._capture.training import Training
from rankwise._common import stacks
from rankwise.logging._recording.step_builder import Sample

_EARLY_PAUSE_NS, _PAUSE_NS, _EARLY_NS = 25e6, 100e6, 20e9  # a short job needs its samples quickly
_LATE_NS = 1e6
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")

# What a frame shows the thread to be in. Of a stack's kinds, the one that comes first here counts.
_KINDS = "compile", "checkpoint", "model", "torch", "other"
_TORCH_FILES = {
    "compile": ("_dynamo/convert_frame.py", "_inductor/compile_fx.py"),
    "checkpoint": ("distributed/checkpoint/",),
    "model": ("_dynamo/", "_functorch/", "cuda/graphs.py", "xpu/graphs.py"),
    "torch": ("nn/", "autograd/function.py", "amp/", "optim/"),
}
_FUNCTIONS = {"forward": "model", "_call_impl": "model"}
_SAVING = {"save_file", "save_pretrained", "save_checkpoint", "_save_checkpoint", "save_state", "save_model"}
"""As safetensors, transformers, Lightning, DeepSpeed and Accelerate name it."""
_Line = tuple[str, int, str]


class Sampler(Probe):
    loss = "findings have no lines"

    def __init__(self, training: Training, collected_ns: Callable[[], int]) -> None:
        self._training, self._collected_ns, self._chance = training, collected_ns, random.Random()
        self.start()

    def start(self) -> None:
        self._began = self._sampled = self._due = self._collected = 0

    after_fork = start

    def poll(self) -> float:
        if not stacks.may_sample():
            return math.inf
        training, timer = self._training, self._training.timer
        line, caller, library, kind = _locate(stacks.current_frames().get(training.thread.ident or 0))
        moment, collected = now(), self._collected_ns() - self._collected
        # The collector holds the GIL, so a sample that falls due during a collection is taken just after it.
        in_collection = collected >= moment - self._due >= _LATE_NS
        if self._began:
            where = training.worker_line or (stacks.place(*line) if line else "")
            library *= not training.worker_line
            idle = timer is None or (timer.trusts_handles and timer.is_idle())
            ns, kind = (
                (collected, "gc") if in_collection else (max(moment - self._sampled - collected, 0), kind)
            )
            training.builder.samples.append(
                Sample(moment, ns, where, library, kind, idle, stacks.place(*caller) if caller else "")
            )
        self._began, self._collected = self._began or moment, self._collected + collected
        mean = _EARLY_PAUSE_NS if moment - self._began < _EARLY_NS else _PAUSE_NS
        # Random pauses cannot fall into step with the program. A collection's end is no random moment.
        pause = int(mean * self._chance.uniform(0.5, 1.5))
        self._sampled = moment - int(pause * self._chance.random() * in_collection)
        self._due = self._sampled + pause
        return (self._due - moment) / 1e9


def _locate(frame: FrameType | None) -> tuple[_Line | None, _Line | None, str, str]:
    """The user's innermost line, the same outside any model, the library function, and the stack's kind.

    Nothing here may release the GIL. The thread would run on, and the frames would keep its tensors alive.
    """
    line, caller, library, kind = None, None, "", len(_KINDS) - 1
    while frame is not None:
        code = frame.f_code
        is_users, function, own = _describe(code.co_filename, code.co_name)
        if is_users and caller is None:
            caller = code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name
            line = line or caller
        elif line is None:
            library = library or function
        caller = None if _KINDS[own] == "model" else caller
        kind, frame = min(kind, own), frame.f_back
    return line, caller, "" if _KINDS[kind] == "model" else library, _KINDS[kind]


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
