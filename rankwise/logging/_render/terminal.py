"""Prints a summary: what is wrong first, then the tables."""

import sys
from collections.abc import Iterable, Iterator

from rankwise._common import words
from rankwise.logging._model.settings import Settings
from rankwise.logging._model.summary import Summary
from rankwise.logging._render import overview
from rankwise.logging._render.problems import heading, stack_lines
from rankwise.logging._render.tables import Sheet, on_estimates, sheets

_STYLES = {"title": "bold", "finding": "yellow", "straggler": "bold yellow", "imbalance": "bold yellow"}

_FOR_MORE = "For more, add --tables or --html FILE."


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


def _lines(summary: Summary, settings: Settings | None, tables: bool) -> Iterator[tuple[str, str]]:
    yield from ((line, "") for line in heading(summary))
    for problem in summary.problems:
        yield problem.message, "bold red"
        yield from ((f"  {line}", "") for line in stack_lines(problem))
    yield from ((line, _STYLES.get(kind, "")) for kind, line in overview.lead(summary, all_findings=tables))
    details = [
        overview.memory_line(summary),
        overview.goodput_line(summary),
        *overview.attempt_lines(summary, whole=tables),
        overview.kernels_line(summary),
        *(() if tables else overview.costliest_kernels(summary)),
        *summary.notes,
    ]
    yield from ((line, "") for line in details if line)
    is_alone = (summary.steps or summary.kernels) and summary.metadata.backend is None
    if not (summary.summary or summary.problems or is_alone):
        yield f"No communication has been logged. {_why_empty(settings) if settings else ''}".strip(), ""


def print_summary(summary: Summary, settings: Settings | None = None, *, tables: bool = True) -> None:
    lines, found = list(_lines(summary, settings, tables)), sheets(summary)
    if found and not tables:
        lines += [(text, "dim") for text in (on_estimates(summary), _FOR_MORE) if text]
    print_report(lines, found if tables else ())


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
