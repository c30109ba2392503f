"""`show_straggler`: every rank sends its log to rank 0, which analyses the job and answers all of them."""

import dataclasses
import json
import logging
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from rankwise import _words
from rankwise._process import reraise_if_from_signal
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import RECV, SEND
from rankwise.logging._model.records import RECORD, RankLog
from rankwise.logging._model.runtime import Runtime
from rankwise.logging._storage.format import encode_state

MAX_EXCHANGED_CALLS = 4_000_000
"""Of all ranks together: 288 MB on rank 0's device. In a very large job each rank sends only its latest."""
_LENGTH = struct.Struct("<Q")


def compare(runtime: Runtime, snapshot: Callable[..., RankLog]) -> tuple[RankLog, dict[str, Any]]:
    """This rank's log, and the parts of its summary that need the other ranks'. It never raises."""
    before, has_peers = snapshot(window=False), runtime.has_peers()
    try:
        absent = runtime.rendezvous() if has_peers else None
        if absent is not None:
            who = _words.ranks(absent) if absent else "some ranks"
            reason = f"{who} did not call log_summary(show_straggler=True) in time, and every rank must"
            return snapshot(), _without_comparison(reason, absent)
        log = snapshot()
        payload = _encode(log, before)
        answer = json.loads(runtime.exchange(payload, _answer) if has_peers else _answer([payload]))
    except Exception as error:
        reraise_if_from_signal(error)
        return snapshot(), _without_comparison(f"the exchange failed ({error!r:.200})", [])
    if "error" in answer:
        return log, _without_comparison(f"the analysis failed ({answer['error']})", [])
    own = answer.pop("by_rank")[str(log.identity.rank)]
    rows = {name: {int(size): row for size, row in sizes.items()} for name, sizes in own["rows"].items()}
    return log, {"straggler_analysis": rows, "steps": own["steps"], **answer}


def _without_comparison(reason: str, absent: list[int]) -> dict[str, Any]:
    message = f"The ranks were not compared: {reason}."
    logging.getLogger("rankwise").warning("rankwise: %s", message)
    stragglers = {"verdict": "none", "ranks": [], "message": message, "lost_ms": 0.0, "lost_share": 0.0}
    stragglers |= {"since": None, "since_step": None, "hosts": [], "by_rank": []}
    problem = {"kind": "missing", "ranks": absent, "op": "log_summary", "message": message, "stacks": []}
    return {"straggler_analysis": {}, "stragglers": stragglers, "problems": [problem] if absent else []}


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
            log.identity.rank: {"rows": analysis.straggler_rows([at], log.bins), "steps": analysis.steps(at)}
            for at, log in enumerate(analysis.job.logs)
        }
        answer = {
            "stragglers": analysis.stragglers(),
            "problems": analysis.problem_dicts(),
            "by_rank": by_rank,
        }
        return json.dumps(answer, allow_nan=False).encode()
    except Exception as error:
        return json.dumps({"error": f"{error!r:.200}"}).encode()


def _aligned(job: Job, quiet: dict[int, set[tuple[str, tuple[int, ...]]]]) -> Job:
    """Ranks that switched logging on at different calls have counted from different points.

    A group that was quiet on all of its members while they met stands at one and the same call. If their
    counts differ all the same, the calls are numbered back from there, and those before a pause left out.
    """
    for code, group in enumerate(job.groups):
        members = [at for at, progress in enumerate(job.progress) if code in progress]
        counts = [job.progress[at][code].collectives for at in members]
        key = group.name, group.ranks
        if min(counts) == max(counts) or any(key not in quiet[job.logs[at].identity.rank] for at in members):
            continue
        for at, count in zip(members, counts, strict=True):
            log, own = job.logs[at], job.progress[at][code]
            calls = log.calls
            moved = (
                (calls["group"] == code)
                & (calls["op"] != SEND)
                & (calls["op"] != RECV)
                & (calls["number"] >= 0)
            )
            shifted = calls["number"][moved] + max(counts) - count
            calls["number"][moved] = np.where(calls["issued"][moved] >= log.resumed_at, shifted, -1)
            job.progress[at][code] = dataclasses.replace(own, collectives=max(counts))
    return job
