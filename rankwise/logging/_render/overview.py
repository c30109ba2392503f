"""The sentences that open every report: where the time went, what a step takes, and what can be saved."""

from collections import Counter
from collections.abc import Iterator

from rankwise._common import words
from rankwise.logging._model.summary import Attempt, Summary
from rankwise.logging._render.problems import is_trace

_MAX_FINDINGS = 5
_MAX_ATTEMPTS = 3
_MAX_KERNELS, _MAX_KERNEL_NAME = 3, 90
_LEAST_SHARE = 0.005
_GROWTH_SHARE = 0.05  # of the peak, over the whole run


def lead(summary: Summary, *, all_findings: bool = False) -> Iterator[tuple[str, str]]:
    """What a reader needs first, each line with its kind. Nothing reassuring stands beside a problem."""
    findings = summary.findings or ()
    # Growing memory costs no time and so comes last, but it will end the job.
    shown = [
        own for at, own in enumerate(findings) if all_findings or at < _MAX_FINDINGS or not own.lost_share
    ]
    lines = [
        ("time", time_line(summary)),
        ("title", title(summary)),
        ("detail", device_line(summary)),
        *(("finding", f"{number}. {own.message} {own.advice}") for number, own in enumerate(shown, 1)),
    ]
    if more := len(findings) - len(shown):
        lines.append(
            ("detail", f"The JSON output and the page have {more:,} smaller finding{'s' * (more > 1)}.")
        )
    lines += [straggler_line(summary), ("detail", phases_line(summary))]
    yield from (line for line in lines if line[1])


def time_shares(summary: Summary) -> dict[str, float]:
    """Each account's share of the whole time, in the summary's order."""
    times = vars(summary.time_s) if summary.time_s else {}
    return {name: own / times["total"] for name, own in times.items() if own and name != "total"}


def time_line(summary: Summary) -> str:
    if not (summary.time_s and (shares := time_shares(summary))):
        return ""
    shown = sorted((own for own in shares.items() if own[1] >= _LEAST_SHARE), key=lambda own: -own[1])
    listed = ", ".join(f"{name.replace('_', '-')} {share:.0%}" for name, share in shown)
    return f"{whole_time(summary)}: {listed}."


def _covers_several_ranks(summary: Summary) -> bool:
    """A report does, and a running job's summary does once the ranks have been compared."""
    metadata = summary.metadata
    return metadata.world_size > 1 and (metadata.rank is None or summary.findings is not None)


def whole_time(summary: Summary) -> str:
    assert summary.time_s
    is_average = _covers_several_ranks(summary)
    whose = "The average rank's" if is_average else "The trace's" if is_trace(summary) else "The process's"
    attempts = len(summary.attempts or ())
    return f"{whose} {words.duration(summary.time_s.total * 1e9)}" + f" in {attempts:,} attempts" * (
        attempts > 1
    )


def rate(samples_per_s: float) -> str:
    return f"{samples_per_s:,.0f}" if samples_per_s >= 100 else f"{samples_per_s:.3g}"


def title(summary: Summary) -> str:
    steps, metadata, step = summary.steps, summary.metadata, ""
    if steps and steps.avg_step_ms:
        step = f"A step takes {steps.avg_step_ms:,.{int(steps.avg_step_ms < 100)}f} ms"
        if steps.samples_per_s:
            whose = f" on rank {metadata.rank}" * (metadata.rank is not None and metadata.world_size > 1)
            step += f" ({rate(steps.samples_per_s)} samples a second{whose})"
        step += "."
    if not (summary.findings and (share := summary.recoverable_share)):
        return "" if summary.problems else step
    about = "Up to" if any(own.evidence.get("is_bound") for own in summary.findings) else "About"
    return f"{step} {about} {share:.0%} of {'it' if step else 'the time'} can be saved.".strip()


def device_line(summary: Summary) -> str:
    if (device := summary.device) is None:
        return ""
    sentences = []
    if device.idle_share is not None:
        idle = round(100 * device.idle_share)
        sentences.append(f"the device is busy {100 - idle}% of the time in training steps, and idle {idle}%")
    readings = {
        "a utilization of {:.0%}": device.utilization,
        "its matrix units in use {:.0%} of the time": device.tensor_core_share,
    }
    if known := [text.format(share) for text, share in readings.items() if share is not None]:
        sentences.append(f"{'it' if sentences else 'the device'} reports {', and '.join(known)}")
    return " ".join(map(words.sentence, sentences))


def straggler_line(summary: Summary) -> tuple[str, str]:
    """Its kind and its text. That there is no straggler is said only if nothing else was found."""
    stragglers = summary.stragglers
    if not stragglers or summary.metadata.world_size == 1:
        return "none", ""
    is_news = (
        stragglers.verdict != "none" or not (summary.findings or summary.problems) or not stragglers.by_rank
    )
    return "detail" if summary.findings else stragglers.verdict, stragglers.message * is_news


