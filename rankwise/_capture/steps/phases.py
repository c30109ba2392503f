"""Marks where each step and each of its phases ends, through hooks in torch.

The data loader, the backward pass and the optimizer are observed directly. Modules get no hook, since that
would slow every layer and change what torch.compile traces. Instead, a stretch between those phases is a
forward pass if autograd's graph grew during it.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns as now
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise._capture.calls.completion import CompletionTracker
from rankwise._capture.calls.device.clock import Timestamp
from rankwise._capture.calls.device.timer import DeviceTimer
from rankwise._capture.patching import Function, Undo, wrap
from rankwise._capture.steps import _torch
from rankwise._common import stacks
from rankwise.logging._model.profile import BACKWARD, FORWARD, INPUT, OPTIMIZER, OTHER
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._recording.step_builder import Boundary

NOT_SPLIT = "steps are not split into phases"
_MAX_UNREAD = 2**14
_MAX_STEPS_WITHOUT_LEAD = 8


class PhaseMarker:
    """It follows one thread: the main one, or the one that steps the optimizer."""

    def __init__(
        self, recorder: Recorder, tracker: CompletionTracker, on_training: Callable[[str | None], None]
    ) -> None:
        self.active = False
        self.marks: deque[tuple[Boundary, Timestamp | None]] = deque(maxlen=_MAX_UNREAD)
        self.thread = threading.main_thread()
        self.timer: DeviceTimer | None = None
        self.has_steps = False
        self.worker_line: str | None = None
        """While a batch is awaited from worker processes, which are not sampled: their dataset's function."""
        self._recorder, self._tracker, self._on_training = recorder, tracker, on_training
        self._phase, self._graph_size = OTHER, _torch.graph_size()
        self._has_loader = self._backward_since_step = self._trains = self._steps_are_marked = False
        self._lead, self._steps_without_lead, self._inferred_steps = 0, 0, 0

    def install(self) -> Undo:
        with contextlib.ExitStack() as undo:
            undo.callback(
                wrap(*((owner, name, self._loading) for owner, name in _torch.LOADING), recursively=False)
            )
            undo.callback(wrap((*_torch.BACKWARD, self._backward), recursively=False))
            for register, hook in (
                (register_optimizer_step_pre_hook, self._before_optimizer),
                (register_optimizer_step_post_hook, self._after_optimizer),
            ):
                undo.callback(register(_torch.optimizer_hook(self._guarded(hook))).remove)
            return undo.pop_all().close

    def _guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        def run(*args: Any) -> None:
            try:
                if self.active:
                    function(*args)
            except Exception as error:
                self._tracker.observer.warn_once(NOT_SPLIT, error)

        return _torch.never_compiled(run)

    # Phases

    def _loading(self, original: Function) -> Function:
        return self._as_phase(original, INPUT)

    def _backward(self, original: Function) -> Function:
        return self._as_phase(original, BACKWARD)

    def _as_phase(self, original: Function, phase: int) -> Function:
        enter, leave = self._guarded(self._enter), self._guarded(self._leave)

        @functools.wraps(original, updated=())
        def observed(*args: Any, **options: Any) -> Any:
            outer, batches = self._phase, 0
            if outer in (INPUT, BACKWARD) or get_ident() != self.thread.ident or is_compiling():
                return original(*args, **options)
            enter(phase, args[0] if args else None)
            try:
                result = original(*args, **options)
                batches = int(original.__name__ == "__next__" if phase == INPUT else not self._has_loader)
                return result
            finally:
                leave(outer, batches)

        return observed

    def _enter(self, phase: int, subject: Any) -> None:
        self._mark(phase)
        if phase == BACKWARD:
            self._backward_since_step = self._trains = True
            self._on_training(subject[0].device.type if isinstance(subject[0], torch.Tensor) else None)
        else:
            self._has_loader = True
            code = _torch.code_in_workers(subject)
            self.worker_line = code and _first_line(code)

    def _leave(self, outer: int, batches: int) -> None:
        self._mark(outer, batches)
        self.worker_line = None

    def _mark(self, next_phase: int, batches: int = 0, closes: int | None = None) -> None:
        """End the stretch that is under way."""
        ended, self._phase = self._phase, next_phase
        graph_size, self._graph_size = self._graph_size, _torch.graph_size()
        # Lightning and L-BFGS run the forward pass inside the optimizer's step.
        if ended in (OTHER, OPTIMIZER) and (
            self._graph_size != graph_size or (ended == OTHER and not self._trains)
        ):
            ended = FORWARD
        without_core = 0 if closes is None else _time_without_core(self.thread)
        stamp = self.timer.mark() if self.timer and self.timer.trusts_handles else None
        self.marks.append((Boundary(host := now(), host, ended, batches, closes, True, without_core), stamp))

    def end_slice(self) -> None:
        """On any thread. A program that has no steps is cut into slices of time instead."""
        phase, without_core = self._phase, _time_without_core(self.thread)
        boundary = Boundary(
            host := now(), host, FORWARD if phase == OTHER else phase, 0, 0, False, without_core
        )
        self.marks.append((boundary, None))

    # Steps

    def _before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if _torch.backward_pass() >= 0:  # it is fused into the backward pass
            return
        if get_ident() != self.thread.ident:
            self.thread = threading.current_thread()
        if (
            self.timer is None
            and (parameters := optimizer.param_groups[0]["params"])
            and not parameters[0].is_cpu
        ):
            self.timer = self._tracker.timer_for(parameters[0].device)
        self._mark(OPTIMIZER)

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """One optimizer ends a step, if a backward pass came first: ZeRO steps it once for each group."""
        if _torch.backward_pass() >= 0:
            return
        is_new = self._backward_since_step or not self._trains
        self._steps_without_lead += is_new and id(optimizer) != self._lead
        if not self._lead or self._steps_without_lead > _MAX_STEPS_WITHOUT_LEAD:
            self._lead = id(optimizer)
        if is_new and id(optimizer) == self._lead and not self._steps_are_marked:
            self._inferred_steps += 1
            self._end_step()
        else:
            self._mark(OTHER)

    def mark_step(self) -> None:
        """The program's own `step()`. Once it has been called, optimizers no longer end steps."""
        inferred, self._inferred_steps, self._steps_are_marked = self._inferred_steps, 0, True
        if inferred:  # the last of them stands for this step
            self._recorder.uncount_steps(inferred - 1)
        elif self.active and get_ident() == self.thread.ident:
            self._guarded(self._end_step)()
        else:
            self._recorder.step += 1

    def _end_step(self) -> None:
        self._recorder.step += 1
        self.has_steps, self._backward_since_step, self._steps_without_lead = True, False, 0
        self._mark(OTHER, closes=self._recorder.step - 1)


@functools.lru_cache(64)
def _first_line(code: Any) -> str | None:
    is_users = stacks.is_users(code.co_filename)
    return stacks.place(code.co_filename, code.co_firstlineno, code.co_name) if is_users else None


def _time_without_core(thread: threading.Thread) -> int:
    """How long the thread has waited for a core, in nanoseconds; 0 where the system does not tell."""
    # After a fork, the main thread's `native_id` is still its parent's.
    thread_id = os.getpid() if thread is threading.main_thread() else thread.native_id
    try:
        descriptor = os.open(f"/proc/self/task/{thread_id}/schedstat", os.O_RDONLY)
    except OSError:
        return 0
    try:
        return int(os.read(descriptor, 100).split()[1])
    finally:
        os.close(descriptor)
