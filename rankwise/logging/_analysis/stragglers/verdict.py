"""The verdict on speed, and the sentences that give it."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rankwise import _words
from rankwise.logging._analysis.arrivals import Arrivals, Lengths
from rankwise.logging._analysis.matching import Match
from rankwise.logging._analysis.stragglers.attribution import WaitAttribution
from rankwise.logging._analysis.stragglers.cohorts import cohorts_of
from rankwise.logging._analysis.stragglers.lateness import (
    NOTICEABLE_NS,
    OCCASIONAL_SHARE,
    STAGE_SHARE,
    Suspect,
    rotation,
    suspects,
    weighted_median,
)
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern


@dataclass(frozen=True)
class Verdict:
    kind: Literal["none", "straggler", "imbalance"]
    message: str
    lost_ms: float = 0.0
    lost_share: float = 0.0
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    """Those whose ranks are all slow."""
    since: str | None = None
    since_step: int | None = None


def judge(job: Job, matches: list[Match], arrivals: Arrivals, attribution: WaitAttribution) -> Verdict:
    cohorts = cohorts_of(job, matches, arrivals)
    comparisons = sum(len(cohort.members) for cohort in cohorts)
    with_peers = {member for cohort in cohorts if not cohort.is_pipeline for member in cohort.members}
    found: dict[int, Suspect] = {}
    beside_peers: set[int] = set()
    for cohort in cohorts:
        by_design = cohort.is_pipeline and with_peers.issuperset(cohort.members)
        for suspect in suspects(cohort, comparisons, STAGE_SHARE if by_design else 0.0):
            if not cohort.is_pipeline:
                beside_peers.add(suspect.position)
            if suspect.share >= found.get(suspect.position, suspect).share:
                found[suspect.position] = suspect
    blamed = _holding_others_up(job, arrivals, list(found.values()))
    if blamed:
        only_as_stage = beside_peers.isdisjoint(suspect.position for suspect in blamed)
        return _straggler(job, arrivals, attribution, blamed, only_as_stage)

    calls = sum(found.index.shape[1] for found in matches)
    lost_ms = float(attribution.waited.sum() / 1e6)
    if rotations := list(filter(None, map(rotation, cohorts))):
        worst = max(rotations, key=lambda found: found.share)
        cause = (
            "Garbage collection causes most of it: collect on all ranks at the same step."
            if worst.gc_share >= 0.5
            else "Look for uneven batches or stalls in loading data."
        )
        message = (
            f"No single rank is slow, but lateness rotates: the last to arrive is typically "
            f"{_words.duration(worst.typical_ns)} behind, and ranks lose {worst.share:.0%} of their time "
            f"to it. {cause}"
        )
        return Verdict("imbalance", message, lost_ms, worst.share)

    spans = [log.calls["end"].max() - log.calls["start"][0] for log in job.logs if log.calls["end"].any()]
    share = float(min(attribution.waited.sum() / max(sum(spans), 1), 1))
    if job.world_size == 1:
        message = "No straggler: the job has one rank."
    elif not cohorts:
        message = f"No straggler was found, but the ranks have too few calls in common to tell ({calls:,})."
    else:
        message = f"No straggler: no rank is persistently later than most of its peers in {calls:,} calls."
    return Verdict("none", message, lost_ms, share)


def _evidence(job: Job, arrivals: Arrivals, suspect: Suspect) -> NDArray[np.intp]:
    """The suspect's matched calls since it became slow, as entries of `arrivals`."""
    calls, part = job.logs[suspect.position].calls, job.part(suspect.position)
    wanted = (calls["start"] >= suspect.since) & ~np.isnan(arrivals.least[part])
    # In a pipeline a rank waits for its neighbour by design, so collectives are the better witness.
    collectives = wanted & (PATTERNS[calls["op"]] != Pattern.PAIR)
    telling = _typical(arrivals.margin[part][collectives]) >= NOTICEABLE_NS
    entries: NDArray[np.intp] = part.start + np.flatnonzero(collectives if telling else wanted)
    return entries


def _typical(margins: Lengths) -> float:
    return weighted_median(np.sort(margins)[:-1])  # one stall is not typical


