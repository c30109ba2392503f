"""Prints a summary: what is wrong first, then the tables."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rankwise._common import words
from rankwise.logging._model.settings import Settings
from rankwise.logging._model.summary import BySize, Steps, Summary, Times
from rankwise.logging._render.problems import heading, stack_lines

_MAX_RANKS = 16
_MAX_FINDINGS = 6
_STYLES = {"title": "bold", "finding": "yellow", "straggler": "bold yellow", "imbalance": "bold yellow"}


@dataclass(frozen=True)
class Sheet:
    """A table as text, for the terminal and for the page. The first `labels` columns hold no figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    caption: str = ""


_TRAFFIC = {
    "Count": "count",
    "Total ms": "total_latency_ms",
    "Avg ms": "avg_latency_ms",
    "p99 ms": "p99_latency_ms",
    "Gbps": "tput_avg_gbps",
    "Bus Gbps": "busbw_avg_gbps",
}
_STRAGGLING = {
    "Count": "count",
    "Transfer ms": "total_comm_lat_ms",
    "Straggler ms": "total_straggler_ms",
    "Avg transfer": "avg_comm_lat_ms",
    "Avg straggler": "avg_straggler_ms",
}
_GROUPS = {
    "Ranks": "size",
    "Count": "count",
    "Bytes": "total_bytes",
    "Total ms": "total_latency_ms",
    "Exposed ms": "exposed_ms",
    "Bus Gbps": "busbw_avg_gbps",
}
_WAITS = {
    "Caused wait ms": "caused_wait_ms",
    "Waited ms": "waited_ms",
    "Transfer ms": "transfer_ms",
    "GC ms": "gc_ms",
}


def sheets(summary: Summary) -> Iterator[Sheet]:
    has_times = any(row.untimed < row.count for rows in summary.summary.values() for row in rows.values())
    if summary.problems and not has_times:  # as in a flight recorder's dumps, so every figure would be zero
        return
    metadata = summary.metadata
    whose = "summed over all ranks" if metadata.rank is None else f"of rank {metadata.rank}"
    if len(summary.groups) > 1:
        rows = [
            [words.printable(row.label), *(_figure(getattr(row, key)) for key in _GROUPS.values())]
            for row in summary.groups
        ]
        yield Sheet(f"Recent calls by group, {whose}", ["Group", *_GROUPS], rows)
    if summary.summary:
        untimed = sum(row.untimed for rows in summary.summary.values() for row in rows.values())
        total = sum(row.count for rows in summary.summary.values() for row in rows.values())
        caption = f"{total - untimed:,} of {total:,} calls were timed. The rest were only counted."
        caption = caption if untimed else ""
        yield _by_size(
            f"Calls {whose}, since logging began or was reset"
            if metadata.rank is not None
            else f"Calls {whose}, in the whole run",
            summary.summary,
            _TRAFFIC,
            caption,
        )
    if summary.straggler_analysis:
        yield _by_size(
            f"Transfer and straggler time {whose}, in recent calls", summary.straggler_analysis, _STRAGGLING
        )
    if summary.stragglers and len(ranks := summary.stragglers.by_rank) > 1:
        caption = ""
        if len(ranks) > _MAX_RANKS:
            caption = f"The {_MAX_RANKS} of {len(ranks):,} ranks that caused the most wait."
            ranks = tuple(sorted(ranks, key=lambda entry: -entry.caused_wait_ms))[:_MAX_RANKS]
        rows = [
            [
                str(entry.rank),
                words.printable(entry.host),
                *(_figure(getattr(entry, key)) for key in _WAITS.values()),
            ]
            for entry in ranks
        ]
        yield Sheet("Wait by rank, in recent calls", ["Rank", "Host", *_WAITS], rows, 2, caption)


