"""Starts an agent's ranks, and watches them until they and all their children have ended."""

import contextlib
import functools
import math
import os
import queue
import signal
import subprocess
import sys
import time

from rankwise._common.errors import SetupError
from rankwise.launcher._agent.output import RankLogs, Relay
from rankwise.launcher._agent.setup import HostSetup
from rankwise.launcher._common import processes
from rankwise.launcher._common.cores import CoreSet
from rankwise.launcher._common.events import Events
from rankwise.launcher._common.processes import FORWARDED_SIGNALS, KILL_TIMEOUT, STOP_SIGNALS, start_thread
from rankwise.launcher._common.protocol import AgentSpec, Link, LinkLost, Message, write_all

ORPHANED = signal.SIGALRM  # what the kernel sends the supervisor when the watchdog dies

_SHORT_GRACE = 1.0  # for ranks whose controller is gone, and for the children that ranks leave behind
# After a rank fails, wait this long for the controller's `stop`. A blocked console can keep it from coming.
_STOP_TIMEOUT = 3.0


class Supervisor:
    """All decisions are made on the main thread, from one queue of events."""

    def __init__(self, link: Link, spec: AgentSpec, setup: HostSetup, logs: RankLogs | None) -> None:
        self._link, self._spec, self._setup, self._logs = link, spec, setup, logs
        self._relay = Relay(link, logs, spec.tee)
        self._events = Events()
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._input_fd: int | None = None
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._running: dict[int, int] = {}  # rank by process id
        self._stop_at = self._kill_at = math.inf

    def run(self) -> None:
        for number in (*STOP_SIGNALS, *FORWARDED_SIGNALS, ORPHANED):
            signal.signal(number, lambda number, _: self._events.put({"kind": "caught", "number": number}))
        try:
            for local_rank in self._spec.local_ranks:
                self._start(local_rank)  # before any thread exists, since preexec_fn is unsafe with threads
        except SetupError as error:
            self._relay.report("error", message=str(error))
            self._stop(signal.SIGTERM, _SHORT_GRACE)
        self._relay.report("started", pids={rank: pid for pid, rank in self._running.items()})
        relay, listener = start_thread(self._relay.run), start_thread(self._listen)
        start_thread(self._reap)
        if self._input_fd is not None:
            start_thread(self._feed_input, self._input_fd)

        self._watch()
        if sys.platform != "linux":  # orphans cannot be adopted there, but they keep their process group
            for pid in self._processes:
                processes.signal_group(pid, signal.SIGKILL)
        processes.terminate_descendants(min(_SHORT_GRACE, self._kill_at - time.monotonic()))
        self._relay.report("done", stuck=sorted(self._running.values()))
        # Wait for the controller to close the link. Exiting before that could lose the last output.
        listener.join()
        relay.join(_SHORT_GRACE)

    def _start(self, local_rank: int) -> None:
        spec, rank = self._spec, self._spec.first_rank + local_rank
        core_set = self._setup.core_sets[local_rank] if self._setup.core_sets else None
        remote = spec.link_timeout is not None
        with contextlib.ExitStack() as ends:
            try:
                streams = spec.streams if self._logs is None or spec.tee else [(1, None)]
                outputs = [self._relay.open(rank, stream, window) for stream, window in streams]
                for fd in outputs:
                    ends.callback(os.close, fd)
                stdin = subprocess.DEVNULL if remote else None
                if remote and rank == 0:
                    stdin, self._input_fd = os.pipe()
                    ends.callback(os.close, stdin)
                # In its own session a rank gets only the signals that we send, and may read the terminal.
                process = subprocess.Popen(
                    spec.command(local_rank),
                    env={**self._setup.environ, **spec.placement(local_rank)},
                    stdin=stdin,
                    stdout=outputs[0],
                    stderr=outputs[-1],
                    pass_fds=self._setup.inherited_fds,
                    start_new_session=True,
                    preexec_fn=functools.partial(_prepare_rank, os.getpid(), core_set),
                )
            except (OSError, subprocess.SubprocessError) as error:
                raise SetupError(f"Rank {rank} could not start: {error}.") from None
        self._processes[process.pid], self._running[process.pid] = process, rank

    def _watch(self) -> None:
        while self._running and (now := time.monotonic()) < self._kill_at + KILL_TIMEOUT:
            if now >= self._stop_at:
                self._stop(signal.SIGTERM, self._spec.grace_on_failure)
            if now >= self._kill_at:
                self._signal(signal.SIGKILL)
                processes.signal_descendants(signal.SIGKILL)
            self._handle(self._events.get(timeout=0.1))

    def _handle(self, event: Message) -> None:
        match event["kind"]:
            case "reaped" if event["pid"] in self._running:
                status = self._processes[event["pid"]].returncode = event["status"]
                rank, stopped = self._running.pop(event["pid"]), self._kill_at < math.inf
                self._relay.report("exit", rank=rank, status=status, stopped=stopped)
                if status and not stopped:
                    self._stop_at = min(self._stop_at, time.monotonic() + _STOP_TIMEOUT)
            case "stop":
                self._stop(signal.Signals[event["signal"]], event["grace"])
            case "signal":
                self._signal(signal.Signals[event["signal"]])
            case "caught" if event["number"] in FORWARDED_SIGNALS:
                self._relay.report("warned", signal=signal.Signals(event["number"]).name)
                self._signal(event["number"])
            case "caught" if event["number"] == ORPHANED:
                self._handle({"kind": "lost", "reason": "its agent was killed"})
            case "caught":
                self._relay.report("interrupted", signal=signal.Signals(event["number"]).name)
                self._stop(event["number"], self._spec.grace_on_signal)
            case "lost":
                self._relay.report("detached", reason=event["reason"], status=None)
                self._stop(signal.SIGTERM, min(_SHORT_GRACE, self._spec.grace_on_failure))

    def _stop(self, number: int, grace: float) -> None:
        """Only the first call sends its signal, so a rank that is saving a checkpoint is not interrupted."""
        if self._kill_at == math.inf:
            self._signal(number)
            self._signal(signal.SIGCONT)  # a suspended rank cannot handle the signal
        self._stop_at, self._kill_at = math.inf, min(self._kill_at, time.monotonic() + grace)

    def _signal(self, number: int) -> None:
        for pid in self._running:
            processes.signal_group(pid, number)

    def _listen(self) -> None:
        timeout = self._spec.link_timeout
        try:
            while True:
                message = self._link.receive(timeout)
                # A controller suspended with Ctrl-Z sends no heartbeats, so wait for it without a timeout.
                timeout = None if message.get("signal") == "SIGSTOP" else self._spec.link_timeout
                if message["kind"] == "input":
                    self._input.put(message["data"])
                elif message["kind"] != "heartbeat":
                    self._events.put(message)
        except LinkLost:
            self._events.put({"kind": "lost", "reason": "its connection to the launcher broke"})

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                self._events.put({"kind": "reaped", "pid": pid, "status": os.waitstatus_to_exitcode(status)})

    def _feed_input(self, fd: int) -> None:
        """Write the controller's standard input to rank 0, requesting one chunk at a time."""
        with contextlib.suppress(OSError):
            self._relay.report("wants_input")
            while data := self._input.get():
                write_all(fd, data)
                self._relay.report("wants_input")
        os.close(fd)


def _prepare_rank(supervisor: int, core_set: CoreSet | None) -> None:
    processes.set_parent_death_signal(supervisor, signal.SIGKILL)
    if core_set is not None:
        os.sched_setaffinity(0, core_set.cores)
        if core_set.numa_node is not None:
            processes.bind_memory(core_set.numa_node)
