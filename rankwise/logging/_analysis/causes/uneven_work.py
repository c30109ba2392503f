"""Work that is shared unevenly: among a pipeline's stages, from step to step, or in numbers of batches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.causes.histories import Histories
from rankwise.logging._analysis.causes.slow_ranks import explain, typical, window_span
from rankwise.logging._analysis.causes.slowdown import Slowdown
from rankwise.logging._analysis.stages import Layout
from rankwise.logging._analysis.stragglers.cohorts import Cohort
from rankwise.logging._analysis.stragglers.lateness import rotation
from rankwise.logging._analysis.stragglers.replay import saving
from rankwise.logging._analysis.stragglers.verdict import Verdict
from rankwise.logging._model.job import Job
from rankwise.logging._model.summary import Cause


def heavy_stages(
    job: Job, layout: Layout, arrivals: Arrivals, verdict: Verdict, histories: Histories | None
) -> Iterator[Slowdown]:
    """A stage's work does not go away, so its cost is what sharing the work out evenly would save."""
    pipelines = [cohort for cohort in verdict.cohorts if cohort.is_pipeline]
    busy: dict[int, float] = {}
    for cohort in pipelines:  # the median, so that a checkpoint does not count
        shares = cohort.compute / np.maximum(cohort.lengths, 1)
        thirds = np.array_split(shares, 3, axis=1)
        busy |= zip(
            cohort.members, np.median([part.mean(axis=1) for part in thirds], axis=0).tolist(), strict=True
        )
    stragglers = {suspect.position for suspect in verdict.blamed if not verdict.is_whole_stage(suspect)}
    members = next((own.members for own in pipelines if stragglers.isdisjoint(own.members)), None)
    if members is None or len(stages := {layout.stage[member][0] for member in members}) < len(members):
        return
    work = {
        first: typical(np.array([busy[at] for at in layout.stage[first] if at in busy])) for first in stages
    }
    usual, even = typical(np.array(list(work.values()))), np.mean(list(work.values()))
    top = max(work.values())
    heavy = [
        first for first, own in work.items() if own >= max(usual * thresholds.STAGE_RATIO, (usual + top) / 2)
    ]
    if not heavy or top <= 0:
        return
    scales = {at: float(even / max(work[layout.stage[at][0]], 1e-9)) for at in members}
    share = saving(job, arrivals, scales)
    positions = sorted(at for first in heavy for at in layout.stage[first])
    found = Slowdown(
        "stage", positions, top - even if share is None else share, window_span(job, positions[0]), "peers"
    )
    found = replace(found, ratio=top / usual if usual else None)
    if histories is not None:  # the first stage may be slow because it alone loads data
        causes = explain(histories, positions, list(range(len(histories.rows))), slice(None), found)
        if len(causes) == 1 and ((other := causes[0]).cause in ("input", "gc", "cpu") or other.stops):
            scales = {at: usual / top if at in positions else 1.0 for at in members}
            mended = saving(job, arrivals, scales, dict.fromkeys(positions))
            ns = histories.per_step((top - usual) * histories.lengths.sum(), slice(None))
            found = replace(
                other, share=top - usual if mended is None else mended, ns_per_step=ns, ratio=None
            )
    if found.share >= thresholds.STAGE_COST_SHARE:
        yield found


def rotating_lateness(job: Job, verdict: Verdict, histories: Histories | None) -> Iterator[Slowdown]:
    """A different rank is late in each step. If it is late in its loader, that is the cause."""
    found = [(verdict.rotation, verdict.rotating)] if verdict.rotation else []
    # A step waits for the last rank of all, which the history shows and a single group does not.
    if histories is not None and histories.has_steps:
        for members in {id(own): own for own in verdict.layout.stage}.values():
            if len(rows := [histories.rows[at] for at in members if at in histories.rows]) > 1:
                edges = np.cumsum([[0, *histories.lengths]], axis=1).astype(np.int64)
                whole = Cohort(members, edges, histories.compute[rows], histories.columns["gc"][rows], False)
                waits = histories.columns["communication"][rows].mean(axis=0).sum() / edges[0, -1]
                if (own := rotation(whole)) and waits >= own.share:
                    found.append((own, verdict.layout.around(members)))
    if not found:
        return
    worst = max((own for own, _ in found), key=lambda own: own.share)
    positions = sorted({at for _, members in found for at in members})
    cause: Cause = "gc" if worst.gc_share >= thresholds.GC_MAJORITY else "imbalance"
    where = None
    if histories is not None and cause == "imbalance":
        varies = {"input": histories.columns["input"], "all": histories.compute}
        last, intervals = histories.compute.argmax(axis=0), np.arange(len(histories.lengths))
        beyond = {name: (own[last, intervals] - own.mean(axis=0)).sum() for name, own in varies.items()}
        if beyond["input"] >= beyond["all"] / 2 > 0:
            cause, where = "input", histories.hottest("input", list(range(len(histories.rows))))
    span = (
        histories.span(slice(None))
        if histories and worst is not verdict.rotation
        else window_span(job, positions[0])
    )
    yield Slowdown(cause, positions, worst.share, span, "in turn", worst.typical_ns, where)


def unequal_steps(job: Job, layout: Layout, step_ns: float | None) -> Iterator[Slowdown]:
    """Some ranks run out of batches, and shadow the others' calls as under DDP's `join()`."""
    for members in {id(own): own for own in layout.stage}.values():
        logs = [job.logs[at] for at in members]
        steps, heard = np.array([(log.steps, log.taken_at + log.clock_origin) for log in logs]).T
        if steps.min() < thresholds.MIN_INTERVALS or steps.max() < steps.min() * thresholds.BATCHES_RATIO + 1:
            continue
        # Logs of a running job are not equally recent, and a rank that died made no more steps.
        has_ended = all(log.status == "exited" and not log.error for log in logs)
        behind_ns = (steps.max() - steps.min()) * (step_ns or 0)
        if has_ended or (
            all(log.status == "running" for log in logs) and behind_ns > 2 * np.ptp(heard) + 2e9
        ):
            most = [at for at, own in zip(members, steps, strict=True) if own > steps.mean()]
            span, ratio = window_span(job, most[0]), float(steps.max() / steps.min())
            yield Slowdown(
                "imbalance", most, float(1 - steps.mean() / steps.max()), span, "peers", ratio=ratio
            )
