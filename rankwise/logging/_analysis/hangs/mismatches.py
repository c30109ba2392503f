"""Finds the first call in each group at which the ranks disagree on operation, size, dtype or root."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rankwise.logging._analysis.hangs.facts import CrossedMessage, Mismatch
from rankwise.logging._analysis.hangs.stuck import StuckCollective
from rankwise.logging._analysis.matching import Channel
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import RECV, SEND
from rankwise.logging._model.records import estimated, open_or_failed, unconfirmed

_ASPECTS = {"op": "operation", "dtype": "dtype", "bytes": "size", "peer": "root"}


def mismatches(job: Job, channels: list[Channel]) -> Iterator[Mismatch]:
    for channel in channels:
        if (
            not channel.is_pair
            and len(channel.members) > 1
            and (number := _first_difference(job, channel)) is not None
        ):
            yield _sides(job, channel, number)


def _first_difference(job: Job, channel: Channel) -> int | None:
    def columns(row: int) -> dict[str, Any]:
        calls = job.logs[channel.members[row]].calls
        return {name: calls[name][channel.indices[row]] for name in ("number", "uneven", *_ASPECTS)}

    def furthest(row: int) -> int:
        return int(job.logs[channel.members[row]].calls["number"][channel.indices[row][-1]])

    reference, differences = columns(max(range(len(channel.members)), key=furthest)), []
    for own in map(columns, range(len(channel.members))):
        other = reference
        if not np.array_equal(own["number"], reference["number"]):
            at = np.minimum(np.searchsorted(reference["number"], own["number"]), len(reference["number"]) - 1)
            other = {name: column[at] for name, column in reference.items()}
        differs = (own["bytes"] != other["bytes"]) & (own["uneven"] | other["uneven"] == 0)
        for name in ("op", "dtype", "peer"):
            differs |= own[name] != other[name]
        differences += own["number"][differs & (own["number"] == other["number"])][:1].tolist()
    return min(differences, default=None)


def _sides(job: Job, channel: Channel, number: int) -> Mismatch:
    """The minority is at fault. In a tie the logs cannot tell which side is, so all are named."""
    calls = {}
    for member, index in zip(channel.members, channel.indices, strict=True):
        log = job.logs[member]
        at = int(np.searchsorted(log.calls["number"][index], number))
        if at < len(index) and log.calls["number"][index[at]] == number:
            calls[log.identity.rank] = log.calls[index[at]]
    any_even = any(not call["uneven"] for call in calls.values())
    by_signature: dict[tuple[int, ...], dict[int, Any]] = {}
    for rank, call in calls.items():
        signature = tuple(int(call[name]) if any_even or name != "bytes" else 0 for name in _ASPECTS)
        by_signature.setdefault(signature, {})[rank] = call
    sides = sorted(by_signature.values(), key=len, reverse=True)
    at_fault = sorted(rank for side in sides[len(sides[0]) > len(sides[1]) :] for rank in side)
    aspects = [
        word for at, word in enumerate(_ASPECTS.values()) if len({key[at] for key in by_signature}) > 1
    ]
    return Mismatch(tuple(at_fault), channel.group, number, tuple(aspects), tuple(sides))


def halted_by(job: Job, mismatch: Mismatch) -> Iterator[int]:
    for log, progress in zip(job.logs, job.progress, strict=True):
        beyond = progress[mismatch.group].collectives - mismatch.number if mismatch.group in progress else 0
        # A host that is ahead of its device has issued more calls behind the one that is stuck.
        unfinished = log.calls[(log.calls["end"] == 0) | (unconfirmed(log.calls) & estimated(log.calls))]
        is_inside = (
            (unfinished["group"] == mismatch.group) & (unfinished["number"] == mismatch.number)
        ).any()
        if beyond == 1 or (beyond > 1 and (mismatch.shifts or is_inside)):
            yield log.identity.rank


def crossed_messages(job: Job, blocked: list[StuckCollective]) -> Iterator[CrossedMessage]:
    """A stuck receive cannot take the send that was meant for it. The send itself may have finished."""
    for receiver, asked in (entry for stuck in blocked for entry in stuck.calls.items()):
        sender = int(asked["peer"])
        if asked["op"] != RECV or sender not in job.positions:
            continue
        own, calls = job.log_of(receiver).calls, job.log_of(sender).calls
        if not job.capabilities.messages and asked["start"] > own["start"][own["end"] == 0].min():
            continue  # its send may have finished and left the dump, so this would be a later one
        same = (calls["group"] == asked["group"]) & (calls["number"] == asked["number"])
        for sent in calls[same & (calls["op"] == SEND) & (calls["peer"] == receiver)]:
            if open_or_failed(sent):
                differs = any(sent[name] != asked[name] for name in ("tag", "bytes", "dtype"))
            else:
                differs = sent["tag"] == asked["tag"] and sent["bytes"] != asked["bytes"]
            if differs and (job.capabilities.messages or not asked["queued"]):
                yield CrossedMessage(tuple(sorted((sender, receiver))), ({sender: sent}, {receiver: asked}))
