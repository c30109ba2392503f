"""Sees every collective in the process, by standing in front of torch's `c10d` operators.

DDP's C++ reducer, FSDP2, DTensor and compiled graphs all reach their library through these.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup, Work

from rankwise.comm import _torch
from rankwise.comm._endings import Endings
from rankwise.comm._observer import Observer, timing_after
from rankwise.comm._operators import MEANINGS, NOT_COMMUNICATION, PEER_ARGUMENTS, Meaning
from rankwise.logging._operations import CODES, OPERATIONS
from rankwise.logging._records import Call, Timing

_HOST = int(Timing.HOST)
_ABSENT = 99  # the position of an argument that an operator does not have


class Capture:
    """Installs the kernels while logging is on."""

    def __init__(self, observer: Observer, endings: Endings) -> None:
        self._observer, self._endings = observer, endings
        self._removals: list[Callable[[], None]] = []

    def install(self) -> None:
        if self._removals:
            return
        missed: dict[str, BaseException] = {}
        steps: dict[str, Callable[[], Callable[[], None]]] = {}
        try:
            for name in sorted(_torch.operator_names("c10d") - NOT_COMMUNICATION):
                steps[f"c10d::{name}"] = lambda name=name: self._intercept(name)  # type: ignore[misc]
        except Exception as error:
            missed["any call through torch's own backends"] = error
        steps["the end of a send, a receive or a reduce-scatter"] = self._endings.watch_waits
        steps["the end of a batch of calls"] = self._endings.watch_batches
        for what, step in steps.items():
            try:
                self._removals.append(step())
            except Exception as error:
                missed[what] = error
        if missed:
            what = f"with torch {torch.__version__} the logger cannot see {', '.join(missed)}"
            self._observer.trouble(what, next(iter(missed.values())))

    def remove(self) -> None:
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
        return operator.intercept(_kernel(operator, MEANINGS[name], self._observer, self._endings))


def _kernel(
    operator: _torch.Operator, meaning: Meaning, observer: Observer, endings: Endings
) -> _torch.Kernel:
    """The function that runs in place of one operator. All that can be decided ahead is decided here."""
    positions = {name: index for index, name in enumerate(operator.arguments)}
    group_at = positions["process_group"]
    peer_at = next((positions[name] for name in PEER_ARGUMENTS if name in positions), None)
    tag_at, async_at = positions.get("tag"), positions.get("async_op", _ABSENT)
    payload_at, has_payload = meaning.payload or 0, meaning.payload is not None
    op, varies = CODES[meaning.op], OPERATIONS[CODES[meaning.op]].uneven
    lists_outputs = operator.name == "allgather_"
    results, may_wait = operator.results, not meaning.finishes_in_wait
    redispatch, below = operator.redispatch, operator.below
    open_group, open_work = ProcessGroup.unbox, Work.unbox
    start, finish, batches = observer.start, observer.finish, endings.batches

    def kernel(keyset: Any, *args: Any, **options: Any) -> Any:
        call: Call | None = None
        mark = None
        try:
            if observer.active:
                tensor, uneven = args[payload_at], varies
                if type(tensor) is list and len(tensor) == 1:
                    tensor = tensor[0]
                try:
                    nbytes = tensor.nbytes
                except (AttributeError, RuntimeError):
                    tensor, nbytes, uneven = _measure(tensor, uneven)
                if lists_outputs:
                    uneven = any(output.nbytes != nbytes for output in args[0][0])
                on_host = tensor.is_cpu
                # The dispatcher leaves out trailing defaults, and async_op defaults to true.
                blocking = not args[async_at] if len(args) > async_at else not results
                if on_host or not tensor.is_meta:
                    call = start(
                        op,
                        open_group(args[group_at]),
                        nbytes if has_payload else 0,
                        tensor.dtype if has_payload else None,
                        -1 if peer_at is None else args[peer_at],
                        0 if tag_at is None else args[tag_at],
                        uneven,
                        blocking,
                        on_host,
                    )
                    if call is not None and not on_host:
                        mark = endings.mark_start(tensor.device)
        except Exception as error:
            if call is not None:
                finish(call, Timing.UNTIMED)
                call = None
            observer.trouble("some calls are not logged", error)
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

        try:
            if mark is not None and not mark.clock.trusts_handles:
                mark.clock.stop_after(call, mark, (_flat(args[0]) or _flat(args[1])) if has_payload else [])
                return result
            if batches and (batch := batches.get(id(open_group(args[group_at])))) is not None:
                batch.append((call, mark))
                return result
            boxed = result[1] if results == 2 else result
            work = None if boxed is None else open_work(boxed)
            if not (blocking and (may_wait or work is None)):
                endings.follow(call, mark, work, args[0])
                return result
        except Exception as error:
            finish(call, Timing.UNTIMED)
            observer.trouble("some calls are not timed", error)
            return result

        # The caller is about to wait. Waiting here first changes nothing, and gives the exact end.
        if work is not None:
            try:
                work.wait()
            except BaseException as error:
                finish(call, timing_after(error))
                raise
        if mark is None:
            finish(call, _HOST)
        else:
            endings.end(call, mark, _HOST)
        return result

    return kernel


def _flat(payload: Any) -> list[torch.Tensor]:
    return [tensor for part in payload for tensor in _flat(part)] if isinstance(payload, list) else [payload]


def _measure(payload: Any, uneven: bool) -> tuple[torch.Tensor, int, bool]:
    """The first tensor and the bytes of a list or a sparse tensor, and whether ranks may differ in size."""
    tensors = _flat(payload)
    if not tensors:
        return torch.empty(0), 0, uneven
    nbytes = sum(_torch.sparse_bytes(tensor) if tensor.is_sparse else tensor.nbytes for tensor in tensors)
    return tensors[0], nbytes, uneven or tensors[0].is_sparse
