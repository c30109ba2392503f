"""Where the ranks listen, in a job that the launcher starts on one host."""

import json

import pytest

from rankwise._common.addresses import free_port
from support.launcher import LISTENS


def addresses(shell, size, *ways, env=None):
    shell.write("listens.py", LISTENS)
    done = shell.run("--num_gpus", size, "--no_local_rank", "listens.py", *ways, env=env)
    assert done.returncode == 0, done.stderr
    found = list(map(json.loads, done.stdout.splitlines()))
    assert len(found) == size * len(ways)
    return [address for own in found for address in own]


@pytest.mark.timeout(150)
def test_every_way_of_starting_listens_on_loopback_alone(shell):
    ways = [f"tcp://localhost:{free_port('127.0.0.1')}", "shm", "gloo"]
    found = addresses(shell, 2, *ways)
    assert set(found) == {"127.0.0.1"}
    assert len(found) >= 7  # a store each time, and twice a socket of gloo's on each rank


def test_torchs_own_start_can_be_repeated_with_an_empty_store(shell):
    assert addresses(shell, 1, "env://", "env://") == ["127.0.0.1"] * 4


def test_the_interfaces_are_set_only_where_the_user_has_not_chosen(shell):
    def interfaces(*flags, **env):
        (rank,) = shell.show("--num_gpus", 1, *flags, env=env)
        return [rank["env"].get(f"{name}_SOCKET_IFNAME") for name in ("GLOO", "NCCL")]

    assert interfaces(NCCL_SOCKET_IFNAME="ib0") == ["lo", "ib0"]
    assert interfaces("--master_addr", "192.0.2.77") == [None, None]
