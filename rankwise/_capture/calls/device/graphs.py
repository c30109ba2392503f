"""Logs the calls in a captured device graph each time that it is replayed, and not as it is captured.

A capture communicates nothing, and ranks need not capture together: under `reduce-overhead`, one rank warms
up or records a graph for a new shape while its peers replay theirs. So only replays can be numbered alike.
"""

import weakref
from threading import get_ident
from typing import Any, NamedTuple

from torch.distributed import ProcessGroup

from rankwise._capture.calls.device.timer import DeviceTimer
from rankwise._capture.calls.observer import Observer
from rankwise._capture.calls.scopes import Scope
from rankwise._capture.patching import Function, Undo, wrap
from rankwise.accelerator._torch import graph_classes
from rankwise.logging._model.records import Timing

_NOT_LOGGED = "some calls in captured graphs are not logged"


class _CapturedCall(NamedTuple):
    scope: Scope | None
    op: int
    group: "weakref.ref[ProcessGroup]"
    details: tuple[Any, ...]
    """The other arguments of `Observer.start`."""


class Graphs:
    def __init__(self, observer: Observer, devices: list[DeviceTimer]) -> None:
        self.capturing: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The graphs that are being captured, by the id of the thread that began the capture."""
        self._calls: weakref.WeakKeyDictionary[Any, list[_CapturedCall]] = weakref.WeakKeyDictionary()
        self._observer, self._devices = observer, devices

    def defer(self, op: int, group: ProcessGroup, *details: Any) -> None:
        """Takes the place of `Observer.start` for a call that is being captured."""
        # A backward pass is captured on one of torch's threads.
        if (graph := self.capturing.get(get_ident()) or next(self.capturing.values(), None)) is not None:
            scope = self._observer.scopes.current()
            self._calls[graph].append(_CapturedCall(scope, op, weakref.ref(group), details))

    def _begin(self, graph: Any) -> None:
        for timer in self._devices:
            timer.before_capture()
        self._calls[graph], self.capturing[get_ident()] = [], graph
        for timer in self._devices:
            timer.await_queries()

    def _log_replay(self, graph: Any) -> None:
        observer = self._observer
        for timer in self._devices:
            timer.runs.end()
        for scope, op, reference, details in self._calls.get(graph, ()):
            if (group := reference()) is None:
                continue
            if scope is None:
                call = observer.start(op, group, *details)
            else:
                call = observer.scopes.run(scope, observer.start, op, group, *details)
            if call is not None:
                observer.finish(call, Timing.UNTIMED)

    def wrap(self) -> Undo:
        """Follow the captures and replays of torch's graphs."""

        def begin(original: Function) -> Function:
            def capture_begin(graph: Any, *args: Any, **options: Any) -> Any:
                try:
                    self._begin(graph)
                except Exception as error:
                    self._observer.warn_once(_NOT_LOGGED, error)
                try:
                    return original(graph, *args, **options)
                except BaseException:
                    self.capturing.pop(get_ident(), None)
                    raise

            return capture_begin

        def end(original: Function) -> Function:
            def capture_end(graph: Any) -> Any:
                try:
                    return original(graph)
                finally:
                    for thread in [key for key, own in self.capturing.items() if own is graph]:
                        del self.capturing[thread]

            return capture_end

        def run(original: Function) -> Function:
            def replay(graph: Any, *args: Any, **options: Any) -> Any:
                result = original(graph, *args, **options)
                try:
                    if self._observer.active:
                        self._log_replay(graph)
                except Exception as error:
                    self._observer.warn_once(_NOT_LOGGED, error)
                return result

            return replay

        methods = {"capture_begin": begin, "capture_end": end, "replay": run}
        unwrap = wrap(*((kind, name, make) for kind in graph_classes() for name, make in methods.items()))

        def undo() -> None:
            unwrap()
            self.capturing.clear()

        return undo
