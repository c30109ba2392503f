"""Puts a slowdown into words: what happens, where, what it costs, and what to try."""

from rankwise._common import words
from rankwise.logging._analysis.causes.slowdown import Slowdown, Span
from rankwise.logging._model.job import Job
from rankwise.logging._model.summary import Cause, Finding

# The verb, then what follows the amount of time, then the advice.
_WORDS: dict[Cause, tuple[str, str, str]] = {
    "input": ("wait", "for the data loader", "Check the disk that holds the data, or raise num_workers."),
    "compute": (
        "spend",
        "in the forward pass, the backward pass and the optimizer",
        "Check the device's health, and whether its batches are larger or another process uses it.",
    ),
    "code": ("spend", "in other code", "Do that less often, or in the background."),
    "gc": (
        "spend",
        "in garbage collection",
        "Call gc.freeze() after start-up, or disable it and collect on all ranks at the same step.",
    ),
    "cpu": (
        "wait",
        "for a core",
        "Give each rank cores of its own, and look for other processes on the host.",
    ),
    "communication": (
        "spend",
        "in transfers that computing does not hide",
        "Overlap them with computing, send less, or check the links with `rankwise bench`.",
    ),
    "unknown": (
        "spend",
        "outside communication, and the logs cannot say where",
        "Profile that rank, or log the job with this release, sampling on and no filter, "
        "if its device can time phases.",
    ),
}


def finding(job: Job, found: Slowdown) -> Finding:
    ranks = tuple(job.logs[at].identity.rank for at in found.positions)
    everyone = len(ranks) == job.world_size > 1
    who, one = "every rank" if everyone else job.name_ranks(ranks), everyone or len(ranks) == 1
    text, advice = _what_happens(job, found, who, one)
    cost = f"{found.share:.{0 if found.share >= 0.01 else 2}%} {_span(found.span)}"
    message = f"{text}, at {found.where}: {cost}" if found.where else f"{text}: {cost}"
    message = " ".join(filter(None, [words.sentence(message), _health(job, found)]))
    since = found.span.steps[0] if found.span.steps and found.span.began_later else None
    return Finding(found.cause, ranks, float(found.share), found.where, since, message, advice)


def _what_happens(job: Job, found: Slowdown, who: str, one: bool) -> tuple[str, str]:
    has, times = "has" if one else "have", f"{found.ratio:.2g} times" if found.ratio else "far more than"
    if found.cause == "stage":
        advice = "Move layers from that stage to the others."
        alone = "" if len(found.positions) > 1 else " With one rank to a stage, a slow device looks the same."
        return f"the pipeline stage of {who} has {times} the work of a typical stage", advice + alone
    if found.cause == "link":
        hosts = list(dict.fromkeys(job.logs[at].identity.host for at in found.positions))
        named = words.listed(hosts[:8] + [f"{len(hosts) - 8:,} more"] * (len(hosts) > 8))
        text = f"transfers among {who} take {times} as long as in the other groups of {found.label!r}"
        return text, f"Test the links of {named} with `rankwise bench --health`."
    if found.against == "in turn":
        text = f"a different rank is late in each step, typically by {words.duration(found.ns_per_step or 0)}"
        if found.cause == "imbalance":
            return (
                text,
                "Give each rank the same work in a step, for example by packing sequences to one length.",
            )
        return f"{text} {_WORDS[found.cause][1].replace('for the', 'in its')}", _WORDS[found.cause][2]
    if found.cause == "imbalance":
        return (
            f"{who} {has} {times} as many batches as the others",
            "Give every rank the same number of batches.",
        )
    verb, rest, advice = _WORDS[found.cause]
    if stops := found.stops:
        often = (
            f"every {stops.steps_apart:,.0f} steps ({stops.count:,} times)" if stops.steps_apart else "once"
        )
        advice = (
            "If that is a checkpoint, save asynchronously. If it is evaluation, share it among the ranks."
        )
        return f"{who} stop{'s' * one} for {words.duration(stops.ns)} {often}", advice
    more = {"peers": " more", "before": " more than before"}.get(found.against, "")
    amount = (
        f"{words.duration(found.ns_per_step)} a step{more}" if found.ns_per_step else f"{more.strip()} time"
    )
    most = f", mostly in {found.label!r}" if found.label else ""
    return f"{who} {verb}{'s' * one} {amount.strip()} {rest}{most}", advice


def _span(span: Span) -> str:
    if span.steps is None:
        during = f"{'an earlier' if span.has_ended else 'the last'} {words.duration(span.ns)}"
    elif span.began_later and not span.has_ended:
        during = f"the time since step {span.steps[0]:,}"
    else:
        during = f"steps {span.steps[0]:,} to {span.steps[1]:,}"
    return f"of the whole run, all in {during}" if span.has_ended else f"of {during}"


def _health(job: Job, found: Slowdown) -> str:
    profile = job.logs[found.positions[0]].profile
    if found.cause != "compute" or profile is None:
        return ""
    health = {
        key: f"{value:,.0f}" if not isinstance(value, str) else value for key, value in profile.health.items()
    }
    facts = {
        "clock_mhz": f"ran at {health.get('clock_mhz')} of {health.get('max_clock_mhz', 'unknown')} MHz",
        "temperature_c": f"was at {health.get('temperature_c')} °C",
        "throttled": f"was throttled ({health.get('throttled')})",
    }
    known = [text for key, text in facts.items() if health.get(key)]
    rank = job.logs[found.positions[0]].identity.rank
    return f"When last read, rank {rank}'s device {words.listed(known)}." if known else ""
