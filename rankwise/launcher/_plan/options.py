"""What the user asked for on the command line."""

import dataclasses
from collections.abc import Sequence

LEVELS = ("debug", "info", "warning", "error", "critical")


@dataclasses.dataclass(frozen=True)
class Options:
    """One field for each flag of `rankwise run`, which describes them. None means that it was not given."""

    script: str
    arguments: Sequence[str] = ()

    hostfile: str | None = None
    include: str = ""
    exclude: str = ""
    num_nodes: int | None = None
    num_gpus: int | None = None
    share_device: bool = False  # no flag sets it: the demo gives all of `num_gpus` ranks the first device
    master_addr: str = ""
    master_port: int | None = None

    launcher: str = "ssh"
    launcher_args: Sequence[str] = ()
    ssh_port: int | None = None
    venv_script: str = ""
    force_multi: bool = False
    no_ssh: bool = False
    node_rank: int | None = None
    link_timeout: float = 30.0

    module: bool = False
    no_python: bool = False
    no_local_rank: bool = False
    env: Sequence[tuple[str, str]] = ()
    bind_cores_to_rank: bool = False
    bind_core_list: str = ""
    grace_period: float | None = None
    max_restarts: int = 0

    enable_each_rank_log: str = ""
    tee: bool = False
    log_dir: str = ""
    prefix_output: bool = False
    log_level: str = "info"
    save_pid: bool = False
    dry_run: bool = False

    def logs(self, level: str) -> bool:
        return LEVELS.index(level) >= LEVELS.index(self.log_level)
