"""A comparison of two runs as sentences and tables, for the terminal and the page, and as JSON."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from rankwise._common import words
from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.compare.comparison import Comparison
from rankwise.logging._analysis.compare.measurement import Measurement, Traffic
from rankwise.logging._model.summary import Finding, plain
from rankwise.logging._render.overview import kernel_kinds, rate
from rankwise.logging._render.tables import Sheet, figure
from rankwise.logging._render.terminal import print_report

_UNSTEADY_SHARE, _NOTABLE_SHARE = 0.1, 0.02
_OTHER_BATCH = 1.25
_MAX_MOVES = 4
_LEAST_ROW = 0.01  # of the shorter step
_COLUMNS = ["Before", "After", "Change", "Change %"]
_ACCOUNTS = {
    "other": "other code",
    "gc": "garbage collection",
    "cpu": "waiting for a core",
    "waiting": "waiting for other ranks",
    "idle": "device idle",
    "unknown": "outside communication",
    "compute": "computing",
}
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
    """The verdict in its first sentence, and then the figures."""
    before, after = found.before, found.after
    broken = f"the run after {standing(after)}"
    if found.change_share is None:
        lacking = words.listed([name for name, run in _runs(found).items() if not run.step_ms])
        why = (
            f"No whole steps were timed {lacking}."
            if lacking
            else "The steps of the two runs do not carry the same data."
        )
        return f"Step time cannot be compared. {why}" + f" {words.sentence(broken)}" * after.is_broken
    times = _times(found, found.change_share)
    if after.is_broken:
        return f"No verdict, since {broken}. Until then, {times}"
    times = times[0].upper() + times[1:]
    if found.noise_share is None:
        return f"Too few steps to tell. {times} Each run needs {thresholds.MIN_STEPS} steps after warmup."
    if found.doubt == "cores":
        old, new = (sum(run.accounts.means("cpu")) if run.accounts else 0 for run in (before, after))
        return (
            f"Cannot tell. {times} But the wait for a core went from {old:,.1f} to {new:,.1f} ms a step, "
            "and the rest is within the noise. Unless the change was to threads or processes, suspect other "
            "load on the hosts and repeat both runs."
        )
    host = (
        f" All phases of computing moved together, so up to {found.host_share:.0%} more may be the speed of "
        "the host's shared cores."
    ) * (
        found.host_share >= _NOTABLE_SHARE
        or (found.verdict == "noise" and abs(found.change_share) > found.noise_share)
    )
    if found.verdict == "noise":
        why = ", because their step time is unsteady" * (found.noise_share > _UNSTEADY_SHARE)
        noise = f"These runs cannot show a change of under {found.noise_share:.1%}{why}."
    else:
        noise = f"The noise is ±{found.noise_share:.1%}."
    verdict = "Within the noise" if found.verdict == "noise" else found.verdict.capitalize()
    supposed = " With no loader's samples to count, this supposes equal batches."
    return f"{verdict}. {times} {noise}{host}" + supposed * (not (before.samples and after.samples))


def _times(found: Comparison, change_share: float) -> str:
    before, after = found.before, found.after
    change = f"{abs(change_share):.1%} {'more' if change_share > 0 else 'less'}"
    step = f"a step takes {after.step_ms:,.1f} ms, against {before.step_ms:,.1f} ms before: {change}."
    if not (before.samples_per_s and after.samples_per_s):
        return step
    rates = f"{rate(after.samples_per_s)} samples a second, against {rate(before.samples_per_s)}"
    if found.scale is None:
        return f"{step} That is {rates}."
    return (
        f"the job gets through {rates} before: {1 / (1 + change_share):.2f} times as many, in {change} time "
        f"for each. A step has {after.samples:,.0f} samples and takes {after.step_ms:,.1f} ms, against "
        f"{before.samples:,.0f} and {before.step_ms:,.1f} ms."
    )


def standing(run: Measurement) -> str:
    usual = (
        "has a problem"
        if run.summary.problems
        else {"running": "is still running"}.get(run.summary.status, "finished")
    )
    return {"hung": "hung", "failed": "failed", "unknown": "may have hung"}.get(run.summary.status, usual)


def account_name(account: str, is_periodic: bool) -> str:
    return _ACCOUNTS.get(account, account) + " (periodic)" * is_periodic


def moved(found: Comparison) -> str:
    """Which accounts the change is in. Nothing is said of a change that may be chance."""
    if found.verdict not in ("faster", "slower") or not found.moves:
        return ""
    unit = f"for {found.before.samples:,.0f} samples" if found.scale else "a step"
    moves = (
        f"{account_name(own.account, own.is_periodic)} from {own.before:,.1f} to {own.after:,.1f}"
        for own in found.moves[:_MAX_MOVES]
    )
    return f"What moved, in ms {unit}: {'; '.join(moves)}."


def notes(found: Comparison) -> Iterator[str]:
    """What a reader must know before trusting the headline."""
    before, after = found.before, found.after
    for name, run in _runs(found).items():
        if run.summary.status != "finished" and not run.is_trace:
            yield f"The run {name} {standing(run)}, so its figures are those of its steps so far."
        yield from (f"{name.capitalize()}: {problem.message}" for problem in run.summary.problems)
        yield from (f"{name.capitalize()}: {note}" for note in run.summary.notes)
    if before.is_trace != after.is_trace:
        yield "Only one of them is a profiler's trace, and a profiler slows the host."
    old, new = before.summary.metadata, after.summary.metadata
    if old == new:
        yield "Both are the same run. To compare two runs in one log folder, name their own folders."
    if found.change_share is not None and bool(before.phases_ms) != bool(after.phases_ms):
        lacking = "after" if before.phases_ms else "before"
        yield f"The logs of the run {lacking} hold no phases, so they cannot show every cause."
    if old.world_size != new.world_size and found.change_share is not None:
        gain = new.world_size / old.world_size / (1 + found.change_share)
        supposed = f" If each rank does the same work in a step, throughput is {gain:.2f} times what it was."
        yield f"The number of ranks went from {old.world_size:,} to {new.world_size:,}." + supposed * (
            not found.scale
        )
    if not (before.samples and after.samples) and before.activations and after.activations:
        ratio = after.activations / before.activations
        if not 1 / _OTHER_BATCH < ratio < _OTHER_BATCH:
            yield f"The batches may differ: the tensors before the loss are {ratio:.3g} times as large."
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
    yield from (
        ("kept", "Still there" + f", was {old.lost_share:.0%}" * bool(old.lost_share), own)
        for old, own in found.kept
    )


def _cells(before: float | None, after: float | None) -> list[str]:
    figures = [figure(before), figure(after)]
    if before is None or after is None:
        return [*figures, "-", "-"]
    # Adding 0.0 turns -0.0 into 0.0.
    share = f"{round(after / before - 1, 3) + 0.0:+.1%}" if round(before, 2) else "-"
    return [*figures, f"{round(after - before, 2) + 0.0:+,.2f}", share]


def account_means(run: Measurement) -> dict[tuple[str, bool], float]:
    """The ms a step in each account's steady and periodic part, the steady ones first."""
    accounts = run.accounts
    if accounts is None:
        return {}
    return {(name, bool(part)): accounts.means(name)[part] for part in (0, 1) for name in accounts.steady}


