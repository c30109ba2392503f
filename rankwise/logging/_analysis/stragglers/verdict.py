"""The verdict on speed: which ranks hold the others up, and what that costs. Its sentences are made last."""

from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from rankwise._common import words
from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.arrivals import Arrivals, Lengths
from rankwise.logging._analysis.matching import Match
from rankwise.logging._analysis.stages import Layout
from rankwise.logging._analysis.steps import calls_per_step, is_sample
from rankwise.logging._analysis.stragglers.attribution import WaitAttribution
from rankwise.logging._analysis.stragglers.cohorts import Cohort, cohorts_of
from rankwise.logging._analysis.stragglers.lateness import (
    Rotation,
    Suspect,
    rotation,
    suspects,
    weighted_median,
)
from rankwise.logging._analysis.stragglers.replay import saving
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern
from rankwise.logging._model.records import NEVER, placed
from rankwise.logging._model.summary import Stragglers


@dataclass(frozen=True)
class Verdict:
    blamed: list[Suspect]
    """The worst first."""
    beside_peers: set[int]
    """The suspects that are slower than ranks which do the same work."""
    rotation: Rotation | None
    rotating: list[int]
    """The ranks among which lateness rotates."""
    layout: Layout
    cohorts: list[Cohort]
    calls: int
    steps: int
    """How many of each were compared."""

    def is_whole_stage(self, suspect: Suspect) -> bool:
        """Whether it differs only from the other stages of its pipeline, and always has."""
        return suspect.from_start and suspect.position not in self.beside_peers


def judge(job: Job, matches: list[Match], arrivals: Arrivals) -> Verdict:
    layout = Layout.of(job, matches)
    cohorts = cohorts_of(job, layout, matches, arrivals)
    comparisons = sum(len(cohort.members) for cohort in cohorts)
    found: dict[int, Suspect] = {}
    beside_peers: set[int] = set()
    for cohort in cohorts:
        across_stages = len({layout.stage[member][0] for member in cohort.members}) > 1
        by_design = across_stages and all(len(layout.stage[member]) > 1 for member in cohort.members)
        for suspect in suspects(cohort, comparisons, thresholds.STAGE_SHARE if by_design else 0.0):
            if not across_stages:
                beside_peers.add(suspect.position)
            elif (
                by_design and suspect.from_start
            ):  # either its whole stage is heavy, or its peers will show it
                continue
            if suspect.share >= found.get(suspect.position, suspect).share:
                found[suspect.position] = suspect
    blamed = _holding_others_up(job, arrivals, list(found.values()))
    blamed = _with_pipeline_costs(job, layout, arrivals, cohorts, blamed)
    within_stages = (own for own in cohorts if len({layout.stage[member][0] for member in own.members}) == 1)
    rotations = [(own, cohort.members) for cohort in within_stages if (own := rotation(cohort))]
    worst = max((own for own, _ in rotations), key=lambda own: own.share, default=None)
    rotating = layout.around(member for _, members in rotations for member in members)
    calls = sum(found.index.shape[1] for found in matches)
    return Verdict(blamed, beside_peers, worst, rotating, layout, cohorts, calls, _steps_in(job, cohorts))


def _steps_in(job: Job, cohorts: list[Cohort]) -> int:
    log, intervals = job.logs[0], max((cohort.compute.shape[1] for cohort in cohorts), default=0)
    if log.steps:
        return min(log.steps, len(np.unique(log.calls["step"])))
    if log.bins["count"].sum() > len(
        log.calls
    ):  # the window is a part of the run, and may lie within one step
        exposed = int(np.count_nonzero(log.calls["lead_us"] != NEVER))
        return int(min(len(log.calls) / (calls_per_step(log) or np.inf), exposed))
    return intervals


