"""A comparison of two runs as sentences and tables, for the terminal and the page, and as JSON."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from rankwise._common import words
from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.compare.comparison import Comparison
from rankwise.logging._analysis.compare.measurement import Measurement, Traffic
from rankwise.logging._model.summary import PHASES, Finding, plain
from rankwise.logging._render.tables import Sheet
from rankwise.logging._render.terminal import print_report

_UNSTEADY_SHARE = 0.1
_TRAFFIC = {
    "calls": "count",
    "MB": "bytes",
    "ms in calls": "latency_ms",
    "ms exposed": "exposed_ms",
    "bus Gbps": "busbw_avg_gbps",
}


def _runs(found: Comparison) -> dict[str, Measurement]:
    return {"before": found.before, "after": found.after}


def headline(found: Comparison) -> str:
    if found.change_share is None:
        lacking = [name for name, run in _runs(found).items() if not run.step_ms]
        if lacking:
            return f"Step time cannot be compared. No whole steps were timed {words.listed(lacking)}."
        return "Step time cannot be compared. The steps of the two runs do not carry the same data."
    change = f"{abs(found.change_share):.1%} {'more' if found.change_share > 0 else 'less'}"
    times = (
        f"step takes {found.after.step_ms:,.1f} ms, against {found.before.step_ms:,.1f} ms before: {change}."
    )
    if found.noise_share is None:
        return f"Too few steps to tell. A {times} Each run needs {thresholds.MIN_STEPS} steps after warmup."
    if found.verdict == "unknown":
        return (
            f"Cannot tell. A {times} But the wait for a core went from {found.before.core_wait_ms:,.1f} to "
            f"{found.after.core_wait_ms:,.1f} ms a step, and the rest is within the noise. Unless the change "
            "was to threads or processes, suspect other load on the hosts and repeat both runs."
        )
    if found.verdict != "noise":
        return f"{found.verdict.capitalize()}. A {times} The noise is ±{found.noise_share:.1%}."
    limit = f"These runs cannot show a change of under {found.noise_share:.1%}"
    why = ", because their step time is unsteady" if found.noise_share > _UNSTEADY_SHARE else ""
    return f"Within the noise. A {times} {limit}{why}."


def notes(found: Comparison) -> Iterator[str]:
    """What a reader must know before trusting the headline."""
    before, after = found.before, found.after
    for name, run in _runs(found).items():
        if run.summary.status != "finished":
            standing = {"running": "is still running", "hung": "hung", "failed": "failed"}.get(
                run.summary.status, "may have hung"
            )
            yield f"The run {name} {standing}, so its figures are those of its steps so far."
        yield from (f"{name.capitalize()}: {problem.message}" for problem in run.summary.problems)
        yield from (f"{name.capitalize()}: {note}" for note in run.summary.notes)
    old, new = before.summary.metadata, after.summary.metadata
    if old == new:
        yield "Both are the same run. To compare two runs in one log folder, name their own folders."
    if found.change_share is not None and bool(before.phases_ms) != bool(after.phases_ms):
        lacking = "after" if before.phases_ms else "before"
        yield f"The logs of the run {lacking} hold no phases, so they cannot show every cause."
    if old.world_size != new.world_size and found.change_share is not None:
        gain = new.world_size / old.world_size / (1 + found.change_share)
        yield (
            f"The number of ranks went from {old.world_size:,} to {new.world_size:,}. "
            f"If each rank does the same work in a step, throughput is {gain:.2f} times what it was."
        )
    for key in ("accelerator", "backend"):
        if getattr(old, key) != getattr(new, key):
            yield f"The {key} went from {getattr(old, key)} to {getattr(new, key)}."
    if before.step_ms and after.step_ms and not (before.counts_steps and after.counts_steps):
        yield (
            "Steps were inferred from the pattern of calls, so a step may not be the "
            "same work in both runs. Call rankwise.comm.step() at the end of each to be sure."
        )


def findings(found: Comparison) -> Iterator[tuple[str, str, Finding]]:
    """Each with its kind and its tag."""
    yield from (("new", "New", own) for own in found.new)
    yield from (("gone", "Gone", own) for own in found.gone)
    yield from (("kept", f"Still there, was {old.lost_share:.0%}", own) for old, own in found.kept)


def _cells(before: float | None, after: float | None) -> list[str]:
    figures = ["-" if value is None else f"{value:,.2f}" for value in (before, after)]
    if before is None or after is None:
        return [*figures, "-", "-"]
    # Adding 0.0 turns -0.0 into 0.0.
    share = f"{round(after / before - 1, 3) + 0.0:+.1%}" if round(before, 2) else "-"
    return [*figures, f"{round(after - before, 2) + 0.0:+,.2f}", share]


def sheets(found: Comparison) -> Iterator[Sheet]:
    before, after, columns = found.before, found.after, ["Before", "After", "Change", "Change %"]

    def row(title: str, figure: Callable[[Measurement], float | None]) -> list[str]:
        return [title, *_cells(figure(before), figure(after))]

    rows = [
        row("step, mean", lambda run: run.step_ms),
        row("step, 10th percentile", lambda run: run.spread_ms and run.spread_ms[0]),
        row("step, 90th percentile", lambda run: run.spread_ms and run.spread_ms[1]),
        *(
            [name, *_cells(getattr(before.phases_ms, name, None), getattr(after.phases_ms, name, None))]
            for name in PHASES
            if name != "communication"
        ),
        row("exposed communication", lambda run: run.exposed_comm_ms),
    ]
    if known := [cells for cells in rows if cells[1:3] != ["-", "-"]]:
        caption = f"Over {before.steps.sum():,.0f} steps before and {after.steps.sum():,.0f} after."
        yield Sheet("The average rank's step, in ms", ["Figure", *columns], known, caption=caption)

    def traffic(label: str, old: Traffic | None, new: Traffic | None) -> Iterator[list[str]]:
        for title, key in _TRAFFIC.items():
            # A run that lacks a row made no such calls, unless none of its steps could be measured.
            none = [0.0 if run.groups and key != "busbw_avg_gbps" else None for run in (before, after)]
            values = [
                getattr(own, key) if own else absent for own, absent in zip((old, new), none, strict=True)
            ]
            if any(values):
                scaled = [value and value / (2**20 if key == "bytes" else 1) for value in values]
                yield [words.printable(label), title, *_cells(*scaled)]

    groups = [
        cells
        for old, new in found.groups
        for cells in traffic(
            " → ".join(dict.fromkeys(f"{key[0]} ({key[1]:,})" for key in (old, new) if key)),
            old and before.groups[old],
            new and after.groups[new],
        )
    ]
    operations = [
        cells
        for name in before.operations | after.operations
        for cells in traffic(name, before.operations.get(name), after.operations.get(name))
    ]
    for kind, cells in (("Group (ranks)", groups), ("Operation", operations)):
        if cells:
            title = f"Calls by {kind.split()[0].lower()}, for the average rank in one step"
            yield Sheet(title, [kind, "Figure", *columns], cells, labels=2)


def as_json(found: Comparison) -> dict[str, Any]:
    def both(figure: Callable[[Measurement], Any]) -> dict[str, Any]:
        return {name: figure(run) for name, run in _runs(found).items()}

    def groups(run: Measurement) -> list[dict[str, Any]]:
        steady = {key: asdict(own) for key, own in run.groups.items()}
        return [plain(row) | {"per_step": steady.get((row.label, row.size))} for row in run.summary.groups]

    return {
        "verdict": found.verdict,
        "message": headline(found),
        "change_share": found.change_share,
        "noise_share": found.noise_share,
        "step_ms": both(lambda run: run.step_ms),
        "spread_ms": both(lambda run: run.spread_ms),
        "phases_ms": both(lambda run: plain(run.phases_ms)),
        "exposed_comm_ms": both(lambda run: run.exposed_comm_ms),
        "groups": both(groups),
        "operations": both(lambda run: {name: asdict(own) for name, own in run.operations.items()}),
        "findings": {"new": plain(found.new), "gone": plain(found.gone)},
        "notes": list(notes(found)),
    }


def print_comparison(found: Comparison) -> None:
    lines = [(headline(found), "bold")]
    for kind, tag, own in findings(found):
        advice = "" if kind == "gone" else f" {own.advice}"
        lines.append((f"{tag}: {own.message}{advice}", "yellow" if kind == "new" else ""))
    print_report([*lines, *((note, "") for note in notes(found))], sheets(found))
