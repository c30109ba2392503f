"""Sees every collective in the process, by intercepting torch's `c10d` operators.

DDP's C++ reducer, FSDP2, DTensor and compiled graphs all reach their backend through these.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from rankwise._capture import _torch
from rankwise._capture.calls import hooks, symmetric_memory
from rankwise._capture.calls.completion import NOT_TIMED, CompletionTracker
from rankwise._capture.calls.device.sampled_timer import SampledTimer
from rankwise._capture.calls.observer import timing_after
from rankwise._capture.calls.operators import MEANINGS, NOT_COMMUNICATION, PEER_ARGUMENTS, Meaning
from rankwise._capture.calls.pending import flatten
from rankwise._capture.patching import Undo
from rankwise._capture.probe import Probe
from rankwise.accelerator import Accelerator
from rankwise.logging._model.operations import CODES, OPERATIONS
from rankwise.logging._model.records import Call, Timing

_HOST = int(Timing.HOST)
_ABSENT = 99  # the position of an argument that an operator does not have


class CallProbe(Probe):
    """Installs the kernels and the hooks while logging is on."""

    loss = "some calls are not logged"

    def __init__(self, tracker: CompletionTracker) -> None:
        self._observer, self._tracker = tracker.observer, tracker
        self._removals: list[Undo] = []
        self._accelerators: dict[str, Accelerator] = {}
        tracker.on_new_device = self._on_new_device

    def start(self) -> None:
        if self._removals:
            return
        tracker, steps = self._tracker, dict[str, Callable[[], Undo]]()
        try:
            for name in sorted(_torch.operator_names("c10d") - NOT_COMMUNICATION):
                steps[f"c10d::{name}"] = partial(self._intercept, name)
            for name in sorted(_torch.operator_names("_c10d_functional") & hooks.FUNCTIONAL.keys()):
                steps[name] = partial(hooks.FUNCTIONAL[name], tracker, name)
            steps |= symmetric_memory.installers(tracker)
        except Exception as error:
            self._warn({"any call through torch's own backends": error})
        steps["waits for asynchronous calls"] = partial(hooks.wrap_handles, tracker)
        steps["the end of a batch of calls"] = partial(hooks.wrap_batches, tracker)
        steps["replays of captured graphs"] = tracker.graphs.wrap
        self._run(steps)
        for accelerator in self._accelerators.values():
            self._wrap_streams(accelerator)

    def _on_new_device(self, accelerator: Accelerator) -> None:
        if accelerator.name not in self._accelerators:
            self._accelerators[accelerator.name] = accelerator
            self._wrap_streams(accelerator)

    def _wrap_streams(self, accelerator: Accelerator) -> None:
        what = f"waits between {accelerator.name} streams"
        self._run({what: partial(hooks.wrap_streams, self._tracker, accelerator)})
        for timer in self._tracker.devices:
            if isinstance(timer, SampledTimer) and not accelerator._handles_track_calls:
                wrap = partial(timer.wrap, self._tracker.around_launch)
                self._run({f"the use of {accelerator.name} streams": wrap})

    def _run(self, steps: Mapping[str, Callable[[], Undo]]) -> None:
        missed = {}
        for what, step in steps.items():
            try:
                self._removals.append(step())
            except Exception as error:
                missed[what] = error
        self._warn(missed)

    def _warn(self, missed: Mapping[str, Exception]) -> None:
        if missed:
            what = f"with torch {torch.__version__} the logger cannot see {', '.join(missed)}"
            self._observer.warn_once(what, next(iter(missed.values())))

    def after_fork(self) -> None:
        self._tracker.after_fork()

    def stop(self) -> None:
        """Take the kernels out, unless another thread could be inside one. Left in, they pass calls on."""
        this = threading.get_ident()
        for thread in threading.enumerate():
            if thread.ident != this and (not thread.daemon or thread.ident in self._observer.callers):
                return
        while self._removals:
            self._removals.pop()()

    def _intercept(self, name: str) -> Callable[[], None]:
        if name not in MEANINGS:
            raise LookupError(f"c10d::{name} is newer than this release of rankwise")
        operator = _torch.Operator("c10d", name)
        return operator.intercept(_kernel(operator, MEANINGS[name], self._tracker))


def _kernel(operator: _torch.Operator, meaning: Meaning, tracker: CompletionTracker) -> _torch.Kernel:
    """The function that runs in place of one operator. All that can be decided ahead is decided here."""
    positions = {name: index for index, name in enumerate(operator.arguments)}
    group_at = positions["process_group"]
    peer_at = next((positions[name] for name in PEER_ARGUMENTS if name in positions), None)
    tag_at, async_at = positions.get("tag"), positions.get("async_op", _ABSENT)
    payload_at, has_payload = meaning.payload or 0, meaning.payload is not None
    op, varies = CODES[meaning.op], OPERATIONS[CODES[meaning.op]].uneven
    lists_outputs = operator.name == "allgather_"
    sends_parts = meaning.op in ("gather", "scatter")
    results, may_wait = operator.results, not meaning.finishes_in_wait
    redispatch, below = operator.redispatch, operator.below
    open_group, open_work, is_fake = ProcessGroup.unbox, Work.unbox, _torch.is_fake
    observer, batches = tracker.observer, tracker.batches
    start, finish, defer = observer.start, observer.finish, tracker.graphs.defer

    def kernel(keyset: Any, *args: Any, **options: Any) -> Any:
        call: Call | None = None
        on_device = timer = None
        try:
            if observer.active:
                tensor, uneven = args[payload_at], varies
                if type(tensor) is list and len(tensor) == 1:
                    tensor = tensor[0]
                try:
                    nbytes = tensor.nbytes
                except (AttributeError, RuntimeError):
                    tensor, nbytes, uneven = _measure(tensor, uneven)
                on_host = tensor.is_cpu
                if (type(tensor) is Tensor and (on_host or not tensor.is_meta)) or not is_fake(tensor):
                    if lists_outputs:
                        uneven = any(output.nbytes != nbytes for output in args[0][0])
                    # The dispatcher leaves out trailing defaults, and async_op defaults to true.
                    blocking = not args[async_at] if len(args) > async_at else not results
                    group = open_group(args[group_at])
                    timer = None if on_host else tracker.timer_for(tensor.device)
                    call = (defer if timer and timer.is_capturing() else start)(
                        op,
                        group,
                        nbytes if has_payload else 0,
                        tensor.dtype if has_payload else None,
                        -1 if peer_at is None else args[peer_at],
                        0 if tag_at is None else args[tag_at],
                        uneven,
                        blocking,
                        on_host,
                    )
                    if timer and call is not None:
                        on_device = timer.prepare(call, group, blocking, id(group) in batches)
        except Exception as error:
            if call is not None:
                finish(call, Timing.UNTIMED)
                call = None
            observer.warn_once("some calls are not logged", error)
        if call is None:
            return redispatch(keyset & below, *args, **options)

        try:
            result = redispatch(keyset & below, *args, **options)
        except BaseException as error:
            if results:
                observer.refused(call, error)
            else:  # an operator that returns no handle has run the whole call
                finish(call, timing_after(error))
            raise
        if timer and on_device is None:  # it is only counted
            return result

        try:
            boxed = result[1] if results == 2 else result
            work = None if boxed is None else open_work(boxed)
            if on_device is not None and not on_device.timer.trusts_handles:
                tracker.follow_on_device(on_device, work, list(args[:2]) if sends_parts else args[0])
                return result
            if batches and (batch := batches.get(id(group))) is not None:
                batch.calls.append(call)
                batch.outputs.append(args[0])
                batch.on_device = batch.on_device or on_device
                return result
            if work is None and not blocking:  # there is no handle inside a batch that was opened from C++
                finish(call, Timing.UNTIMED)
                return result
            if on_device is not None:
                tracker.follow_on_device(on_device, work, args[0])
                return result
            if work is not None and not (blocking and may_wait):
                tracker.follow_on_host([call], work, args[0])
                return result
        except Exception as error:
            finish(call, Timing.UNTIMED)
            observer.warn_once(NOT_TIMED, error)
            return result

        # The caller is about to block. Waiting here first changes nothing, and gives the exact end.
        if work is not None:
            try:
                work.wait()
            except BaseException as error:
                finish(call, timing_after(error))
                raise
        finish(call, _HOST)
        return result

    return kernel


def _measure(payload: Any, uneven: bool) -> tuple[Tensor, int, bool]:
    """The first tensor and the bytes of a list or a sparse tensor, and whether ranks may differ in size."""
    tensors = flatten(payload) or [torch.empty(0)]
    if _torch.is_fake(tensors[0]):  # its size may be symbolic
        return tensors[0], 0, uneven
    nbytes = sum(_torch.sparse_bytes(tensor) if tensor.is_sparse else tensor.nbytes for tensor in tensors)
    return tensors[0], nbytes, uneven or tensors[0].is_sparse
