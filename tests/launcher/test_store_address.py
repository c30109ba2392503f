"""Where torch's store listens, in a job that the launcher starts on one host."""

import json

import pytest

LISTENS = """
import json, os, psutil, torch, rankwise.comm as dist
for backend in ("gloo", "shm"):
    dist.init_distributed(backend, verbose=False)
    total = torch.ones(1)
    dist.all_reduce(total)
    sockets = psutil.Process().net_connections("tcp")
    port = int(os.environ["MASTER_PORT"])
    own = [each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port == port]
    if dist.get_rank() == 0:
        print(json.dumps([total.item(), own]))
    dist.destroy_process_group()
"""


@pytest.mark.timeout(150)
def test_the_store_is_on_loopback_and_serves_a_second_start(shell):
    shell.write("listens.py", LISTENS)
    done = shell.run("--num_gpus", 2, "listens.py", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == [[2, ["127.0.0.1"]]] * 2
