"""Follows who waits for whom to an absent rank, a stopped device, a cycle, or a call that all are in."""

from collections.abc import Iterator

from rankwise.logging._analysis.hangs.evidence import LAG_NS
from rankwise.logging._analysis.hangs.facts import Absence, AllInside, Cycle, StoppedDevice, Wait
from rankwise.logging._analysis.hangs.stuck import StuckCollective
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern

_Node = int | StuckCollective


class Waits:
    """`explained` are the ranks that another problem already accounts for."""

    def __init__(self, job: Job, blocked: list[StuckCollective], explained: set[int]) -> None:
        self._job, self._blocked, self._explained = job, blocked, explained
        # A device runs a rank's calls in order: one that is queued behind a stuck call has not really begun.
        # A rank's own log says if that is so of a message, which may run beside the others. A dump does not.
        self._oldest = _oldest(blocked)
        self._in_the_way = _oldest(
            [own for own in blocked if not (own.is_message and job.capabilities.queues)]
        )
        self._stopped = {rank: stuck for rank, stuck in self._oldest.items() if rank in stuck.queued}
        self._waits = [
            Wait(stuck, awaited)
            for stuck in blocked
            if (awaited := self._awaited(stuck)) and not explained.issuperset((*stuck.calls, *awaited))
        ]

    def _awaited(self, stuck: StuckCollective) -> tuple[int, ...]:
        return tuple(stuck.awaited or self._behind(stuck))

    def _behind(self, stuck: StuckCollective) -> list[int]:
        """The ranks that have issued the call after another that is stuck."""
        if stuck.waited < LAG_NS or (stuck.is_message and self._job.capabilities.queues):
            return []
        records = {rank: stuck.record_of(rank) for rank in stuck.parties} if stuck.is_message else stuck.calls
        return [
            rank
            for rank, call in records.items()
            if call is not None
            and (first := self._in_the_way.get(rank))
            and first.calls[rank]["issued"] < call["issued"]
        ]

    def roots(self, hanging: list[AllInside]) -> Iterator[Absence | StoppedDevice]:
        """The ranks that are waited for, and wait for nobody."""
        waiting = {rank for wait in self._waits for rank in wait.waiters}
        if not self._job.capabilities.queues:  # where a call that is only queued looks like one that waits
            waiting = self._oldest.keys() - self._stopped.keys()
        accounted = self._explained.union(waiting, *(found.ranks for found in hanging))
        for wait in sorted(self._waits, key=self._weight, reverse=True):
            by_call: dict[StuckCollective | None, list[int]] = {}
            for rank in wait.awaited:
                if rank not in accounted:
                    stuck = self._stopped.get(rank) or (wait.stuck if rank in wait.stuck.queued else None)
                    by_call.setdefault(stuck, []).append(rank)
                    accounted.add(rank)
            absent = by_call.pop(None, None)
            yield from (StoppedDevice(tuple(ranks), stuck, wait) for stuck, ranks in by_call.items() if stuck)
            if absent:
                yield Absence(tuple(absent), wait)

    def _weight(self, wait: Wait) -> int:
        """A call says most if ranks wait in it. In dumps, only those for which it comes first surely do."""
        if not self._job.capabilities.queues:
            return sum(self._is_first(rank, wait.stuck) for rank in wait.waiters)
        return bool(wait.waiters)

    def cycles(self) -> Iterator[Cycle]:
        needs: dict[_Node, list[_Node]] = {}
        for wait in self._waits:
            needs[wait.stuck] = list(wait.awaited)
            for rank in wait.waiters:
                # Whom a dumped call lacks does not matter while its rank is held up by an earlier one.
                if self._job.capabilities.queues or self._is_first(rank, wait.stuck):
                    needs.setdefault(rank, []).append(wait.stuck)
        # A cycle that also waits for an outsider may be no more than a queue behind it.
        for members in closed_cycles(needs):
            ranks = tuple(sorted(member for member in members if isinstance(member, int)))
            yield Cycle(ranks, tuple(wait for wait in self._waits if wait.stuck in members))

    def all_inside(self, stuck_after: float) -> Iterator[AllInside]:
        """The calls that all of their ranks have begun, none of which has anything else to wait for."""
        taken = self._explained | {
            rank for wait in self._waits for rank in wait.waiters if self._is_first(rank, wait.stuck)
        }
        for stuck in self._blocked:
            if (
                stuck.waited < stuck_after * 1e9
                or self._awaited(stuck)
                or (stuck.parties and not stuck.is_message)
            ):
                continue
            records = stuck.calls | {rank: stuck.record_of(rank) for rank in stuck.parties}
            begun = all(call is not None and not call["queued"] for call in records.values())
            is_first = all(self._is_first(rank, stuck) for rank in stuck.calls)
            if begun and is_first and len(records) > 1 and taken.isdisjoint(records):
                taken |= records.keys()
                yield AllInside(tuple(sorted(records)), stuck)

    def likeliest(self) -> AllInside:
        """For dumps in which nothing else explains the hang: the first call that waits for no rank."""
        oldest = [
            stuck for stuck in self._blocked if any(self._oldest[rank] is stuck for rank in stuck.calls)
        ]
        stuck = min(oldest, key=lambda own: bool(self._awaited(own)))
        ranks = [rank for rank in (*stuck.calls, *stuck.parties) if stuck.record_of(rank) is not None]
        return AllInside(tuple(sorted(ranks)), stuck)

    def _is_first(self, rank: int, stuck: StuckCollective) -> bool:
        """Whether it is the rank's oldest stuck call, or may be in a batch with that, which ends as one."""
        oldest, calls = self._oldest[rank], self._job.unended[rank]
        if oldest is stuck or not (stuck.is_message and oldest.is_message):
            return oldest is stuck
        earlier = calls[calls["issued"] <= stuck.calls[rank]["issued"]]
        return bool(
            ((earlier["group"] == stuck.call["group"]) & (PATTERNS[earlier["op"]] == Pattern.PAIR)).all()
        )


def closed_cycles(needs: dict[_Node, list[_Node]]) -> list[set[_Node]]:
    """The strongly connected components, of two nodes or more, that no edge leaves."""
    needed_by: dict[_Node, list[_Node]] = {}
    for node, targets in needs.items():
        for target in targets:
            needed_by.setdefault(target, []).append(node)

    def reach(edges: dict[_Node, list[_Node]], start: _Node, seen: set[_Node]) -> set[_Node]:
        stack = [start]
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                stack += edges.get(node, ())
        return seen

    # Each pass keeps the nodes that lead to no earlier one. Two leave one node of each such component.
    nodes = list(needed_by)
    for _ in range(2):
        seen: set[_Node] = set()
        nodes = [node for node in nodes if node not in seen and reach(needed_by, node, seen)][::-1]
    return [members for node in nodes if len(members := reach(needs, node, set())) > 1]


def _oldest(blocked: list[StuckCollective]) -> dict[int, StuckCollective]:
    """Each rank's first stuck call."""
    oldest: dict[int, StuckCollective] = {}
    for stuck in blocked:
        for rank, call in stuck.calls.items():
            if rank not in oldest or call["issued"] < oldest[rank].calls[rank]["issued"]:
                oldest[rank] = stuck
    return oldest
