"""The page's four pictures, drawn to stay readable from 2 ranks to thousands."""

import io
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from rankwise import _words
from rankwise.logging._analysis.clocks import Timeline
from rankwise.logging._analysis.pipeline import Analysis
from rankwise.logging._model.records import Timing
from rankwise.logging._model.spans import covered
from rankwise.logging._model.summary import BySize, CallRow

_BLAME, _WAIT, _TRANSFER = "#c0392b", "#f0a030", "#3b78b0"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a label with dollar signs stays text
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MAX_BARS, _MAX_HEAT_ROWS, _MAX_HEAT_COLUMNS, _MAX_TRACKS, _MAX_SERIES = 32, 128, 160, 12, 10
_ABOVE: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 4, "borderaxespad": 0.2}


def svg(draw: Callable[[Axes], None], height: float) -> str:
    """An `<svg>` element, in which matplotlib has escaped all text."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "Glyph .* missing"
        )  # the browser draws the text, with its own fonts
        figure = Figure(figsize=(10, height), layout="constrained")
        draw(figure.subplots())
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    element = text.getvalue()[text.getvalue().index("<svg") :]
    return re.sub(r' xmlns(:xlink)?="[^"]*"', "", element, count=2)


def _ranks(analysis: Analysis) -> Any:
    return np.array([log.identity.rank for log in analysis.job.logs])


def _at_fault(analysis: Analysis) -> list[int]:
    """Positions in the job's logs."""
    ranks = [rank for problem in analysis.problems for rank in problem.ranks] + list(
        analysis.stragglers.ranks
    )
    return [analysis.job.positions[rank] for rank in dict.fromkeys(ranks) if rank in analysis.job.positions]


def wait_by_rank(axes: Axes, analysis: Analysis) -> None:
    ranks, caused, waited = (
        _ranks(analysis),
        analysis.attribution.caused / 1e9,
        analysis.attribution.waited / 1e9,
    )
    if len(ranks) <= _MAX_BARS:
        axes.bar(ranks - 0.2, caused, 0.4, color=_BLAME, label="made others wait")
        axes.bar(ranks + 0.2, waited, 0.4, color=_WAIT, label="waited")
        axes.set_xticks(ranks)
    else:
        # One rank can cost a thousand times what each of the others suffers.
        axes.plot(ranks, caused, ".", color=_BLAME, label="made others wait")
        axes.plot(ranks, waited, ".", color=_WAIT, markersize=3, label="waited")
        axes.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(max(float(np.median(waited)), 1e-3))))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axes.margins(y=0.1)
        worst = (_at_fault(analysis) or [int(caused.argmax())])[0]
        axes.annotate(
            f"rank {ranks[worst]}", (ranks[worst], caused[worst]), (6, -3), textcoords="offset points"
        )
    axes.set(xlabel="rank", ylabel="seconds")
    axes.set_ylim(bottom=0)
    axes.legend(**_ABOVE)


def heat_map(axes: Axes, analysis: Analysis, timeline: Timeline) -> None:
    job, ranks = analysis.job, _ranks(analysis)
    last = max(
        int(timeline.of(at, log.calls["end"][log.calls["end"] > 0]).max(initial=1))
        for at, log in enumerate(job.logs)
    )
    steps = max(len(np.unique(log.calls["step"])) for log in job.logs[:8])
    beats = steps if steps > 2 else max(len(log.calls) for log in job.logs) // 2
    edges = np.linspace(0, last, np.clip(beats // 2, 4, _MAX_HEAT_COLUMNS) + 1).astype(np.int64)
    shares = np.full((job.world_size, len(edges) - 1), np.nan)
    for at, rank in enumerate(ranks):
        begins, ends = (timeline.of(at, times) for times in analysis.arrivals.waiting(job, at))
        shares[rank] = np.diff(covered(begins, ends, edges)) / np.maximum(np.diff(edges), 1)
    # Where ranks must share a row, it shows the one that waited least: the one to look for.
    merged = -(-job.world_size // _MAX_HEAT_ROWS)
    rows = np.fmin.reduceat(shares, np.arange(0, job.world_size, merged))
    extent = (0, last / 1e9, len(rows) * merged - 0.5, -0.5)
    top = float(np.clip(np.nanquantile(rows, 0.98), 0.05, 1))
    colours = matplotlib.colormaps["Oranges"].with_extremes(bad="#bbbbbb")
    image = axes.imshow(rows, colours, vmin=0, vmax=top, aspect="auto", extent=extent, interpolation="none")
    axes.figure.colorbar(image, label="time spent waiting", format=PercentFormatter(1, 0), pad=0.02)
    marked = ranks[_at_fault(analysis)]
    axes.plot(
        [1.008] * len(marked), marked, "<", color=_BLAME, clip_on=False, transform=axes.get_yaxis_transform()
    )
    axes.set(xlabel="seconds", ylabel="rank")
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8, 10]))