def _steady_ms(run: Measurement) -> float | None:
    return run.accounts.mean(run.accounts.steady_ms) if run.accounts else None


def _periodic_ms(run: Measurement) -> float | None:
    return run.accounts.mean(run.accounts.periodic_ms) if run.accounts else None


def _idle_percent(run: Measurement) -> float | None:
    device = run.summary.device
    return None if device is None or device.idle_share is None else 100 * device.idle_share


def _step_sheets(found: Comparison) -> Iterator[Sheet]:
    before, after = found.before, found.after
    figures: dict[str, Callable[[Measurement], float | None]] = {
        "step, mean ms": lambda run: run.step_ms,
        "  steady": _steady_ms,
        "  periodic": _periodic_ms,
        "step, 10th percentile": lambda run: run.spread_ms and run.spread_ms[0],
        "step, 90th percentile": lambda run: run.spread_ms and run.spread_ms[1],
        "exposed communication, ms": lambda run: run.exposed_comm_ms if run.summary.summary else None,
        "samples a second": lambda run: run.samples_per_s,
        "device idle, %": _idle_percent,
    }
    rows = [[title, *_cells(of(before), of(after))] for title, of in figures.items()]
    if known := [cells for cells in rows if cells[1:3] != ["-", "-"]]:
        counts = [run.accounts.steps.sum() for run in (before, after) if run.accounts]
        caption = "Over {:,.0f} steps before and {:,.0f} after.".format(*counts) if len(counts) == 2 else ""
        yield Sheet("The average rank's step", ["Figure", *_COLUMNS], known, caption=caption)
    old, new = account_means(before), account_means(after)
    least = _LEAST_ROW * min(before.step_ms or 0, after.step_ms or 0)
    rows = [
        [account_name(*key), *_cells(old.get(key), new.get(key))]
        for key in old | new
        if max(old.get(key, 0), new.get(key, 0)) > least
    ]
    if rows:
        yield Sheet(
            "Its accounts, in ms a step", ["Account", *_COLUMNS], rows, caption="Those under 1% are left out."
        )
    kinds = [kernel_kinds(run.summary) for run in (before, after)]
    if all(kinds):
        rows = [
            [kind, *_cells(*(100 * own.get(kind, 0) for own in kinds))[:3]] for kind in kinds[0] | kinds[1]
        ]
        yield Sheet("Kernels by kind, in % of their time", ["Kind", *_COLUMNS[:3]], rows)


