"""A summary's tables as text, for the terminal and for the page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rankwise._common import words
from rankwise.logging._model.summary import BySize, Summary

_MAX_RANKS = 16
_MAX_KERNELS = 30
_TRIMMED = "A trimmed average leaves out the lowest and the highest tenth of the calls."


@dataclass(frozen=True)
class Sheet:
    """A table as text. The first `labels` columns hold no figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    caption: str = ""


_TRAFFIC = {
    "Count": "count",
    "Total ms": "total_latency_ms",
    "Trimmed avg ms": "avg_latency_ms",
    "p99 ms": "p99_latency_ms",
    "Gbps": "tput_avg_gbps",
    "Bus Gbps": "busbw_avg_gbps",
}
_STRAGGLING = {
    "Count": "count",
    "Transfer ms": "total_comm_lat_ms",
    "Straggler ms": "total_straggler_ms",
    "Trimmed avg transfer": "avg_comm_lat_ms",
    "Trimmed avg straggler": "avg_straggler_ms",
}
_WAITS = {
    "Caused wait ms": "caused_wait_ms",
    "Waited ms": "waited_ms",
    "Transfer ms": "transfer_ms",
    "GC ms": "gc_ms",
}


def sheets(summary: Summary) -> list[Sheet]:
    groups = group_sheet(summary) if len(summary.groups) > 1 else None
    found = kernel_sheet(summary), groups, *call_sheets(summary), _wait_sheet(summary)
    return [sheet for sheet in found if sheet]


def _has_times(summary: Summary) -> bool:
    """A flight recorder's dumps have problems and no times, so every figure would be zero."""
    rows = (row for sizes in summary.summary.values() for row in sizes.values())
    return not summary.problems or any(row.untimed < row.count for row in rows)


def _whose(summary: Summary) -> str:
    return "summed over all ranks" if summary.metadata.rank is None else f"of rank {summary.metadata.rank}"


def kernel_sheet(summary: Summary) -> Sheet | None:
    if not (kernels := summary.kernels):
        return None
    rows = [
        [words.printable(own.name), own.kind, figure(own.count), figure(own.total_ms), f"{own.share:.1%}"]
        for own in kernels[:_MAX_KERNELS]
    ]
    caption = f"The costliest {_MAX_KERNELS} of {len(kernels):,}. The JSON output has the others."
    header = ["Kernel", "Kind", "Count", "Total ms", "Share"]
    return Sheet("Kernels", header, rows, 2, caption * (len(kernels) > _MAX_KERNELS))


def group_sheet(summary: Summary) -> Sheet | None:
    if not (summary.groups and _has_times(summary)):
        return None
    rows = [
        [
            words.printable(row.label),
            *map(figure, (row.size, row.count)),
            words.size(row.total_bytes),
            *map(figure, (row.total_latency_ms, row.exposed_ms, row.busbw_avg_gbps)),
        ]
        for row in summary.groups
    ]
    header = ["Group", "Ranks", "Count", "Bytes", "Total ms", "Exposed ms", "Bus Gbps"]
    return Sheet(f"Recent calls by group, {_whose(summary)}", header, rows)


def on_estimates(summary: Summary) -> str:
    count = sum(row.estimated for sizes in summary.summary.values() for row in sizes.values())
    text = f"The times of {words.counted(count, 'small call')} are estimates from a sample."
    return f"{text} RANKWISE_TIME_ALL_CALLS=1 times every call." if count else ""


def call_sheets(summary: Summary) -> Iterator[Sheet]:
    """DeepSpeed's two tables."""
    if not _has_times(summary):
        return
    if rows := [row for sizes in summary.summary.values() for row in sizes.values()]:
        untimed, total = sum(row.untimed for row in rows), sum(row.count for row in rows)
        counted = f" {total - untimed:,} of {total:,} calls were timed. The rest were only counted."
        span = "in the whole run" if summary.metadata.rank is None else "since logging began or was reset"
        caption = f"{_TRIMMED} So do the bandwidths.{counted * bool(untimed)} {on_estimates(summary)}".strip()
        yield _by_size(f"Calls {_whose(summary)}, {span}", summary.summary, _TRAFFIC, caption)
    if summary.straggler_analysis:
        title = f"Transfer and straggler time {_whose(summary)}, in recent calls"
        yield _by_size(title, summary.straggler_analysis, _STRAGGLING)


def _wait_sheet(summary: Summary) -> Sheet | None:
    ranks, caption = summary.stragglers.by_rank if summary.stragglers else (), ""
    if len(ranks) < 2 or not _has_times(summary):
        return None
    if len(ranks) > _MAX_RANKS:
        caption = f"The {_MAX_RANKS} of {len(ranks):,} ranks that caused the most wait."
        ranks = tuple(sorted(ranks, key=lambda entry: -entry.caused_wait_ms))[:_MAX_RANKS]
    rows = [
        [str(own.rank), words.printable(own.host), *(figure(getattr(own, key)) for key in _WAITS.values())]
        for own in ranks
    ]
    return Sheet("Wait by rank, in recent calls", ["Rank", "Host", *_WAITS], rows, 2, caption)


def _by_size(title: str, section: BySize[Any], columns: Mapping[str, str], caption: str = "") -> Sheet:
    rows = [
        [words.printable(name), row.msg_size_str, *(figure(getattr(row, key)) for key in columns.values())]
        for name, sizes in section.items()
        for row in sizes.values()
    ]
    return Sheet(title, ["Operation", "Size", *columns], rows, caption=caption)


def figure(value: float | None) -> str:
    """Adding 0.0 turns -0.0 into 0.0."""
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{round(value, 2) + 0.0:,.2f}"
