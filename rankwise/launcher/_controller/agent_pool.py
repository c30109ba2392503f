"""The controller's end of every link: it starts the agents and turns their messages into events."""

import contextlib
import functools
import os
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rankwise._common.errors import SetupError
from rankwise.launcher._common import processes
from rankwise.launcher._common.hostfile import without_user
from rankwise.launcher._common.network import address_towards
from rankwise.launcher._common.processes import start_thread
from rankwise.launcher._common.protocol import Link, LinkLost, Message
from rankwise.launcher._controller.console import Console
from rankwise.launcher._plan import commands
from rankwise.launcher._plan.commands import Callback, Command
from rankwise.launcher._plan.placement import Plan

_TOOL_EXIT_TIMEOUT = 5.0


class _Tool:
    """A running ssh, pdsh, mpirun or srun, or the local agent itself. Its output goes to the console."""

    def __init__(
        self, process: subprocess.Popen[bytes], output: int, on_output: Callable[["_Tool", bytes], None]
    ) -> None:
        self.process = process
        self.tail = b""
        self._printer = start_thread(self._print, output, on_output)

    def _print(self, output: int, on_output: Callable[["_Tool", bytes], None]) -> None:
        with open(output, "rb", buffering=0) as pipe:
            while data := pipe.read(1 << 16):
                self.tail = (self.tail + data)[-4096:]
                on_output(self, data)

    def wait(self, timeout: float) -> Message:
        """Its exit status, which is None if it is still running, and the end of its output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
            self._printer.join(0.2)  # a connection that ssh keeps for reuse holds the pipe open
        return {"status": self.process.returncode, "data": self.tail}

    def was_killed(self) -> bool:
        """Asks the OS, since `Popen.poll()` returns None while another thread is in `wait()`."""
        from rankwise._common.process import has_ended  # imported late, since a clean job never needs it

        process = self.process
        return (process.returncode is not None or has_ended(process.pid)) and process.wait() < 0


class AgentPool:
    """Each event has the index of its `agent`. An agent's last event is `done` or `lost`."""

    def __init__(self, plan: Plan, console: Console, post: Callable[[Message], None]) -> None:
        self._plan, self._console, self._post = plan, console, post
        self._tools: list[_Tool] = []
        self._single_tool = plan.remote and plan.options.launcher != "ssh"
        self._sockets: list[socket.socket] = []
        self._server: socket.socket | None = None
        self._links: dict[int, Link] = {}
        self._readers: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closing = False

    def start(self) -> None:
        hosts = [spec.host for spec in self._plan.agents]
        processes.raise_open_file_limit(3 * len(hosts))
        if self._single_tool:
            self._start_with_callback(hosts)
        else:
            for agent, host in enumerate(hosts):
                self._start_with_channel(agent, host)

    def send(self, agent: int, kind: str, data: bytes = b"", **fields: object) -> None:
        if (link := self._links.get(agent)) is not None:
            link.send(kind, data, **fields)

    def broadcast(self, kind: str, **fields: object) -> None:
        for link in list(self._links.values()):
            link.send(kind, b"", **fields)

    def close(self, orderly: bool) -> None:
        """Close the links, which ends every agent, and wait for the launch tools to exit.

        `orderly` means that every agent sent `done`. Otherwise a tool may never exit, and is killed sooner.
        """
        with self._lock:
            self._links, self._closing = {}, True
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._wait_for_tools(_TOOL_EXIT_TIMEOUT if orderly else 0.5)
        for number in (signal.SIGTERM, signal.SIGKILL):
            for tool in self._tools:
                if tool.process.poll() is None:
                    processes.signal_group(tool.process.pid, number)
            self._wait_for_tools(_TOOL_EXIT_TIMEOUT)
        with self._lock:  # not earlier, or a late agent would be refused and blame a firewall
            self._stop_listening()
        for reader in list(self._readers):
            reader.join(0.2)
        for connection in self._sockets:
            connection.close()

    def _wait_for_tools(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for tool in self._tools:
            if tool.process.returncode is None:
                tool.wait(max(0, deadline - time.monotonic()))

    def _spawn(self, command: Command, **options: Any) -> _Tool:
        """The tool gets its own session: Ctrl-C would make it drop the links that must forward the signal."""
        environ = {**self._plan.environ, **command.variables}
        output, its_output = os.pipe()
        self._console.notify("debug", f"Running {commands.render(command)}")
        try:
            options = {"stdout": its_output, "stderr": its_output, "start_new_session": True, **options}
            process = subprocess.Popen(command.argv, env=environ, **options)
        except OSError as error:
            os.close(output)
            raise SetupError(f"{command.argv[0]} could not start: {error.strerror}.") from None
        finally:
            os.close(its_output)
        self._tools.append(_Tool(process, output, functools.partial(self._on_tool_output, command)))
        return self._tools[-1]

    def _on_tool_output(self, command: Command, tool: _Tool, data: bytes) -> None:
        self._console.write_from_tool(tool.process.pid, data)
        lost = re.findall(command.lost_host_pattern, tool.tail) if command.lost_host_pattern else []
        for name in map(os.fsdecode, lost):
            if name in command.names:
                self._detach(command.names.index(name), "ssh ended", {"status": None, "data": tool.tail})

    def _detach(self, agent: int, reason: str, exit_info: Message) -> None:
        """The tool lost this agent. If the agent has a link, it can still report how its ranks ended."""
        kind = "detached" if agent in self._links else "lost"
        self._post({"kind": kind, "agent": agent, "reason": reason, **exit_info})

    def _start_with_channel(self, agent: int, host: str) -> None:
        """Start one agent, whose link is a socket pair: directly if it is local, or else through ssh."""
        options = self._plan.options
        ours, theirs = socket.socketpair()
        self._sockets.append(ours)
        with theirs:
            fd = theirs.fileno()
            if self._plan.remote:
                tool = self._spawn(commands.ssh(options, host), stdin=fd, stdout=fd)
            else:
                tool = self._spawn(Command(commands.agent_command(options, "fd", str(fd))), pass_fds=[fd])
        self._readers.append(start_thread(self._handshake, agent, Link(ours.fileno(), ours.fileno()), tool))

    def _handshake(self, agent: int, link: Link, tool: _Tool) -> None:
        preamble = bytearray()
        try:
            hello = link.receive_hello(None, preamble)
        except LinkLost as error:
            self._post({"kind": "lost", "agent": agent, "reason": str(error), **tool.wait(2)})
            return
        finally:
            self._console.write_from_tool(tool.process.pid, bytes(preamble))
        with self._lock:
            self._links[agent] = link
        self._read(agent, link, hello, tool)

    def _start_with_callback(self, hosts: Sequence[str]) -> None:
        """Start all agents with one command. Each connects back to a TCP port of the controller."""
        address = address_towards(map(without_user, hosts))
        both = address is None and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in (address or "") else socket.AF_INET
        self._server = server = socket.create_server(
            (address or "", 0), family=family, backlog=len(hosts) + 16, dualstack_ipv6=both
        )
        callback = Callback(address, str(server.getsockname()[1]), os.urandom(16).hex())
        command = commands.for_all_hosts(self._plan.options, hosts, callback)
        # An srun that still waits in the queue has no link whose closing would end it.
        end_with_us = functools.partial(processes.set_parent_death_signal, os.getpid(), signal.SIGTERM)
        tool = self._spawn(command, stdin=subprocess.DEVNULL, preexec_fn=end_with_us)
        start_thread(self._accept, server, callback.token, command.names, tool)
        start_thread(self._watch_tool, tool)

    def _accept(self, server: socket.socket, token: str, names: Sequence[str], tool: _Tool) -> None:
        with contextlib.suppress(OSError):
            while True:
                start_thread(self._authenticate, server.accept()[0], token, names, tool)

    def _authenticate(self, connection: socket.socket, token: str, names: Sequence[str], tool: _Tool) -> None:
        """Accept a connection only if it has the job's token, and only one for each agent."""
        import hmac

        link = Link(connection.fileno(), connection.fileno())
        try:
            hello = link.receive_hello(self._plan.options.link_timeout, bytearray())
        except LinkLost:
            hello = {}
        known = hmac.compare_digest(ascii(hello.get("token")), ascii(token)) and hello.get("name") in names
        with self._lock:
            if not known or self._closing or (agent := names.index(hello["name"])) in self._links:
                connection.close()
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.append(connection)
            self._readers.append(threading.current_thread())
            self._links[agent] = link
            if len(self._links) == len(names):
                self._stop_listening()
        self._read(agent, link, hello, tool)

    def _stop_listening(self) -> None:
        if self._server is not None:
            with contextlib.suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)
            self._server.close()
            self._server = None

    def _watch_tool(self, tool: _Tool) -> None:
        """No agent exits before the controller closes its link, so a tool that exits earlier has failed."""
        tool.process.wait()
        exit_info = {**tool.wait(0), "all_hosts": len(self._plan.hosts) > 1}
        for agent in range(len(self._plan.agents)):
            self._detach(agent, "its launch tool ended", exit_info)

    def _read(self, agent: int, link: Link, message: Message, tool: _Tool) -> None:
        timeout = None  # an agent sends heartbeats only once its ranks have started
        try:
            while True:
                killed = message["kind"] == "exit" and message["status"] == -signal.SIGKILL
                if killed and self._single_tool and tool.was_killed():
                    self._watch_tool(tool)  # report the cause first: Slurm kills a killed srun's ranks
                if message["kind"] == "output":
                    self._console.write(message["rank"], message["stream"], message["data"])
                elif message["kind"] != "heartbeat":
                    self._post({**message, "agent": agent})
                if message["kind"] == "done":
                    return
                if message["kind"] == "started":
                    timeout = self._plan.agents[agent].link_timeout
                message = link.receive(timeout)
        except LinkLost as error:
            self._post({"kind": "lost", "agent": agent, "reason": str(error), **tool.wait(0.3)})