def _with_pipeline_costs(
    job: Job, layout: Layout, arrivals: Arrivals, cohorts: list[Cohort], blamed: list[Suspect]
) -> list[Suspect]:
    """The worst suspect's pipeline, if it has one, is replayed with its suspects at their peers' pace."""
    cohort = next(
        (own for own in cohorts if own.is_pipeline and blamed and blamed[0].position in own.members), None
    )
    if cohort is None:
        return blamed
    since = cohort.edges[cohort.members.index(blamed[0].position)] >= blamed[0].since
    recent = since[:-1] if since[:-1].any() else slice(-1, None)
    length, scales = float(cohort.lengths[recent].sum()), dict.fromkeys(cohort.members, 1.0)
    for suspect in (own for own in blamed if own.position in scales):
        busy = cohort.compute[cohort.members.index(suspect.position), recent].sum()
        scales[suspect.position] = max(1 - suspect.share * length / max(busy, 1), 0)
    slow = {own.position for own in blamed}
    peers = {
        at: next((own for own in layout.stage[at] if own not in slow), None) for at in slow & scales.keys()
    }
    if (share := saving(job, arrivals, scales, peers, length)) is None:
        return blamed
    # A delay that falls into a bubble costs nothing.
    return [
        replace(own, share=min(own.share, share)) for own in blamed if share >= thresholds.OCCASIONAL_SHARE
    ]


def _evidence(job: Job, arrivals: Arrivals, suspect: Suspect) -> NDArray[np.intp]:
    """The suspect's matched calls since it became slow, as entries of `arrivals`."""
    calls, part = job.logs[suspect.position].calls, job.part(suspect.position)
    wanted = (calls["start"] >= suspect.since) & ~np.isnan(arrivals.least[part])
    # In a pipeline a rank waits for its neighbour by design, so collectives are the better evidence.
    collectives = wanted & (PATTERNS[calls["op"]] != Pattern.PAIR)
    shows_delay = _typical(arrivals.margin[part][collectives]) >= thresholds.MIN_DELAY_NS
    entries: NDArray[np.intp] = part.start + np.flatnonzero(collectives if shows_delay else wanted)
    return entries


def _typical(margins: Lengths) -> float:
    return weighted_median(np.sort(margins)[:-1])  # one stall is not typical


def _holding_others_up(job: Job, arrivals: Arrivals, found: list[Suspect]) -> list[Suspect]:
    """A slow rank is not to blame if nobody waits for it, or if all wait for a far slower one."""
    seen = [
        s for s in found if _typical(arrivals.margin[_evidence(job, arrivals, s)]) >= thresholds.MIN_DELAY_NS
    ]
    if not seen:
        return []
    # Of several equally slow ranks, only the slowest is seen to arrive last.
    worst, ratios = max(s.share for s in seen), (thresholds.UNSEEN_MINOR_RATIO, thresholds.MINOR_RATIO)
    blamed = [s for s in found if s.share >= worst * ratios[s in seen]]
    # Where the link sets the pace, a slow rank costs less than its extra computing: only the delay to calls.
    delayed = sum(_share_delayed(job, arrivals, suspect) for suspect in blamed)
    if delayed < thresholds.OCCASIONAL_SHARE:
        return []
    return [replace(s, share=min(s.share, delayed)) for s in sorted(blamed, key=lambda s: -s.share)]


def _share_delayed(job: Job, arrivals: Arrivals, suspect: Suspect) -> float:
    """The share of the time since it became slow for which calls stood waiting for this rank to arrive."""
    calls = job.logs[suspect.position].calls
    margins = arrivals.margin[job.part(suspect.position)][calls["start"] >= suspect.since]
    known = placed(calls[calls["start"] >= suspect.since]).mean() if is_sample(calls) else 1.0
    return float(margins.sum(dtype=np.float64) / max(known, 1e-3)) / max(
        int(calls["end"].max()) - suspect.since, 1
    )


