"""The thread that samples the training thread's stack, and adds finished steps to the rank's history."""

import os
import random
import threading
from time import perf_counter_ns as now
from types import FrameType

import torch

from rankwise._capture.calls.completion import CompletionTracker
from rankwise._capture.calls.hooks import Undo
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


class Profiler:
    """Runs while a job logs every call. A call that is filtered out would look like computing."""

    def __init__(self, recorder: Recorder, tracker: CompletionTracker) -> None:
        self.marker = PhaseMarker(recorder, tracker)
        self._recorder, self._tracker, self._builder = recorder, tracker, StepBuilder()
        self._remove_hooks: Undo | None = None
        self._thread: threading.Thread | None = None
        self._stopping, self._building = threading.Event(), threading.Lock()
        self._began = now()

    def start(self) -> None:
        if self._thread is None:
            self._stop_marking()
            self.marker, self._builder = PhaseMarker(self._recorder, self._tracker), StepBuilder()
            self._remove_hooks = self.marker.install()
            self.marker.active, self._recorder.on_finished = True, self._builder.finished_calls.append
            self._stopping = threading.Event()
            self._thread = threading.Thread(target=self._run, name="rankwise-profiler", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stopping.set()
            thread.join(_TIMEOUT_SECONDS)
            self.build()
            self._stop_marking()

    def _stop_marking(self) -> None:
        remove, self._remove_hooks = self._remove_hooks, None
        self.marker.active, self._recorder.on_finished = False, None
        if remove is not None:
            remove()

    def after_fork(self) -> None:
        """A child has no such thread, and must not touch its parent's device."""
        self._thread, self._building, self.marker.active = None, threading.Lock(), False

    def _run(self) -> None:
        marker, stopping, chance = self.marker, self._stopping, random.Random()
        samples = stacks.may_sample()
        sampled = sliced = built = now()
        checked = 0
        try:
            while True:
                mean = _EARLY_SAMPLE_SECONDS if now() - self._began < _EARLY_NS else _SAMPLE_SECONDS
                # Random intervals cannot fall into step with the program.
                if stopping.wait(mean * chance.uniform(0.5, 1.5) if samples else _SLICE_NS / 1e9):
                    return
                marker.timer = marker.timer or next(iter(self._tracker.devices), None)
                sampled = self._sample(sampled) if samples else now()
                if not marker.has_steps and sampled - sliced >= _SLICE_NS:
                    marker.end_slice()
                    sliced = sampled
                if sampled - built >= _BUILD_NS or len(marker.marks) > 4096:
                    self.build(background=True)
                    built = sampled
                if marker.timer and sampled - checked >= _HEALTH_NS:
                    self._recorder.health, checked = marker.timer.health(), sampled
        except Exception as error:
            self._tracker.observer.warn_once(NOT_SPLIT, error)

    def _sample(self, previous: int) -> int:
        marker = self.marker
        line, in_model = _locate(stacks.current_frames().get(marker.thread.ident or 0))
        moment, timer = now(), marker.timer
        where = marker.worker_line or (stacks.place(*line) if line else "")
        idle = timer is None or (not in_model and timer.trusts_handles and timer.is_idle())
        self._builder.samples.append(Sample(moment, moment - previous, where, in_model, idle))
        return moment

    def build(self, background: bool = False) -> None:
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
