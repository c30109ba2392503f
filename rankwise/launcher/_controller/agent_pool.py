"""The front's side of every link: it starts the node processes and turns what they say into events."""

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

from rankwise._errors import SetupError
from rankwise.launcher._common import processes
from rankwise.launcher._common.hostfile import without_user
from rankwise.launcher._common.network import address_facing
from rankwise.launcher._common.processes import in_background
from rankwise.launcher._common.protocol import Link, LinkLost, Message
from rankwise.launcher._controller.console import Console
from rankwise.launcher._plan import commands
from rankwise.launcher._plan.commands import Callback, Command
from rankwise.launcher._plan.placement import Plan

_PATIENCE_FOR_STARTER = 5.0


class _Starter:
    """A running ssh, pdsh, mpirun or srun, or the local node process. What it prints reaches the console."""

    def __init__(
        self, process: subprocess.Popen[bytes], output: int, on_output: Callable[["_Starter", bytes], None]
    ) -> None:
        self.process = process
        self.tail = b""
        self._printer = in_background(self._print, output, on_output)

    def _print(self, output: int, on_output: Callable[["_Starter", bytes], None]) -> None:
        with open(output, "rb", buffering=0) as pipe:
            while data := pipe.read(1 << 16):
                self.tail = (self.tail + data)[-4096:]
                on_output(self, data)

    def ending(self, timeout: float) -> Message:
        """Its status, or None if it still runs, and the last that it printed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
            self._printer.join(0.2)  # a connection that ssh keeps for reuse holds the pipe open
        return {"status": self.process.returncode, "data": self.tail}

    def was_killed(self) -> bool:
        """Asks the system, since `poll()` knows nothing while another thread waits for the process."""
        from rankwise._process import has_ended  # a job that ends cleanly never needs it

        process = self.process
        return (process.returncode is not None or has_ended(process.pid)) and process.wait() < 0


class Fleet:
    """Each event has the `node` that it came from. A node's last event is `done` or `lost`."""

    def __init__(self, plan: Plan, console: Console, post: Callable[[Message], None]) -> None:
        self._plan, self._console, self._post = plan, console, post
        self._starters: list[_Starter] = []
        self._one_starter = plan.remote and plan.options.launcher != "ssh"
        self._sockets: list[socket.socket] = []
        self._server: socket.socket | None = None
        self._links: dict[int, Link] = {}
        self._readers: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closing = False

    def start(self) -> None:
        hosts = [node.host for node in self._plan.nodes]
        processes.allow_open_files(3 * len(hosts))
        if self._one_starter:
            self._start_with_callback(hosts)
        else:
            for node, host in enumerate(hosts):
                self._start_with_channel(node, host)

    def send(self, node: int, kind: str, data: bytes = b"", **fields: object) -> None:
        if (link := self._links.get(node)) is not None:
            link.send(kind, data, **fields)

    def broadcast(self, kind: str, **fields: object) -> None:
        for link in list(self._links.values()):
            link.send(kind, b"", **fields)

    def close(self, orderly: bool) -> None:
        """Hang up, which ends every node process, and wait until the starters have gone too.

        Unless every node has said that it is done, a starter may never end by itself, and is told to.
        """
        with self._lock:
            self._links, self._closing = {}, True
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._wait(_PATIENCE_FOR_STARTER if orderly else 0.5)
        for number in (signal.SIGTERM, signal.SIGKILL):
            for starter in self._starters:
                if starter.process.poll() is None:
                    processes.signal_group(starter.process.pid, number)
            self._wait(_PATIENCE_FOR_STARTER)
        with self._lock:  # only now, or a node that comes late would report a firewall
            self._stop_listening()
        for reader in list(self._readers):
            reader.join(0.2)
        for connection in self._sockets:
            connection.close()

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for starter in self._starters:
            if starter.process.returncode is None:
                starter.ending(max(0, deadline - time.monotonic()))

    def _spawn(self, command: Command, channel: int | None = None) -> _Starter:
        """The terminal's signals must not reach a starter: it would drop the links that carry our own."""
        remote = self._plan.remote
        output, its_output = os.pipe()
        self._console.say("debug", f"Running {commands.render(command)}")
        try:
            process = subprocess.Popen(
                command.argv,
                env={**self._plan.environ, **command.variables},
                stdin=(subprocess.DEVNULL if channel is None else channel) if remote else None,
                stdout=channel if remote and channel is not None else its_output,
                stderr=its_output,
                pass_fds=() if remote or channel is None else (channel,),
                start_new_session=True,
                # An srun that still waits in the queue has no link whose closing would end it.
                preexec_fn=functools.partial(processes.follow_parent, os.getpid(), signal.SIGTERM)
                if channel is None
                else None,
            )
        except OSError as error:
            os.close(output)
            raise SetupError(f"{command.argv[0]} could not start: {error.strerror}.") from None
        finally:
            os.close(its_output)
        self._starters.append(_Starter(process, output, functools.partial(self._hear, command)))
        return self._starters[-1]

    def _hear(self, command: Command, starter: _Starter, data: bytes) -> None:
        self._console.write_aside(starter.process.pid, data)
        for name in map(os.fsdecode, re.findall(command.gives_up, starter.tail) if command.gives_up else ()):
            if name in command.names:
                self._cut(command.names.index(name), "ssh ended", {"status": None, "data": starter.tail})

    def _cut(self, node: int, reason: str, ending: Message) -> None:
        """The starter has let go of a node. If that has a link, it can still say how its ranks ended."""
        self._post(
            {"kind": "cut" if node in self._links else "lost", "node": node, "reason": reason, **ending}
        )

    def _start_with_channel(self, node: int, host: str) -> None:
        options = self._plan.options
        ours, theirs = socket.socketpair()
        self._sockets.append(ours)
        with theirs:
            local = Command(commands.node_command(options, "fd", str(theirs.fileno())))
            starter = self._spawn(
                commands.ssh(options, host) if self._plan.remote else local, theirs.fileno()
            )
        self._readers.append(in_background(self._greet, node, Link(ours.fileno(), ours.fileno()), starter))

    def _greet(self, node: int, link: Link, starter: _Starter) -> None:
        noise = bytearray()
        try:
            hello = link.receive_hello(None, noise)
        except LinkLost as error:
            self._post({"kind": "lost", "node": node, "reason": str(error), **starter.ending(2)})
            return
        finally:
            self._console.write_aside(starter.process.pid, bytes(noise))
        with self._lock:
            self._links[node] = link
        self._read(node, link, hello, starter)

    def _start_with_callback(self, hosts: Sequence[str]) -> None:
        address = address_facing(map(without_user, hosts))
        both = address is None and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in (address or "") else socket.AF_INET
        server = socket.create_server(
            (address or "", 0), family=family, backlog=len(hosts) + 16, dualstack_ipv6=both
        )
        self._server = server
        callback = Callback(address, str(server.getsockname()[1]), os.urandom(16).hex())
        command = commands.for_all_hosts(self._plan.options, hosts, callback)
        starter = self._spawn(command)
        in_background(self._accept, server, callback.token, command.names, starter)
        in_background(self._outlive, starter)

    def _accept(self, server: socket.socket, token: str, names: Sequence[str], starter: _Starter) -> None:
        with contextlib.suppress(OSError):
            while True:
                in_background(self._admit, server.accept()[0], token, names, starter)

    def _admit(self, connection: socket.socket, token: str, names: Sequence[str], starter: _Starter) -> None:
        """Only a caller that has the job's token is heard, and only one for each host."""
        import hmac

        link = Link(connection.fileno(), connection.fileno())
        try:
            hello = link.receive_hello(self._plan.options.link_timeout, bytearray())
        except LinkLost:
            hello = {}
        with self._lock:
            known = (
                hmac.compare_digest(ascii(hello.get("token")), ascii(token)) and hello.get("name") in names
            )
            if not known or self._closing or (node := names.index(hello["name"])) in self._links:
                connection.close()
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.append(connection)
            self._readers.append(threading.current_thread())
            self._links[node] = link
            if len(self._links) == len(names):
                self._stop_listening()
        self._read(node, link, hello, starter)

    def _stop_listening(self) -> None:
        if self._server is not None:
            with contextlib.suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)
            self._server.close()
            self._server = None

    def _outlive(self, starter: _Starter) -> None:
        """No node ends before the front process hangs up, so a starter that does has failed."""
        starter.process.wait()
        ending = starter.ending(0)
        for node in range(len(self._plan.nodes)):
            self._cut(node, "its starter ended", {**ending, "everyone": len(self._plan.hosts) > 1})

    def _read(self, node: int, link: Link, message: Message, starter: _Starter) -> None:
        timeout = None  # a node sends beats once its ranks have started
        try:
            while True:
                killed = message["kind"] == "exit" and message["status"] == -signal.SIGKILL
                if killed and self._one_starter and starter.was_killed():
                    self._outlive(starter)  # the cause goes first: Slurm kills the ranks of a killed srun
                if message["kind"] == "output":
                    self._console.write(message["rank"], message["stream"], message["data"])
                elif message["kind"] != "beat":
                    self._post({**message, "node": node})
                if message["kind"] == "done":
                    return
                if message["kind"] == "started":
                    timeout = self._plan.nodes[node].link_timeout
                message = link.receive(timeout)
        except LinkLost as error:
            self._post({"kind": "lost", "node": node, "reason": str(error), **starter.ending(0.3)})
