"""Keeps torch's store off the network, in a job that `rankwise run` started on one host.

The store checks no credentials, and listens on every interface unless it is handed a socket. Under another
launcher a master of `localhost` does not show that the job has one host, so nothing changes there.
"""

import errno
import functools
import os
import socket
import sys
from typing import Any

from rankwise._common.addresses import loopback_address
from rankwise._common.errors import SetupError

VARIABLE = "RANKWISE_LOOPBACK"


def variables() -> dict[str, str]:
    """What keeps a job on loopback: our own variable for the store, and gloo's, NCCL's and TensorPipe's."""
    interface = "lo" if sys.platform == "linux" else "lo0"
    return {VARIABLE: "1"} | {f"{library}_SOCKET_IFNAME": interface for library in ("GLOO", "NCCL", "TP")}


def store_socket(address: str, port: int) -> int | None:
    """The `master_listen_fd` for a store at this address. None leaves the socket to torch."""
    if os.environ.get(VARIABLE) != "1" or not port or not (own := loopback_address(address)):
        return None
    family = socket.AF_INET6 if ":" in own else socket.AF_INET
    try:
        return socket.create_server((own, port), family=family, backlog=socket.SOMAXCONN).detach()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return (
                None  # torch shares a store that the program has there already, and reports any other owner
            )
        raise SetupError(f"The store cannot listen on {address}:{port}: {error.strerror}.") from None


def confine_torchs_store() -> None:
    """Hand such a socket to the stores that torch makes for `env://` and `tcp://`. torch must be loaded."""
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    original: Any = getattr(rendezvous, "TCPStore", None)
    if os.environ.get(VARIABLE) == "1" and isinstance(original, type):
        rendezvous.TCPStore = functools.partial(_make_store, original)


def _make_store(original: Any, *arguments: Any, **options: Any) -> Any:
    if options.get("is_master") and "master_listen_fd" not in options:
        options["master_listen_fd"] = store_socket(options.get("host_name", ""), options.get("port", 0))
    return original(*arguments, **options)
