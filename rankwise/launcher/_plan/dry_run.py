"""`--dry_run`: who would run where, and the commands."""

import shlex
from collections.abc import Iterator

from rankwise._common import words
from rankwise.launcher._common.devices import accelerator_under, limit_devices
from rankwise.launcher._common.hostfile import without_user
from rankwise.launcher._common.network import address_towards
from rankwise.launcher._plan import commands
from rankwise.launcher._plan.placement import Plan, expected_environ


def describe(plan: Plan) -> Iterator[str]:
    """The lines to print. Variables appear by name only, since their values may be secrets."""
    first, options = plan.hosts[0], plan.options
    address, port = first.master_addr or f"an address of {first.host}", first.master_port or "a free port"
    yield f"World size {first.world_size}. Master: {address}, {'port ' * bool(first.master_port)}{port}."
    yield f"Working folder: {first.folder}"
    if names := sorted({*first.variables, *(name for name, _ in first.settings)}):
        yield f"Variables passed on: {', '.join(names)}"
    if first.max_restarts:
        yield f"Restarts after a failure: at most {first.max_restarts}"
    if first.rank_log_dir:
        yield f"Logs: {first.rank_log_dir}/<time>_rank<N>.log"
    for spec in plan.hosts:
        yield ""
        slots = _devices(plan) or f"slots {','.join(map(str, spec.slots))}"
        yield f"{spec.host}: {words.ranks(spec.ranks)}, {slots}"
        for local_rank, rank in enumerate(spec.ranks):
            yield f"  RANK={rank} LOCAL_RANK={local_rank} {shlex.join(spec.command(local_rank))}"
    if plan.remote:
        hosts = [spec.host for spec in plan.agents]
        if options.launcher == "ssh":
            to_run = [commands.ssh(options, host) for host in hosts]
        else:
            callback = commands.Callback(address_towards(map(without_user, hosts)), "PORT", "TOKEN")
            to_run = [commands.for_all_hosts(options, hosts, callback)]
        yield ""
        yield "Agents start the ranks, and are started by:"
        yield from (f"  {commands.render(command)}" for command in to_run)


def _devices(plan: Plan) -> str:
    """The visible-device variables of a local job. A remote host's devices are not known here."""
    if plan.remote:
        return ""
    environ = expected_environ(plan.hosts[0].settings, plan.environ)
    with accelerator_under(environ) as accelerator:
        devices = limit_devices(accelerator, environ, plan.hosts[0].slots)
    return " ".join(f"{name}={value}" for name, value in devices.items())
