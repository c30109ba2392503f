"""Where the ranks listen, in a job that the launcher starts on one host."""

import json

import pytest

from rankwise._common.addresses import free_port
from support.launcher import LISTENS


@pytest.mark.timeout(150)
def test_every_way_of_starting_listens_on_loopback_alone(shell):
    ways = [f"tcp://localhost:{free_port('127.0.0.1')}", "shm", "gloo"]
    shell.write("listens.py", LISTENS)
    done = shell.run("--num_gpus", 2, "--no_local_rank", "listens.py", *ways)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 2 * len(ways)), done.stderr
    found = [address for line in done.stdout.splitlines() for address in json.loads(line)]
    assert set(found) == {"127.0.0.1"}
    assert len(found) >= 7  # a store each time, and twice a socket of gloo's on each rank


def test_the_interfaces_are_set_only_where_the_user_has_not_chosen(shell):
    def interfaces(*flags, **env):
        (rank,) = shell.show("--num_gpus", 1, *flags, env=env)
        return [rank["env"].get(f"{name}_SOCKET_IFNAME") for name in ("GLOO", "NCCL")]

    assert interfaces(NCCL_SOCKET_IFNAME="ib0") == ["lo", "ib0"]
    assert interfaces(RANKWISE_LOOPBACK="0") == [None, None]
    assert interfaces("--master_addr", "192.0.2.77") == [None, None]
