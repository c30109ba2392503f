"""One attempt at a job: it takes the agents through start-up, and decides when and why the ranks stop."""

import functools
import math
import os
import select
import signal
import socket
import time

from rankwise import __version__
from rankwise._common import words
from rankwise._common.addresses import is_loopback
from rankwise._common.errors import SetupError
from rankwise.launcher._common.events import Events
from rankwise.launcher._common.processes import FORWARDED_SIGNALS, KILL_TIMEOUT, STOP_SIGNALS, start_thread
from rankwise.launcher._common.protocol import HEARTBEAT_INTERVAL, Message
from rankwise.launcher._controller.agent_pool import AgentPool
from rankwise.launcher._controller.console import Console, may_read_input, say, terminal_restored
from rankwise.launcher._controller.diagnosis import Diagnosis
from rankwise.launcher._controller.failure_report import RankFailure, describe_status, summarize
from rankwise.launcher._controller.meeting import meet
from rankwise.launcher._controller.peers import Peers, Stop
from rankwise.launcher._plan.placement import Plan

_HOST_REQUIREMENTS = "\nEach host must be reachable with no prompt, and have this Python at the same path."
_MPI_ABORT_HINT = " MPI also ends a job this way when a rank aborts: see the ranks' output."
_ROOT_CAUSE_WAIT = 1.0  # after a rank loses a peer, how long to wait for that peer's own exit
_REPEAT_WINDOW = 0.2  # a second SIGINT this soon is ignored: `timeout` signals a process, then its group
_WARNING_WINDOW = 300.0  # a job that fails this soon after a scheduler's warning is taken to have obeyed it


class _Interrupted(Exception):
    """A signal came before any rank had started."""


