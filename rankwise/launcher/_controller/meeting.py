"""Links the launchers of a `--no_ssh` job to the first host's, before each attempt of a job that may restart.

They meet on the master's port, which is free until rank 0 starts, so a cluster need not open another. The
first host speaks first, so nothing is ever sent to a store that an earlier attempt still serves there.
"""

import contextlib
import os
import selectors
import socket
import time
from collections.abc import Callable

from rankwise import __version__
from rankwise._common import words
from rankwise._common.addresses import is_loopback, loopback_address
from rankwise._common.errors import SetupError
from rankwise.launcher._common import processes
from rankwise.launcher._common.protocol import AgentSpec, Link, LinkLost, Message

HOST_WAIT = 600.0  # as long as torchrun waits for its nodes
_HANDSHAKE_TIMEOUT = 3.0  # a launcher that is too slow for this is dropped, and calls again
_NOTICE_AFTER = 10.0
_SAME_COMMAND = "Every host must run the same command, with its own --node_rank."


class Peer(Link):
    """The link to another host's launcher."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(connection.fileno(), connection.fileno())
        self.connection, self.node_rank, self.restarts = connection, 0, 0


def meet(spec: AgentSpec, restarts: int, notify: Callable[[str], None]) -> tuple[list[Peer], int]:
    """This launcher's links, and the job's count of restarts, which a replaced launcher does not know."""
    return (_join if spec.node_rank else _gather)(spec, restarts, _Patience(spec, notify))


class _Patience:
    def __init__(self, spec: AgentSpec, notify: Callable[[str], None]) -> None:
        self._began, self._notify, self._has_spoken = time.monotonic(), notify, False
        self._place = f"{spec.master_addr}:{spec.master_port}"

    def check(self, awaited: str) -> None:
        waited = time.monotonic() - self._began
        if waited > HOST_WAIT:
            raise SetupError(
                f"Waited {HOST_WAIT:g} s in vain at {self._place} for {awaited}. {_SAME_COMMAND}"
            )
        if waited > _NOTICE_AFTER and not self._has_spoken:
            self._has_spoken = True
            self._notify(f"Waiting up to {HOST_WAIT:g} s at {self._place} for {awaited}.")


def _terms(spec: AgentSpec) -> Message:
    """What all launchers of a job must agree on."""
    return {
        "rankwise": __version__,
        "--num_nodes": spec.num_nodes,
        "world size": spec.world_size,
        "--max_restarts": spec.max_restarts,
    }


def _gather(spec: AgentSpec, restarts: int, patience: _Patience) -> tuple[list[Peer], int]:
    processes.raise_open_file_limit(spec.num_nodes)
    peers: dict[int, Peer] = {}
    with _listen(spec) as server, selectors.DefaultSelector() as selector:

        def dismiss(peer: Peer, message: str = "") -> None:
            if message:
                peer.send("refused", message=message)
            selector.unregister(peers.pop(peer.node_rank).connection)
            peer.connection.close()

        selector.register(server, selectors.EVENT_READ)
        try:
            while missing := [str(node) for node in range(1, spec.num_nodes) if node not in peers]:
                shown = missing if len(missing) <= 8 else [*missing[:8], f"{len(missing) - 8} more"]
                patience.check(f"the launcher with --node_rank {words.listed(shown)}")
                for key, _ in selector.select(1)[:1]:
                    if key.data:  # a launcher that waits sends nothing, so this one has gone
                        dismiss(key.data)
                    elif peer := _admit(server, spec):
                        if earlier := peers.get(peer.node_rank):
                            taken = f"Another launcher joined with --node_rank {peer.node_rank}."
                            dismiss(earlier, f"{taken} {_SAME_COMMAND}")
                        peers[peer.node_rank] = peer
                        selector.register(peer.connection, selectors.EVENT_READ, peer)
        except SetupError as error:
            for peer in list(peers.values()):
                dismiss(peer, str(error))
            raise
    restarts = max(restarts, *(peer.restarts for peer in peers.values()))
    for peer in peers.values():
        peer.send("met", restarts=restarts)
    return list(peers.values()), restarts


def _listen(spec: AgentSpec) -> socket.socket:
    """On every interface, as the store will, unless the master's address is a literal loopback address."""
    address = loopback_address(spec.master_addr) if is_loopback(spec.master_addr) else ""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    try:
        return socket.create_server(
            (address, spec.master_port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise SetupError(
            f"Port {spec.master_port} cannot be used ({reason}). Choose another with --master_port."
        ) from None


def _admit(server: socket.socket, spec: AgentSpec) -> Peer | None:
    """The next caller, if it is a launcher. A health probe or a stray rank is turned away."""
    with contextlib.suppress(LinkLost, OSError), contextlib.ExitStack() as unless_admitted:
        peer = Peer(unless_admitted.enter_context(server.accept()[0]))
        peer.send("hello")
        hello = peer.receive_hello(_HANDSHAKE_TIMEOUT, bytearray())
        match hello:
            case {"node_rank": int(node), "restarts": int(restarts), "terms": dict(theirs)}:
                for name, value in _terms(spec).items():
                    if theirs.get(name) != value:
                        found = f"Node {node} has {name} {theirs.get(name)}, and node 0 has {value}."
                        message = f"{found} The hosts must agree on it."
                        peer.send("refused", message=message)
                        raise SetupError(message)
                if 0 < node < spec.num_nodes and 0 <= restarts <= spec.max_restarts:
                    peer.node_rank, peer.restarts = node, restarts
                    unless_admitted.pop_all()
                    return peer
    return None


def _join(spec: AgentSpec, restarts: int, patience: _Patience) -> tuple[list[Peer], int]:
    while True:
        try:
            with contextlib.ExitStack() as unless_met:
                connection = socket.create_connection((spec.master_addr, spec.master_port or 0), 10)
                first = Peer(unless_met.enter_context(connection))
                first.receive_hello(_HANDSHAKE_TIMEOUT, bytearray())
                first.send("hello", node_rank=spec.node_rank, restarts=restarts, terms=_terms(spec))
                answer = first.receive(HOST_WAIT)
                if answer["kind"] == "refused":
                    raise SetupError(answer["message"])
                unless_met.pop_all()
                return [first], answer["restarts"]
        except (LinkLost, OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or "no launcher answers"
            patience.check(f"the launcher with --node_rank 0 ({reason})")
            time.sleep(0.1)
