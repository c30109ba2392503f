"""Made-up logs of ranks that use memory and that end in known ways."""

import numpy as np

from rankwise.logging._model.memory import READING, MemoryLog
from rankwise.logging._model.profile import INTERVAL, Profile
from rankwise.logging._model.records import RECORD, Group
from support.synthetic import rank_log

MB, GB, SECOND = 2**20, 2**30, 10**9


def memory(steps, place="own", size=lambda step: 0, **figures):
    """A reading at the end of each of these steps, which take 0.1 s. The process starts with 1 GB."""
    rows = np.zeros(len(steps), READING)
    rows["step"], rows["at"], rows["ends_step"], rows["own"] = steps, np.array(steps) * SECOND // 10, 1, GB
    rows[place] += np.array([size(step) for step in steps], np.int64)
    rows["host"], rows["device_peak"] = rows["own"], np.maximum.accumulate(rows["device"])
    figures = {"host_limit": 64 * GB, "host_free": 32 * GB, "oom_counter": "memory.events"} | figures
    return MemoryLog(rows, int((rows["host"] + rows["workers"]).max()), **figures)


def history(steps, saves=(), **facts):
    """10 s of start-up, then steps of 1 s. A checkpoint takes 2 s, after as many steps as `saves` lists."""
    rows = np.zeros(steps, INTERVAL)
    rows["index"], rows["steps"], rows["updates"], rows["forward"] = range(steps), 1, 1, SECOND
    rows["start_up"][0], rows["checkpoint"][list(saves)] = 10 * SECOND, 2 * SECOND
    lengths = (rows["forward"] + rows["start_up"] + rows["checkpoint"]).round(-6).astype(np.int64)
    rows["begin"] = SECOND + lengths.cumsum() - lengths
    return Profile(rows, facts={"saves": len(saves), "saved_step": max(saves, default=0)} | facts)


def ended(rank, size=1, seconds=100, **fields):
    """A rank that made no call, and was last heard from after that long."""
    groups = [Group("0", range(size))]
    return rank_log(rank, size, np.zeros(0, RECORD), groups, taken_at=int(seconds * SECOND), **fields)
