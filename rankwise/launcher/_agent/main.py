"""The node process: it starts a host's ranks, or one of them, the same whichever tool started it.

It is a pair. The supervisor runs the ranks, and its parent only waits, so that if either is killed the other
ends the ranks and their children.
"""

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import traceback
from collections.abc import Sequence

from rankwise import __version__
from rankwise._errors import RankwiseError, SetupError
from rankwise.accelerator import AcceleratorError
from rankwise.launcher._agent.rank_logs import RankLogs
from rankwise.launcher._agent.setup import set_up
from rankwise.launcher._agent.supervisor import ORPHANED, Supervisor
from rankwise.launcher._common import processes
from rankwise.launcher._common.network import reserve_port
from rankwise.launcher._common.protocol import TOKEN_VARIABLE, Link, LinkLost, Message
from rankwise.launcher._common.spec import NodeSpec

_CONNECT_TIMEOUT = 20.0
_PATIENCE_FOR_ORDERS = 600.0  # of silence, until the orders bring the job's own time-out


def main(arguments: Sequence[str]) -> int:
    """`fd N`, `stdio`, or `call ADDRESS PORT NAME`, where a NAME such as `$PMI_RANK` is looked up."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.ExitStack() as holds:
        try:
            link, hello = _connect(holds, *arguments)
        except SetupError as error:
            print(f"rankwise run: {error}", file=sys.stderr)
            return 1
        processes.adopt_orphans()
        guard = os.getpid()
        if supervisor := os.fork():
            return _guard(supervisor)
        os.setsid()  # out of reach of a starter that kills its process group
        processes.adopt_orphans()
        processes.follow_parent(guard, ORPHANED)
        try:
            link.send("hello", version=__version__, **hello)
            _serve(link, holds)
        except LinkLost:
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)  # the ranks' statuses went over the link; a starter would add complaints of its own


def _guard(supervisor: int) -> int:
    for number in (*processes.STOP_SIGNALS, *processes.PASSED_SIGNALS):
        signal.signal(number, lambda number, _: processes.signal_group(supervisor, number))
    while (ended := os.wait())[0] != supervisor:
        pass
    processes.end_descendants(0)
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def _connect(holds: contextlib.ExitStack, mode: str, *details: str) -> tuple[Link, Message]:
    """The link, and what the front process needs to know of it: who this is, and the two ends' addresses."""
    if mode == "fd":
        return Link(int(details[0]), int(details[0])), {}
    ssh = os.environ.get("SSH_CONNECTION", "").split()
    front, own = (ssh[0], ssh[2]) if len(ssh) == 4 else ("", "")
    if mode == "stdio":
        link = Link(os.dup(0), os.dup(1))
        os.dup2(2, 1)  # a vendor's package may print as it loads
        return link, {"address": own or socket.gethostname(), "front": front}

    address, port, name = details
    problems = []
    for candidate in filter(None, (front if each == "ssh" else each for each in address.split(","))):
        try:
            connection = holds.enter_context(socket.create_connection((candidate, port), _CONNECT_TIMEOUT))
        except OSError as error:
            problems.append(f"{candidate} port {port}: {error}")
            continue
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = Link(connection.fileno(), connection.fileno())
        link.depend_on(1)  # the starter's own connection to this host
        return link, {
            "name": os.environ.get(name[1:], "") if name.startswith("$") else name,
            "token": os.environ.pop(TOKEN_VARIABLE, ""),
            "address": connection.getsockname()[0],
            "front": connection.getpeername()[0],
        }
    raise SetupError(
        f"{socket.gethostname()} cannot connect back to the launcher ({'; '.join(problems)}). "
        "Open the way, or use --launcher ssh, which needs none."
    )


def _serve(link: Link, holds: contextlib.ExitStack) -> None:
    spec = NodeSpec(**_await(link, _PATIENCE_FOR_ORDERS)["spec"])
    try:
        setup = set_up(spec)
        if 0 in spec.ranks:
            spec = dataclasses.replace(spec, master_port=reserve_port(spec.master_port, holds))
        processes.allow_open_files(2 * len(spec.ranks))
        logs = RankLogs(spec.rank_log_dir, spec.ranks, spec.stamp) if spec.rank_log_dir else None
    except (RankwiseError, AcceleratorError) as error:
        link.send("error", message=str(error))
        _await(link, spec.link_timeout)
        return
    try:
        link.send(
            "ready",
            port=spec.master_port,
            stamp=logs.stamp if logs else "",
            devices=setup.devices,
            prefixes=setup.export_prefixes,
            warnings=setup.warnings,
        )
        go = _await(link, spec.link_timeout)
    except LinkLost:
        if logs is not None:
            logs.discard()
        raise
    from_file = {name for name, _ in spec.settings} | setup.devices.keys()
    late = {name: value for name, value in go["variables"].items() if name not in from_file}
    Supervisor(link, spec, dataclasses.replace(setup, environ={**setup.environ, **late}), logs).run()


def _await(link: Link, timeout: float | None) -> Message:
    while (message := link.receive(timeout))["kind"] == "beat":
        pass
    return message
