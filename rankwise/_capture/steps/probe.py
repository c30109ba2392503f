"""The probe of steps: it installs the hooks, and adds what they have marked to the rank's ledger."""

import threading
from collections.abc import Callable
from time import perf_counter_ns as now

from rankwise._capture.calls.completion import CompletionTracker
from rankwise._capture.patching import Undo
from rankwise._capture.probe import Probe
from rankwise._capture.steps import _torch
from rankwise._capture.steps.hooks import Hooks
from rankwise._capture.steps.marker import Marker
from rankwise._capture.training import Training
from rankwise._common import process
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._recording.step_builder import StepBuilder

_SLICE_SECONDS, _BUILD_NS = 0.25, 1e9
_TIMEOUT_SECONDS = 1.0


class StepProbe(Probe):
    loss = "steps are not split into phases"

    def __init__(
        self,
        training: Training,
        recorder: Recorder,
        tracker: CompletionTracker,
        collected_ns: Callable[[], tuple[int, int]],
        on_training: Callable[[str | None], None],
    ) -> None:
        self._training, self._recorder, self._tracker = training, recorder, tracker
        self._marker = Marker(training, recorder, tracker, collected_ns, on_training)
        self._hooks = Hooks(self._marker, self._warn)
        self._mark_step = self._hooks.guarded(self._marker.mark_step)
        tracker.around_launch = self._hooks.guarded(self._marker.around_launch)
        self._remove_hooks: Undo = lambda: None
        self._building, self._has_started = threading.Lock(), False
        self._built = self._first_step = 0

    def start(self) -> None:
        is_early = not (self._has_started or process.is_interactive() or _torch.graph_size())
        self._begin(now() - process.age_ns() if is_early else None)
        self._remove_hooks, self._hooks.active, self._has_started = self._hooks.install(), True, True

    def _begin(self, since: int | None) -> None:
        self._training.builder, self._first_step = StepBuilder(), self._recorder.step
        self._recorder.on_finished = self._training.builder.finished_calls.append
        self._marker.begin(since)

    def stop(self) -> None:
        self.build(final=True)
        self._hooks.active, self._recorder.on_finished = False, None
        self._remove_hooks()

    def after_fork(self) -> None:
        self._building, self._training.timer = threading.Lock(), None
        if self._hooks.active:
            self._begin(now())

    def mark_step(self) -> None:
        if self._hooks.active:
            self._mark_step()
        else:
            self._recorder.step += 1

    def poll(self) -> float:
        training = self._training
        training.timer = training.timer or next(iter(self._tracker.devices), None)
        if self._is_sliced():
            self._marker.cut()
        has_steps = self._recorder.step > self._first_step
        if not has_steps or now() - self._built >= _BUILD_NS or len(self._marker.marks) > 2048:
            self._built = now()
            self.build(background=True)
        return _SLICE_SECONDS

    def _is_sliced(self) -> bool:
        """A program that has no steps is cut into slices of time instead."""
        return self._recorder.step == self._first_step and not self._marker.trains

    def build(self, background: bool = False, final: bool = False) -> None:
        """Add the stretches that have ended, on the device too, to the ledger. It waits for nothing."""
        marks, timer, builder = self._marker.marks, self._training.timer, self._training.builder
        if not self._hooks.active or not self._building.acquire(timeout=_TIMEOUT_SECONDS):
            return
        try:
            if final or (not background and self._is_sliced()):
                self._marker.cut()
            self._tracker.poll(background=background)
            for _ in range(len(marks)):
                boundary, stamp = marks[0]
                if stamp is not None and timer is not None:
                    if stamp.at is not None:
                        boundary = boundary._replace(at=stamp.at + timer.clock.offset)
                    elif not final:
                        break
                builder.boundaries.append(boundary)
                marks.popleft()
            if timer is not None:  # so that every call that ended before those boundaries has its times
                self._tracker.poll(background=background)
            on_device, is_sampled = timer is not None, timer is not None and not timer.trusts_handles
            unfinished = self._recorder.unfinished()
            rows, lines = builder.build(unfinished, on_device=on_device, final=final, is_sampled=is_sampled)
            # Such a device times only a program that trains, and the host's times alone would mislead.
            if len(rows) and (self._marker.trains or not is_sampled):
                self._recorder.facts |= builder.pace.facts() | ({"sampled_steps": 1} if is_sampled else {})
                self._recorder.add_steps(rows, lines, on_device=on_device)
        except Exception as error:
            self._warn(error)
        finally:
            self._building.release()

    def _warn(self, error: Exception) -> None:
        self._tracker.observer.warn_once(self.loss, error)
