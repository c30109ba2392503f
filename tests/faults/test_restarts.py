"""Each attempt of a job that torchrun restarts is one run, though the store outlives them."""

import os
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

from rankwise._capture.run_log import agree_on_name
from rankwise._common.addresses import free_port
from rankwise.logging._storage.reader import read_run

SCRIPT = """
import os, pathlib, time, torch.distributed as dist
rank = int(os.environ["RANK"])
with open(f"starts{rank}", "a") as file:
    file.write(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo")
if len(pathlib.Path(f"starts{rank}").read_text()) == 1:
    while rank == 0 or len(list(pathlib.Path("logs").glob("*/rank*.json"))) < 2:
        time.sleep(0.1)
    os._exit(3)
"""


def attempt(store, arrivals, groups=1):
    """New processes ask in this order. `arrivals` maps each one's rank to its host's count of restarts."""
    time.sleep(0.002)
    began = time.time()
    time.sleep(0.002)
    names = {
        tuple(agree_on_name(store, rank, {"pid": rank, "began": began}, restarts) for _ in range(groups))
        for rank, restarts in arrivals.items()
    }
    assert len(names) == 1
    return names.pop()


@pytest.mark.parametrize(
    "attempts",
    [
        [{0: 0, 1: 0}, {0: 0, 1: 1}, {0: 1, 1: 1}],
        [{0: 0, 1: 0}, {1: 0, 0: 0}],  # another program of the same script
        [{0: 0}, {1: 1, 0: 0}, {0: 0}, {1: 3, 0: 0}],  # rank 1 twice fails before it has joined
        [{}, {0: 0, 1: 1}, {}, {0: 0, 1: 3}],  # and then none has
    ],
)
def test_ranks_share_new_names_in_each_attempt_whatever_their_hosts_have_counted(attempts):
    store = dist.HashStore()
    names = [name for arrivals in attempts if arrivals for name in attempt(store, arrivals, groups=2)]
    assert len(set(names)) == len(names)


@pytest.mark.skipif(not os.environ.get("RANKWISE_THOROUGH"), reason="slow: set RANKWISE_THOROUGH=1")
def test_a_restart_that_only_one_of_two_agents_counts_is_one_run(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    # Like NCCL, gloo then connects late, and so is not misled by the addresses of the first attempt.
    env = os.environ | {"RANKWISE_LOG_DIR": "logs", "GLOO_SOCKET_IFNAME": "lo", "TORCH_GLOO_LAZY_INIT": "1"}
    agents = [subprocess.Popen([*command, "job.py"], cwd=tmp_path, env=env) for _ in range(2)]
    try:
        assert [agent.wait(200) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert [(tmp_path / f"starts{rank}").read_text() for rank in (0, 1)] == ["00", "01"]
    assert [len(read_run(run).job.logs) for run in tmp_path.glob("logs/run-*")] == [2, 2]
