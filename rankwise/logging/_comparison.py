"""`show_straggler`: every rank sends its log to rank 0, which analyses the job and answers all of them."""

import logging
import pickle
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rankwise._common import words
from rankwise._common.process import reraise_if_from_signal
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import of_all_ranks
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern
from rankwise.logging._model.profile import merged
from rankwise.logging._model.records import RankLog
from rankwise.logging._model.runtime import Alone, Answer, Runtime
from rankwise.logging._model.summary import Problem, Stragglers, Summary
from rankwise.logging._model.totals import merge_bins
from rankwise.logging._storage.format import encode_state

# What all ranks together may send. In a very large job each sends its latest calls and a coarser history.
_MAX_CALLS, _MAX_HISTORY_ROWS, _MAX_LINES = 2**21, 2**19, 2**17
_LENGTH = struct.Struct("<Q")

Snapshot = Callable[..., RankLog]


def compare(runtime: Runtime, snapshot: Snapshot, summarize: Callable[[RankLog], Summary]) -> Summary:
    """This rank's summary, with the parts that need the other ranks' logs. It never raises."""
    before, has_peers = snapshot(window=False), runtime.has_peers()
    try:
        absent = runtime.rendezvous() if has_peers else None
        if absent is not None:
            who = words.ranks(absent) if absent else "some ranks"
            reason = f"{who} did not call log_summary(show_straggler=True) in time, and every rank must"
            return _without_comparison(summarize(snapshot()), reason, absent)
        log = snapshot()
        carrier = runtime if has_peers else Alone()
        shared, own = (
            pickle.loads(zlib.decompress(part)) for part in carrier.exchange(_encode(log, before), _answer)
        )
    except Exception as error:
        reraise_if_from_signal(error)
        return _without_comparison(summarize(snapshot()), f"the exchange failed ({error!r:.200})", [])
    if isinstance(shared, str):
        return _without_comparison(summarize(log), f"the analysis failed ({shared})", [])
    return replace(summarize(log), **shared, **own)


def _without_comparison(own: Summary, reason: str, absent: list[int]) -> Summary:
    message = f"The ranks were not compared: {reason}."
    logging.getLogger("rankwise").warning("rankwise: %s", message)
    problems = (Problem("missing", tuple(absent), "log_summary", message),) if absent else ()
    return replace(own, straggler_analysis={}, stragglers=Stragglers(message=message), problems=problems)


def _encode(log: RankLog, before: RankLog) -> bytes:
    busy = set(np.concatenate([log.calls["group"][log.calls["end"] == 0], before.calls["group"]]).tolist())
    quiet = [
        code for code, group in enumerate(before.groups) if group == log.groups[code] and code not in busy
    ]
    log = _reduced(log)
    state = encode_state(log, quiet=quiet)
    return zlib.compress(
        b"".join((_LENGTH.pack(len(state)), state, log.calls[log.calls["end"] != 0].tobytes())), 1
    )


def _reduced(log: RankLog) -> RankLog:
    """This rank's share of what may be sent. Of the totals, only the rows and their sizes are needed."""
    size, profile, bins = log.identity.world_size, log.profile, log.bins.copy()
    kept = log.calls["end"] == 0
    kept[-max(_MAX_CALLS // size, 128) :] = True
    bins["bucket"] = 0
    most, width = max(_MAX_HISTORY_ROWS // size, 64), 1
    while profile and len(profile.history) > most:
        profile = replace(profile, history=merged(profile.history, width := 2 * width, most // 4))
    profile = profile and replace(profile, lines=profile.lines[: max(_MAX_LINES // size, 8)])
    if memory := log.memory:
        memory = replace(memory, readings=memory.readings[:: -1 - len(memory.readings) * 2 // most][::-1])
    return replace(log, calls=log.calls[kept], bins=merge_bins(bins), profile=profile, memory=memory)


def _answer(payloads: list[bytes]) -> Answer:
    """The other ranks are waiting for this, so there must be an answer whatever happens."""

    def packed(value: object) -> bytes:
        return zlib.compress(pickle.dumps(value))

    try:
        from rankwise.logging._storage.decoding import decode_state

        quiet = {}

        def decoded(compressed: bytes) -> RankLog:
            payload = zlib.decompress(compressed)
            end = _LENGTH.size + _LENGTH.unpack_from(payload)[0]
            state = decode_state(payload[_LENGTH.size : end])
            log = state.log(state.upgraded(np.frombuffer(payload, state.stored_record, offset=end)))
            quiet[log.identity.rank] = {
                (log.groups[code].name, log.groups[code].ranks) for code in state.quiet
            }
            return log

        analysis = analyse(_aligned(Job.of(map(decoded, payloads)), quiet))
        shared = of_all_ranks(analysis) | {"stragglers": analysis.stragglers, "problems": analysis.problems}
        return packed(shared), [
            packed(
                {"straggler_analysis": analysis.straggler_rows([at], log.bins), "steps": analysis.steps(at)}
            )
            for at, log in enumerate(analysis.job.logs)
        ]
    except Exception as error:
        return packed(f"{error!r:.200}"), [packed(None)] * len(payloads)


def _aligned(job: Job, quiet: dict[int, set[tuple[str, Sequence[int]]]]) -> Job:
    """Ranks that switched logging on at different calls have counted from different points.

    A group that was quiet on all of its members while they met stands at one and the same call. If their
    counts differ all the same, the calls are numbered back from there, and those before a pause left out.
    """
    logs, progress = list(job.logs), [own.copy() for own in job.progress]
    by_group: dict[int, list[int]] = {}
    for at, own in enumerate(progress):
        for code in own:
            by_group.setdefault(code, []).append(at)
    for code, members in by_group.items():
        group = job.groups[code]
        counts = [job.progress[at][code].collectives for at in members]
        key = group.name, group.ranks
        if min(counts) == max(counts) or any(key not in quiet[job.logs[at].identity.rank] for at in members):
            continue
        for at, count in zip(members, counts, strict=True):
            calls = logs[at].calls.copy()
            moved = (
                (calls["group"] == code) & (PATTERNS[calls["op"]] != Pattern.PAIR) & (calls["number"] >= 0)
            )
            shifted = calls["number"][moved] + max(counts) - count
            calls["number"][moved] = np.where(calls["issued"][moved] >= logs[at].resumed_at, shifted, -1)
            logs[at] = replace(logs[at], calls=calls)
            progress[at][code] = replace(progress[at][code], collectives=max(counts))
    return replace(job, logs=tuple(logs), progress=tuple(progress))