def tracks_shown(analysis: Analysis) -> list[int]:
    """Those at fault first, then the ranks that waited longest."""
    waiters = np.argsort(-analysis.attribution.waited, kind="stable").tolist()
    return sorted(list(dict.fromkeys(_at_fault(analysis)[: _MAX_TRACKS // 2] + waiters))[:_MAX_TRACKS])


def last_calls(axes: Axes, analysis: Analysis, timeline: Timeline) -> None:
    job, shown, at_fault = analysis.job, tracks_shown(analysis), _at_fault(analysis)
    busiest = max(shown, key=lambda at: len(job.logs[at].calls))
    calls = job.logs[busiest].calls[-60:]
    if job.logs[busiest].steps:
        calls = calls[calls["step"] + 5 > calls["step"].max(initial=0)]
    begin = int(timeline.of(busiest, calls["start"][:1]).min(initial=2**62))
    latest = max(
        int(
            timeline.of(at, np.maximum(job.logs[at].calls["end"], job.logs[at].calls["start"])).max(initial=0)
        )
        for at in shown
    )
    begin = min(begin, latest)
    stuck = any((job.logs[at].calls["end"] == 0).any() for at in shown)
    end = latest + max(latest - begin, 1000) // (4 if stuck else 50)
    for row, at in enumerate(shown):
        own = job.logs[at].calls
        starts, ends = (
            timeline.of(at, own["start"]),
            np.where(own["end"] == 0, end, timeline.of(at, own["end"])),
        )
        waits = [timeline.of(at, times) for times in analysis.arrivals.waiting(job, at)]
        broken = own["timing"] >= Timing.FAILED
        layers = {_TRANSFER: [starts, ends], _WAIT: waits, _BLAME: [starts[broken], ends[broken]]}
        for colour, (first, last) in layers.items():
            seen = np.flatnonzero((last > begin) & (last > first))[-500:]
            spans = list(zip((first[seen] - begin) / 1e6, (last - first)[seen] / 1e6, strict=True))
            edge = 0.4 if colour == _TRANSFER else 0  # keeps the briefest call visible
            axes.broken_barh(spans, (row - 0.35, 0.7), color=colour, linewidth=edge)
    axes.set_yticks(range(len(shown)), [f"rank {job.logs[at].identity.rank}" for at in shown])
    for at, label in zip(shown, axes.get_yticklabels(), strict=True):
        if at in at_fault:
            label.set(color=_BLAME, fontweight="bold")
    axes.set(xlim=(0, (end - begin) / 1e6), ylim=(len(shown) - 0.4, -0.6), xlabel="milliseconds")
    keys = {"waiting for another rank": _WAIT, "transfer": _TRANSFER, "unfinished or failed": _BLAME}
    axes.legend(handles=[Patch(color=colour, label=label) for label, colour in keys.items()], **_ABOVE)


def bandwidth_series(summary: BySize[CallRow]) -> dict[str, list[tuple[float, float]]]:
    """Mean size and bus bandwidth of each row, for the names that moved the most."""
    series = {
        name: [
            (row.total_bytes / row.count, row.busbw_avg_gbps) for row in rows.values() if row.busbw_avg_gbps
        ]
        for name, rows in sorted(
            summary.items(), key=lambda item: -sum(row.total_bytes for row in item[1].values())
        )
    }
    return dict([(name, points) for name, points in series.items() if points][:_MAX_SERIES])


def bandwidth(axes: Axes, series: Mapping[str, list[tuple[float, float]]]) -> None:
    lines = [
        axes.plot(*zip(*sorted(points), strict=True), "o-", linewidth=0.8)[0] for points in series.values()
    ]
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="message size", ylabel="bus bandwidth, Gbps")
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda value, _: _words.size(round(value)).replace(".0 ", " "))
    )
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda value, _: np.format_float_positional(value, 3, fractional=False, trim="-"))
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_formatter("")
    low, high = axes.get_ylim()
    axes.set_ylim(10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high)))
    axes.grid(alpha=0.25)
    labels = [f" {_words.printable(name)[:40]}" for name in series]  # a leading underscore would hide a label
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1))
