"""`rankwise bench --health`: its verdict on synthetic speeds, on running ranks, and between hosts."""

import contextlib
import io
import json
import socket
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankwise.comm as dist
from rankwise.cli import main
from rankwise.cli._bench import health as _bench_health
from rankwise.cli._bench.verdict import judge, schedule
from support import backend_jobs
from support.cluster import ADDRESSES, need
from support.launcher import Shell

LAYOUTS = st.lists(st.integers(1, 9), min_size=1, max_size=9)


def hosts_of(layout):
    return [f"host{host}" for host, ranks in enumerate(layout) for _ in range(ranks)]


def verdict(layout, link=lambda first, second: [1, 1, 1], device=lambda rank: [1, 1, 1]):
    """Links within a host are ten times as fast as `link` says."""
    hosts = hosts_of(layout)
    links = {
        (a, b): [speed * (10 if hosts[a] == hosts[b] else 1) for speed in link(a, b)]
        for pairs in schedule(hosts)
        for a, b in pairs
    }
    return judge(hosts, [device(rank) for rank in range(len(hosts))], links)


def named(found):
    return sorted({entry.rank for entry in found.slow})


@given(LAYOUTS)
def test_each_rank_meets_its_neighbours_and_several_hosts_but_one_partner_at_a_time(layout):
    hosts = hosts_of(layout)
    rounds = schedule(hosts)
    for pairs in rounds:
        assert len({rank for pair in pairs for rank in pair}) == 2 * len(pairs)
    for rank, host in enumerate(hosts):
        met = {other for pairs in rounds for pair in pairs if rank in pair for other in pair}
        assert met | {rank} >= {other for other, where in enumerate(hosts) if where == host}
        assert len({hosts[other] for other in met} - {host}) >= min(3, len(layout) - 1)


@given(LAYOUTS.filter(lambda layout: len(layout) > 2), st.integers(0, 8))
def test_a_host_with_a_slow_network_is_told_from_its_partners(layout, index):
    hosts, bad = hosts_of(layout), f"host{index % len(layout)}"
    found = verdict(layout, lambda a, b: [0.5 if (hosts[a] == bad) != (hosts[b] == bad) else 1] * 3)
    assert named(found) == [rank for rank, host in enumerate(hosts) if host == bad]
    assert found.slow_links == []


@pytest.mark.parametrize(
    ("layout", "bad"), [([3], {1}), ([8], {0, 5}), ([2, 2], {3}), ([8, 8], {9}), ([1] * 4, {0, 2})]
)
def test_ranks_with_slow_links_are_told_from_their_partners(layout, bad):
    assert named(verdict(layout, lambda *pair: [1 if bad.isdisjoint(pair) else 0.5] * 3)) == sorted(bad)


def test_slow_devices_are_named_even_if_they_are_half_of_the_job():
    found = verdict([4, 4], device=lambda rank: [0.7 if rank < 4 else 1] * 3)
    assert [(entry.rank, entry.test) for entry in found.slow] == [(rank, "device") for rank in range(4)]


def test_one_slow_path_and_an_unsteady_rank_are_reported_without_blame():
    found = verdict(
        [1] * 4,
        link=lambda *pair: [0.1 if pair == (1, 2) else 1] * 3,
        device=lambda rank: [0.3, 0.9, 0.3] if rank == 3 else [1] * 3,
    )
    assert (found.slow, found.slow_links, found.unsteady) == ([], [(1, 2)], [3])


@pytest.mark.parametrize(
    ("layout", "tests"),
    [([1], ["device"]), ([2], ["link within a host"]), ([4, 4], ["link between hosts"]), ([2, 2, 2], [])],
)
def test_what_has_no_peer_is_not_passed_as_healthy(layout, tests):
    assert verdict(layout).not_compared == tests


def health(arguments, slow_device=None, slow_link=None, corrupt=None):
    """The command on ranks that each claim a host. The work is real, and the times are given."""
    rank, timed, exchange = dist.get_rank(), _bench_health._timed, _bench_health._exchange

    def seconds(call, times=1):
        timed(call)
        slow = slow_device if call.__name__ == "_multiply" else slow_link
        return times * (0.09 if rank == slow else 0.03)

    def corrupting(sent, received, peer):
        exchange(sent, received, peer)
        if (peer, rank) == corrupt and len(received) > 1:
            received[-1] = 0

    with (
        mock.patch.multiple(_bench_health, _timed=seconds, _exchange=corrupting, _MOST_PASSES=4),
        mock.patch.object(socket, "gethostname", return_value=f"host{rank}"),
        mock.patch.object(dist, "destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        return main(["bench", "--health", "--max-bytes", "4K", *arguments]), output.getvalue()


@pytest.mark.parametrize(
    ("faults", "status", "slow", "words"),
    [
        ({}, 0, [], "No rank is slower"),
        ({"slow_device": 1}, 3, [1], "Slow device: rank 1 on host1, at 33%"),
        ({"slow_link": 0}, 3, [0], "Slow links to other hosts: rank 0 on host0, at 33%"),
        ({"corrupt": (2, 1)}, 1, [], "Data arrived changed between ranks 2-1"),
    ],
)
def test_the_command_names_the_fault_and_exits_with_its_status(ranks, faults, status, slow, words):
    (first, output), *others = ranks(3).run(lambda: health(["--json"], **faults))
    assert (first, others) == (status, [(status, "")] * 2)
    result = json.loads(output)
    assert (result["slow_ranks"], result["slow_hosts"]) == (slow, [f"host{rank}" for rank in slow])
    assert [link["ranks"] for link in result["links"]] == [[0, 1], [0, 2], [1, 2]]
    assert words in result["message"]


def test_the_table_has_each_ranks_figures(ranks):
    (_, output), *_ = ranks(3).run(lambda: health([], slow_device=2))
    assert output.splitlines()[4].split() == ["2", "host2", "0.000", "-", "0.00"]
    assert output.splitlines()[-1] == "Slow on every rank, and best left out of the job: host2."


@backend_jobs.thorough
@pytest.mark.parametrize("slowed", [None, "beta"])
def test_between_real_hosts_only_the_one_with_a_slowed_link_is_named(cluster, tmp_path, slowed):
    """Every link is limited, so that the network sets its speed and not the load on this machine."""
    need("tc")
    command = [sys.executable, "-m", "rankwise", "bench", "--health", "--json"]
    job = {"MASTER_ADDR": "head", "WORLD_SIZE": "3", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "eth0"}
    with contextlib.ExitStack() as stack:
        shell = stack.enter_context(contextlib.closing(Shell(tmp_path)))
        started = []
        for rank, host in enumerate(ADDRESSES):
            rate = "40mbit" if host == slowed else "200mbit"
            cluster.on(host, f"tc qdisc add dev eth0 root tbf rate {rate} burst 64kb latency 500ms")
            stack.callback(cluster.on, host, "tc qdisc del dev eth0 root")
            env = job | {"RANK": str(rank), "OMP_NUM_THREADS": "1"}
            started.append(shell.spawn([*cluster.enter(host), *command], env=env))
        done = [shell.finish(process) for process in started]
    assert done[0].stdout, [each.stderr for each in done]
    result = json.loads(done[0].stdout)
    # A device on a busy machine may really be slow, so only the links have a known answer.
    links = [(entry["rank"], entry["test"]) for entry in result["slow"] if entry["test"] != "device"]
    assert links == [(2, "links to other hosts")] * bool(slowed), result
    assert slowed is None or slowed in result["slow_hosts"]
    assert [each.returncode for each in done] == [3 * bool(result["slow_ranks"])] * 3
