"""Puts a priced claim into words: what happens, where, what it costs, and what to try."""

import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from rankwise._common import words
from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.findings.calls import costliest_calls
from rankwise.logging._analysis.findings.claim import Claim, extent
from rankwise.logging._analysis.findings.find import Priced
from rankwise.logging._analysis.findings.hosts import load_of
from rankwise.logging._analysis.findings.idle import evidence_of
from rankwise.logging._analysis.findings.reasons import Reason, reason_for
from rankwise.logging._analysis.findings.stacks import setting
from rankwise.logging._analysis.ledger.ledger import Ledger
from rankwise.logging._model.summary import Cause, Finding

Evidence = dict[str, float | str]

# The verb, then what follows the amount of time, then the advice.
_WORDS: dict[Cause, tuple[str, str, str]] = {
    "input": ("wait", "for the data loader", "Check the disk that holds the data, and the dataset's code."),
    "compute": (
        "spend",
        "in the forward pass, the backward pass and the optimizer",
        "Compare a profile of a slow step with one of a fast step.",
    ),
    "idle": (
        "leave",
        "in the forward pass, the backward pass and the optimizer",
        "Take the host's work out of the step, or run it beside the device's.",
    ),
    "memory": ("leave", "", ""),
    "code": ("spend", "in other code", "Do that less often, or in the background."),
    "compile": ("spend", "in torch.compile after warmup", "Run it with TORCH_LOGS=recompiles to see why."),
    "gc": ("spend", "in garbage collection", "Collect less often, and call gc.freeze() after start-up."),
    "cpu": ("wait", "for a core", "Run fewer threads or processes on the host, or give it more cores."),
    "communication": (
        "spend",
        "in transfers that computing does not hide",
        "Overlap them with computing, send less, or check the links with `rankwise bench`.",
    ),
    "unknown": (
        "spend",
        "outside communication, and the logs cannot say where",
        "Log the job with this release, sampling on and no filter, or profile that rank.",
    ),
}
_NEED_KERNELS = "compute", "idle", "unknown"
_PROFILE_FROM = 100


@dataclass(frozen=True)
class Stops:
    count: int
    ns: float
    """How long one lasts."""
    steps_apart: int | None
    """None unless they come regularly."""


def finding(ledger: Ledger, priced: Priced) -> Finding:
    claim, job, ranks = priced.claim, ledger.job, ledger.ranks_of(priced.claim.rows)
    everyone = len(ranks) == job.world_size
    who = job.name_ranks(ranks) if not everyone else "every rank" if ranks[1:] else "the program"
    one, evidence = everyone or len(ranks) == 1, Evidence(lost_s=priced.ns / 1e9)
    name, reason = reason_for(ledger, claim) or (None, _general(ledger, claim))
    text, advice = _of_a_structure(ledger, claim, who, one, evidence)
    if not text:
        text, advice = _of_an_amount(ledger, claim, who, one, reason.activity, evidence), reason.advice
        evidence |= reason.evidence
    if name is None and claim.cause in _NEED_KERNELS and claim.label != "asleep":
        advice += _how_to_profile(ledger, claim)
    evidence |= {"ratio": claim.ratio} if claim.ratio and np.isfinite(claim.ratio) else {}
    evidence |= {"is_bound": True} if claim.is_bound else {}
    where, (during, since) = reason.where or claim.where, _span(ledger, claim)
    text += f", at {where}{_library(ledger, claim, where)}" if where else ""
    cost = f"{'up to ' * claim.is_bound}{priced.share:.{0 if priced.share >= 0.01 else 2}%} {during}"
    message = " ".join(filter(None, [words.sentence(f"{text}: {cost}"), _health(ledger, claim)]))
    evidence = {key: own.item() if isinstance(own, np.generic) else own for key, own in evidence.items()}
    return Finding(claim.cause, ranks, priced.share, where, since, message, advice, name, evidence)