def sheets(found: Comparison) -> Iterator[Sheet]:
    before, after = found.before, found.after
    yield from _step_sheets(found)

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
            yield Sheet(title, [kind, "Figure", *_COLUMNS], cells, labels=2)


def as_json(found: Comparison) -> dict[str, Any]:
    def both(of: Callable[[Measurement], Any]) -> dict[str, Any]:
        return {name: of(run) for name, run in _runs(found).items()}

    def accounts(run: Measurement) -> dict[str, dict[str, float]] | None:
        if (own := run.accounts) is None:
            return None
        return {name: dict(zip(("steady", "periodic"), own.means(name), strict=True)) for name in own.steady}

    def groups(run: Measurement) -> list[dict[str, Any]]:
        steady = {key: asdict(own) for key, own in run.groups.items()}
        return [plain(row) | {"per_step": steady.get((row.label, row.size))} for row in run.summary.groups]

    return {
        "verdict": found.verdict,
        "message": headline(found),
        "change_share": found.change_share,
        "noise_share": found.noise_share,
        "host_share": found.host_share,
        "judged_by": "samples" if found.scale else "step",
        "moved": plain(found.moves),
        "samples_per_s": both(lambda run: run.samples_per_s),
        "step_ms": both(lambda run: run.step_ms),
        "steady_ms": both(_steady_ms),
        "periodic_ms": both(_periodic_ms),
        "accounts_ms": both(accounts),
        "spread_ms": both(lambda run: run.spread_ms),
        "phases_ms": both(lambda run: plain(run.phases_ms)),
        "exposed_comm_ms": both(lambda run: run.exposed_comm_ms),
        "groups": both(groups),
        "operations": both(lambda run: {name: asdict(own) for name, own in run.operations.items()}),
        "findings": {"new": plain(found.new), "gone": plain(found.gone)},
        "notes": list(notes(found)),
    }


def print_comparison(found: Comparison) -> None:
    lines = [(headline(found), "bold"), *((line, "") for line in [moved(found)] if line)]
    for kind, tag, own in findings(found):
        advice = "" if kind == "gone" else f" {own.advice}"
        lines.append((f"{tag}: {own.message}{advice}", "yellow" if kind == "new" else ""))
    print_report([*lines, *((note, "") for note in notes(found))], sheets(found))
