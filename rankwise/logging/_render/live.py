"""The live view of `rankwise watch`: what is wrong first, then as many ranks as the terminal has room for."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankwise._common import words
from rankwise.logging._model.summary import Phases, RankWait, Steps, Summary
from rankwise.logging._render.overview import lead, memory_line
from rankwise.logging._render.problems import heading, stack_lines
from rankwise.logging._render.trend import Trend

_STATUS_STYLES = {
    "running": "bold",
    "finished": "bold",
    "hung": "bold red",
    "failed": "bold red",
    "unknown": "bold",
}
_LEAD_STYLES = {"title": "bold", "finding": "yellow", "straggler": "yellow", "imbalance": "yellow"}
_PHASE_COLOURS = ("yellow", "blue", "cyan", "green", "magenta", "white")
_MAX_BAR = 72
_TALLEST_BAR = 3  # times the typical step


def live_view(summary: Summary | None, trend: Trend | None, remark: str, console: Console) -> RenderableType:
    lines = [_text(remark, "bold yellow")] if remark else []
    if summary is None:
        return Group(*lines or [_text("Reading the logs.")])
    lines += (_text(line, _STATUS_STYLES[summary.status]) for line in heading(summary))
    for problem in summary.problems:
        lines += [_text(problem.message, "red"), *(_text(f"  {line}") for line in stack_lines(problem))]
    if summary.status != "hung":  # the figures are from before the hang, and would read as progress
        steps = summary.steps
        # The bar takes the place of the sentence on the phases.
        brief = (
            Steps(steps.count, steps.avg_step_ms, samples_per_s=steps.samples_per_s)
            if steps and steps.phases_ms
            else steps
        )
        lines += (
            _text(line, _LEAD_STYLES.get(kind, "")) for kind, line in lead(replace(summary, steps=brief))
        )
        lines += [_text(memory)] if (memory := memory_line(summary)) else []
        width, is_ascii = min(console.width - 8, _MAX_BAR), console.options.ascii_only
        if steps and steps.phases_ms:
            lines += _phases(steps.phases_ms, width, "#" if is_ascii else "█")
        if trend and width > 0:
            lines += _trend(trend, width, "_.-:=+*#" if is_ascii else "▁▂▃▄▅▆▇█")
    lines += (_text(note, "dim") for note in summary.notes)
    room = console.height - sum(len(line.wrap(console, console.width)) for line in lines) - 4
    return Group(*lines, *_ranks(summary, room))


def _text(text: str, style: str = "") -> Text:
    return Text(words.printable(text), style)


def _phases(phases: Phases, width: int, block: str) -> Iterator[Text]:
    times = vars(phases)
    bar, legend, total, done = Text("Phases  "), Text(" " * 8), sum(times.values()) or 1, 0.0
    for (name, ms), colour in zip(times.items(), _PHASE_COLOURS, strict=True):
        bar.append(block * (round((done + ms) / total * width) - round(done / total * width)), colour)
        done += ms
        if ms >= 0.005 * total:
            legend.append(f"{name.removesuffix('unication')} {ms:,.1f}  ", colour)
    yield from (Text(), bar, legend.append("(ms)"))


def _trend(trend: Trend, width: int, bars: str) -> Iterator[Text]:
    """The bars start at zero, so that noise looks like noise. A long stop is cut off at the top."""
    means = trend.means(width)
    top = min(max(means), _TALLEST_BAR * max(statistics.median(means), trend.recent_ms)) or 1
    heights = (round(min(ms / top, 1) * (len(bars) - 1)) for ms in means)
    yield Text("Trend   ").append("".join(bars[height] for height in heights), "cyan")
    figures = f"{min(means):,.1f} to {max(means):,.1f} ms a step, and {trend.recent_ms:,.1f} now"
    yield Text(f"{' ' * 8}{figures}, after {trend.last_step:,} steps")


def _ranks(summary: Summary, room: int) -> Iterator[RenderableType]:
    ranks = summary.stragglers.by_rank if summary.stragglers else ()
    if len(ranks) < 2 or room < 1:
        return
    named: dict[int, tuple[int, str]] = {}
    blames = [(own.ranks, own.kind) for own in summary.problems]
    for place, (own, why) in enumerate(
        [*blames, *((own.ranks, own.cause) for own in summary.findings or ())]
    ):
        named = (dict.fromkeys(own, (place, why)) if len(own) < len(ranks) else {}) | named

    def badness(entry: RankWait) -> tuple[float, float]:
        return named[entry.rank][0] if entry.rank in named else float("inf"), -entry.caused_wait_ms

    table = Table(box=None, pad_edge=False)
    for title in ("Rank", "Host", "Named for", "Caused wait ms", "Waited ms"):
        table.add_column(title, justify="left" if title in ("Host", "Named for") else "right", no_wrap=True)
    for entry in sorted(ranks, key=badness)[:room]:
        fault = named[entry.rank][1] if entry.rank in named else ""
        cells = str(entry.rank), entry.host, fault, f"{entry.caused_wait_ms:,.0f}", f"{entry.waited_ms:,.0f}"
        table.add_row(*map(_text, cells), style="yellow" if fault else "")
    yield from (Text(), table)
    if len(ranks) > room:
        yield _text(f"The worst {room:,} of {len(ranks):,} ranks.", "dim")
