"""Sharing cores among ranks, on a synthetic host with two sockets."""

import os

import pytest

from rankwise.launcher._common import cores


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Eight cores that alternate between two NUMA nodes, with second threads 8 to 15."""
    files = {f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    files |= {f"node/node{n}/cpulist": ",".join(map(str, range(n, 16, 2))) for n in (0, 1)}
    for name, text in {**files, "node/node2/cpulist": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    return tmp_path


def test_shares_are_physical_cores_of_one_numa_node_where_they_can_be(two_sockets):
    def shares(ranks, listed=""):
        return [(share.cores, share.numa_node) for share in cores.split_cores(ranks, listed, two_sockets)]

    assert shares(2) == [([0, 2, 4, 6], 0), ([1, 3, 5, 7], 1)]
    assert shares(3) == [([0, 2], 0), ([4, 6], 0), ([1, 3], 1)]
    assert shares(2, "0,2-5") == [([0, 2], 0), ([3, 4], None)]


@pytest.mark.parametrize(("quota", "ranks", "threads"), [("max", 2, 4), ("max", 20, 1), ("450000", 2, 2)])
def test_threads_stay_within_the_cores_and_the_quota(two_sockets, quota, ranks, threads):
    (two_sockets / "cpu.max").write_text(f"{quota} 100000\n")
    assert cores.threads_per_rank(ranks, two_sockets, two_sockets) == threads
