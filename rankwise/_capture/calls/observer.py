"""The one observation point. Every call gets its sequence number here, and is filtered, named and recorded.

This is the hot path: most calls take no lock, and make one small object.
"""

import logging
import weakref
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns as now

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankwise._capture._torch import backward_pass, group_description, is_transport_error, timeout_of
from rankwise._capture.calls.scopes import Scope, Scopes
from rankwise._common.process import reraise_if_from_signal
from rankwise.logging._model.operations import OPERATIONS, RECV, SEND
from rankwise.logging._model.records import NEVER, Call, Group, Timing
from rankwise.logging._model.settings import Settings
from rankwise.logging._recording.recorder import Recorder

_FAILED = int(Timing.FAILED)
_PROGRAMS_OWN = "_rankwise_passes_on"
_ARGUMENT_ERRORS = (RuntimeError, TypeError, ValueError)
_COMMON_DTYPES = ("float32", "bfloat16", "float16", "float64", "int64", "int32", "int8", "uint8", "bool")


class Observer:
    """Turns calls into records. `active` is true while logging is on."""

    def __init__(self, recorder: Recorder, collected_ns: Callable[[], int]) -> None:
        self.active = False
        self.callers: set[int] = set()
        """The threads that have made calls."""
        self.on_start: Callable[[Call], None] | None = None
        self.on_finish: Callable[[Call], None] | None = None
        self.on_change: Callable[[], None] | None = None
        """Told when a call fails or a group appears."""
        self._recorder, self._sites = recorder, recorder.sites
        self._settings = Settings()
        self._plain = True
        self.scopes = Scopes()
        self._groups: dict[int, tuple[int, Group, object]] = {}
        self._dtypes: dict[torch.dtype | None, int] = {None: 0}
        self._collected_ns, self._collected_before = collected_ns, 0
        self._warned: set[str] = set()
        for name in _COMMON_DTYPES:
            self._dtype_code(getattr(torch, name))

    def follow(self, settings: Settings) -> None:
        if settings.enabled != self.active:
            self._recorder.switch(settings.enabled)
        self._settings, self._plain = settings, settings.prof_all and not settings.debug
        self.active = settings.enabled

    def warn_once(self, what: str, error: BaseException) -> None:
        """A fault of the logger's costs one warning and never reaches the caller."""
        reraise_if_from_signal(error)
        self._recorder.on_fault(error)  # a device's sticky error often reaches our own calls first
        if getattr(error, _PROGRAMS_OWN, False):
            raise error
        if what not in self._warned:
            self._warned.add(what)
            logging.getLogger("rankwise").warning("rankwise: %s (%r). Training goes on.", what, error)

    # Recording

    def start(
        self,
        op: int,
        process_group: ProcessGroup,
        nbytes: int,
        dtype: torch.dtype | None,
        peer: int,
        tag: int,
        uneven: bool,
        blocking: bool,
        on_host: bool,
    ) -> Call | None:
        """Number a call and, unless it is filtered out, record its start. `peer` is a rank of the group."""
        self.callers.add(get_ident())
        scope = self.scopes.current()
        if scope is None:
            if not on_host and self.scopes.labels and backward_pass() >= 0:
                scope = self.scopes.labels[-1]  # a device's backward pass runs on one of torch's threads
        elif scope.muted:
            return None
        code, group, _ = self._groups.get(id(process_group)) or self.register(process_group)
        if peer >= 0:
            peer = group.ranks[peer] if peer < len(group.ranks) else -1
        if op != SEND and op != RECV:
            number = group.collectives
            group.collectives = number + 1
        else:
            number = _take_number(group, op, peer)
        recorder, name = self._recorder, op
        if scope is not None or not self._plain:
            text = (scope or Scope()).row_name(OPERATIONS[op].name, self._settings)
            if text is None:
                return None
            name = recorder.name_code(text, op)
        kind = self._dtypes.get(dtype)
        if kind is None:
            kind = self._dtype_code(dtype)
        gc_us, lead_us, issued = 0, 0 if blocking else NEVER, now()
        if (collected := self._collected_ns()) > self._collected_before:
            gc_us, self._collected_before = (
                min((collected - self._collected_before) // 1000, NEVER),
                collected,
            )
        call = Call(
            issued, issued, number, nbytes, code, peer, tag, recorder.step, gc_us, lead_us,
            name, kind, op, uneven,
        )  # fmt: skip
        if issued >= self._sites.due:
            call.site = self._sites.look_up(issued)
        recorder.add(call)
        if on_host and self.on_start is not None:
            self.on_start(call)
        return call

    def finish(self, call: Call, timing: int, end: int = 0) -> None:
        call.finish(timing, end or now())
        if self.on_finish is not None:
            self.on_finish(call)
        if timing == _FAILED and self.on_change is not None:
            self.on_change()

    def refused(self, call: Call, error: BaseException) -> None:
        """The backend raised as the call was made. A call with bad arguments gives up its sequence number."""
        if is_transport_error(error) or not isinstance(error, _ARGUMENT_ERRORS):
            self.finish(call, timing_after(error))
            return
        group = self._recorder.groups[call.group]
        if group.issued(call.op, call.peer) == call.number + 1:
            group.set_issued(call.op, call.peer, call.number)
        call.renumber(-1, call.peer)
        self.finish(call, Timing.UNTIMED)

    def resolve_source(self, call: Call, source: int) -> None:
        """A receive from any rank gets its peer and number once it is known who sent."""
        group = self._recorder.groups[call.group]
        call.renumber(_take_number(group, RECV, group.ranks[source]), group.ranks[source])

    # Tables

    def register(self, process_group: ProcessGroup) -> tuple[int, Group, object]:
        """Find a group's entry. torch's name and members identify it on every rank."""
        try:
            is_world = process_group is dist.group.WORLD  # which torch announces before it lists its ranks
            ranks = range(process_group.size()) if is_world else dist.get_process_group_ranks(process_group)
            group = Group(process_group.group_name, ranks, description=group_description(process_group))
        except (KeyError, RuntimeError, ValueError):
            group = Group("unregistered", (-1,) * process_group.size(), shared=False)
        groups = self._recorder.groups
        code = self._recorder.group_code(group)
        groups[code].timeout = timeout_of(process_group) if group.shared else 0.0
        if groups[code] is group and self.on_change is not None:
            self.on_change()
        # A strong reference would keep a destroyed group's connections open.
        key = id(process_group)

        def forget(_: object) -> None:
            if self._groups.pop(key, None):
                self._recorder.release_group(code)

        entry = code, groups[code], weakref.ref(process_group, forget)
        self._groups[key] = entry
        return entry

    def retire_groups(self) -> None:
        self._groups.clear()
        self._recorder.retire_groups()

    def _dtype_code(self, dtype: torch.dtype | None) -> int:
        code = self._dtypes[dtype] = self._recorder.dtype_code(str(dtype).removeprefix("torch."))
        return code


def belongs_to_program(error: BaseException) -> None:
    """Mark an error that only surfaced in the logger's code, so that `warn_once` lets it through."""
    setattr(error, _PROGRAMS_OWN, True)


def timing_after(error: BaseException) -> Timing:
    """Backends raise RuntimeError. Anything else, such as Ctrl-C, says nothing about the call."""
    return Timing.FAILED if isinstance(error, RuntimeError) else Timing.UNTIMED


def _take_number(group: Group, op: int, peer: int) -> int:
    if peer < 0:
        return -1
    number = group.issued(op, peer)
    group.set_issued(op, peer, number + 1)
    return number
