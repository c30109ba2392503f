"""Tells the marker what the training thread does, through wrappers and hooks in torch."""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns as now
from types import CodeType, FrameType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwise._capture.patching import Function, Undo, leave_out_this_frame, wrap
from rankwise._capture.steps import _torch
from rankwise._capture.steps.marker import Marker
from rankwise._common.stacks import is_ours
from rankwise.accelerator._torch import graph_classes

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_BRIEF_NS = 100_000
_MAX_SITES = 1024


class Hooks:
    def __init__(self, marker: Marker, on_error: Callable[[Exception], None]) -> None:
        self.active = False
        self._marker, self._on_error = marker, on_error
        self._sites: dict[tuple[CodeType, int], int] = {}
        """A number for each place that switches gradients off; 0 for those inside torch or inside a model."""
        self._brief: set[int] = set()
        self._off: tuple[int, int] | None = None
        """While gradients are off: where and when that began."""

    def install(self) -> Undo:
        marker, guarded, self._off = self._marker, self.guarded, None
        phases: list[Any] = [
            *((*place, self._phase(marker.before_batch, marker.after_batch)) for place in _torch.LOADING),
            (*_torch.BACKWARD, self._phase(marker.before_backward, marker.after_backward)),
            (torch, "save", self._saving),
            (*_torch.SAVE_TRACEBACK, self._tracing),
            *((*place, self._grad_mode) for place in _torch.GRAD_MODES),
            (torch.amp.GradScaler, "step", self._scaler_step),
        ]
        for graph in graph_classes():
            phases += [
                (graph, "capture_begin", self._around(marker.begin_capture, None)),
                (graph, "capture_end", self._around(None, marker.end_capture)),
                (graph, "replay", self._around(marker.before_replay, marker.after_replay)),
            ]
        with contextlib.ExitStack() as undo:
            undo.callback(wrap(*phases, recursively=False))
            for register, hook in (
                (register_optimizer_step_pre_hook, marker.before_optimizer),
                (register_optimizer_step_post_hook, marker.after_optimizer),
            ):
                undo.callback(register(_torch.optimizer_hook(guarded(hook))).remove)
            return undo.pop_all().close

    def guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        def run(*args: Any) -> None:
            try:
                if self.active:
                    function(*args)
            except Exception as error:
                self._on_error(error)

        return _torch.never_compiled(run)

    def _phase(self, before: Function, after: Function) -> Callable[[Function], Function]:
        marker, enter, leave = self._marker, self.guarded(before), self.guarded(after)

        def make(original: Function) -> Function:
            gives_batch = original.__name__ == "__next__"

            @functools.wraps(original, updated=())
            def observed(*args: Any, **options: Any) -> Any:
                outer, result = marker.account, None
                is_phase = outer not in ("input", "backward") and get_ident() == marker.thread_id
                if is_phase := is_phase and not is_compiling():
                    enter(args)
                try:
                    result = original(*args, **options)
                    return result
                except Exception as error:
                    leave_out_this_frame(error)
                    raise
                finally:
                    if is_phase:
                        leave("other" if outer == "start_up" else outer, result if gives_batch else None)

            return observed

        return make

    def _saving(self, original: Function) -> Function:
        """torch itself calls `save` to pickle a tensor, as in an object collective."""
        observed = self._phase(
            lambda _: self._marker.mark("checkpoint"), lambda outer, _: self._marker.mark(outer)
        )(original)

        @functools.wraps(original)
        def save(*args: Any, **options: Any) -> Any:
            caller = sys._getframe().f_back  # as an exit handler it has none
            is_inner = caller and caller.f_code.co_filename.startswith(_TORCH)
            try:
                return (original if is_inner else observed)(*args, **options)
            except Exception as error:
                leave_out_this_frame(error)
                raise

        save.__module__ = "torch"  # where pickle must find this very function
        return save

    def _tracing(self, original: Function) -> Function:
        """Samples would miss much of this, since it holds the GIL. The traceback stays as it would be."""

        @functools.wraps(original)
        def format_stack() -> list[str]:
            began, lines = now(), original()
            self._marker.tracing_ns += now() - began
            return [line for line in lines if __file__ not in line]

        return format_stack

    def _around(self, before: Function | None, after: Function | None) -> Callable[[Function], Function]:
        enter, leave = (self.guarded(own or (lambda _: None)) for own in (before, after))

        def make(original: Function) -> Function:
            @functools.wraps(original)
            def observed(graph: Any, *args: Any, **options: Any) -> Any:
                if get_ident() != self._marker.thread_id:
                    return original(graph, *args, **options)
                enter(graph)
                try:
                    return original(graph, *args, **options)
                finally:
                    leave(graph)

            return observed

        return make

    def _scaler_step(self, original: Function) -> Function:
        """After an overflow it skips the optimizer, and the iteration has ended all the same."""
        after = self.guarded(self._marker.after_optimizer)

        @functools.wraps(original)
        def step(scaler: Any, optimizer: Any, *args: Any, **options: Any) -> Any:
            try:
                result = original(scaler, optimizer, *args, **options)
            except Exception as error:
                leave_out_this_frame(error)
                raise
            if get_ident() == self._marker.thread_id:
                after(optimizer)
            return result

        return step

    def _grad_mode(self, original: Function) -> Function:
        """This is a hot path: a sharded model switches gradients off hundreds of times in a step."""
        marker, changed, has_gradients = self._marker, self.guarded(self._on_grad_mode), torch.is_grad_enabled

        @functools.wraps(original)
        def observed(*args: Any, **options: Any) -> Any:
            try:
                result = original(*args, **options)
            except Exception as error:
                leave_out_this_frame(error)
                raise
            if has_gradients() == (self._off is not None) and get_ident() == marker.thread_id:
                changed(sys._getframe().f_back or sys._getframe())
            return result

        return observed

    def _on_grad_mode(self, frame: FrameType) -> None:
        """A block that was very brief the last time is not worth two marks."""
        if self._off is not None:
            (left, since), self._off = self._off, None
            (self._brief.add if now() - since < _BRIEF_NS else self._brief.discard)(left)
            self._marker.end_evaluation()
        elif self._marker.account == "other" and not is_compiling():
            while frame.f_code.co_filename.endswith(_torch.GRAD_MODE_FILES) and frame.f_back:
                frame = frame.f_back
            if (site := self._sites.get(key := (frame.f_code, frame.f_lasti))) is None:
                site = self._new_site(key, frame)
            if site:
                if site not in self._brief:
                    self._marker.begin_evaluation(site)
                self._off = site, now()

    def _new_site(self, key: tuple[CodeType, int], frame: FrameType) -> int:
        """A frozen part of a model runs without gradients too, and belongs to the forward pass."""
        if len(self._sites) >= _MAX_SITES:
            return 0
        in_model = any(own.f_code is _torch.MODULE_CALL for own, _ in traceback.walk_stack(frame))
        is_inner = in_model or key[0].co_filename.startswith(_TORCH) or is_ours(key[0].co_filename)
        return self._sites.setdefault(key, 0 if is_inner else len(self._sites) + 1)
