"""`show_straggler`: every rank sends its log to rank 0, which analyses the job and answers all of them."""

import io
import logging
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rankwise._common import words
from rankwise._common.process import reraise_if_from_signal, without_collections
from rankwise.logging._analysis.overall import Digest
from rankwise.logging._analysis.pipeline import analyse, straggler_rows
from rankwise.logging._analysis.steps import per_step
from rankwise.logging._analysis.summarize import of_all_ranks
from rankwise.logging._model.job import Job
from rankwise.logging._model.memory import READING
from rankwise.logging._model.operations import PATTERNS, Pattern
from rankwise.logging._model.profile import INTERVAL
from rankwise.logging._model.records import BIN, RECORD, RankLog, without_forgotten
from rankwise.logging._model.runtime import Alone, Answer, Runtime
from rankwise.logging._model.summary import Problem, Stragglers, Summary
from rankwise.logging._model.totals import merge_bins
from rankwise.logging._storage.shares import coarsened, share_of_calls

_MAX_LINES = 2**17  # that all ranks together may send
_DTYPES: tuple[object, ...] = RECORD, BIN, INTERVAL, READING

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
        answer, part = carrier.exchange(_encode(sent := _reduced(log), before), _answer)
        shared = _unpacked(answer)
        own = {} if isinstance(shared, str) else _own_figures(sent, part)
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


def _reduced(log: RankLog) -> RankLog:
    """This rank's share of what may be sent. Of the totals, only the rows and their sizes are needed."""
    size, log = log.identity.world_size, coarsened(log)
    kept, bins = log.calls["end"] == 0, log.bins.copy()
    kept[-share_of_calls(size) :] = True
    bins["bucket"] = 0
    profile = log.profile and replace(log.profile, lines=log.profile.lines[: max(_MAX_LINES // size, 8)])
    calls = without_forgotten(log.calls[kept], log.groups)
    return replace(log, calls=calls, bins=merge_bins(bins), profile=profile)


def _encode(sent: RankLog, before: RankLog) -> bytes:
    busy = set(np.concatenate([sent.calls["group"][sent.calls["end"] == 0], before.calls["group"]]).tolist())
    quiet = {
        (group.name, group.ranks)
        for code, group in enumerate(before.groups)
        if group == sent.groups[code] and code not in busy
    }
    if memory := sent.memory:  # the digest says what the other readings show
        memory = replace(memory, readings=memory.readings[[int(memory.readings["device_peak"].argmax()), -1]])
    return _packed((replace(sent, memory=memory), quiet, Digest.of(sent)))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Building a table's dtype anew would take longer than all else in a log."""
        is_known = isinstance(value, np.dtype) and value in _DTYPES
        return (_dtype, (_DTYPES.index(value),)) if is_known else NotImplemented


def _dtype(position: int) -> object:
    return _DTYPES[position]


def _packed(value: object) -> bytes:
    _Pickler(data := io.BytesIO()).dump(value)
    return zlib.compress(data.getvalue(), 1)


def _unpacked(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


@without_collections()
def _answer(payloads: list[bytes]) -> Answer:
    """The other ranks are waiting for this, so there must be an answer whatever happens.

    It leaves to each rank what that one can work out from its calls' least latencies and their waits.
    """
    try:
        quiet, digests = {}, []

        def logs() -> Iterator[RankLog]:  # so that no log is in memory twice
            for log, groups, digest in map(_unpacked, payloads):
                quiet[log.identity.rank] = groups
                digests.append(digest)
                yield log

        analysis = analyse(_aligned(Job.of(logs()), quiet))
        shared = of_all_ranks(analysis, digests) | {
            "stragglers": analysis.stragglers,
            "problems": analysis.problems,
        }
        times = np.stack([analysis.arrivals.least, analysis.attribution.waits])
        return _packed(shared), [times[:, analysis.job.part(at)].tobytes() for at in range(len(payloads))]
    except Exception as error:
        return _packed(f"{error!r:.200}"), [b""] * len(payloads)


def _own_figures(sent: RankLog, part: bytes) -> dict[str, Any]:
    least, waits = np.frombuffer(part, np.float32, 2 * len(sent.calls)).reshape(2, -1)
    return {"straggler_analysis": straggler_rows([sent], least, sent.bins), "steps": per_step(sent, waits)}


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
