"""How much of each rank's log is analysed, so that a job's size and length do not set the memory needed."""

from dataclasses import replace

from rankwise.logging._model.profile import merged, row_starts
from rankwise.logging._model.records import RankLog

_MAX_CALLS, _MAX_ROWS = 2**21, 2**20  # of all ranks together
_FEW_CALLS, _FEW_ROWS = 128, 64  # that each rank has, however many there are


def share_of_calls(world_size: int) -> int:
    return max(_MAX_CALLS // world_size, _FEW_CALLS)


def coarsened(log: RankLog) -> RankLog:
    """In a large job, the history has more steps to a row. It still covers the whole run."""
    profile, most, width = log.profile, max(_MAX_ROWS // log.identity.world_size, _FEW_ROWS), 1
    if profile is None or len(profile.history) <= most:
        return log
    index = profile.history["index"]
    while len(row_starts(index, width, most // 4)) > most:
        width *= 2
    return replace(log, profile=replace(profile, history=merged(profile.history, width, most // 4)))
