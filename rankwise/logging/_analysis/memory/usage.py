"""The summary's figures on memory, and its finding that memory grows."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rankwise._common import words
from rankwise.logging._analysis.memory.growth import Growth, Place, Trends
from rankwise.logging._model.job import Job
from rankwise.logging._model.records import RankLog
from rankwise.logging._model.summary import Finding, Memory

_LEAST_BYTES, _LEAST_SHARE = 32 * 2**20, 0.03
_SOON_SECONDS = 86_400
_WHERE: dict[Place, str] = {
    "device": "on the device",
    "host": "on the host",
    "workers": "in the data loader's workers",
}
_NAMES: dict[Place, str] = {
    "device": "Device memory",
    "host": "Host memory",
    "workers": "The memory of the data loader's workers",
}
KEPT_TENSORS = (
    "look for a list or a sum that keeps a tensor from every step, and with it the step's graph; "
    "keep loss.item() or tensor.detach() instead"
)
_ADVICE: dict[Place, str] = {
    "device": words.sentence(KEPT_TENSORS),
    "host": f"{words.sentence(KEPT_TENSORS)} If a cache is still filling, check that it will fit.",
    "workers": "Look for a cache in the dataset. A forked worker also copies each Python object that it "
    "reads, so keep a large index in a numpy array and not in a list or a dict.",
}
_KERNEL_CACHE = (
    " On the CPU, torch also keeps kernels for each new shape: "
    "pad to a few lengths, or set ONEDNN_PRIMITIVE_CACHE_CAPACITY=0."
)


def memory_of(logs: Sequence[RankLog], trends: Sequence[Trends]) -> Memory | None:
    """A growth of 0 means that there were enough readings, and that they show no steady growth."""
    read = [(log, log.memory, own) for log, own in zip(logs, trends, strict=True) if log.memory]
    if not read:
        return None
    on_device = [entry for entry in read if entry[1].device_total]

    def growth(*places: Place) -> float | None:
        rates = (
            sum((own.per_step for place in places if (own := found.get(place))), 0.0)
            for _, _, found in (on_device if places[0] == "device" else read)
            if places[0] in found
        )
        return max(rates, default=None)

    return Memory(
        max(memory.host_peak for _, memory, _ in read) or None,
        growth("host", "workers"),
        max((int(memory.readings["device_peak"].max()) for _, memory, _ in on_device), default=None),
        growth("device"),
        min((memory.device_total for _, memory, _ in on_device), default=None),
    )


def memory_findings(job: Job, trends: Sequence[Trends]) -> Iterator[Finding]:
    """One for each place in which memory grows. It costs no time until it ends the job."""
    growing = [
        (log, own) for log, found in zip(job.logs, trends, strict=True) for own in found.values() if own
    ]
    on_host = defaultdict[str, float](float)
    for log, own in growing:
        on_host[log.identity.host] += own.per_second * (own.place != "device")
    for place in _WHERE:
        found = [
            (seconds, log, own)
            for log, own in growing
            if own.place == place and own.total >= _LEAST_BYTES
            for seconds in [_seconds_left(log, own, on_host[log.identity.host])]
            if seconds < _SOON_SECONDS or own.total >= _LEAST_SHARE * own.level
        ]
        if found:
            ranks = tuple(log.identity.rank for _, log, _ in found)
            yield _finding(job, ranks, *max(found, key=lambda entry: (entry[2].per_step, -entry[0])))


def _seconds_left(log: RankLog, growth: Growth, hosts_rate: float) -> float:
    """A host's ranks share its memory."""
    assert log.memory is not None
    if growth.place == "device":
        left = log.memory.device_total - int(log.memory.readings["device_peak"].max())
        return max(left, 0) / growth.per_second
    return log.memory.host_free / hosts_rate if log.memory.host_limit else math.inf


def _finding(job: Job, ranks: tuple[int, ...], seconds: float, log: RankLog, growth: Growth) -> Finding:
    assert log.memory is not None
    last, place = log.memory.readings[-1], growth.place
    limit = log.memory.device_total if place == "device" else log.memory.host_limit
    who = "every rank" if len(ranks) == job.world_size else job.name_ranks(ranks)
    whose = f" on {who}" * job.capabilities.peers
    message = (
        f"{_NAMES[place]} grows by {'up to ' * (len(ranks) > 1)}{rate(growth)}{whose} since step "
        f"{growth.since_step:,}, and has reached {words.rough_size(last[place])}."
    )
    evidence: dict[str, float | str] = {
        "place": place,
        "bytes": int(last[place]),
        "seen_for_s": growth.seconds,
    }
    evidence |= {"bytes_per_step": growth.per_step, "bytes_per_s": growth.per_second}
    if math.isfinite(seconds):
        steps = seconds * growth.per_second / growth.per_step
        evidence |= {"limit_bytes": limit, "limit_in_s": seconds, "limit_at_step": int(last["step"] + steps)}
        owner = "device's" if place == "device" else "host's"
        verb = "runs out in about" if log.is_alive else "would have run out after about another"
        message += (
            f" At this rate the {owner} {words.rough_size(limit)} {verb} {words.duration(seconds * 1e9)}, "
            f"near step {evidence['limit_at_step']:,}."
            if seconds >= 1
            else f" The {owner} {words.rough_size(limit)} is used up."
        )
    advice = _ADVICE[place] + _KERNEL_CACHE * (place == "host" and log.identity.accelerator == "cpu")
    return Finding("memory", ranks, 0.0, None, growth.since_step, message, advice, "memory_growth", evidence)


def rate(growth: Growth) -> str:
    return f"{words.rough_size(growth.per_step)} a step"


def described(growth: Growth) -> str:
    return f"{rate(growth)} {_WHERE[growth.place]}"
