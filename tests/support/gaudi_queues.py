"""How the fake Gaudi runs behind its host: streams, events and hccl's place among them, as in the bridge.

Values are computed at once, by `sim`. This module only works out when the card would have had them, in
seconds of the host's clock. From its first operation after a wait for the card until its next wait, the host
counts as infinitely fast, so these times do not depend on the speed of the machine.
"""

import atexit
import collections
import contextlib
import itertools
import math
import threading
import time
import weakref

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from rankwise.testing._sim import kernels
from support import vendor_backends

KERNEL_SECONDS = 5e-6
_COMPUTE, _COPY, _TO_HOST = 0, 1, 3  # of the four hardware queues in a set
_SETS = 3


class Queue:
    """A hardware queue. It runs the work of all of its streams in the order of issue, waits included."""

    free_at = 0.0


def _storages(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)]


def _ready_at(storages):
    return max((getattr(storage, "ready_at", 0.0) for storage in storages), default=0.0)


class Queues:
    def __init__(self, lazy):
        self.matmul_seconds, self.transfer_seconds, self.stall_seconds = KERNEL_SECONDS, 0.002, 0.0
        self.peers_absent = False
        """Makes each call from now on wait on the card for ever."""
        self.stalls = 0
        """Joins of the eager pipeline or, in lazy mode, step markers, beyond those that hccl makes itself."""
        self.frozen_seconds = self.event_lock_until = 0.0
        """For how long queries have held the GIL, because `Event.synchronize()` had the lock on events."""
        self.sets, self.users = [[Queue() for _ in range(4)] for _ in range(_SETS)], [0] * _SETS
        self.host_time, self.lazy, self.released = time.perf_counter(), lazy, False
        self.Event, self.Stream = _classes(self)
        self._skipped = self._paused_until = 0.0
        self.streams, self._has_waited = [], False
        self.default = self.Stream()
        self._thread, self._graph, self._acquired = threading.local(), [], False
        self._communicators = collections.defaultdict(lambda: self.Stream() and Queue())
        self._works, self._in_batch = collections.OrderedDict(), False

    def install(self):
        run, wait = kernels._run, dist.Work.wait

        def run_and_queue(op, *args, **options):
            result = run(op, *args, **options)
            if not (op.is_view or op._opname.startswith("empty") or getattr(self._thread, "in_hccl", False)):
                self._queue(op, (args, options), result)
            return result

        def wait_once(work, *args, **options):
            self.current._hold_until(self._works.pop(id(work), (None, 0.0))[1], [_COMPUTE])
            return wait(work, *args, **options)

        def batch(is_open):
            return lambda group, device: setattr(self, "_in_batch", is_open)

        wait_once.__name__ = "wait"
        kernels._run, dist.Work.wait = run_and_queue, wait_once
        dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing = batch(True), batch(False)

    def use(self):
        """The bridge registers its release of the card, to run at exit, when the card is first used."""
        if self.released:
            raise RuntimeError("the card has been released")
        if not self._acquired:
            self._acquired = True
            atexit.register(setattr, self, "released", True)

    # Computing

    @property
    def current(self):
        return getattr(self._thread, "stream", self.default)

    def _queue(self, op, arguments, result):
        self.use()
        if self._has_waited:
            self.host_time, self._has_waited = self.now(), False
        name, read = op._opname, _storages(arguments)
        written = _storages(arguments[0][:1] if result is None else result)
        if not written:  # the result goes to the host
            self.flush()
            self.wait_until(_ready_at(read))
            return
        seconds = self.matmul_seconds if name in ("mm", "addmm") else KERNEL_SECONDS
        kind = _COPY if name in ("copy_", "_to_copy") else _COMPUTE
        self._graph.append((self.current, kind, seconds, read, list(map(weakref.ref, written))))
        if not self.lazy:
            self.flush()

    def flush(self):
        """Launch the graph. Lazy mode leaves out an operation whose result nobody holds."""
        graph, self._graph = self._graph, []
        for stream, kind, seconds, read, written in graph:
            if alive := [storage for reference in written if (storage := reference()) is not None]:
                queue = stream._move_to(kind)
                queue.free_at = max(queue.free_at, self.host_time, _ready_at(read)) + seconds
                for storage in alive:
                    storage.ready_at = queue.free_at

    def stall(self):
        self.stalls += 1
        if error := self.__dict__.pop("pipeline_error", None):  # an earlier operation's, raised only once
            raise error
        self.flush()
        if self.stall_seconds:
            time.sleep(self.stall_seconds)

    def now(self):
        return time.perf_counter() + self._skipped

    def pause(self):
        """Run nothing more until the host next waits, so that even the slowest host gets ahead."""
        self.flush()
        self._paused_until = self.host_time = math.ceil(self.now() / 1000 + 1) * 1000  # alike on all ranks
        self._has_waited = False

    def wait_until(self, moment):
        self._skipped += max(0, self._paused_until - self.now())
        time.sleep(min(max(0, moment - self.now()), 600))
        self.host_time, self._has_waited = self.now(), True

    def synchronize(self):
        self.flush()
        queues = [*self._communicators.values(), *itertools.chain(*self.sets)]
        self.wait_until(max(queue.free_at for queue in queues))

    def set_stream(self, stream):
        if stream is not self.current:
            self.stall()
            if self.current is self.default and not self.lazy:
                stream._hold_until(max(self.default._times()))
            self._thread.stream = stream

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current
        torch.hpu.set_stream(stream)
        try:
            yield
        finally:
            torch.hpu.set_stream(before)

    # Communication

    def hccl(self, name, *args):
        """A call starts when its tensors are ready and its communicator is free, whatever streams do."""
        self.flush()
        names = [argument.name for argument in kernels.operator(name)._schema.arguments]
        named = dict(zip(names, args, strict=False))
        group = dist.ProcessGroup.unbox(named["process_group"])
        queue = self._communicators[group.group_name]
        start = max(queue.free_at, self.host_time, _ready_at(_storages(args)))
        self._thread.in_hccl = True
        try:
            if self.peers_absent:
                return self._follow(self._no_result(args), queue, args[0], math.inf)
            result = vendor_backends.hccl(name, *args)
        finally:
            self._thread.in_hccl = False
        if name == "c10d::barrier":  # it runs on the host
            return result
        if name not in ("c10d::send", "c10d::recv_"):
            latest = torch.tensor([start], dtype=torch.float64)
            group._get_backend(torch.device("sim")).allreduce(latest, dist.ReduceOp.MAX).wait()
            start = latest.item()
        return self._follow(result, queue, _on_the_wire(name, args, named, group), start)

    @staticmethod
    def _no_result(args):
        from torch._C._distributed_c10d import _create_work_from_future

        (done := torch.futures.Future()).set_result(args[0])
        return args[0], _create_work_from_future(done).boxed()

    def _follow(self, result, queue, tensors, start):
        queue.free_at = start + self.transfer_seconds
        for storage in _storages(tensors):  # in a batch, the events are recorded before anything is sent
            storage.ready_at = start if self._in_batch else queue.free_at
        work = dist.Work.unbox(result[1] if isinstance(result, tuple) else result)
        self._works[id(work)] = work, queue.free_at if _storages(tensors) else 0.0
        while len(self._works) > 64:
            self._works.popitem(last=False)
        return result


