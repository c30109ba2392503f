"""Which ranks do the same work, and which form a pipeline. It is read from the calls, not from names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.matching import Match
from rankwise.logging._analysis.steps import is_cut
from rankwise.logging._model.job import Job

_SPLITS_A_BATCH = re.compile(
    r"(^|_)(tp|cp|sp|pp|tensor|context|sequence|pipeline|(tensor|pipeline)_model)(_parallel(_group)?)?$",
    re.IGNORECASE,
)
_HOLDS_DATA = re.compile("dp|data", re.IGNORECASE)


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
        pairs, groups = _in_every_step(job)
        for channel in (found.channel for found in matches):
            (pairs if channel.is_pair else groups).append(channel.members)
        pipeline = _joined(len(job.logs), pairs)
        across = (group for group in groups if len({pipeline[member][0] for member in group}) == len(group))
        return cls(pipeline, _joined(len(job.logs), across), _joined(len(job.logs), pairs + groups))


def _in_every_step(job: Job) -> tuple[list[list[int]], list[list[int]]]:
    """The pairs and the groups whose counts of calls show that, for logs whose own calls may not."""
    pairs, groups = [], dict[int, list[int]]()
    for at, log in enumerate(job.logs):
        steps = log.steps or (log.profile.history["batches"].sum() if log.profile else 0)
        if steps < thresholds.MIN_STEPS or not is_cut(log):
            continue
        for code, group in job.progress[at].items():
            peers = (peer for peer, count in group.sent.items() if group.shared and 2 * count > steps)
            pairs += [[at, job.positions[peer]] for peer in peers if peer in job.positions]
            if group.shared and 2 * group.collectives > steps:
                groups.setdefault(code, []).append(at)
    return pairs, list(groups.values())


def sharing_batches(job: Job, layout: Layout) -> list[list[int]]:
    """The ranks that work on the same samples: a pipeline's, and those of a group whose name says so.

    The calls alone do not tell tensor parallelism from data parallelism.
    """
    named = (own for own in job.groups if _SPLITS_A_BATCH.search(own.description))
    groups = [
        [job.positions[rank] for rank in own.ranks if rank in job.positions]
        for own in named
        if not _HOLDS_DATA.search(own.description)
    ]
    pipelines = {own[0]: own for own in layout.pipeline}.values()
    return list({own[0]: own for own in _joined(len(job.logs), [*pipelines, *filter(None, groups)])}.values())


def _joined(count: int, groups: Iterable[list[int]]) -> list[list[int]]:
    """Connected components."""
    sets = [[position] for position in range(count)]
    for group in groups:
        largest, *others = sorted({sets[member][0]: sets[member] for member in group}.values(), key=len)[::-1]
        for member in (member for other in others for member in other):
            sets[member] = largest
            largest.append(member)
    return sets
