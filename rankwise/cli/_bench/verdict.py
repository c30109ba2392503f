"""Which ranks `rankwise bench --health` pairs, and which of them its measurements show to be slow.

Nothing is compared with a rating, only with peers. A rank is slow if even its best pass is well below what
its peers typically reach, so that noise, which only ever slows a pass, does not get a rank named.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

Pair = tuple[int, int]
Speeds = Sequence[float]  # one for each pass

# Shares of the peers' speed below which a rank is slow. A link that has lost half its lanes is at 0.5.
SLOW_DEVICE, SLOW_LINK = 0.8, 0.7
_ROUNDS_WITHIN_HOST, _ROUNDS_BETWEEN_HOSTS = 15, 4


@dataclass(frozen=True)
class Slow:
    """A rank's device or links, with its best speed and its peers' typical one."""

    rank: int
    test: str
    speed: float
    peers: float


@dataclass(frozen=True)
class Verdict:
    slow: list[Slow]
    slow_links: list[Pair]
    """Slow between two ranks of which neither is to blame."""
    unsteady: list[int]
    """Ranks that were slow in most passes, but not in all."""
    not_compared: list[str]
    """The tests that had no peer to compare with."""


def ranks_by_host(hosts: Sequence[str]) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks[host].append(rank)
    return ranks


def schedule(hosts: Sequence[str]) -> list[list[Pair]]:
    """Rounds of pairs that transfer at once. `hosts` has each rank's host.

    Between hosts, one rank of a host transfers at a time, so that ranks never share a network card. It meets
    the rank of the same local index, which is on the same rail, unless there is only one other host.
    """
    members = list(ranks_by_host(hosts).values())
    rounds: list[list[Pair]] = [[] for _ in range(_ROUNDS_WITHIN_HOST)]
    for ranks in members:
        for pairs, matches in zip(rounds, _round_robin(len(ranks)), strict=False):
            pairs += [(ranks[first], ranks[second]) for first, second in matches]
    for matches, _ in zip(_round_robin(len(members)), range(_ROUNDS_BETWEEN_HOSTS), strict=False):
        sides = [(members[first], members[second]) for first, second in matches]
        for shift in range(min(3, *map(len, members)) if len(members) == 2 else 1):
            rounds += [
                [(a[i % len(a)], b[(i + shift) % len(b)]) for a, b in sides if i < max(len(a), len(b))]
                for i in range(max(map(len, members)))
            ]
    return [[(min(pair), max(pair)) for pair in pairs] for pairs in rounds if pairs]


def _round_robin(count: int) -> Iterator[list[Pair]]:
    """Rounds in which each of `count` players meets every other once, by the circle method."""
    last = count - 1 + count % 2  # with an odd count, whoever meets `last` sits the round out
    for turn in range(last):
        pairs = [(turn, last), *(((turn + k) % last, (turn - k) % last) for k in range(1, (last + 1) // 2))]
        yield [pair for pair in pairs if count not in pair]


def judge(hosts: Sequence[str], devices: Sequence[Speeds], links: Mapping[Pair, Speeds]) -> Verdict:
    """`devices` has each rank's speeds, and `links` those of each pair of `schedule`."""
    verdict = Verdict([], [], [], [])
    if len(devices) == 1:
        verdict.not_compared.append("device")
    peers = _peers_speed(hosts, dict(enumerate(map(statistics.median, devices))))
    for rank, speeds in enumerate(devices):
        if max(speeds) < SLOW_DEVICE * peers:
            verdict.slow.append(Slow(rank, "device", max(speeds), peers))
        elif statistics.median(speeds) < SLOW_DEVICE * peers:
            verdict.unsteady.append(rank)

    # Pairs within a host transfer at once and share its buses, so only hosts of one size are alike.
    members = ranks_by_host(hosts)
    if len(members) == 2:  # their ranks can be compared, but a slow network would slow them all alike
        verdict.not_compared.append("link between hosts")
    alike: dict[int, dict[Pair, Speeds]] = defaultdict(dict)
    for (first, second), speeds in links.items():
        alike[len(members[hosts[first]]) if hosts[first] == hosts[second] else 0][first, second] = speeds
    for host_size, group in sorted(alike.items()):
        _judge_links(verdict, hosts, group, within_host=host_size > 0)
    return verdict


def _judge_links(
    verdict: Verdict, hosts: Sequence[str], links: Mapping[Pair, Speeds], within_host: bool
) -> None:
    """A rank counts by its best partner, so a slow rank does not make its partners look slow."""
    test = "links within the host" if within_host else "links to other hosts"
    if within_host and len(links) == 1:
        verdict.not_compared.append("link within a host")
    partners: dict[int, dict[int, Speeds]] = defaultdict(dict)
    for (first, second), speeds in links.items():
        partners[first][second] = partners[second][first] = speeds
    best = {rank: max(map(max, own.values())) for rank, own in partners.items()}
    typical = {rank: max(map(statistics.median, own.values())) for rank, own in partners.items()}
    peers = _peers_speed(hosts, typical)
    suspects = {rank for rank in partners if best[rank] < SLOW_LINK * peers}
    # A rank that has met only slow ranks may be sound. If they are its whole host, all are named, unless the
    # links to other hosts have already shown which one is at fault.
    slow = {rank for rank in suspects if not suspects.issuperset(partners[rank])}
    known = {entry.rank for entry in verdict.slow if entry.test != "device"}
    slow |= {rank for rank in suspects if within_host and (rank in known or known.isdisjoint(partners[rank]))}
    verdict.slow.extend(Slow(rank, test, best[rank], peers) for rank in sorted(slow))
    verdict.unsteady.extend(rank for rank in partners if typical[rank] < SLOW_LINK * peers <= best[rank])
    verdict.slow_links.extend(
        pair for pair, speeds in links.items() if max(speeds) < SLOW_LINK * peers and slow.isdisjoint(pair)
    )


def _peers_speed(hosts: Sequence[str], speeds: Mapping[int, float]) -> float:
    """Each host counts once, so that a slow host with most of the ranks does not set the standard."""
    by_host = defaultdict(list)
    for rank, speed in speeds.items():
        by_host[hosts[rank]].append(speed)
    return _upper_quartile(map(_upper_quartile, by_host.values()))


def _upper_quartile(values: Iterable[float]) -> float:
    """Not the median, which would be slow itself when half of the values are."""
    ordered = sorted(values)
    return ordered[3 * len(ordered) // 4]
