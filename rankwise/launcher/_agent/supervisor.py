"""Starts a node's ranks, and watches them until they and all their children have ended."""

import contextlib
import functools
import math
import os
import queue
import signal
import subprocess
import sys
import time

from rankwise._errors import SetupError
from rankwise.launcher._agent.output import Relay
from rankwise.launcher._agent.rank_logs import RankLogs
from rankwise.launcher._agent.setup import Setup
from rankwise.launcher._common import processes
from rankwise.launcher._common.cores import Share
from rankwise.launcher._common.processes import (
    PASSED_SIGNALS,
    PATIENCE_AFTER_KILL,
    STOP_SIGNALS,
    in_background,
)
from rankwise.launcher._common.protocol import Link, LinkLost, Message, write_all
from rankwise.launcher._common.spec import NodeSpec

ORPHANED = signal.SIGALRM  # what the kernel sends the supervisor when its parent dies

_SHORT_GRACE = 1.0  # for ranks whose launcher is gone, and for the children that ranks leave behind
_PATIENCE_FOR_ORDERS = 3.0  # the front process says when to stop, unless a blocked console keeps news from it


class Supervisor:
    """All decisions are made on the main thread, from one queue of events."""

    def __init__(self, link: Link, spec: NodeSpec, setup: Setup, logs: RankLogs | None) -> None:
        self._link, self._spec, self._setup, self._logs = link, spec, setup, logs
        self._relay = Relay(link, logs)
        self._events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._input: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._input_fd: int | None = None
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._running: dict[int, int] = {}  # rank by process id
        self._stop_at = self._kill_at = math.inf

    def run(self) -> None:
        for number in (*STOP_SIGNALS, *PASSED_SIGNALS, ORPHANED):
            signal.signal(number, lambda number, _: self._events.put({"kind": "caught", "number": number}))
        try:
            for local_rank in self._spec.local_ranks:
                self._start(local_rank)  # before any thread exists, since the child runs Python code
        except SetupError as error:
            self._relay.report("error", message=str(error))
            self._stop(signal.SIGTERM, _SHORT_GRACE)
        self._relay.report("started", pids={rank: pid for pid, rank in self._running.items()})
        relay, listener = in_background(self._relay.run), in_background(self._listen)
        in_background(self._reap)
        if self._input_fd is not None:
            in_background(self._feed, self._input_fd)

        self._watch()
        if sys.platform != "linux":  # orphans cannot be adopted there, but they keep their process group
            for pid in self._processes:
                processes.signal_group(pid, signal.SIGKILL)
        processes.end_descendants(min(_SHORT_GRACE, self._kill_at - time.monotonic()))
        self._relay.report("done", stuck=sorted(self._running.values()))
        # The front process closes the link when it has heard all. Leaving sooner could lose the last output.
        listener.join()
        relay.join(_SHORT_GRACE)

    def _start(self, local_rank: int) -> None:
        spec, rank = self._spec, self._spec.first_rank + local_rank
        share = self._setup.shares[local_rank] if self._setup.shares else None
        remote = spec.link_timeout is not None
        with contextlib.ExitStack() as ends:
            try:
                if self._logs is not None:
                    outputs = [self._logs.fds[rank]]
                else:
                    outputs = [self._relay.open(rank, stream, window) for stream, window in spec.streams]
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
                    pass_fds=self._setup.kept_fds,
                    start_new_session=True,
                    preexec_fn=functools.partial(_enter_rank, os.getpid(), share),
                )
            except (OSError, subprocess.SubprocessError) as error:
                raise SetupError(f"Rank {rank} could not start: {error}.") from None
        self._processes[process.pid], self._running[process.pid] = process, rank

    def _watch(self) -> None:
        while self._running and (now := time.monotonic()) < self._kill_at + PATIENCE_AFTER_KILL:
            if now >= self._stop_at:
                self._stop(signal.SIGTERM, self._spec.grace_on_failure)
            if now >= self._kill_at:
                self._signal(signal.SIGKILL)
                processes.signal_descendants(signal.SIGKILL)
            with contextlib.suppress(queue.Empty):
                self._handle(self._events.get(timeout=0.1))

    def _handle(self, event: Message) -> None:
        match event["kind"]:
            case "reaped" if event["pid"] in self._running:
                status = self._processes[event["pid"]].returncode = event["status"]
                stopped = self._kill_at < math.inf
                self._relay.report(
                    "exit", rank=self._running.pop(event["pid"]), status=status, stopped=stopped
                )
                if status and not stopped:
                    self._stop_at = min(self._stop_at, time.monotonic() + _PATIENCE_FOR_ORDERS)
            case "stop":
                self._stop(signal.Signals[event["signal"]], event["grace"])
            case "signal":
                self._signal(signal.Signals[event["signal"]])
            case "caught" if event["number"] in PASSED_SIGNALS:
                self._signal(event["number"])
            case "caught" if event["number"] == ORPHANED:
                self._handle({"kind": "lost", "reason": "its node process was killed"})
            case "caught":
                self._relay.report("interrupted", signal=signal.Signals(event["number"]).name)
                self._stop(event["number"], self._spec.grace_on_signal)
            case "lost":
                self._relay.report("cut", reason=event["reason"], status=None)
                self._stop(signal.SIGTERM, min(_SHORT_GRACE, self._spec.grace_on_failure))

    def _stop(self, number: int, grace: float) -> None:
        """The first order's signal is the only one: a rank that is saving its work is not disturbed again."""
        if self._kill_at == math.inf:
            self._signal(number)
            self._signal(signal.SIGCONT)
        self._stop_at, self._kill_at = math.inf, min(self._kill_at, time.monotonic() + grace)

    def _signal(self, number: int) -> None:
        for pid in self._running:
            processes.signal_group(pid, number)

    def _listen(self) -> None:
        timeout = self._spec.link_timeout
        try:
            while True:
                message = self._link.receive(timeout)
                # A front process that is suspended with Ctrl-Z is silent, but not lost.
                timeout = None if message.get("signal") == "SIGSTOP" else self._spec.link_timeout
                if message["kind"] == "input":
                    self._input.put(message["data"])
                elif message["kind"] != "beat":
                    self._events.put(message)
        except LinkLost:
            self._events.put({"kind": "lost", "reason": "its connection to the launcher broke"})

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                self._events.put({"kind": "reaped", "pid": pid, "status": os.waitstatus_to_exitcode(status)})

    def _feed(self, fd: int) -> None:
        """Pass the front's standard input to rank 0, asking for more when it has taken the last piece."""
        with contextlib.suppress(OSError):
            self._relay.report("wants_input")
            while data := self._input.get():
                write_all(fd, data)
                self._relay.report("wants_input")
        os.close(fd)


def _enter_rank(supervisor: int, share: Share | None) -> None:
    processes.follow_parent(supervisor, signal.SIGKILL)
    if share is not None:
        os.sched_setaffinity(0, share.cores)
        if share.numa_node is not None:
            processes.bind_memory(share.numa_node)
