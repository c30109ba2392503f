"""`stragglers`: the findings again, as a statement of who is late. It is no verdict of its own."""

from dataclasses import replace
from datetime import datetime

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.arrivals import Arrivals
from rankwise.logging._analysis.attribution import WaitAttribution
from rankwise.logging._analysis.findings.claim import Claim, extent
from rankwise.logging._analysis.findings.find import Priced
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._analysis.steps import warmup_calls
from rankwise.logging._model.job import Job
from rankwise.logging._model.operations import PATTERNS, Pattern
from rankwise.logging._model.summary import Stragglers

_OFTEN = 0.1  # of the steps
_MOSTLY = 0.9  # of the waiting
_NEAR_TIE = 0.1  # a wait under this part of the typical one says nothing of who was last


def stragglers_of(
    job: Job, ledger: Ledger | None, found: list[Priced], arrivals: Arrivals, attribution: WaitAttribution
) -> Stragglers:
    waited = float(attribution.waited.sum())
    result = Stragglers(message="", lost_ms=waited / 1e6, by_rank=attribution.rows(job))
    late = [own for own in found if ledger and _singles_out(ledger, own.claim)]
    late = late if ledger and ledger.steps.sum() >= thresholds.MIN_REPEATS else []
    # Where every rank has a finding, the small ones must not hide the rank that is far later.
    for blamed in (late, [own for own in late if own.share > late[0].share / 2]):
        if ledger and 0 < len({row for own in blamed for row in own.claim.rows}) < len(ledger.positions):
            return _blaming(ledger, blamed, arrivals, attribution, result)
    unseen = sorted({*range(job.world_size)} - {log.identity.rank for log in job.logs if len(log.calls)})
    uneven = [
        own for own in found if ledger and (own.claim.cause == "imbalance" or _rotates(ledger, own.claim))
    ]
    if uneven and not unseen and ledger and ledger.steps.sum() >= thresholds.MIN_REPEATS:
        how = "some have more data than others" if uneven[0].claim.against == "peers" else "lateness rotates"
        message = f"No single rank is slow, but {how}, which costs {uneven[0].share:.0%} of the time."
        message += " Garbage collection causes it." * (uneven[0].claim.cause == "gc")
        return replace(result, verdict="imbalance", message=message, lost_share=uneven[0].share)
    steps = int(ledger.steps.sum()) if ledger else 0
    spans = [log.calls["end"].max() - log.calls["start"][0] for log in job.logs if log.calls["end"].any()]
    share, caused = float(min(waited / max(sum(spans), 1), 1)), attribution.caused
    is_by_design = ledger is not None and any(map(ledger.is_pipelined, range(len(ledger.positions))))
    if not job.capabilities.peers:
        message = "No straggler: the job has one rank."
    elif unseen and len(unseen) < job.world_size:
        message = f"No straggler was found, but there are no calls of {words.ranks(unseen)} to compare."
    elif steps < thresholds.MIN_STEPS:
        message = f"No straggler was found, but there is too little data: too few steps to tell ({steps})."
    elif (
        not (found or is_by_design) and share >= thresholds.FINDING_SHARE and caused.max() > _MOSTLY * waited
    ):
        who = job.name_ranks([job.logs[int(caused.argmax())].identity.rank])
        message = f"No rank is late in most steps, but {share:.0%} of the time goes to waiting for {who}."
        message += " No finding explains that. If the steps were inferred, mark them with comm.step()."
    else:
        message = f"No straggler: no rank is persistently later than its peers in {steps:,} steps."
    message += " The findings say where the job loses time." * bool(found)
    return replace(result, message=message, lost_share=share)


def _singles_out(ledger: Ledger, claim: Claim) -> bool:
    """A rank that stops rarely, or that has recovered, is a finding but no straggler."""
    if claim.cause == "stage":  # with one rank to a stage, the two cannot be told apart
        return len(ledger.layout.stage[ledger.positions[claim.rows[0]]]) == 1
    is_rare = claim.is_stops and np.mean(claim.cut[claim.rows].max(axis=0) > claim.cut.max() / 4) < _OFTEN
    is_theirs = len(claim.rows) < len(ledger.positions) and claim.cause not in ("imbalance", "link")
    return (
        is_theirs
        and claim.against != "in turn"
        and not (is_rare or extent(ledger, claim.span)[1] or _rotates(ledger, claim))
    )


