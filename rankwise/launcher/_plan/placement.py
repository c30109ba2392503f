"""Turns the options, the hostfile and the filters into each host's part of the job."""

import dataclasses
import functools
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from rankwise._common.errors import InputError
from rankwise._common.nodelist import MAX_HOSTS
from rankwise.launcher._common.cores import parse_cores
from rankwise.launcher._common.devices import accelerator_under, local_slots
from rankwise.launcher._common.envfile import apply_settings, read_settings, runs_commands
from rankwise.launcher._common.envline import Setting
from rankwise.launcher._common.filters import select
from rankwise.launcher._common.hostfile import MAX_RANKS, read_hostfile, without_user
from rankwise.launcher._common.network import is_this_host
from rankwise.launcher._common.protocol import AgentSpec
from rankwise.launcher._plan.options import Options

DEFAULT_HOSTFILE = "/job/hostfile"
_NO_SSH_PORT = 29500
_FORWARDED = ("MLFLOW", "PYTHON", "MV2", "UCX", "DS_", "RANKWISE_")
_NOT_FORWARDED_ON_AISC = ("NCCL_IB_HCA", "UCX_NET_DEVICES")  # that platform sets them for each host

Hosts = Mapping[str, Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The hosts that this command starts ranks on. Unless `remote` is set, that is only this host."""

    options: Options
    hosts: Sequence[AgentSpec]
    remote: bool
    environ: Mapping[str, str]

    @functools.cached_property
    def agents(self) -> Sequence[AgentSpec]:
        """One agent for each host, or under MPI or Slurm for each rank, so that ranks are their tasks."""
        if not self.remote or self.options.launcher in ("ssh", "pdsh"):
            return self.hosts
        return [dataclasses.replace(host, task=task) for host in self.hosts for task in host.local_ranks]

    def forwarded(self, prefixes: Iterable[str]) -> dict[str, str]:
        return _forwarded(self.environ, prefixes) if self.remote else {}


def make_plan(options: Options, warn: Callable[[str], None]) -> Plan:
    environ = dict(os.environ)
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        raise InputError("The working folder has been removed: change to one that exists.") from None
    if options.bind_cores_to_rank and options.bind_core_list:
        parse_cores(options.bind_core_list)
    settings = [*read_settings(environ), *((name, [("text", value)]) for name, value in options.env)]
    hostfile = _hostfile(options)
    expected = expected_environ(settings, environ)
    hosts = _listed_hosts(options, hostfile, warn) if hostfile else _this_host(options, expected)
    if not hostfile and options.num_nodes not in (None, 1):
        hosts = _hosts_like_this_one(options, options.num_nodes, hosts["localhost"])
    first = without_user(next(iter(hosts)))
    remote = not options.no_ssh and (options.force_multi or len(hosts) > 1 or not is_this_host(first))
    for flag, condition in _unused_flags(options, remote):
        warn(f"--{flag} has no effect {condition}.")

    variables = {}
    if remote:
        with accelerator_under(expected) as accelerator:
            variables = _forwarded(environ, (*_FORWARDED, *accelerator.export_envs()))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, environ.get("PYTHONPATH"))))
    master_addr, master_port = options.master_addr, options.master_port
    if len(hosts) == 1:
        master_addr = master_addr or "127.0.0.1"
    elif options.no_ssh:  # each host's controller must arrive at the same values by itself
        master_addr, master_port = master_addr or first, master_port or _NO_SSH_PORT

    spec_for = functools.partial(
        AgentSpec,
        num_nodes=len(hosts),
        world_size=sum(map(len, hosts.values())),
        job_id=f"{master_addr}:{master_port}" if options.no_ssh and len(hosts) > 1 else os.urandom(8).hex(),
        master_addr=master_addr,
        master_port=master_port,
        folder=folder,
        python="" if options.no_python else sys.executable,
        module=options.module,
        script=options.script,
        arguments=options.arguments,
        pass_local_rank=not options.no_local_rank,
        variables=variables,
        settings=settings,
        log_dir=_absolute(options.log_dir),
        bind_cores=options.bind_cores_to_rank,
        core_list=options.bind_core_list,
        rank_log_dir=_absolute(options.enable_each_rank_log),
        tee=options.tee,
        grace_on_signal=30.0 if options.grace_period is None else options.grace_period,
        grace_on_failure=1.0 if options.grace_period is None else options.grace_period,
        max_restarts=options.max_restarts,
        link_timeout=options.link_timeout if remote else None,
    )
    specs: list[AgentSpec] = []
    for index, (host, slots) in enumerate(hosts.items()):
        first_rank = specs[-1].ranks.stop if specs else 0
        specs.append(spec_for(host=host, node_rank=index, first_rank=first_rank, slots=slots))
    for name in sorted(dict(options.env).keys() & specs[0].placement(0).keys()):
        flag = f": use --{name.lower()}" if name.startswith("MASTER_") else ""
        warn(f"--env {name} has no effect, since the launcher sets that variable{flag}.")
    return Plan(options, [_own_spec(options, specs)] if options.no_ssh else specs, remote, environ)


def expected_environ(settings: Iterable[Setting], environ: Mapping[str, str]) -> dict[str, str]:
    """A local rank's variables, as far as they are known without running the env file's commands."""
    return apply_settings((setting for setting in settings if not runs_commands(setting)), environ)


def _unused_flags(options: Options, remote: bool) -> Iterator[tuple[str, str]]:
    """Flags that were given and that this job does not use, each with the reason."""
    if options.bind_core_list and not options.bind_cores_to_rank:
        yield "bind_core_list", "without --bind_cores_to_rank"
    if options.node_rank is not None and not options.no_ssh:
        yield "node_rank", "without --no_ssh"
    if options.tee and not options.enable_each_rank_log:
        yield "tee", "without --enable_each_rank_log"
    if not remote:
        reason = "with --no_ssh" if options.no_ssh else "on this host alone, without --force_multi"
        if options.launcher != "ssh":
            yield "launcher", reason
        if options.venv_script:
            yield "venv_script", reason


def _hostfile(options: Options) -> str:
    """The hostfile's path, or an empty string. An empty name or /dev/null turns the default off."""
    if options.hostfile is None:
        return DEFAULT_HOSTFILE if os.path.isfile(DEFAULT_HOSTFILE) else ""
    return "" if options.hostfile == os.devnull else os.path.expanduser(options.hostfile)


def _listed_hosts(options: Options, path: str, warn: Callable[[str], None]) -> Hosts:
    listed = {name: range(count) for name, count in read_hostfile(path).items()}
    hosts = [(name, slots) for name, slots in _filtered(options, listed, path).items() if slots]
    if options.num_nodes is not None and options.num_nodes > len(hosts):
        warn(f"--num_nodes is {options.num_nodes}, but {path} has only {len(hosts)}: using all of them.")
    count = options.num_gpus
    return {name: range(count) if count else slots for name, slots in hosts[: options.num_nodes]}


def _this_host(options: Options, environ: Mapping[str, str]) -> Hosts:
    if options.num_gpus is not None:
        return {"localhost": [0] * options.num_gpus if options.share_device else range(options.num_gpus)}
    numbers, meaning = local_slots(environ)
    own_name = socket.gethostname()
    name = own_name if (options.include or options.exclude).partition(":")[0] == own_name else "localhost"
    (chosen,) = _filtered(options, {name: numbers}, "this machine", meaning).values()
    return {"localhost": [numbers.index(number) for number in chosen]}


def _hosts_like_this_one(options: Options, count: int, slots: Sequence[int]) -> Hosts:
    """With --no_ssh the other hosts' names are not needed, and each is taken to have as many ranks."""
    if not options.no_ssh:
        raise InputError(
            f"--num_nodes {count} needs the hosts' names: add --hostfile FILE. "
            "Or run the command on every host, with --no_ssh, --node_rank and --master_addr."
        )
    if not options.master_addr:
        raise InputError("--no_ssh needs the first host's address: add --master_addr, or --hostfile FILE.")
    if count > MAX_HOSTS or count * len(slots) > MAX_RANKS:
        raise InputError(
            f"--num_nodes {count} is too many: a job has at most {MAX_HOSTS:,} hosts and {MAX_RANKS:,} ranks."
        )
    return {
        socket.gethostname() if node == options.node_rank else f"node {node}": slots for node in range(count)
    }


def _filtered(options: Options, hosts: Hosts, source: str, meaning: str = "") -> Hosts:
    flag, text = ("--include", options.include) if options.include else ("--exclude", options.exclude)
    return select(hosts, flag, text, source, meaning) if text else hosts


def _own_spec(options: Options, specs: Sequence[AgentSpec]) -> AgentSpec:
    if options.node_rank is None or options.node_rank >= len(specs):
        raise InputError(f"--no_ssh needs --node_rank, this host's place in the job: 0 to {len(specs) - 1}.")
    return specs[options.node_rank]


def _forwarded(environ: Mapping[str, str], prefixes: Iterable[str]) -> dict[str, str]:
    wanted, skipped = tuple(prefixes), _NOT_FORWARDED_ON_AISC if "AISC_JOB_NAME" in environ else ()
    return {name: value for name, value in environ.items() if name.startswith(wanted) and name not in skipped}


def _absolute(path: str) -> str:
    return path and os.path.abspath(os.path.expanduser(path))
