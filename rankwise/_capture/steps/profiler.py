"""The thread that samples the training thread's stack, and adds finished steps to the rank's history."""

import os
import random
import threading
from collections.abc import Callable
from time import perf_counter_ns as now
from types import FrameType

import torch

from rankwise._capture.calls.completion import CompletionTracker
from rankwise._capture.patching import Undo
from rankwise._capture.probe import Probe
from rankwise._capture.steps.phases import NOT_SPLIT, PhaseMarker
from rankwise._common import stacks
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._recording.step_builder import Sample, StepBuilder

_EARLY_SAMPLE_SECONDS, _SAMPLE_SECONDS, _EARLY_NS = 0.025, 0.1, 20e9  # a short job needs its samples quickly
_SLICE_NS, _BUILD_NS, _HEALTH_NS = 0.25e9, 1e9, 10e9
_TIMEOUT_SECONDS = 1.0
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_MODEL_CODE = tuple(
    _TORCH + name for name in ("nn/", "_dynamo/", "_functorch/", "autograd/", "amp/", "optim/")
)


class Profiler(Probe):
    loss = NOT_SPLIT

    def __init__(
        self, recorder: Recorder, tracker: CompletionTracker, on_training: Callable[[str | None], None]
    ) -> None:
        self.marker = PhaseMarker(recorder, tracker, on_training)
        self._recorder, self._tracker, self._builder = recorder, tracker, StepBuilder()
        self._on_training = on_training
        self._remove_hooks: Undo = lambda: None
        self._building, self._chance = threading.Lock(), random.Random()
        self._began = self._sampled = self._sliced = self._built = self._checked = 0

    def start(self) -> None:
        self.marker = PhaseMarker(self._recorder, self._tracker, self._on_training)
        self._builder, self._began = StepBuilder(), 0
        self._remove_hooks = self.marker.install()
        self.marker.active, self._recorder.on_finished = True, self._builder.finished_calls.append

    def stop(self) -> None:
        self.build()
        self.marker.active, self._recorder.on_finished = False, None
        self._remove_hooks()

    def after_fork(self) -> None:
        self._building, self.marker.timer, self.marker.thread = (
            threading.Lock(),
            None,
            threading.main_thread(),
        )
        self.marker.marks.clear()

    def poll(self) -> float:
        marker, samples = self.marker, stacks.may_sample()
        if not self._began:
            self._began = self._sampled = self._sliced = self._built = now()
        marker.timer = marker.timer or next(iter(self._tracker.devices), None)
        self._sampled = sampled = self._sample(self._sampled) if samples else now()
        if not marker.has_steps and sampled - self._sliced >= _SLICE_NS:
            marker.end_slice()
            self._sliced = sampled
        if sampled - self._built >= _BUILD_NS or len(marker.marks) > 4096:
            self.build(background=True)
            self._built = sampled
        if marker.timer and sampled - self._checked >= _HEALTH_NS:
            self._recorder.health, self._checked = marker.timer.health(), sampled
        mean = _EARLY_SAMPLE_SECONDS if now() - self._began < _EARLY_NS else _SAMPLE_SECONDS
        # Random intervals cannot fall into step with the program.
        return mean * self._chance.uniform(0.5, 1.5) if samples else _SLICE_NS / 1e9

    def _sample(self, previous: int) -> int:
        marker = self.marker
        line, in_model = _locate(stacks.current_frames().get(marker.thread.ident or 0))
        moment, timer = now(), marker.timer
        where = marker.worker_line or (stacks.place(*line) if line else "")
        idle = timer is None or (not in_model and timer.trusts_handles and timer.is_idle())
        self._builder.samples.append(Sample(moment, moment - previous, where, in_model, idle))
        return moment

    def build(self, background: bool = False, final: bool = False) -> None:
        """Add the steps that have ended, on the device too, to the history. It waits for nothing."""
        marker, timer = self.marker, self.marker.timer
        if not marker.active or not self._building.acquire(timeout=_TIMEOUT_SECONDS):
            return
        try:
            if not (background or marker.has_steps):
                marker.end_slice()
            self._tracker.poll(background=background)
            for _ in range(len(marker.marks)):
                boundary, stamp = marker.marks[0]
                if stamp is not None and timer is not None:
                    if stamp.at is None:
                        break
                    boundary = boundary._replace(at=stamp.at + timer.clock.offset)
                marker.marks.popleft()
                self._builder.add(boundary)
            if timer is not None:  # so that every call that ended before those boundaries has its times
                self._tracker.poll(background=background)
            rows, lines = self._builder.build(self._recorder.unfinished())
            # Where the device cannot be marked, the host's times would mislead.
            if len(rows) and (timer is None or timer.trusts_handles):
                self._recorder.add_steps(rows, lines, on_device=timer is not None)
        except Exception as error:
            self._tracker.observer.warn_once(NOT_SPLIT, error)
        finally:
            self._building.release()


def _locate(frame: FrameType | None) -> tuple[tuple[str, int, str] | None, bool]:
    """The innermost line of the user's on a stack, and whether the stack is inside a model.

    Nothing here may release the GIL. The thread would run on, and the frames would keep its tensors alive.
    """
    line, in_model = None, False
    while frame is not None and not (line and in_model):
        code = frame.f_code
        if line is None and stacks.is_users(code.co_filename):
            line = code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name
        in_model = in_model or code.co_name == "forward" or code.co_filename.startswith(_MODEL_CODE)
        frame = frame.f_back
    return line, in_model
