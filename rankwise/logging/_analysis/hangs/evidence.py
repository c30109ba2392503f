"""What the logs prove: the order of events across hosts, which logs are out of date, and who is at work."""

import statistics
from dataclasses import replace

from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, RECV, Pattern
from rankwise.logging._model.records import RankLog, Timing, ended, timed

LAG_NS = 1_000_000_000  # how far behind a rank's log may be
_SHARED_CALLS = 32
_USUAL_TIMEOUT_SECONDS = 600  # NCCL's, and the shortest of torch's defaults
_TIMEOUT_SHARE = 0.9


def last_heard(log: RankLog) -> int:
    return log.taken_at + log.clock_origin


def trusted(job: Job) -> Job:
    """The job on one clock, and with nothing held against a rank whose log has fallen behind it."""
    statuses = {log.status for log in job.logs}
    if statuses <= {"running", "exited", "dumped"} and not any(log.error for log in job.logs):
        return job
    job = _on_one_clock(job)
    stale, logs = _outrun(job) | {log.identity.rank for log in job.logs if log.status == "unheard"}, []
    for log in job.logs:
        if log.identity.rank in stale:
            calls, is_open = log.calls.copy(), log.calls["end"] == 0
            calls["end"][is_open], calls["timing"][is_open] = calls["start"][is_open], Timing.BOUNDED
            # One that gives no sign of its own ends with its peers, and is not known to have failed.
            status = "unheard" if log.status == "unheard" else "exited"
            log = replace(log, calls=calls, status=status, stack=(), threads=(), still_ns=0)  # type: ignore[arg-type]
        logs.append(log)
    return replace(job, logs=tuple(logs), unknown=job.unknown | stale)


def _on_one_clock(job: Job) -> Job:
    """A collective ends at nearly one moment on all of its ranks, which shows how their clocks differ."""
    if len(set(job.clocks)) < 2:
        return job
    offsets, ends, pending = {job.clocks[0]: 0}, dict[tuple[int, int], int](), {}
    for position, log in enumerate(job.logs):
        calls = log.calls[-8 * _SHARED_CALLS :]
        calls = calls[
            timed(calls) & ended(calls) & (PATTERNS[calls["op"]] == Pattern.ALL) & (calls["number"] >= 0)
        ]
        rows = calls[-_SHARED_CALLS:][["group", "number", "end"]].tolist()
        pending[position] = {(group, number): end + log.clock_origin for group, number, end in rows}
    count = 0
    while count != (count := len(pending)):
        for position, own in list(pending.items()):
            clock = job.clocks[position]
            if clock not in offsets and (gaps := [ends[key] - own[key] for key in own if key in ends]):
                offsets[clock] = gap if abs(gap := statistics.median_low(gaps)) > LAG_NS / 2 else 0
            if clock in offsets:
                ends |= {key: end + offsets[clock] for key, end in pending.pop(position).items()}
    pairs = zip(job.logs, job.clocks, strict=True)
    logs = (replace(log, clock_origin=log.clock_origin + offsets.get(clock, 0)) for log, clock in pairs)
    return replace(job, logs=tuple(logs))


def _outrun(job: Job) -> set[int]:
    """The silent ranks that took part in a call well after they last wrote."""
    silent = [log for log in job.logs if log.status in ("frozen", "died", "suspended")]
    after = {log.identity.rank: last_heard(log) + 3 * LAG_NS for log in silent}
    earliest, needed, senders = min(after.values(), default=2**63), dict[int, int](), dict[int, int]()
    for log in job.logs:
        if last_heard(log) > earliest:
            calls = log.calls[ended(log.calls) & (log.calls["issued"] > earliest - log.clock_origin)]
            for op, group, peer, issued in calls[-_SHARED_CALLS:][["op", "group", "peer", "issued"]].tolist():
                if op == RECV or PATTERNS[op] == Pattern.ALL:
                    latest, key = (senders, peer) if op == RECV else (needed, group)
                    latest[key] = max(latest.get(key, 0), issued + log.clock_origin)
    return {
        rank
        for rank, moment in after.items()
        if senders.get(rank, 0) > moment
        or any(needed.get(code, 0) > moment for code in job.progress[job.positions[rank]])
    }


def idle_ns(log: RankLog) -> int:
    """For how long the rank has made no progress. Its device may finish calls while the host waits."""
    if not log.worked_at:
        return 2**62
    return log.ran_since(int(log.calls["end"][ended(log.calls)].max(initial=log.worked_at)))


def is_at_work(log: RankLog, waited_ns: float, stuck_after: float) -> bool:
    """Whether it has made progress lately, and since the others began to wait.

    One that runs but cannot write has the benefit of the doubt.
    """
    return log.status == "unheard" or idle_ns(log) < min(
        max(stuck_after * 1e9, 3 * LAG_NS), waited_ns - LAG_NS
    )


def nears_timeout(waited_ns: int, timeout: float) -> bool:
    return waited_ns >= _TIMEOUT_SHARE * (timeout or _USUAL_TIMEOUT_SECONDS) * 1e9
