"""What the front process tells a node process to do. It travels as JSON, between equal versions only."""

import dataclasses
from collections.abc import Mapping, Sequence

from rankwise.launcher._common.envfile import Setting


@dataclasses.dataclass(frozen=True)
class NodeSpec:
    """One host's share of a job."""

    host: str
    node_rank: int
    num_nodes: int
    first_rank: int
    world_size: int
    slots: Sequence[int]  # places in the list of devices that the host can see

    job_id: str
    master_addr: str
    master_port: int | None  # None until the first host has picked one

    folder: str
    python: str  # empty to execute the script itself
    module: bool
    script: str
    arguments: Sequence[str]
    pass_local_rank: bool
    variables: Mapping[str, str]
    settings: Sequence[Setting]
    log_dir: str

    bind_cores: bool
    core_list: str
    rank_log_dir: str
    grace_on_signal: float
    grace_on_failure: float
    link_timeout: float | None  # None on the front's own host, where a link cannot fail silently

    # The one local rank of a node process that is a task of mpirun or srun. None if it starts all.
    task: int | None = None
    stamp: str = ""
    # For each of the front's output streams: its number, and its rows and columns if it is a terminal.
    streams: Sequence[tuple[int, Sequence[int] | None]] = ()

    @property
    def local_ranks(self) -> range:
        return range(len(self.slots)) if self.task is None else range(self.task, self.task + 1)

    @property
    def ranks(self) -> range:
        return range(self.first_rank + self.local_ranks.start, self.first_rank + self.local_ranks.stop)

    def command(self, local_rank: int) -> list[str]:
        interpreter = [self.python, "-u", *(["-m"] if self.module else [])] if self.python else []
        own = [f"--local_rank={local_rank}"] if self.pass_local_rank else []
        return [*interpreter, self.script, *own, *self.arguments]

    def placement(self, local_rank: int) -> dict[str, str]:
        """The variables that tell a rank where it is: DeepSpeed's, then torchrun's."""
        values = {
            "RANK": self.first_rank + local_rank,
            "LOCAL_RANK": local_rank,
            "WORLD_SIZE": self.world_size,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            "LOCAL_SIZE": len(self.slots),
            "CROSS_RANK": self.node_rank,
            "CROSS_SIZE": self.num_nodes,
            "LOCAL_WORLD_SIZE": len(self.slots),
            "GROUP_RANK": self.node_rank,
            "GROUP_WORLD_SIZE": self.num_nodes,
            "RANKWISE_JOB_ID": self.job_id,
        }
        return {name: str(value) for name, value in values.items()}