def _by_size(title: str, section: BySize[Any], columns: Mapping[str, str], caption: str = "") -> Sheet:
    rows = [
        [words.printable(name), row.msg_size_str, *(_figure(getattr(row, key)) for key in columns.values())]
        for name, sizes in section.items()
        for row in sizes.values()
    ]
    return Sheet(title, ["Operation", "Size", *columns], rows, caption=caption)


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def lead(summary: Summary) -> Iterator[tuple[str, str]]:
    """What a reader needs first, each line with its kind. Nothing reassuring stands beside a problem."""
    steps, stragglers, findings = summary.steps, summary.stragglers, summary.findings or ()
    step = (
        f"A step takes {steps.avg_step_ms:,.{int(steps.avg_step_ms < 100)}f} ms."
        if steps and steps.avg_step_ms
        else ""
    )
    if times := summary.time_s:
        yield "time", _time_line(summary, times)
    about = "Up to" if any(own.evidence.get("is_bound") for own in findings) else "About"
    if findings and (share := summary.recoverable_share):
        yield (
            "title",
            f"{step} {about} {share:.0%} of {'it' if step else 'the time'} can be saved.".strip(),
        )
    elif step and not summary.problems:
        yield "title", step
    for number, finding in enumerate(findings[:_MAX_FINDINGS], 1):
        yield "finding", f"{number}. {finding.message} {finding.advice}"
    if len(findings) > _MAX_FINDINGS:
        yield "detail", f"{len(findings) - _MAX_FINDINGS:,} smaller findings are in the JSON output."
    if (
        stragglers
        and summary.metadata.world_size > 1
        and (stragglers.verdict != "none" or not (findings or summary.problems) or not stragglers.by_rank)
    ):
        yield "detail" if findings else stragglers.verdict, stragglers.message
    if (
        steps
        and steps.avg_step_ms
        and (parts := _step_parts(steps, bool(summary.summary)))
        and not summary.problems
    ):
        whose = "the average rank's" if summary.metadata.rank is None else f"rank {summary.metadata.rank}'s"
        whose = whose if summary.metadata.world_size > 1 else "the"
        yield "detail", f"In {whose} recent steps, in ms: {parts}."


def _time_line(summary: Summary, times: Times) -> str:
    parts = {
        name.replace("_", "-"): (seconds or 0) / max(times.total, 1e-9)
        for name, seconds in vars(times).items()
    }
    shown = sorted(
        (own for own in parts.items() if own[0] != "total" and own[1] >= 0.005), key=lambda own: -own[1]
    )
    whose = (
        "The average rank's" if summary.findings is not None and summary.metadata.world_size > 1 else "The"
    )
    listed = ", ".join(f"{name} {share:.0%}" for name, share in shown)
    return f"{whose} {words.duration(times.total * 1e9)}: {listed}."


def _step_parts(steps: Steps, has_calls: bool) -> str:
    if steps.phases_ms:
        parts = {name.replace("comm", "exposed comm"): ms for name, ms in vars(steps.phases_ms).items()}
    elif steps.exposed_comm_ms is not None:
        parts = {"exposed communication": steps.exposed_comm_ms}
    else:
        parts = {"a call under way": steps.avg_comm_ms, "waiting for other ranks": steps.avg_wait_ms}
    return ", ".join(
        f"{name} {ms:,.1f}"
        for name, ms in parts.items()
        if ms is not None and (has_calls or "comm" not in name)
    )


def _why_empty(settings: Settings) -> str:
    if not settings.enabled:
        return (
            "Logging is off: add dist.init_distributed(config=ds_config) or dist.configure(enabled=True), "
            "or set RANKWISE_LOG_DIR."
        )
    return (
        ""
        if settings.prof_all
        else f"prof_all is false, and no call matched prof_ops={sorted(settings.prof_ops)}."
    )


def _lines(summary: Summary, settings: Settings | None) -> Iterator[tuple[str, str]]:
    yield from ((line, "") for line in heading(summary))
    for problem in summary.problems:
        yield problem.message, "bold red"
        yield from ((f"  {line}", "") for line in stack_lines(problem))
    yield from ((line, _STYLES.get(kind, "")) for kind, line in lead(summary))
    yield from ((line, "") for line in summary.notes)
    if not (summary.summary or summary.problems or (summary.steps and summary.metadata.backend is None)):
        yield f"No communication has been logged. {_why_empty(settings) if settings else ''}".strip(), ""


def print_summary(summary: Summary, settings: Settings | None = None) -> None:
    print_report(_lines(summary, settings), sheets(summary))


def print_report(lines: Iterable[tuple[str, str]], tables: Iterable[Sheet]) -> None:
    """Each line is its text and its style."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # A file has no width, and a wrapped or shortened name cannot be searched for.
    console = Console(file=sys.stdout, width=None if sys.stdout.isatty() else 1000, highlight=False)

    def say(text: str, style: str = "") -> None:
        console.print(Text(words.printable(text), style), soft_wrap=True)

    with console.capture() as captured:  # one write, so that other ranks' lines do not land in a table
        for text, style in lines:
            say(text, style)
        for sheet in tables:
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
            for index, title in enumerate(sheet.header):
                table.add_column(title, justify="left" if index < sheet.labels else "right", overflow="fold")
            for row in sheet.rows:
                table.add_row(*map(Text, row))
            console.line()
            say(sheet.title, "bold")
            console.print(table)
            if sheet.caption:
                say(sheet.caption, "dim")
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(captured.get().encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
