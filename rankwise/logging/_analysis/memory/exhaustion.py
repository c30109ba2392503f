"""Explains a rank's end by its memory: why its device was full, or how large it was when it was killed."""

import re
from collections.abc import Iterator

import numpy as np

from rankwise._common import error_kinds, words
from rankwise.logging._analysis.memory.growth import comparable, growths_of
from rankwise.logging._analysis.memory.usage import KEPT_TENSORS, described
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import RankLog

_SIZE = r"(\d{1,12}(?:\.\d+)?) (bytes|KiB|MiB|GiB)"
_FIGURES = {  # of torch's message
    "wanted": f"Tried to allocate {_SIZE}",
    "total": f"total capaci?ty of {_SIZE}",
    "free": f"of which {_SIZE} is free",
    "process": f"this process has {_SIZE}",
    "allowed": f"{_SIZE} allowed",
    "allocated": f"{_SIZE} is allocated by PyTorch",
    "unused": f"{_SIZE} is reserved by PyTorch but unallocated",
}
_SHARE = 0.05  # of the memory: a smaller part explains nothing
_OWN_OVERHEAD = 4 * 2**30  # the most that a context and NCCL's buffers are taken to need
_LARGER = 1.15
_UNSEEN_SECONDS = 1.5  # from a killed rank's last reading to its end
_LEAST_GROWTH = 32 * 2**20


def ran_out(job: Job, log: RankLog) -> bool:
    """Whether an exception says so, or the kernel's counter or the limit shows why the rank was killed."""
    if error_kinds.DEVICE_IS_FULL.search(log.error) or error_kinds.HOST_IS_FULL.search(log.error):
        return True
    is_killed = error_kinds.KILLED_WORKER.search(log.error) if log.error else not log.signal
    return bool(is_killed and (_was_counted(job, log) or _was_at_the_limit(log)))


def _was_counted(job: Job, log: RankLog) -> bool:
    """A rank cannot see its own death counted, but another in its control group can."""
    if log.memory is None:
        return False
    return any(
        own.memory.oom_killed_at
        and -10e9 < own.memory.oom_killed_at + own.clock_origin - log.taken_at - log.clock_origin < 10e9
        for own in job.logs
        if own.memory
        and (own.identity.host, own.memory.oom_counter) == (log.identity.host, log.memory.oom_counter)
    )


def _was_at_the_limit(log: RankLog) -> bool:
    if log.memory is None or not log.memory.host_limit:
        return False
    rate = sum(own.per_second for own in growths_of(log).values() if own.place != "device")
    return log.memory.host_free < max(0.02 * log.memory.host_limit, 2 * _UNSEEN_SECONDS * rate)


def of_host(job: Job, log: RankLog) -> Iterator[str]:
    """Sentences on a rank that was killed, or that could get no more of the host's memory."""
    if log.memory is None:
        return
    last, limit = log.memory.readings[-1], log.memory.host_limit
    growths = [
        own for own in growths_of(log).values() if own.place != "device" and own.total >= _LEAST_GROWTH
    ]
    # The other ranks may have counted the steps after its last reading.
    unseen = max(own.last_step for own in job.logs) - last["step"]
    unread = sum(min(own.per_step * max(unseen, 0), own.per_second * _UNSEEN_SECONDS) for own in growths)
    size = words.rough_size(last["host"] + last["workers"] + unread)
    grown = f", after growing by {words.listed(list(map(described, growths)))}" if growths else ""
    yield f"it held about {size} of the host's memory{' with its workers' * bool(last['workers'])}{grown}"
    if _was_counted(job, log):
        yield f"the kernel counted a kill for lack of memory then; the limit is {words.rough_size(limit)}"
    elif limit and (growths or _was_at_the_limit(log)):
        left = f"{words.rough_size(log.memory.host_free)} of {words.rough_size(limit)} was left"
        yield (
            f"memory ran out: {left}"
            if _was_at_the_limit(log)
            else f"{left}, so no limit is seen to be the cause"
        )


