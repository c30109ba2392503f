"""Addresses and ports: which host this is, how others reach it, and a port of the job's own."""

import contextlib
import errno
import random
import socket
import sys
from collections.abc import Iterable

from rankwise._addresses import is_loopback
from rankwise._errors import SetupError

# Below the ports that the kernel gives to outgoing connections, and those that rank discovery derives.
_PORTS = range(15000, 20000)


def is_this_host(name: str) -> bool:
    own = socket.gethostname()
    if name.lower() in ("localhost", own.lower(), own.partition(".")[0].lower()):
        return True
    route = _route(name)
    return route is not None and (route[0] == route[1] or is_loopback(route[1]))


def address_facing(hosts: Iterable[str]) -> str | None:
    """This host's address on the way to the others. None if a name is known only to ssh or the scheduler."""
    address = None
    for host in hosts:
        if (route := _route(host)) is None:
            return None
        address = route[0]
        if not is_loopback(address) and address != route[1]:
            break
    return address


def _route(host: str) -> tuple[str, str] | None:
    """The two ends of a connection to `host`. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 22, type=socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0], probe.getpeername()[0]
    return None


def reserve_port(wanted: int | None, holds: contextlib.ExitStack) -> int:
    """A free port that no other job of ours will take for as long as `holds` stays open."""
    for port in [wanted] if wanted else random.SystemRandom().sample(_PORTS, 200):
        try:
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("", port))
            # Rank 0 binds the port only after importing torch. An abstract socket stands for it meanwhile,
            # and vanishes with this process.
            if sys.platform == "linux":
                holds.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0rankwise-port-{port}")
        except OSError as error:
            reason = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        else:
            return port
    advice = "Choose another with --master_port" + (", or leave it out to get a free one." if wanted else ".")
    raise SetupError(f"Port {port} {reason}. {advice}")