def _on_the_wire(name, args, named, group):
    """The tensors whose readers must wait for the call. A root's own part is a local copy."""
    if name == "c10d::send" and args[0][0].dim() == 4:  # a layout of the card's own: it sends a dense copy
        return []
    if name not in ("c10d::gather_", "c10d::scatter_"):
        return args[0]
    parts, own = (args[0], args[1]) if name == "c10d::gather_" else (args[1], args[0])
    is_root = named["root_rank"] == group.rank()
    return [part for rank, part in enumerate(parts[0]) if rank != group.rank()] if is_root else own


def _classes(card):
    ids = itertools.count()

    class Event:
        """It is four events, one for each hardware stream behind the default stream."""

        def __init__(self, enable_timing=False):
            self.enable_timing, self.times = enable_timing, None

        def record(self, stream=None):
            card.use()
            if card._has_waited:  # an idle card reaches it at once
                card.host_time = max(card.host_time, card.now())
            if not card.lazy or stream in (None, card.current):
                card.stall()
            self.times = (stream or card.current)._times()

        def wait(self, stream=None):
            (stream or card.current)._hold_until(max(self.times or [0]))

        def query(self):
            card.use()
            card.frozen_seconds += max(0, card.event_lock_until - card.now())
            has_fired = (fires_at := max(self.times or [0])) <= card.now()
            if has_fired and threading.current_thread() is threading.main_thread():
                card.host_time = max(card.host_time, fires_at)  # what it issues next comes after that
            return has_fired

        def synchronize(self):
            card.event_lock_until = max(self.times or [0])
            card.wait_until(card.event_lock_until)

        def elapsed_time(self, end_event):
            """The largest of the four differences, each an unsigned number of nanoseconds."""
            assert all(event.enable_timing and event.times and event.query() for event in (self, end_event))
            pairs = zip(self.times, end_event.times, strict=True)
            return max(round((end - start) * 1e9) % 2**64 for start, end in pairs) / 1e6

    class Stream:
        """It gets the set of queues with the fewest users. The default stream is four users, one a queue.

        Any other is on one queue at a time, which takes its waits along with its next operation or event.
        """

        def __init__(self, device=None, priority=0):
            self.stream_id, chosen = next(ids), card.users.index(min(card.users))
            card.users[chosen] += 1 if self.stream_id else 4
            self.queues, self.kind, self.held_until = card.sets[chosen], None, 0.0
            card.streams.append(self)

        def _move_to(self, kind):
            queue = self.queues[kind]
            if self.stream_id:
                earlier = 0.0 if self.kind is None else self.queues[self.kind].free_at
                queue.free_at, self.kind = max(queue.free_at, earlier, self.held_until), kind
            return queue

        def _times(self):
            last = _TO_HOST if self.kind is None else self.kind
            queues = [self._move_to(last)] * 4 if self.stream_id else self.queues
            return [max(queue.free_at, card.host_time) for queue in queues]

        def _hold_until(self, moment, which=range(4)):
            self.held_until = max(self.held_until, moment)
            for index in () if self.stream_id else which:
                self.queues[index].free_at = max(self.queues[index].free_at, moment)

        def record_event(self, event=None):
            event = event or torch.hpu.Event()
            event.record(self)
            return event

        def wait_event(self, event):
            event.wait(self)

        def wait_stream(self, stream):
            self.wait_event(stream.record_event())

        def query(self):
            card.stall()
            return max(self._times()) <= card.now()

        def synchronize(self):
            card.stall()
            card.wait_until(max(self._times()))

    return Event, Stream
