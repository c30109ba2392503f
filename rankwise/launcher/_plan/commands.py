"""The command lines that start the agents through a launch tool: ssh, pdsh, mpirun or srun."""

import dataclasses
import os
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import rankwise
from rankwise._common.errors import InputError, SetupError
from rankwise.launcher._common.hostfile import without_user
from rankwise.launcher._common.protocol import TOKEN_VARIABLE
from rankwise.launcher._plan.options import Options

# Takes the working folder off sys.path, where a user's `queue.py` would shadow the standard library's.
_BOOT = (
    "import sys; sys.path = [*filter(None, sys.path), sys.argv[1]]; "
    "from {} import main; sys.exit(main(sys.argv[2:]))"
)


@dataclasses.dataclass(frozen=True)
class Command:
    """A process to start, and the name that each agent will give when it connects back."""

    argv: Sequence[str]
    names: Sequence[str] = ()
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    lost_host_pattern: bytes = b""  # for a tool that keeps running after it loses a host: the line it prints


@dataclasses.dataclass(frozen=True)
class Callback:
    """Where the controller listens for agents, if the launch tool gives them no two-way channel."""

    address: str | None  # None if it listens on every address
    port: str
    token: str

    def command(self, options: Options, name: str, *, over_ssh: bool = False) -> list[str]:
        addresses = self.address or f"{'ssh,' * over_ssh}{os.uname().nodename}"
        return agent_command(options, "call", addresses, self.port, name)


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that calls `main(arguments)` in one of our modules."""
    return [sys.executable, "-c", _BOOT.format(module), os.path.dirname(rankwise.__path__[0]), *arguments]


def agent_command(options: Options, *arguments: str) -> list[str]:
    command = python_command("rankwise.launcher._agent.main", *arguments)
    if not options.venv_script:
        return command
    script = os.path.abspath(os.path.expanduser(options.venv_script))
    return ["bash", "-c", 'command=("$@"); set --; source "$0" && exec "${command[@]}"', script, *command]


def ssh(options: Options, host: str) -> Command:
    remote = shlex.join(["exec", *agent_command(options, "stdio")])
    return Command([_find("ssh"), *options.launcher_args, *_ssh_options(options), host, remote])


def _ssh_options(options: Options) -> list[str]:
    port = ["-p", str(options.ssh_port)] if options.ssh_port else []
    seconds = round(options.link_timeout)
    return [*port, "-T", "-oBatchMode=yes", f"-oConnectTimeout={seconds}", f"-oServerAliveInterval={seconds}"]


def _pdsh(options: Options, hosts: Sequence[str], callback: Callback) -> Command:
    *agent, _ = callback.command(options, "", over_ssh=True)  # pdsh fills in the name, as %h
    remote = shlex.join(["exec", "env", f"{TOKEN_VARIABLE}={callback.token}", *agent]).replace("%", "%%")
    ssh_options = f"{os.environ.get('PDSH_SSH_ARGS_APPEND', '')} {' '.join(_ssh_options(options))}".strip()
    argv = [_find("pdsh"), "-S", "-f", str(len(hosts)), "-w", ",".join(hosts)]
    return Command(
        [*argv, *options.launcher_args, f"{remote} %h"],
        list(map(without_user, hosts)),
        {"PDSH_RCMD_TYPE": "ssh", "PDSH_SSH_ARGS_APPEND": ssh_options},
        lost_host_pattern=rb"(?m)^pdsh@\S+: (\S+): ssh (?:exited|killed)",
    )


def _open_mpi(options: Options, hosts: Sequence[str], callback: Callback) -> Command:
    argv = [_find_mpirun("mpirun.openmpi", sibling="ompi_info"), "--bind-to", "none"]
    argv += ["--host", ",".join(hosts), "--map-by", "seq", "-n", str(len(hosts)), "-x", TOKEN_VARIABLE]
    argv += [*options.launcher_args, *callback.command(options, "$OMPI_COMM_WORLD_RANK")]
    return Command(argv, _task_names(hosts), {TOKEN_VARIABLE: callback.token})


def _hydra(options: Options, hosts: Sequence[str], callback: Callback) -> Command:
    """MPICH's process manager, which MVAPICH ships too."""
    counts = ",".join(f"{host}:{count}" for host, count in _counts(hosts).items())
    argv = [_find_mpirun("mpiexec.hydra", sibling="hydra_pmi_proxy"), "-hosts", counts]
    argv += [*options.launcher_args, "-n", str(len(hosts)), *callback.command(options, "$PMI_RANK")]
    return Command(argv, _task_names(hosts), {TOKEN_VARIABLE: callback.token})