def of_device(log: RankLog) -> Iterator[str]:
    """Sentences on a rank whose device was full: torch's figures, and each cause that can be seen."""
    sizes = {
        name: _bytes(*found.groups())
        for name, text in _FIGURES.items()
        if (found := re.search(text, log.error))
    }
    wanted, allocated = sizes.get("wanted", 0), sizes.get("allocated", 0)
    room = sizes.get("allowed") or sizes.get("total") or (log.memory.device_total if log.memory else 0)
    if wanted and room and "allocated" in sizes:
        yield (
            f"it asked for {words.rough_size(wanted)} more, while its tensors held "
            f"{words.rough_size(allocated)} of the {words.rough_size(room)} "
            f"{'that it may use' if 'allowed' in sizes else 'on the device'}"
        )
    if not sizes and log.memory:  # with no figures, the process's limit may be far below the device's size
        room = int(log.memory.readings["device"].max()) or room
    causes = [*_grew(log, room), *_held_by_others(log, sizes), *_fragmented(sizes, room), *_larger_batch(log)]
    yield from causes
    if causes:
        return
    peak = int(rows["device_peak"].max(initial=0)) if log.memory and len(rows := comparable(log)) else 0
    if log.steps < 2:
        yield "that was within its first two steps, so the model, its optimizer and one batch do not fit"
        yield "use a smaller batch, activation checkpointing or sharding"
    elif peak and allocated + wanted > peak:
        yield (
            f"memory is not seen to have grown: earlier steps needed at most {words.rough_size(peak)}, and "
            f"this one at least {words.rough_size(allocated + wanted)}"
        )
        yield "look for a larger batch or a longer sequence, or for code that only this step runs"
    else:
        yield "the log does not show why: memory is not seen to have grown, nor to be held by others"


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * 1024 ** ["bytes", "KiB", "MiB", "GiB"].index(unit))


def _grew(log: RankLog, room: int) -> Iterator[str]:
    if (growth := growths_of(log).get("device")) and growth.per_step * log.steps >= _SHARE * room:
        yield f"its memory grew from step to step, by {described(growth)} since step {growth.since_step:,}"
        yield KEPT_TENSORS
    elif log.memory and not growth:  # a quick leak leaves too few readings for that test
        rows = log.memory.readings[log.memory.readings["ends_step"] == 1]
        rates = np.diff(rows["device"]) / np.maximum(np.diff(rows["step"]), 1)
        if len(rates) and rates.min() > rates.max() / 2 and rates.min() * log.steps >= 4 * _SHARE * room:
            per_step = words.rough_size(rates.mean())
            yield f"its memory grew from step to step, by {per_step} a step on the device"
            yield KEPT_TENSORS


def _held_by_others(log: RankLog, sizes: dict[str, int]) -> Iterator[str]:
    if "allowed" in sizes or not {"total", "free", "allocated"} <= sizes.keys():
        return
    used, reserved = sizes["total"] - sizes["free"], sizes["allocated"] + sizes.get("unused", 0)
    # In a container, torch lists this process too under an id that it does not know as its own.
    listed = sorted(_bytes(*found) for found in re.findall(rf"Process \d+ has {_SIZE}", log.error))
    own = sizes.get("process") or next((size for size in listed if size >= 0.99 * reserved), 0)
    if own and used - own >= _SHARE * sizes["total"]:
        yield f"another process holds {words.rough_size(used - own)} of the device: find it with nvidia-smi"
    elif (outside := used - reserved) >= max(_OWN_OVERHEAD, 2 * _SHARE * sizes["total"]):
        holder = "a library in this process" if own else "another process, or a library in this one"
        yield f"{words.rough_size(outside)} is held outside torch's allocator, by {holder}"


def _fragmented(sizes: dict[str, int], room: int) -> Iterator[str]:
    unused, free = sizes.get("unused", 0), sizes.get("free", 0)
    if "allowed" in sizes:
        free = min(free, sizes["allowed"] - sizes.get("allocated", 0) - unused)
    if room and unused >= _SHARE * room and unused + free >= sizes.get("wanted", 0):
        yield (
            f"its memory was fragmented: {words.rough_size(unused)} was reserved but unused, in pieces that "
            "were too small. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        )


def _larger_batch(log: RankLog) -> Iterator[str]:
    """The history's last row is the step that did not end."""
    if log.profile is None or (rows := log.profile.history)["steps"][-1] or not rows["batches"][-1]:
        return
    rows = rows[rows["batches"] > 0]
    *earlier, last = rows["elements"] / rows["batches"]
    if earlier and (usual := np.median(earlier)) and last >= max(_LARGER * usual, max(earlier)):
        shape = log.profile.facts.get("most_elements")
        yield (
            f"this batch was larger than any before it: {last / usual:,.1f} times the usual size"
            f"{f', with a tensor of shape {shape}' if shape else ''}. Limit a batch's length or its tokens"
        )
