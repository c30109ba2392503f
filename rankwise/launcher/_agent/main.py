"""The agent's entry point. It behaves the same whichever launch tool started it.

The agent forks into two processes. The child, the supervisor, runs the ranks, and the parent is a watchdog
that only waits. If either is killed, the other ends the ranks and their children.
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
from rankwise._common.errors import RankwiseError, SetupError
from rankwise.accelerator import AcceleratorError
from rankwise.launcher._agent.output import RankLogs
from rankwise.launcher._agent.setup import set_up
from rankwise.launcher._agent.supervisor import ORPHANED, Supervisor
from rankwise.launcher._common import processes
from rankwise.launcher._common.network import reserve_port
from rankwise.launcher._common.protocol import TOKEN_VARIABLE, AgentSpec, Link, LinkLost, Message

_CONNECT_TIMEOUT = 20.0
_SPEC_TIMEOUT = 600.0  # applies until the spec arrives with the job's own --link_timeout


def main(arguments: Sequence[str]) -> int:
    """The arguments say how to reach the controller: `fd N`, `stdio` or `call ADDRESS PORT NAME`."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.ExitStack() as holds:
        try:
            link, hello = _connect(holds, *arguments)
        except SetupError as error:
            print(f"rankwise run: {error}", file=sys.stderr)
            return 1
        processes.become_subreaper()
        watchdog = os.getpid()
        if supervisor := os.fork():
            return _run_watchdog(supervisor)
        os.setsid()  # so that a launch tool that kills its process group does not kill the supervisor
        processes.become_subreaper()
        processes.set_parent_death_signal(watchdog, ORPHANED)
        try:
            link.send("hello", version=__version__, **hello)
            _serve(link, holds)
        except LinkLost:
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)  # the ranks' statuses went over the link; any other status makes the tool print errors


def _run_watchdog(supervisor: int) -> int:
    for number in (*processes.STOP_SIGNALS, *processes.FORWARDED_SIGNALS):
        signal.signal(number, lambda number, _: processes.signal_group(supervisor, number))
    while (ended := os.wait())[0] != supervisor:
        pass
    processes.terminate_descendants(0)
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def _connect(holds: contextlib.ExitStack, mode: str, *details: str) -> tuple[Link, Message]:
    """The link, and the fields of the `hello` message: this agent's name and both ends' addresses."""
    if mode == "fd":
        return Link(int(details[0]), int(details[0])), {}
    ssh = os.environ.get("SSH_CONNECTION", "").split()
    controller, own = (ssh[0], ssh[2]) if len(ssh) == 4 else ("", "")
    if mode == "stdio":
        link = Link(os.dup(0), os.dup(1))
        os.dup2(2, 1)  # a vendor's package may print as it loads
        return link, {"address": own or socket.gethostname(), "controller": controller}

    address, port, name = details
    problems = []
    for candidate in filter(None, (controller if each == "ssh" else each for each in address.split(","))):
        try:
            connection = holds.enter_context(socket.create_connection((candidate, port), _CONNECT_TIMEOUT))
        except OSError as error:
            problems.append(f"{candidate} port {port}: {error}")
            continue
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = Link(connection.fileno(), connection.fileno())
        link.depend_on(1)  # standard output closes when the launch tool loses this host
        return link, {
            "name": os.environ.get(name[1:], "") if name.startswith("$") else name,  # as in $PMI_RANK
            "token": os.environ.pop(TOKEN_VARIABLE, ""),
            "address": connection.getsockname()[0],
            "controller": connection.getpeername()[0],
        }
    raise SetupError(
        f"{socket.gethostname()} cannot connect back to the launcher ({'; '.join(problems)}). "
        "Open the way, or use --launcher ssh, which needs none."
    )


def _serve(link: Link, holds: contextlib.ExitStack) -> None:
    spec = AgentSpec(**_receive(link, _SPEC_TIMEOUT)["spec"])
    try:
        setup = set_up(spec)
        if 0 in spec.ranks:
            spec = dataclasses.replace(spec, master_port=reserve_port(spec.master_port, holds))
        processes.raise_open_file_limit(2 * len(spec.ranks))
        logs = RankLogs(spec.rank_log_dir, spec.ranks, spec.timestamp) if spec.rank_log_dir else None
    except (RankwiseError, AcceleratorError) as error:
        link.send("error", message=str(error))
        _receive(link, spec.link_timeout)
        return
    try:
        link.send(
            "ready",
            port=spec.master_port,
            timestamp=logs.timestamp if logs else "",
            devices=setup.devices,
            prefixes=setup.export_prefixes,
            warnings=setup.warnings,
        )
        start = _receive(link, spec.link_timeout)
    except LinkLost:
        if logs is not None:
            logs.discard()
        raise
    fixed = {name for name, _ in spec.settings} | setup.devices.keys()  # these win over forwarded variables
    setup.environ.update({name: value for name, value in start["variables"].items() if name not in fixed})
    Supervisor(link, spec, setup, logs).run()


def _receive(link: Link, timeout: float | None) -> Message:
    while (message := link.receive(timeout))["kind"] == "heartbeat":
        pass
    return message
