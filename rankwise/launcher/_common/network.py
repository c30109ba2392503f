"""Addresses and ports: which host this is, how others reach it, and a free master port."""

import contextlib
import errno
import random
import socket
import sys
from collections.abc import Iterable

from rankwise._common.addresses import is_loopback
from rankwise._common.errors import SetupError

# Below both the kernel's ephemeral ports and the ports that rank discovery derives.
_PORTS = range(15000, 20000)


def is_this_host(name: str) -> bool:
    own = socket.gethostname()
    if name.lower() in ("localhost", own.lower(), own.partition(".")[0].lower()):
        return True
    route = _route(name)
    return route is not None and (route[0] == route[1] or is_loopback(route[1]))


def address_towards(hosts: Iterable[str]) -> str | None:
    """This host's address on the route to `hosts`. None if only ssh or the scheduler can resolve a name."""
    address = None
    for host in hosts:
        if (route := _route(host)) is None:
            return None
        address = route[0]
        if not is_loopback(address) and address != route[1]:
            break
    return address


def _route(host: str) -> tuple[str, str] | None:
    """The local and remote address of a connection to `host`. Connecting a datagram socket sends nothing."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 22, type=socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0], probe.getpeername()[0]
    return None


def reserve_port(wanted: int | None, holds: contextlib.ExitStack) -> int:
    """A free port that no other `rankwise run` will take while `holds` stays open."""
    for port in [wanted] if wanted else random.SystemRandom().sample(_PORTS, 200):
        try:
            with socket.socket() as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(("", port))
            # Rank 0 binds the port only after importing torch. Until then an abstract Unix socket named
            # after the port serves as a lock, which the kernel releases when this process ends.
            if sys.platform == "linux":
                holds.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0rankwise-port-{port}")
        except OSError as error:
            reason = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        else:
            return port
    advice = "Choose another with --master_port" + (", or leave it out to get a free one." if wanted else ".")
    raise SetupError(f"Port {port} {reason}. {advice}")