def describe(verdict: Verdict, job: Job, arrivals: Arrivals, attribution: WaitAttribution) -> Stragglers:
    found = Stragglers(
        message="", lost_ms=float(attribution.waited.sum() / 1e6), by_rank=attribution.rows(job)
    )
    if verdict.blamed:
        lost_ms = float(attribution.caused[[suspect.position for suspect in verdict.blamed]].sum() / 1e6)
        return _describe_straggler(
            verdict, job, arrivals, replace(found, verdict="straggler", lost_ms=lost_ms)
        )
    if (worst := verdict.rotation) and worst.share >= thresholds.IMBALANCE_SHARE:
        advice = "Look for uneven batches or stalls in loading data."
        if worst.gc_share >= thresholds.GC_MAJORITY:
            advice = "Garbage collection causes most of it: collect on all ranks at the same step."
        message = (
            f"No single rank is slow, but lateness rotates: the last to arrive is typically "
            f"{words.duration(worst.typical_ns)} behind, and ranks lose {worst.share:.0%} of their time "
            f"to it. {advice}"
        )
        return replace(found, verdict="imbalance", message=message, lost_share=worst.share)
    spans = [log.calls["end"].max() - log.calls["start"][0] for log in job.logs if log.calls["end"].any()]
    message = (
        f"No straggler: no rank is persistently later than most of its peers in {verdict.calls:,} calls."
    )
    if job.world_size == 1:
        message = "No straggler: the job has one rank."
    elif verdict.cohorts and verdict.steps < thresholds.MIN_STEPS:
        message = (
            f"No straggler was found, but there is too little data: too few steps to tell ({verdict.steps})."
        )
    elif not verdict.cohorts:
        message = (
            "No straggler was found, but there is too little data: too few steps to tell. "
            f"The ranks have {verdict.calls:,} calls in common."
        )
    return replace(
        found, message=message, lost_share=float(min(attribution.waited.sum() / max(sum(spans), 1), 1))
    )


def _describe_straggler(verdict: Verdict, job: Job, arrivals: Arrivals, found: Stragglers) -> Stragglers:
    worst, positions = verdict.blamed[0], {suspect.position for suspect in verdict.blamed}
    log, hosts = job.logs[worst.position], _slow_hosts(job, positions)
    ranks = tuple(sorted(job.logs[position].identity.rank for position in positions))
    entries = [_evidence(job, arrivals, suspect) for suspect in verdict.blamed]
    delay = _typical(arrivals.margin[np.concatenate(entries)])
    near_tie = delay * thresholds.NEAR_TIE_RATIO
    margins = [
        arrivals.margin[own[arrivals.margin[own] + arrivals.early[own] >= near_tie]] for own in entries
    ]
    calls, one = max(map(len, margins)), len(ranks) == 1
    last = min(sum(np.count_nonzero(own) for own in margins) / calls, 1)
    sentences = [
        f"{job.name_ranks(ranks)} {'is the straggler:' if one else 'are the stragglers: one of them is'} "
        f"last to arrive in {last:.0%} of {calls:,} calls with a wait, typically by {words.duration(delay)}",
        f"the others lost {worst.share:.0%} of their time waiting for {'it' if one else 'them'}",
    ]
    at = 0 if worst.from_start else int(np.searchsorted(log.calls["start"][:-1], worst.since))
    since = datetime.fromtimestamp((int(log.calls["start"][at]) + log.clock_origin) / 1e9).astimezone()
    step = int(log.calls["step"][at]) if log.steps else None
    if not worst.from_start:
        sentences.append(f"this began at {'' if step is None else f'step {step}, '}{since:%H:%M:%S}")
    elif all(map(verdict.is_whole_stage, verdict.blamed)):
        sentences.append("this compares the stages of a pipeline, so check that they have equal work")
    if hosts:
        sentences.append(f"all ranks on {words.listed(list(hosts))} are slow together, so suspect the host")
    if worst.gc_share >= thresholds.GC_MAJORITY:
        sentences.append(f"garbage collection accounts for {min(worst.gc_share, 1):.0%} of the delay")
    found = replace(found, ranks=ranks, hosts=hosts, since=since.isoformat(), since_step=step)
    return replace(found, message=" ".join(map(words.sentence, sentences)), lost_share=worst.share)


def _slow_hosts(job: Job, blamed: set[int]) -> tuple[str, ...]:
    by_host: dict[str, set[int]] = {}
    for position, log in enumerate(job.logs):
        by_host.setdefault(log.identity.host, set()).add(position)
    return tuple(host for host, own in by_host.items() if len(own) > 1 and own <= blamed)