class Attempt:
    """All decisions are made on the calling thread, from one queue of events.

    After `run()`, `is_final` says that the attempt ended in a way that no restart may follow.
    """

    def __init__(self, plan: Plan, restarts: int, events: Events, log_reader: str) -> None:
        self.restarts = restarts
        self.is_final = self.lost_output = False
        self._plan, self._spec = plan, plan.agents[0]
        self._events, self._log_reader = events, log_reader
        self._console = Console(
            plan.options, self._spec.world_size, lambda: self._events.put({"kind": "reader_gone"})
        )
        self._agents = AgentPool(plan, self._console, self._events.put)
        self._diagnosis: Diagnosis | None = None
        self._peers = Peers()
        self._active = set(range(len(plan.agents)))
        self._failures: list[RankFailure] = []
        self._stopped = self._done = 0
        self._end_reason: tuple[int, str] | None = None  # exit status and message, if no rank is at fault
        self._notes: list[str] = []
        self._next_heartbeat = 0.0
        self._stop_at = self._signalled_at = math.inf
        self._warning: tuple[str, float] | None = None  # the last SIGUSR1 or SIGUSR2, and when it came
        self._ending_signal = ""
        self._stopping = self._wants_input = self._needs_diagnosis = False

    def run(self) -> int:
        """The attempt's exit status. Raises, with no rank started, if some host cannot take part."""
        report = ""
        with terminal_restored():
            try:
                if self._spec.max_restarts and len(self._plan.hosts) < self._spec.num_nodes:
                    self._meet_peers()
                if self._spec.log_dir and not self._spec.node_rank:  # the first host speaks for all
                    notify = functools.partial(self._console.notify, "critical")
                    self._diagnosis = Diagnosis(self._log_reader, self._spec, self.restarts, notify)
                self._agents.start()
                self._start()
                self._watch()
                status, report = self._outcome()
                self._needs_diagnosis = bool(report and status)
            except _Interrupted as interruption:
                number, self.is_final = signal.Signals(interruption.args[0]), True
                status, report = 128 + number, f"The job was stopped by {number.name}."
                self._peers.announce(Stop(status, self._for_peers(report), is_final=True))
            except SetupError as error:
                self._peers.announce(Stop(1, self._for_peers(str(error)), is_final=True))
                raise
            finally:
                if self._diagnosis:
                    self._diagnosis.stop()
                self._agents.close(orderly=self._done == len(self._plan.agents))
                self._peers.close()
                timeout = 2 if self._signalled_at < math.inf else None
                self._console.close(report and f"rankwise run: {report}\n", timeout)
        self.lost_output |= self._console.lost_output
        return status

    def explain(self) -> None:
        """Print what the logs say of a failure. It follows the report, since they may take long to read."""
        if self._diagnosis and self._needs_diagnosis:
            say(self._diagnosis.explain())

    def _meet_peers(self) -> None:
        def in_background() -> None:
            notify = functools.partial(self._console.notify, "warning")
            try:
                self._events.put({"kind": "met", "agent": 0, "with": meet(self._spec, self.restarts, notify)})
            except (SetupError, OSError) as error:
                self._events.put({"kind": "error", "message": str(error)})

        start_thread(in_background)
        links, self.restarts = self._collect("met", [0])[0]["with"]
        self._peers = Peers(links, not self._spec.node_rank, self._plan.options.link_timeout)

    def _start(self) -> None:
        """The first host picks the port and the logs' timestamp. No rank starts until all are ready."""
        agents = sorted(self._active)
        hellos = self._collect("hello", agents)
        for agent, hello in hellos.items():
            if hello["version"] != __version__:
                raise SetupError(
                    f"{self._host(agent)} has rankwise {hello['version']} and this host has {__version__}: "
                    "install one version on all hosts."
                )
        address = self._spec.master_addr or _master_address([hellos[agent] for agent in agents])
        ready = self._send_specs([0], master_addr=address)
        port, timestamp = ready[0]["port"], ready[0]["timestamp"]
        ready |= self._send_specs(agents[1:], master_addr=address, master_port=port, timestamp=timestamp)

        hosts = self._plan.hosts
        first_on_host = [agent for agent in agents if not self._plan.agents[agent].task]
        for agent, host in zip(first_on_host, hosts, strict=True):
            devices = "".join(f", {name}={value}" for name, value in ready[agent]["devices"].items())
            line = f"{words.ranks(host.ranks)} on {self._host(agent)}{devices}"
            self._console.notify("info" if len(hosts) <= 16 else "debug", line)
            for warning in ready[agent]["warnings"]:
                self._console.notify("warning", f"{self._host(agent)}: {warning}")
        logs = f", logs in {self._spec.rank_log_dir}/{timestamp}_rank*.log" if timestamp else ""
        self._console.notify("info", f"world size {self._spec.world_size}, master {address}:{port}{logs}")
        # Each host names the variables to forward, since this host may lack the accelerator that needs them.
        for agent in agents:
            self._agents.send(agent, "start", variables=self._plan.forwarded(ready[agent]["prefixes"]))

    def _send_specs(self, agents: list[int], **known: object) -> dict[int, Message]:
        for agent in agents:
            spec = self._plan.agents[agent]
            fields = {**vars(spec), **known, "slots": list(spec.slots), "streams": self._console.streams()}
            self._agents.send(agent, "spec", spec=fields | {"restarts": self.restarts})
        return self._collect("ready", agents)

    def _collect(self, kind: str, agents: list[int]) -> dict[int, Message]:
        answers: dict[int, Message] = {}
        while len(answers) < len(agents):
            event = self._next_event()
            if event["kind"] == kind:
                answers[event["agent"]] = event
            elif event["kind"] == "error":
                where = f"On {self._host(event['agent'])}: " if self._plan.remote else ""
                raise SetupError(where + event["message"])
            elif event["kind"] in ("lost", "detached"):
                hint = _HOST_REQUIREMENTS if self._plan.remote else ""
                raise SetupError(f"The job could not start on {self._why_lost(event)}{hint}")
            elif event["kind"] == "caught" and event["number"] in STOP_SIGNALS:
                raise _Interrupted(event["number"])
        return answers

    def _next_event(self) -> Message:
        if (now := time.monotonic()) >= self._next_heartbeat:
            self._agents.broadcast("heartbeat")
            self._peers.send("heartbeat")
            self._next_heartbeat = now + HEARTBEAT_INTERVAL
        return self._events.get(timeout=0.02 if self._wants_input else 0.1)

    def _watch(self) -> None:
        timeout = self._spec.grace_on_signal + KILL_TIMEOUT + 2
        while not self._has_ended() and time.monotonic() < self._signalled_at + timeout:
            self._handle(self._next_event())
            if time.monotonic() >= self._stop_at:
                self._stop(signal.SIGTERM, self._spec.grace_on_failure)
            if self._peers:
                self._tell_peers()
            if self._wants_input:
                self._forward_input()
            if self._diagnosis:
                self._diagnosis.stop() if self._stopping else self._diagnosis.tick()

    def _has_ended(self) -> bool:
        """With peers, a failure must first be announced, and a host whose ranks succeed may yet restart."""
        if self._active:
            return False
        if not self._peers or self._signalled_at < math.inf:
            return True
        has_ended = self._stop_at == math.inf and self._peers.finish()
        self._follow_peers()
        return has_ended

    def _follow_peers(self) -> None:
        if (stop := self._peers.stop) is None:
            return
        self.is_final |= stop.is_final
        if not self._stopping and stop.signal:
            self._end(stop.status, stop.reason, signal.Signals[stop.signal], self._spec.grace_on_signal)
        elif not self._stopping:
            self._end(stop.status, stop.reason)

    def _tell_peers(self) -> None:
        self._follow_peers()
        if self._stopping:
            status, report = self._outcome()
            self._peers.announce(Stop(status, self._for_peers(report), self.is_final, self._ending_signal))

    def _for_peers(self, report: str) -> str:
        return f"Node {self._spec.node_rank} ended the attempt: {report or 'its output was closed.'}"

    def _handle(self, event: Message) -> None:
        match event["kind"]:
            case "started":
                self._console.notify("debug", f"process ids on {self._host(event['agent'])}: {event['pids']}")
            case "notice":
                self._console.notify("critical", f"On {self._host(event['agent'])}: {event['text']}")
            case "exit":
                self._on_exit(event)
            case "done":
                self._done += 1
                self._active.discard(event["agent"])
                self.lost_output |= bool(event["losses"])
                self._notes += [f"On {self._host(event['agent'])}: {loss}" for loss in event["losses"]]
                if event["stuck"]:
                    stuck = f"{words.ranks(event['stuck'])} on {self._host(event['agent'])}"
                    self._notes.append(f"Even SIGKILL did not end {stuck}: a driver or a mount may hang.")
            case "lost" | "detached" if event["agent"] in self._active:
                if event["kind"] == "lost":  # a detached agent still has its link, and keeps reporting
                    self._active.discard(event["agent"])
                tail = event["data"].decode(errors="replace").strip().splitlines()[-8:]
                hint = "" if self._spec.task is None else _MPI_ABORT_HINT
                self._end(1, "\n  | ".join([f"The job lost {self._why_lost(event)}{hint}", *tail]))
            case "error":
                self._end(1, f"On {self._host(event['agent'])}: {event['message']}")
            case "interrupted":
                number = signal.Signals[event["signal"]]
                reason = f"The job got {number.name} on {self._host(event['agent'])}, and was stopped."
                self._end_by_signal(number, reason)
            case "warned":
                self._warning = event["signal"], time.monotonic()
            case "reader_gone":
                self.is_final = True
                self._end(128 + signal.SIGPIPE, "")
            case "wants_input":
                self._wants_input = True
            case "caught":
                self._on_signal(signal.Signals(event["number"]))

    def _on_exit(self, event: Message) -> None:
        if event["stopped"]:
            self._stopped += 1
        elif event["status"]:
            host = self._host(event["agent"])
            failure = RankFailure(event["rank"], host, event["status"], event["data"], event["log"])
            self._failures.append(failure)
            delay = _ROOT_CAUSE_WAIT if failure.lost_a_peer else 0
            self._stop_at = min(self._stop_at, time.monotonic() + delay)
            if self._warning and time.monotonic() < self._warning[1] + _WARNING_WINDOW and not self.is_final:
                self.is_final = True
                if self.restarts < self._spec.max_restarts:
                    self._notes.append(f"The job is not restarted, since it ended after {self._warning[0]}.")

    def _on_signal(self, number: signal.Signals) -> None:
        now, grace = time.monotonic(), self._spec.grace_on_signal
        if number == signal.SIGTSTP:
            self._agents.broadcast("signal", signal="SIGSTOP")
            os.kill(os.getpid(), signal.SIGSTOP)
            self._agents.broadcast("signal", signal="SIGCONT")
        elif number in FORWARDED_SIGNALS:
            self._warning = number.name, now
            self._agents.broadcast("signal", signal=number.name)
        elif self._signalled_at == math.inf:
            self._signalled_at = now
            self._end_by_signal(number, f"The job was stopped by {number.name}.")
            again = ", or at the next Ctrl-C" if number == signal.SIGINT else ""
            self._console.notify("info", f"passing on {number.name}; SIGKILL follows in {grace:g} s{again}")
        elif number == signal.SIGINT and now > self._signalled_at + _REPEAT_WINDOW:
            self._agents.broadcast("stop", signal="SIGKILL", grace=0)

    def _end_by_signal(self, number: signal.Signals, reason: str) -> None:
        self.is_final, self._ending_signal = True, number.name
        self._end(128 + number, reason, number, self._spec.grace_on_signal)

    def _end(
        self, status: int, reason: str, number: signal.Signals = signal.SIGTERM, grace: float | None = None
    ) -> None:
        """Stop the job. `reason` is reported, unless a rank has already failed for a reason of its own."""
        if self._end_reason is None and all(failure.lost_a_peer for failure in self._failures):
            self._end_reason = (status, reason)
        self._stop(number, self._spec.grace_on_failure if grace is None else grace)

    def _stop(self, number: signal.Signals, grace: float) -> None:
        if not self._stopping:
            self._agents.broadcast("stop", signal=number.name, grace=grace)
        self._stopping, self._stop_at = True, math.inf

    def _forward_input(self) -> None:
        try:
            if not (may_read_input() and select.select([0], [], [], 0)[0]):
                return
            data = os.read(0, 1 << 15)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._wants_input = False
        self._agents.send(0, "input", data)

    def _outcome(self) -> tuple[int, str]:
        status, report = self._end_reason or summarize(
            self._failures, self._stopped, self._spec.pass_local_rank
        )
        return status, "\n".join(filter(None, [report, *self._notes]))

    def _why_lost(self, event: Message) -> str:
        tool = self._plan.options.launcher if self._plan.remote else "its agent"
        reason = event["reason"] if event["status"] is None else f"{tool} {describe_status(event['status'])}"
        return f"{'its hosts' if event.get('all_hosts') else self._host(event['agent'])}: {reason}."

    def _host(self, agent: int) -> str:
        host, own_name = self._plan.agents[agent].host, socket.gethostname()
        return f"{host} ({own_name})" if host == "localhost" and own_name != host else host


def _master_address(hellos: list[Message]) -> str:
    """The first host's address. If that is loopback, use the controller's address as other hosts see it."""
    candidates = [hellos[0]["address"], *(hello["controller"] for hello in hellos[1:])]
    address: str = next((each for each in candidates if each and not is_loopback(each)), candidates[0])
    return address