def _intel_mpi(options: Options, hosts: Sequence[str], callback: Callback) -> Command:
    """Each host gets its own section, since Intel's Hydra does not recognize this host in `name:count`."""
    argv = [_find_mpirun("mpiexec.hydra", sibling="hydra_bstrap_proxy"), *options.launcher_args]
    for host, count in _counts(hosts).items():
        argv += ["-n", str(count), "-host", host, *callback.command(options, "$PMI_RANK"), ":"]
    return Command(argv[:-1], _task_names(hosts), {TOKEN_VARIABLE: callback.token, "I_MPI_PIN": "0"})


def _counts(hosts: Sequence[str]) -> Counter[str]:
    """Ranks per host. `localhost` is replaced, or Hydra would tell other hosts to connect to that name."""
    return Counter(os.uname().nodename if host == "localhost" else host for host in hosts)


def _slurm(options: Options, hosts: Sequence[str], callback: Callback) -> Command:
    """Only the arbitrary distribution keeps the hostfile's order and allows hosts of unequal size."""
    argv = [_find("srun"), f"--ntasks={len(hosts)}", "--distribution=arbitrary"]
    argv += [f"--nodelist={','.join(hosts)}", "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL"]
    argv += [*options.launcher_args, *callback.command(options, "$SLURM_PROCID")]
    return Command(argv, _task_names(hosts), {TOKEN_VARIABLE: callback.token})


_FOR_ALL_HOSTS: dict[str, Callable[[Options, Sequence[str], Callback], Command]] = {
    "pdsh": _pdsh,
    "openmpi": _open_mpi,
    "mpich": _hydra,
    "impi": _intel_mpi,
    "mvapich": _hydra,
    "slurm": _slurm,
}
LAUNCHERS = ("ssh", *_FOR_ALL_HOSTS)


def for_all_hosts(options: Options, hosts: Sequence[str], callback: Callback) -> Command:
    """The command of a tool that reaches all hosts itself. `hosts` has one entry for each agent."""
    command = _FOR_ALL_HOSTS[options.launcher](options, hosts, callback)
    if len(set(command.names)) < len(hosts):
        raise InputError(f"{options.launcher} cannot reach one host as two users: use --launcher ssh.")
    return command


def _task_names(hosts: Sequence[str]) -> list[str]:
    return [str(number) for number in range(len(hosts))]


def _which(name: str) -> str | None:
    """On the PATH, or beside this Python, where MPI's wheels put their programs."""
    return shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))


def _find(name: str) -> str:
    if (path := _which(name)) is None:
        raise SetupError(f"{name} is not on the PATH. Install it, or choose another --launcher.")
    return path


def _find_mpirun(own_name: str, sibling: str) -> str:
    """The mpirun in the same folder as `sibling`, since several MPIs may each have one on the PATH."""
    folder = os.path.dirname(_which(sibling) or "")
    beside = (shutil.which(name, path=folder) for name in (own_name, "mpirun") if folder)
    return next(filter(None, beside), None) or _find("mpirun")


def render(command: Command) -> str:
    """The command as one would type it, without the token that lets an agent connect back."""
    variables = (f"{name}={shlex.quote(value)}" for name, value in command.variables.items())
    line = " ".join([*variables, shlex.join(command.argv)])
    return re.sub(f"(?<={TOKEN_VARIABLE}=)[0-9a-f]+", "TOKEN", line)
