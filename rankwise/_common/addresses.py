"""Small questions about network addresses, which the launcher and the ranks both ask."""

import ipaddress
import socket


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return address == "localhost"


def loopback_address(host: str) -> str:
    """The address that `host` stands for, IPv4 first, if it stands for loopback addresses alone."""
    try:
        found = [str(entry[4][0]) for entry in sorted(socket.getaddrinfo(host, None))]
    except (OSError, UnicodeError):
        return ""
    return found[0] if all(map(is_loopback, found)) else ""


def free_port(address: str = "") -> int:
    """A port for a server that starts soon and sets `SO_REUSEADDR`, as torch's store does.

    A closed connection keeps the port in `TIME_WAIT`, so for a minute Linux gives it to no other socket.
    """
    with socket.create_server((address, 0)) as probe:
        port = int(probe.getsockname()[1])
        with socket.create_connection((address or "127.0.0.1", port), timeout=10):
            probe.accept()[0].close()
        return port
