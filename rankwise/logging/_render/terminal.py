"""Prints a summary: what is wrong first, then the tables."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rankwise import _words
from rankwise.logging._model.summary import BySize, Summary
from rankwise.logging._render.problems import heading, stack_lines

_MAX_RANKS = 16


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
_WAITS = {
    "Caused wait ms": "caused_wait_ms",
    "Waited ms": "waited_ms",
    "Transfer ms": "transfer_ms",
    "GC ms": "gc_ms",
}


def sheets(summary: Summary) -> Iterator[Sheet]:
    metadata = summary.metadata
    whose = "summed over all ranks" if metadata.rank is None else f"of rank {metadata.rank}"
    if summary.summary:
        untimed = sum(row.untimed for rows in summary.summary.values() for row in rows.values())
        caption = (
            f"Counted without a time (unfinished, failed or not observable): {untimed:,}" if untimed else ""
        )
        yield _by_size(f"Calls {whose}", summary.summary, _TRAFFIC, caption)
    if summary.straggler_analysis:
        yield _by_size(f"Transfer and straggler time {whose}", summary.straggler_analysis, _STRAGGLING)
    if summary.stragglers and len(ranks := summary.stragglers.by_rank) > 1:
        caption = ""
        if len(ranks) > _MAX_RANKS:
            caption = f"The {_MAX_RANKS} of {len(ranks):,} ranks that caused the most wait."
            ranks = tuple(sorted(ranks, key=lambda entry: -entry.caused_wait_ms))[:_MAX_RANKS]
        rows = [
            [
                str(entry.rank),
                _words.printable(entry.host),
                *(_figure(getattr(entry, key)) for key in _WAITS.values()),
            ]
            for entry in ranks
        ]
        yield Sheet("Wait by rank", ["Rank", "Host", *_WAITS], rows, 2, caption)


def _by_size(title: str, section: BySize[Any], columns: Mapping[str, str], caption: str = "") -> Sheet:
    rows = [
        [_words.printable(name), row.msg_size_str, *(_figure(getattr(row, key)) for key in columns.values())]
        for name, sizes in section.items()
        for row in sizes.values()
    ]
    return Sheet(title, ["Operation", "Size", *columns], rows, caption=caption)


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def step_line(summary: Summary) -> str:
    steps = summary.steps
    if not steps or steps.avg_step_ms is None:
        return ""
    opening = "On the average rank, a" if summary.metadata.rank is None else "A"
    wait = "" if steps.avg_wait_ms is None else f", of which {steps.avg_wait_ms:,.1f} ms is waiting"
    calls = f"a call under way for {steps.avg_comm_ms:,.1f} ms ({steps.comm_share:.0%})"
    return f"{opening} step takes {steps.avg_step_ms:,.1f} ms, with {calls}{wait}."


def print_summary(summary: Summary, *, enabled: bool = True) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # A file has no width, and a wrapped or shortened name cannot be searched for.
    console = Console(file=sys.stdout, width=None if sys.stdout.isatty() else 1000, highlight=False)

    def say(text: str, style: str = "") -> None:
        console.print(Text(_words.printable(text), style), soft_wrap=True)

    with console.capture() as captured:  # one write, so that other ranks' lines do not land in a table
        for line in heading(summary):
            say(line)
        for problem in summary.problems:
            say(problem.message, "bold red")
            for line in stack_lines(problem):
                say(f"  {line}")
        if stragglers := summary.stragglers:
            say(stragglers.message, "bold" if stragglers.verdict == "none" else "bold yellow")
        for line in filter(None, [step_line(summary), *summary.notes]):
            say(line)
        if not summary.summary:
            hint = "" if enabled else " Logging is off: call configure(enabled=True) first."
            say(f"No communication has been logged.{hint}")
        for sheet in sheets(summary):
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
