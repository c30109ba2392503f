"""`show_straggler`: every rank sends its log to rank 0, which analyses the job and answers all of them."""

import logging
import pickle
import struct
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rankwise import _words
from rankwise._process import reraise_if_from_signal
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern
from rankwise.logging._model.records import RECORD, RankLog
from rankwise.logging._model.runtime import Runtime
from rankwise.logging._model.summary import Problem, Stragglers, Summary
from rankwise.logging._storage.format import encode_state

MAX_EXCHANGED_CALLS = 4_000_000
"""Of all ranks together: 288 MB on rank 0's device. In a very large job each rank sends only its latest."""
_LENGTH = struct.Struct("<Q")


Snapshot = Callable[..., RankLog]


def compare(runtime: Runtime, snapshot: Snapshot, summarize: Callable[[RankLog], Summary]) -> Summary:
    """This rank's summary, with the parts that need the other ranks' logs. It never raises."""
    before, has_peers = snapshot(window=False), runtime.has_peers()
    try:
        absent = runtime.rendezvous() if has_peers else None
        if absent is not None:
            who = _words.ranks(absent) if absent else "some ranks"
            reason = f"{who} did not call log_summary(show_straggler=True) in time, and every rank must"
            return _without_comparison(summarize(snapshot()), reason, absent)
        log = snapshot()
        payload = _encode(log, before)
        answer = pickle.loads(runtime.exchange(payload, _answer) if has_peers else _answer([payload]))
    except Exception as error:
        reraise_if_from_signal(error)
        return _without_comparison(summarize(snapshot()), f"the exchange failed ({error!r:.200})", [])
    if isinstance(answer, str):
        return _without_comparison(summarize(log), f"the analysis failed ({answer})", [])
    shared, by_rank = answer
    return replace(summarize(log), **shared, **by_rank[log.identity.rank])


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
    state = encode_state(log, quiet=quiet)
    finished = log.calls[log.calls["end"] != 0][-max(MAX_EXCHANGED_CALLS // log.identity.world_size, 100) :]
    return b"".join((_LENGTH.pack(len(state)), state, finished.tobytes()))


def _answer(payloads: list[bytes]) -> bytes:
    """The other ranks are waiting for this, so there must be an answer whatever happens."""
    try:
        from rankwise.logging._storage.decoding import decode_state

        logs, quiet = [], {}
        for payload in payloads:
            end = _LENGTH.size + _LENGTH.unpack_from(payload)[0]
            state = decode_state(payload[_LENGTH.size : end])
            logs.append(state.log(np.frombuffer(payload, RECORD, offset=end)))
            quiet[state.identity.rank] = {
                (state.groups[code].name, state.groups[code].ranks) for code in state.quiet
            }
        analysis = analyse(_aligned(Job.of(logs), quiet))
        by_rank = {
            log.identity.rank: {
                "straggler_analysis": analysis.straggler_rows([at], log.bins),
                "steps": analysis.steps(at),
            }
            for at, log in enumerate(analysis.job.logs)
        }
        return pickle.dumps(
            (
                {
                    "stragglers": analysis.stragglers,
                    "problems": analysis.problems,
                    "findings": analysis.findings,
                },
                by_rank,
            )
        )
    except Exception as error:
        return pickle.dumps(f"{error!r:.200}")


def _aligned(job: Job, quiet: dict[int, set[tuple[str, tuple[int, ...]]]]) -> Job:
    """Ranks that switched logging on at different calls have counted from different points.

    A group that was quiet on all of its members while they met stands at one and the same call. If their
    counts differ all the same, the calls are numbered back from there, and those before a pause left out.
    """
    logs, progress = list(job.logs), [own.copy() for own in job.progress]
    for code, group in enumerate(job.groups):
        members = [at for at, own in enumerate(progress) if code in own]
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