def phases_line(summary: Summary) -> str:
    steps, metadata = summary.steps, summary.metadata
    if not (steps and steps.avg_step_ms) or summary.problems:
        return ""
    if steps.phases_ms:
        parts = {name.replace("comm", "exposed comm"): ms for name, ms in vars(steps.phases_ms).items()}
    elif steps.exposed_comm_ms is not None:
        parts = {"exposed communication": steps.exposed_comm_ms}
    else:
        parts = {"a call under way": steps.avg_comm_ms, "waiting for other ranks": steps.avg_wait_ms}
    listed = ", ".join(
        f"{name} {max(ms, 0):,.1f}"
        for name, ms in parts.items()
        if ms is not None and (summary.summary or "comm" not in name)
    )
    whose = "the average rank's" if metadata.rank is None else f"rank {metadata.rank}'s"
    which = "traced" if is_trace(summary) else "recent"
    return listed and f"In {whose if metadata.world_size > 1 else 'the'} {which} steps, in ms: {listed}."


def memory_line(summary: Summary) -> str:
    if (memory := summary.memory) is None:
        return ""

    def part(place: str, peak: int, growth: float | None, total: int | None = None) -> str:
        text = words.size(int(peak)) + (f" of {words.size(int(total))}" if total else "") + f" on the {place}"
        if growth and summary.steps and growth * summary.steps.count >= _GROWTH_SHARE * peak:
            text += f", growing by {words.size(round(growth))} a step"
        return text

    parts = []
    if memory.device_peak_bytes:
        growth, total = memory.device_growth_bytes_per_step, memory.device_total_bytes
        parts.append(part("device", memory.device_peak_bytes, growth, total))
    if memory.host_peak_bytes:
        parts.append(part("host", memory.host_peak_bytes, memory.host_growth_bytes_per_step))
    is_worst = _covers_several_ranks(summary)
    return f"Peak memory{' of any rank' * is_worst}: {'; '.join(parts)}." if parts else ""


def goodput_line(summary: Summary) -> str:
    if summary.goodput is None:
        return ""
    text = f"Goodput is {summary.goodput:.0%}: that much of the time went into training steps that were kept."
    times = summary.time_s
    losses = {"steps done again took": times.repeated, "the job was down for": times.down} if times else {}
    known = [f"{what} {words.duration(seconds * 1e9)}" for what, seconds in losses.items() if seconds]
    return f"{text} {words.sentence(', and '.join(known))}" if known else text


def attempt_line(number: int, attempt: Attempt, *, with_ending: bool) -> str:
    steps = "" if attempt.steps is None else f"{attempt.steps:,} step{'s' * (attempt.steps != 1)}"
    length = "" if attempt.duration_s is None else words.duration(attempt.duration_s * 1e9)
    down = f", after {words.duration(attempt.down_s * 1e9)} down" if attempt.down_s else ""
    lost = f"{attempt.lost_steps:,} of them done again" if attempt.lost_steps else ""
    facts = filter(None, [attempt.status, " in ".join(filter(None, [steps, length])), lost])
    ending = f" {attempt.ending}" if attempt.ending and with_ending else ""
    return f"Attempt {number:,}{down}: {', '.join(facts)}.{ending}"


def attempt_lines(summary: Summary, *, whole: bool = False) -> list[str]:
    """None for a job that never restarted. How the newest ended is told by the report's problems."""
    attempts = summary.attempts or ()
    lines = [
        attempt_line(number, own, with_ending=number < len(attempts))
        for number, own in enumerate(attempts, 1)
    ]
    if not whole and (more := len(lines) - _MAX_ATTEMPTS) > 1:
        return [f"The JSON output and the page have {more:,} earlier attempts.", *lines[more:]]
    return lines if len(lines) > 1 else []


def kernel_kinds(summary: Summary) -> dict[str, float]:
    """Each kind's share of all kernels' time, the largest first."""
    shares = Counter[str]()
    for kernel in summary.kernels or ():
        shares[kernel.kind] += kernel.share  # type: ignore[assignment]
    return dict(shares.most_common())


def kernels_line(summary: Summary) -> str:
    kinds = [f"{kind} {share:.0%}" for kind, share in kernel_kinds(summary).items() if share >= _LEAST_SHARE]
    return f"Time in kernels: {', '.join(kinds)}." if kinds else ""


def costliest_kernels(summary: Summary) -> Iterator[str]:
    for kernel in (summary.kernels or ())[:_MAX_KERNELS]:
        name = kernel.name[:_MAX_KERNEL_NAME] + "..." * (len(kernel.name) > _MAX_KERNEL_NAME)
        yield f"{kernel.share:4.0%} {name}"
