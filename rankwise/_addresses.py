"""Small questions about network addresses, which the launcher and the ranks both ask."""

import ipaddress
import socket


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return address == "localhost"


def free_port(address: str = "") -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])