def _rotates(ledger: Ledger, claim: Claim) -> bool:
    """Whether the rank with the most of it is another from step to step."""
    turns = claim.cut.max(axis=0).sum() > 1.5 * claim.cut.sum(axis=1).max()
    return claim.against == "in turn" or bool(
        turns and claim.against == "nothing" and 2 * len(claim.rows) > len(ledger.positions)
    )


def _blaming(
    ledger: Ledger, late: list[Priced], arrivals: Arrivals, attribution: WaitAttribution, result: Stragglers
) -> Stragglers:
    job, worst = ledger.job, late[0].claim
    rows = sorted({row for own in late for row in own.claim.rows.tolist()})
    positions, ranks = [ledger.positions[row] for row in rows], ledger.ranks_of(rows)
    began_later, one = extent(ledger, worst.span)[0], len(rows) == 1
    first, log = worst.span.start if began_later else 0, job.logs[ledger.positions[worst.rows[0]]]
    share = min(sum(own.share for own in late if np.array_equal(own.claim.rows, worst.rows)), 1)
    since = datetime.fromtimestamp(
        (ledger.moments[worst.rows[0], first] + log.clock_origin) / 1e9
    ).astimezone()
    step = None if ledger.numbers is None else int(ledger.numbers[first])
    arrival = _arrival(job, arrivals, dict(zip(positions, ledger.moments[rows, first], strict=True)))
    sentences = [
        f"{job.name_ranks(ranks)} {'is the straggler' if one else 'are the stragglers'}"
        + (arrival and f": {'' if one else 'one of them is '}{arrival}"),
        f"the others lost {share:.0%} of their time waiting for {'it' if one else 'them'}",
    ]
    if began_later:
        sentences.append(f"this began at {'' if step is None else f'step {step}, '}{since:%H:%M:%S}")
    elif worst.cause == "stage":
        sentences.append("this compares the stages of a pipeline, so check that they have equal work")
    by_host: dict[str, set[int]] = {}
    for position, own in enumerate(job.logs):
        by_host.setdefault(own.identity.host, set()).add(position)
    hosts = tuple(host for host, own in by_host.items() if len(own) > 1 and own <= set(positions))
    if hosts:
        sentences.append(f"all ranks on {words.listed(list(hosts))} are slow together, so suspect the host")
    if worst.cause == "gc":
        sentences.append(f"garbage collection accounts for {late[0].share / share:.0%} of the delay")
    message, lost_ms = (
        " ".join(map(words.sentence, sentences)),
        float(attribution.caused[positions].sum() / 1e6),
    )
    return replace(
        result, verdict="straggler", ranks=ranks, hosts=hosts, message=message, lost_share=share,
        lost_ms=lost_ms, since=since.isoformat(), since_step=step,
    )  # fmt: skip


def _arrival(job: Job, arrivals: Arrivals, since: dict[int, float]) -> str:
    """What the recent calls show of these ranks. In a pipeline, collectives are the better evidence."""
    margins, waits = [], []
    for position, moment in since.items():
        calls, part = job.logs[position].calls, job.part(position)
        wanted = (calls["start"] >= moment) & (np.arange(len(calls)) >= warmup_calls(job.logs[position]))
        collectives = wanted & (PATTERNS[calls["op"]] != Pattern.PAIR)
        wanted = collectives if arrivals.margin[part][collectives].any() else wanted
        margins.append(arrivals.margin[part][wanted])
        waits.append(margins[-1] + arrivals.early[part][wanted] * (arrivals.awaited[part][wanted] >= 0))
    ordered = np.sort(np.concatenate(margins))[:-1]  # one stall is not typical
    if not ordered.any():
        return ""
    # Half of the total delay lies at or above this, so many tiny ones do not drag it down.
    delay = float(ordered[np.searchsorted(reached := np.cumsum(ordered, dtype=float), reached[-1] / 2)])
    margins = [own[wait >= delay * _NEAR_TIE] for own, wait in zip(margins, waits, strict=True)]
    count = max(len(own) for own in margins)
    last = min(sum(map(np.count_nonzero, margins)) / count, 1)
    return (
        f"last to arrive in {last:.0%} of {count:,} calls with a wait, typically by {words.duration(delay)}"
    )
