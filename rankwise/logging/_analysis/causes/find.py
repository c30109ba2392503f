"""Runs every rule, and merges what they find into one list, the costliest first."""

from dataclasses import replace

from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.causes import all_ranks, slow_ranks, transfers, uneven_work
from rankwise.logging._analysis.causes.histories import Histories
from rankwise.logging._analysis.causes.slowdown import Slowdown
from rankwise.logging._analysis.matching import Match
from rankwise.logging._analysis.stragglers.attribution import WaitAttribution
from rankwise.logging._analysis.stragglers.verdict import Verdict
from rankwise.logging._analysis.thresholds import MIN_STEPS
from rankwise.logging._model.job import Job


def slowdowns(
    job: Job,
    matches: list[Match],
    arrivals: Arrivals,
    waits: WaitAttribution,
    verdict: Verdict,
    step_ns: float | None,
) -> list[Slowdown]:
    histories, layout = Histories.of(job), verdict.layout
    found = list(uneven_work.unequal_steps(job, layout, step_ns))
    in_step = not found  # otherwise one step number is a different moment on each rank
    found += uneven_work.heavy_stages(job, layout, arrivals, verdict, histories)
    explained = {at for own in found for at in own.positions}
    for suspect in verdict.blamed:
        if suspect.position not in explained or (in_step and not verdict.is_whole_stage(suspect)):
            found += slow_ranks.of_straggler(job, layout, histories, suspect, step_ns)
    if in_step:
        found += uneven_work.rotating_lateness(job, verdict, histories)
    if histories is not None:
        if in_step:
            lasting = verdict.steps < 2 * MIN_STEPS
            found += slow_ranks.in_the_history(job, layout, histories, verdict.blamed, lasting)
            found += all_ranks.since_a_change(histories)
        found += [own for own in all_ranks.throughout(histories) if not _is_covered(own, found)]
    found += transfers.slow_links(job, matches, arrivals)
    found += [
        own
        for own in transfers.exposed_transfer(job, arrivals, waits, step_ns)
        if not _is_covered(own, found)
    ]
    return sorted(_merged(found), key=lambda own: -own.share)


def _is_covered(shared: Slowdown, found: list[Slowdown]) -> bool:
    """Whether a cause of all ranks has been found already, with more to say about it."""
    alike = [own for own in found if own.cause == shared.cause]
    beside_peers = {at for own in alike if own.against == "peers" for at in own.positions}
    return any(own.against in ("before", "in turn") for own in alike) or beside_peers >= set(shared.positions)


def _merged(found: list[Slowdown]) -> list[Slowdown]:
    """Ranks that are slow at once and for one reason make one finding, with the cost of the worst."""
    merged: dict[object, Slowdown] = {}
    for own in sorted(found, key=lambda own: -own.share):
        line = own.where if own.cause == "code" else None
        when = own.stops is None, own.span.began_later, own.span.has_ended
        key = own.cause, own.against, line, own.label, when
        worst = merged.setdefault(key, own)
        merged[key] = replace(worst, positions=sorted({*worst.positions, *own.positions}))
    return list(merged.values())
