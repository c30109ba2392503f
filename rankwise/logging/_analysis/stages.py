"""Which ranks do the same work, and which form a pipeline. It is read from the calls, not from names."""

from collections.abc import Iterable
from dataclasses import dataclass

from rankwise.logging._analysis.matching import Match
from rankwise.logging._model.job import Job


@dataclass(frozen=True)
class Layout:
    """For each log of the job, positions in its logs. A set is shared by all of its members."""

    pipeline: list[list[int]]
    """The ranks joined to it by sends and receives, itself included."""
    stage: list[list[int]]
    """The ranks joined to it by groups that take one rank from each pipeline at most, itself included."""
    team: list[list[int]]
    """The ranks joined to it by calls of any kind, which therefore wait for each other."""

    @classmethod
    def of(cls, job: Job, matches: list[Match]) -> "Layout":
        channels = [found.channel for found in matches]
        pipeline = _joined(len(job.logs), (own.members for own in channels if own.is_pair))
        groups = [own.members for own in channels if not own.is_pair]
        across = (group for group in groups if len({pipeline[member][0] for member in group}) == len(group))
        return cls(
            pipeline,
            _joined(len(job.logs), across),
            _joined(len(job.logs), (own.members for own in channels)),
        )


def _joined(count: int, groups: Iterable[list[int]]) -> list[list[int]]:
    """Connected components."""
    sets = [[position] for position in range(count)]
    for group in groups:
        largest, *others = sorted({sets[member][0]: sets[member] for member in group}.values(), key=len)[::-1]
        for member in (member for other in others for member in other):
            sets[member] = largest
            largest.append(member)
    return sets
