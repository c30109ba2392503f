"""Cuts the training thread's time into stretches, each of one account, and says where the steps end.

Modules get no hook, since that would slow every layer and change what torch.compile traces. Instead, a
stretch between the phases that are observed directly is a forward pass if autograd's graph grew during it.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns as now
from typing import Any

import torch
from torch.utils.data import DataLoader

from rankwise._capture import facts
from rankwise._capture.calls.completion import CompletionTracker
from rankwise._capture.calls.device.clock import Timestamp
from rankwise._capture.clocks import CompileClock, CoreClock
from rankwise._capture.steps import _torch, sizes
from rankwise._capture.steps.counting import StepCounter
from rankwise._capture.training import Training
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._recording.step_builder import GAP, Boundary, Clocks

_BATCHES_OF_A_JOB = 8  # fewer may be a look at the data
_MAX_WARMUP_STEPS = _LAST_PASS_WEIGHED = 64
_MODEL = "forward", "backward", "optimizer"
_FUSABLE = torch.optim.Adam, torch.optim.AdamW


class Marker:
    """`on_training` is told of each sign that the process trains or infers, with the device if known."""

    def __init__(
        self,
        training: Training,
        recorder: Recorder,
        tracker: CompletionTracker,
        collected_ns: Callable[[], tuple[int, int]],
        on_training: Callable[[str | None], None],
    ) -> None:
        self.marks: deque[tuple[Boundary, Timestamp | None]] = deque(maxlen=2**14)
        self.tracing_ns = 0
        self.account = "other"
        """Of the stretch that is under way."""
        self._training, self._recorder, self._tracker = training, recorder, tracker
        self._collected_ns, self._on_training, self._compiling = collected_ns, on_training, CompileClock()
        self._batch_size: int | None = None
        self._graphs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """How many steps each captured graph holds."""

    def begin(self, since: int | None) -> None:
        """`since` is when the process began, if nothing but its start-up can have happened so far."""
        self.marks.clear()
        self.trains = self._has_loader = self._steps_are_marked = self._has_replayed = self._ran_model = False
        self._batches = self._inferred_steps = self._site = self._captured_steps = 0
        self._counter, self._is_capturing, self._is_new = StepCounter(), False, self._recorder.step == 0
        self._elements, self._activations = (
            sizes.Sizes(name, self._recorder.facts) for name in ("elements", "activations")
        )
        self._loading_as, self._reductions, self._step_began_at = "", self._tracker.reductions, 0
        self._batch_began, self._last_phase = (0, 0), "other"
        self.follow_this_thread()
        clocks = self._clocks() if since is None else Clocks()
        self.marks.append(
            (Boundary(since or now(), since or now(), "other", clocks, self._recorder.step), None)
        )
        self.account = "other" if since is None else "start_up"

    def follow_this_thread(self) -> None:
        self._training.thread, self.thread_id = threading.current_thread(), threading.get_ident()
        self._cores, self._graph_size = CoreClock(), _torch.graph_size()

    def _clocks(self) -> Clocks:
        return Clocks(
            self._compiling.total_ns(), *self._collected_ns(), *self._cores.read(), self._graph_size
        )

    def mark(self, next_account: str, steps: int = 0, timed_as: str = "", **counts: int) -> None:
        """End the stretch that is under way."""
        ended, graph_size = self.account, _torch.graph_size()
        # Lightning and L-BFGS run the forward pass inside the optimizer's step.
        has_grown = graph_size != self._graph_size or self._ran_model
        if ended in ("other", "optimizer") and (has_grown or (ended == "other" and not self.trains)):
            ended = "forward"
        self.account, self._graph_size, self._ran_model = next_account, graph_size, False
        self._last_phase = ended if ended in _MODEL else self._last_phase
        self._end_stretch(ended, steps, counts, timed_as, self._site * (ended == "evaluation"))
        index = self._recorder.step
        if steps:
            self._recorder.step, self._step_began_at = index + steps, graph_size
            if [callback for callback in self._training.on_step if callback(index + steps)]:
                self._end_stretch(GAP, 0, {})

    def _end_stretch(self, account: str, *details: Any) -> None:
        timer, index = self._training.timer, self._recorder.step
        is_timed = timer is None or timer.times_step(index)
        stamp = timer.mark() if timer and is_timed and (self.trains or timer.trusts_handles) else None
        boundary = Boundary(host := now(), host, account, self._clocks(), index, *details)
        self.marks.append((boundary if is_timed else boundary._replace(is_timed=False), stamp))

    def around_launch(self, has_launched: bool) -> None:
        """A lazy device runs nothing until the program launches its graph, which holds the last phases."""
        if threading.get_ident() == self.thread_id and self.trains and self.account == "other":
            if has_launched:
                self._end_stretch(self._last_phase)
                self._last_phase = "other"
            else:
                self.mark("other")

    def cut(self) -> None:
        """The same from any thread, which cannot tell whether the graph has grown."""
        ended, host = self.account, now()
        if ended == "start_up":
            self.account = "other"
        ended = "forward" if ended == "other" and not self.trains else ended
        self.marks.append((Boundary(host, host, ended, self._clocks(), self._recorder.step), None))

    # The loader and the backward pass

    def before_batch(self, args: Any) -> None:
        workers, is_starting = _torch.workers_of(args[0])
        self._note_skipped_backward()
        self.mark("input", worker_starts=bool(workers and is_starting and isinstance(args[0], DataLoader)))
        self._loading_as = "starting_workers" * is_starting if workers else "loading"
        self._has_loader, self._training.worker_line = True, _torch.worker_line(args[0])
        self._batch_size = _torch.batch_size_of(args[0])
        if torch.is_grad_enabled():
            self._recorder.facts["workers"] = workers

    def _note_skipped_backward(self) -> None:
        """The last batch had a forward pass with gradients, but no backward pass."""
        graph_size, passes = _torch.graph_size(), self._counter.backward_passes
        graph_size_then, passes_then = self._batch_began
        if self.trains and self._has_loader and passes == passes_then and graph_size != graph_size_then:
            known = self._recorder.facts
            known["skipped_backward"] = int(known.get("skipped_backward", 0)) + 1
            known.setdefault("first_skipped_backward", self._recorder.step)
        self._batch_began = graph_size, passes

    def after_batch(self, outer: str, batch: Any) -> None:
        self._training.worker_line, shapes = None, list(sizes.shapes_in(batch))
        counts = {"samples": sizes.samples_in(shapes, self._batch_size), **self._elements.count(iter(shapes))}
        self.mark(
            outer, 0, self._loading_as, batches=batch is not None, **(counts if batch is not None else {})
        )
        self._batches += batch is not None
        self._recorder.activity += 1
        if self._batches == _BATCHES_OF_A_JOB:
            self._on_training(None)

    def before_backward(self, args: Any) -> None:
        loss = args[0][0] if args and args[0] else None
        if not self.trains and self._is_new:
            self.account = "start_up"
        self.trains = True
        self._use_device_of(loss)
        tracing, self.tracing_ns = self.tracing_ns, 0
        self.mark("backward", 0, "", tracing=tracing, **self._activations.count(sizes.shapes_before(loss)))
        self._counter.backward_passes = passes = self._counter.backward_passes + 1
        self._recorder.activity += 1
        if passes.bit_count() == 1:  # these take longer, so they are read ever more rarely
            known = self._recorder.facts
            known |= facts.of_training_thread()
            if self._training.timer and 1 < passes <= _LAST_PASS_WEIGHED:
                known["float32_flop"] = sizes.float32_flop(loss)
            keeps_graph = len(args) > 2 and args[2]
            if keeps_graph and (nodes := sizes.nodes_older_than(loss, self._step_began_at)):
                known.setdefault("first_old_nodes", nodes)
                known |= {"old_nodes": nodes, "old_nodes_at": self._recorder.step}

    def after_backward(self, outer: str, _result: Any) -> None:
        reductions, self._reductions = self._tracker.reductions - self._reductions, self._tracker.reductions
        self.mark(
            outer,
            batches=not self._has_loader,
            reductions=reductions,
            anomaly_checks=torch.is_anomaly_enabled(),
        )

    def _use_device_of(self, tensor: Any) -> None:
        device = tensor.device if isinstance(tensor, torch.Tensor) else None
        if (
            self._training.timer is None
            and device
            and device.type not in ("cpu", "meta")
            and not (self._is_capturing or _torch.is_fake(tensor))
        ):
            self._training.timer = self._tracker.timer_for(device)
        self._on_training(device.type if device else None)

    # Code without gradients

    def begin_evaluation(self, site: int) -> None:
        self._recorder.activity += 1
        if self.trains and self.account == "other":
            self.mark("evaluation")
            self._site = site

    def end_evaluation(self) -> None:
        if self.account == "evaluation":
            self.mark("other")

    # Steps

    def before_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if _torch.backward_pass() < 0:  # otherwise it is fused into the backward pass
            if threading.get_ident() != self.thread_id:
                self.follow_this_thread()
            self._use_device_of(next(iter(optimizer.param_groups[0]["params"]), None))
            self.account = "other" if self.account == "evaluation" else self.account
            self.mark("optimizer")

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if _torch.backward_pass() >= 0:
            return
        before, counted = self._counter.updates, self._counter.count(optimizer)
        steps, undone = (0, 0) if self._steps_are_marked else counted
        if "unfused_optimizer" not in self._recorder.facts:
            is_unfused = type(optimizer) in _FUSABLE and not optimizer.defaults.get("fused")
            self._recorder.facts["unfused_optimizer"] = type(optimizer).__name__ * is_unfused
            devices = {own.device for group in optimizer.param_groups for own in group["params"]}
            self._training.has_one_device = sum(own.type != "cpu" for own in devices) <= 1
        if self._is_capturing:  # nothing has run
            self._captured_steps, steps = self._captured_steps or steps, 0
        self._inferred_steps += steps - undone
        self.mark("other", steps, updates=self._counter.updates - before)
        if undone:
            self._recorder.uncount_steps(undone)

    def mark_step(self) -> None:
        """The program's own `step()`. Once it has been called, optimizers no longer end steps."""
        inferred, self._inferred_steps, self._steps_are_marked = self._inferred_steps, 0, True
        if inferred:  # the last of them stands for this step
            self._recorder.uncount_steps(inferred - 1)
        elif threading.get_ident() == self.thread_id:
            self.mark("other" if self.account == "start_up" else self.account, steps=1)
        else:
            self._recorder.step += 1
        self._on_training(None)

    # Captured graphs

    def begin_capture(self, _graph: Any) -> None:
        self._is_capturing, self._captured_steps = True, 0

    def end_capture(self, graph: Any) -> None:
        self._is_capturing, self._graphs[graph] = False, self._captured_steps

    def before_replay(self, graph: Any) -> None:
        """A graph that holds the optimizer's step follows a warmup whose steps are far slower."""
        if self._graphs.get(graph) and not self._has_replayed:
            self._has_replayed = True
            self.account = "start_up" if self._recorder.step <= _MAX_WARMUP_STEPS else self.account
            self.mark("other")

    def after_replay(self, graph: Any) -> None:
        self._ran_model = True
        if self._graphs.get(graph) and not self._steps_are_marked:
            self._inferred_steps += 1
            self.mark("other", steps=1)