def _how_to_profile(ledger: Ledger, claim: Claim) -> str:
    """Three steps in which the cause is there."""
    if ledger.numbers is None or not ledger.job.capabilities.history:
        return ""
    first, stop = (int(ledger.numbers[at]) for at in claim.span.indices(len(ledger.steps))[:2])
    step = _PROFILE_FROM if first <= _PROFILE_FROM < stop - 2 else max((first + stop) // 2 - 1, first)
    return f" To see the kernels, set RANKWISE_PROFILE_STEPS={step}-{step + 2}."


def _general(ledger: Ledger, claim: Claim) -> Reason:
    """What there is to say of a cause for which no reason was found."""
    _, activity, advice = _WORDS.get(claim.cause, ("", "", ""))
    more = {"peers": "more ", "before": "more than before "}.get(claim.against, "") * (not claim.is_stops)
    if claim.cause == "communication" and (calls := costliest_calls(ledger)):
        group = f", in the group {claim.label!r}" * bool(claim.label)
        return Reason(f"{more}{activity}, mostly in {calls}{group}", advice, calls.evidence, calls.where)
    load = load_of(ledger, claim.rows[0]) if claim.cause == "input" else None
    if load and load.spare >= load.ranks:
        advice = f"{advice[:-1]}, or raise {setting(ledger, 'workers')}."
    if claim.cause == "idle":
        activity = "while the model's code waits for something else" if claim.label else activity
        activity = "in code outside the model" if claim.account == "other" else activity
        return Reason(more + activity, advice, evidence_of(ledger, claim.rows[0]))
    return Reason(more + activity, advice)


def _of_an_amount(
    ledger: Ledger, claim: Claim, who: str, one: bool, activity: str, evidence: Evidence
) -> str:
    own = (ledger.ns["evaluation"] if claim.account == "evaluation" else claim.cut)[claim.rows, claim.span]
    evidence["ms_per_step"] = (per_step := own.mean(axis=0).sum() / ledger.steps[claim.span].sum()) / 1e6
    verb, s = _WORDS[claim.cause][0], "s" * one
    if (stops := stops_of(ledger, claim, own[own.sum(axis=1).argmax()])) is None:
        amount = f"{'up to ' * claim.is_bound}{words.duration(per_step)} a step"
        return f"{who} {verb}{s}{' the device idle for' * (verb == 'leave')} {amount} {activity}"
    evidence |= {"stops": stops.count, "stop_ms": stops.ns / 1e6}
    often = {1: "once", 2: "twice"}.get(stops.count, f"{stops.count:,} times")
    if stops.steps_apart:
        often, evidence["steps_apart"] = f"every {stops.steps_apart:,} steps ({often})", stops.steps_apart
    activity = {"wait": "waiting ", "leave": "with the device idle "}.get(verb, "") + activity
    return f"{who} stop{s} for {words.duration(stops.ns)} {often}, {activity}"


def stops_of(ledger: Ledger, claim: Claim, ns: np.ndarray) -> Stops | None:
    """From the steps that have a row each or, in a long run, from the count that the samples kept."""
    peaks = np.flatnonzero(ns >= ns.max() * thresholds.MINOR_RATIO)
    steps, is_single = ledger.steps[claim.span], ledger.steps[claim.span][peaks] == 1
    if claim.is_stops and is_single.all():
        gaps = np.diff(np.cumsum(steps)[peaks])
        usual, times = Counter(gaps.tolist()).most_common(1)[0] if len(gaps) else (0, 0)
        is_regular = times > max(len(gaps) / 2, 1) and usual > 1
        return Stops(len(peaks), float(ns[peaks].mean()), int(usual) if is_regular else None)
    count = sum(
        line.stops for line in ledger.lines(claim.rows[0], claim.account) if line.where == claim.where
    )
    return (
        Stops(count, float(ns.sum() / count), None)
        if ledger.is_coarse and 0 < count < steps.sum() / 2
        else None
    )


def _of_a_structure(ledger: Ledger, claim: Claim, who: str, one: bool, evidence: Evidence) -> tuple[str, str]:
    """The sentence and the advice for a cause that is no amount of time in one account."""
    has, even = "has" if one else "have", f"{setting(ledger, 'even batches')}."
    times = f"{claim.ratio:.2g} times" if claim.ratio and claim.ratio < 100 else "many times"
    if claim.cause == "stage":
        alone = "" if len(claim.rows) > 1 else " With one rank to a stage, a slow device looks the same."
        text = f"the pipeline stage of {who} has {times} the work of a typical stage"
        return text, f"Move layers from that stage to the others.{alone}"
    if claim.cause == "link":
        hosts = list(
            dict.fromkeys(ledger.job.logs[ledger.positions[row]].identity.host for row in claim.rows)
        )
        named = words.listed(hosts[:8] + [f"{len(hosts) - 8:,} more"] * (len(hosts) > 8))
        text = f"transfers among {who} take {times} as long as in the other groups of {claim.label!r}"
        return text, f"Test the links of {named} with `rankwise bench --health`."
    if claim.against != "in turn":
        if claim.label == "batches":
            return f"{who} {has} {times} as many batches as the others", "Give every rank as many batches."
        text = f"{who} {has} batches {times} as large as the others'"
        return (text + _shapes(ledger, claim, evidence), even) if claim.cause == "imbalance" else ("", "")
    if unseen := sorted(
        {*range(ledger.job.world_size)} - {log.identity.rank for log in ledger.job.logs if len(log.calls)}
    ):
        text = f"{who} wait{'s' * one} in calls with {words.ranks(unseen)}, for which there is no usable log"
        return (
            f"{text}, so the logs cannot tell a late rank from a slow link",
            "Report again with every rank's log.",
        )
    late = words.duration(
        float(np.mean((claim.cut.max(axis=0) + (0 if claim.slack is None else claim.slack)) / ledger.steps))
    )
    text = f"a different rank is late in each step, by {late} on average"
    if ledger.is_pipelined(claim.rows[0]):
        text = "the time of a micro-batch varies, so the pipeline's stages keep waiting for each other"
    if claim.cause == "imbalance":
        fact = (
            "the same micro-batches are slow in every stage"
            if claim.label == "stages"
            else "the ranks' batches differ in size"
        )
        return f"{text}, and {fact}{_shapes(ledger, claim, evidence)}", even
    return f"{text}, and the logs do not show why", "Profile a few steps on two ranks, and compare them."


def _shapes(ledger: Ledger, claim: Claim, evidence: Evidence) -> str:
    def size(shape: str) -> int:
        return math.prod(map(int, re.findall(r"\d{1,12}", shape)[:8]))

    facts = map(ledger.facts, range(min(len(ledger.positions), 64)))
    shapes = [
        str(own[name])
        for own in facts
        for end in ("least", "most")
        if (name := f"{end}_{claim.label}") in own
    ]
    if not shapes:
        return ""
    evidence |= {"smallest_shape": min(shapes, key=size), "largest_shape": max(shapes, key=size)}
    return f", from {evidence['smallest_shape']} to {evidence['largest_shape']}"


def _library(ledger: Ledger, claim: Claim, where: str) -> str:
    """Where the user's line only starts a trainer, its function says more."""
    samples = Counter[str]()
    for line in ledger.lines(
        claim.rows[0], "communication" if claim.account == "transfer" else claim.account
    ):
        samples[line.library] += int(line.ns) * (line.where == where)
    named = [(library, ns) for library, ns in samples.most_common(2) if library]
    return f" (in {named[0][0]})" if named and named[0][1] > samples.total() * thresholds.MINOR_RATIO else ""


def _span(ledger: Ledger, claim: Claim) -> tuple[str, int | None]:
    """The words for the part of the run that a share covers, and the step at which the cause began."""
    began_later, has_ended = extent(ledger, claim.span)
    first, stop, _ = claim.span.indices(len(ledger.steps))
    first, stop = first * began_later, stop if has_ended else len(ledger.steps)
    if ledger.numbers is None:
        length = words.duration(ledger.lengths[first:stop].sum())
        return f"of the whole run, all in an earlier {length}" if has_ended else f"of the last {length}", None
    since, last = int(ledger.numbers[first]), int(ledger.numbers[stop]) - 1
    steps = f"steps {since:,} to {last:,}" if last > since else f"step {since:,}"
    during = f"the time since step {since:,}" if began_later and not has_ended else steps
    return (
        f"of the whole run, all in {during}" if has_ended else f"of {during}",
        since if began_later else None,
    )


def _health(ledger: Ledger, claim: Claim) -> str:
    log = ledger.job.logs[ledger.positions[claim.rows[0]]]
    if claim.cause != "compute" or claim.reason or log.profile is None:
        return ""
    health = {key: own if isinstance(own, str) else f"{own:,.0f}" for key, own in log.profile.health.items()}
    facts = {
        "clock_mhz": f"ran at {health.get('clock_mhz')} of {health.get('max_clock_mhz', 'unknown')} MHz",
        "temperature_c": f"was at {health.get('temperature_c')} °C",
        "throttled": f"was throttled ({health.get('throttled')})",
    }
    known = [text for key, text in facts.items() if health.get(key)]
    return f"When last read, rank {log.identity.rank}'s device {words.listed(known)}." if known else ""