def _holding_others_up(job: Job, arrivals: Arrivals, found: list[Suspect]) -> list[Suspect]:
    """The worst first. Being slow is no fault while nobody waits, or while all wait for a far slower rank."""
    noticed = [s for s in found if _typical(arrivals.margin[_evidence(job, arrivals, s)]) >= NOTICEABLE_NS]
    if not noticed:
        return []
    worst = max(suspect.share for suspect in noticed)
    # Of several equally slow ranks, only the slowest is seen to arrive last.
    blamed = [s for s in found if s.share >= worst * (1 / 3 if s in noticed else 2 / 3)]
    # Where the link sets the pace, a slow rank costs less than its extra computing: only the delay to calls.
    delayed = sum(_share_delayed(job, arrivals, suspect) for suspect in blamed)
    if delayed < OCCASIONAL_SHARE:
        return []
    return [replace(s, share=min(s.share, delayed)) for s in sorted(blamed, key=lambda s: -s.share)]


def _share_delayed(job: Job, arrivals: Arrivals, suspect: Suspect) -> float:
    """The share of the time since it became slow for which calls stood waiting for this rank to arrive."""
    calls = job.logs[suspect.position].calls
    margins = arrivals.margin[job.part(suspect.position)][calls["start"] >= suspect.since]
    return float(margins.sum(dtype=np.float64)) / max(int(calls["end"].max()) - suspect.since, 1)


def _straggler(
    job: Job, arrivals: Arrivals, attribution: WaitAttribution, blamed: list[Suspect], only_as_stage: bool
) -> Verdict:
    worst, positions = blamed[0], [suspect.position for suspect in blamed]
    log = job.logs[worst.position]
    ranks = tuple(sorted(job.logs[position].identity.rank for position in positions))
    hosts = _slow_hosts(job, set(positions))
    entries = [_evidence(job, arrivals, suspect) for suspect in blamed]
    delay = _typical(arrivals.margin[np.concatenate(entries)])
    # Who is last in a near tie means nothing.
    margins = [
        arrivals.margin[own[arrivals.margin[own] + arrivals.early[own] >= delay / 10]] for own in entries
    ]
    calls = max(map(len, margins))
    last = min(sum(np.count_nonzero(own) for own in margins) / calls, 1)
    one = len(ranks) == 1
    sentences = [
        f"{job.name_ranks(ranks)} {'is the straggler:' if one else 'are the stragglers: one of them is'} "
        f"last to arrive in {last:.0%} of {calls:,} calls with a wait, typically by {_words.duration(delay)}",
        f"the others lost {worst.share:.0%} of their time waiting for {'it' if one else 'them'}",
    ]
    first = (
        0
        if worst.from_start
        else min(int(np.searchsorted(log.calls["start"], worst.since)), len(log.calls) - 1)
    )
    since = datetime.fromtimestamp((int(log.calls["start"][first]) + log.clock_origin) / 1e9).astimezone()
    since_step = int(log.calls["step"][first]) if log.steps else None
    if not worst.from_start:
        sentences.append(
            f"this began at {'' if since_step is None else f'step {since_step}, '}{since:%H:%M:%S}"
        )
    if only_as_stage and worst.from_start:
        sentences.append("this compares the stages of a pipeline, so check that they have equal work")
    if hosts:
        sentences.append(f"all ranks on {_words.listed(list(hosts))} are slow together, so suspect the host")
    if worst.gc_share >= 0.5:
        sentences.append(f"garbage collection accounts for {min(worst.gc_share, 1):.0%} of the delay")
    lost_ms = float(attribution.caused[positions].sum() / 1e6)
    message = " ".join(map(_words.sentence, sentences))
    return Verdict("straggler", message, lost_ms, worst.share, ranks, hosts, since.isoformat(), since_step)


def _slow_hosts(job: Job, blamed: set[int]) -> tuple[str, ...]:
    by_host: dict[str, set[int]] = {}
    for position, log in enumerate(job.logs):
        by_host.setdefault(log.identity.host, set()).add(position)
    return tuple(host for host, own in by_host.items() if len(own) > 1 and own <= blamed)
