"""The front process: it leads the nodes through start-up, and decides when and why the job ends."""

import contextlib
import dataclasses
import math
import os
import queue
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator

from rankwise import __version__, _words
from rankwise._addresses import is_loopback
from rankwise._errors import SetupError
from rankwise.launcher._common.processes import PASSED_SIGNALS, PATIENCE_AFTER_KILL, STOP_SIGNALS
from rankwise.launcher._common.protocol import BEAT_INTERVAL, Message
from rankwise.launcher._controller.agent_pool import Fleet
from rankwise.launcher._controller.console import Console, may_read_input, terminal_restored
from rankwise.launcher._controller.failure_report import Failure, blame, culprit, describe_status
from rankwise.launcher._plan.placement import Plan

_NEEDS = "\nEach host must be reachable with no prompt, and have this Python at the same path."
_ABORT = " MPI also ends a job this way when a rank aborts: see the ranks' output."
_WAIT_FOR_CULPRIT = 1.0
_DOUBLE_PRESS = 0.2  # tools such as `timeout` send one signal twice, to the process and to its group


class _Interrupted(Exception):
    """A signal came before any rank had started."""


class Session:
    """All decisions are made on the calling thread, from one queue of events."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._spec = plan, plan.nodes[0]
        self._events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._console = Console(
            plan.options, self._spec.world_size, lambda: self._events.put({"kind": "reader_gone"})
        )
        self._fleet = Fleet(plan, self._console, self._events.put)
        self._active = set(range(len(plan.nodes)))
        self._failures: list[Failure] = []
        self._stopped = self._done = 0
        self._verdict: tuple[int, str] | None = None  # why the job ends, where no rank is to blame
        self._remarks: list[str] = []
        self._next_beat = 0.0
        self._stop_at = self._signalled_at = math.inf
        self._stopping = self._wants_input = False

    def run(self) -> int:
        """The job's exit status. Raises, with no rank started, if some host cannot take part."""
        words = ""
        with terminal_restored(), self._signals_as_events():
            try:
                self._fleet.start()
                self._start()
                self._watch()
                status, words = self._outcome()
            except _Interrupted as interruption:
                status = 128 + interruption.args[0]
            finally:
                self._fleet.close(orderly=self._done == len(self._plan.nodes))
                patience = 2 if self._signalled_at < math.inf else -1
                self._console.close(words and f"rankwise run: {words}\n", patience)
        return status

    def _start(self) -> None:
        """The first host picks the port and the logs' time. No rank starts until every host is ready."""
        everyone = sorted(self._active)
        hellos = self._collect("hello", everyone)
        for node, hello in hellos.items():
            if hello["version"] != __version__:
                raise SetupError(
                    f"{self._host(node)} has rankwise {hello['version']} and this host has {__version__}: "
                    "install one version on all hosts."
                )
        address = self._spec.master_addr or _master_address([hellos[node] for node in everyone])
        ready = self._prepare([0], master_addr=address)
        port, stamp = ready[0]["port"], ready[0]["stamp"]
        ready |= self._prepare(everyone[1:], master_addr=address, master_port=port, stamp=stamp)

        hosts = self._plan.hosts
        firsts = [node for node in everyone if not self._plan.nodes[node].task]
        for node, host in zip(firsts, hosts, strict=True):
            devices = "".join(f", {name}={value}" for name, value in ready[node]["devices"].items())
            line = f"{_words.ranks(host.ranks)} on {self._host(node)}{devices}"
            self._console.say("info" if len(hosts) <= 16 else "debug", line)
            for warning in ready[node]["warnings"]:
                self._console.say("warning", f"{self._host(node)}: {warning}")
        logs = f", logs in {self._spec.rank_log_dir}/{stamp}_rank*.log" if stamp else ""
        self._console.say("info", f"world size {self._spec.world_size}, master {address}:{port}{logs}")
        for node in everyone:  # a login node may lack the accelerator whose variables the hosts want
            self._fleet.send(node, "go", variables=self._plan.forwarded(ready[node]["prefixes"]))

    def _prepare(self, nodes: list[int], **known: object) -> dict[int, Message]:
        for node in nodes:
            spec = self._plan.nodes[node]
            fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
            fields |= {**known, "slots": list(spec.slots), "streams": self._console.streams()}
            self._fleet.send(node, "spec", spec=fields)
        return self._collect("ready", nodes)

    def _collect(self, kind: str, nodes: list[int]) -> dict[int, Message]:
        answers: dict[int, Message] = {}
        while len(answers) < len(nodes):
            event = self._next_event()
            if event["kind"] == kind:
                answers[event["node"]] = event
            elif event["kind"] == "error":
                where = f"On {self._host(event['node'])}: " if self._plan.remote else ""
                raise SetupError(where + event["message"])
            elif event["kind"] in ("lost", "cut"):
                raise SetupError(
                    f"The job could not start on {self._why_lost(event)}{_NEEDS * self._plan.remote}"
                )
            elif event["kind"] == "caught" and event["number"] in STOP_SIGNALS:
                raise _Interrupted(event["number"])
        return answers

    def _next_event(self) -> Message:
        if (now := time.monotonic()) >= self._next_beat:
            self._fleet.broadcast("beat")
            self._next_beat = now + BEAT_INTERVAL
        try:
            return self._events.get(timeout=0.02 if self._wants_input else 0.1)
        except queue.Empty:
            return {"kind": "nothing"}

    def _watch(self) -> None:
        patience = self._spec.grace_on_signal + PATIENCE_AFTER_KILL + 2
        while self._active and time.monotonic() < self._signalled_at + patience:
            self._handle(self._next_event())
            if time.monotonic() >= self._stop_at:
                self._stop(signal.SIGTERM, self._spec.grace_on_failure)
            if self._wants_input:
                self._pass_input()

    def _handle(self, event: Message) -> None:
        match event["kind"]:
            case "started":
                self._console.say("debug", f"process ids on {self._host(event['node'])}: {event['pids']}")
            case "exit":
                self._note_exit(event)
            case "done":
                self._done += 1
                self._active.discard(event["node"])
                if event["stuck"]:
                    stuck = f"{_words.ranks(event['stuck'])} on {self._host(event['node'])}"
                    self._remarks.append(f"Even SIGKILL did not end {stuck}: a driver or a mount may hang.")
            case "lost" | "cut" if event["node"] in self._active:
                if event["kind"] == "lost":  # a node that is only cut from its starter goes on reporting
                    self._active.discard(event["node"])
                said = event["data"].decode(errors="replace").strip().splitlines()[-8:]
                hint = _ABORT * (self._spec.task is not None)
                self._end(1, "\n  | ".join([f"The job lost {self._why_lost(event)}{hint}", *said]))
            case "error":
                self._end(1, f"On {self._host(event['node'])}: {event['message']}")
            case "interrupted":
                number = signal.Signals[event["signal"]]
                reason = f"The job got {number.name} on {self._host(event['node'])}, and was stopped."
                self._end(128 + number, reason, number, self._spec.grace_on_signal)
            case "reader_gone":
                self._end(128 + signal.SIGPIPE, "")
            case "wants_input":
                self._wants_input = True
            case "caught":
                self._note_signal(signal.Signals(event["number"]))

    def _note_exit(self, event: Message) -> None:
        if event["stopped"]:
            self._stopped += 1
        elif event["status"]:
            failure = Failure(
                event["rank"], self._host(event["node"]), event["status"], event["data"], event["log"]
            )
            self._failures.append(failure)
            self._stop_at = min(self._stop_at, time.monotonic() + _WAIT_FOR_CULPRIT * failure.lost_a_peer)

    def _note_signal(self, number: signal.Signals) -> None:
        now, grace = time.monotonic(), self._spec.grace_on_signal
        if number == signal.SIGTSTP:
            self._fleet.broadcast("signal", signal="SIGSTOP")
            os.kill(os.getpid(), signal.SIGSTOP)
            self._fleet.broadcast("signal", signal="SIGCONT")
        elif number in PASSED_SIGNALS:
            self._fleet.broadcast("signal", signal=number.name)
        elif self._signalled_at == math.inf:
            self._signalled_at = now
            self._end(128 + number, f"The job was stopped by {number.name}.", number, grace)
            again = ", or at the next Ctrl-C" if number == signal.SIGINT else ""
            self._console.say("info", f"passing on {number.name}; SIGKILL follows in {grace:g} s{again}")
        elif number == signal.SIGINT and now > self._signalled_at + _DOUBLE_PRESS:
            self._fleet.broadcast("stop", signal="SIGKILL", grace=0)

    def _end(
        self, status: int, reason: str, number: signal.Signals = signal.SIGTERM, grace: float | None = None
    ) -> None:
        """End the job for a reason that is no rank's fault, unless a rank has already failed by its own."""
        if self._verdict is None and all(failure.lost_a_peer for failure in self._failures):
            self._verdict = (status, reason)
        self._stop(number, self._spec.grace_on_failure if grace is None else grace)

    def _stop(self, number: signal.Signals, grace: float) -> None:
        if not self._stopping:
            self._fleet.broadcast("stop", signal=number.name, grace=grace)
        self._stopping, self._stop_at = True, math.inf

    def _pass_input(self) -> None:
        try:
            if not (may_read_input() and select.select([0], [], [], 0)[0]):
                return
            data = os.read(0, 1 << 15)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._wants_input = False
        self._fleet.send(0, "input", data)

    def _outcome(self) -> tuple[int, str]:
        if self._verdict is not None:
            status, words = self._verdict
        elif self._failures:
            status, words = culprit(self._failures).exit_status, blame(self._failures, self._stopped)
        else:
            status, words = 0, ""
        return status, "\n".join(filter(None, [words, *self._remarks]))

    def _why_lost(self, event: Message) -> str:
        starter = self._plan.options.launcher if self._plan.remote else "its node process"
        reason = (
            event["reason"] if event["status"] is None else f"{starter} {describe_status(event['status'])}"
        )
        return f"{'its hosts' if event.get('everyone') else self._host(event['node'])}: {reason}."

    def _host(self, node: int) -> str:
        host = self._plan.nodes[node].host
        return f"localhost ({socket.gethostname()})" if host == "localhost" != socket.gethostname() else host

    @contextlib.contextmanager
    def _signals_as_events(self) -> Iterator[None]:
        numbers = [*STOP_SIGNALS, *PASSED_SIGNALS, signal.SIGTSTP]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            numbers.remove(signal.SIGHUP)
        with contextlib.ExitStack() as handlers:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                before = signal.signal(number, lambda n, _: self._events.put({"kind": "caught", "number": n}))
                handlers.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            yield


def _master_address(hellos: list[Message]) -> str:
    """The first host's end of its link. If that is loopback, the host is this one, as the others see it."""
    candidates = [hellos[0]["address"], *(hello["front"] for hello in hellos[1:])]
    address: str = next((each for each in candidates if each and not is_loopback(each)), candidates[0])
    return address
