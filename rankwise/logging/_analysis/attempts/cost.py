"""Adds a job's attempts up: the time down, the steps done twice, goodput, and how to lose less."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from rankwise._common import words
from rankwise.logging._analysis.attempts.joining import Outline, attempts_of, outline_of
from rankwise.logging._analysis.ledger.totals import RunTimes
from rankwise.logging._model.summary import Attempt, RunMetadata, Summary, Times
from rankwise.logging._storage.run import Run

_OPENINGS = _JOINED, _UNREAD, _INTERVAL, _HOST = (
    "Counted as one job: ",
    "Not counted: ",
    "To lose the least to failures, ",
    "The same host ",
)
_MAX_NAMED = 4


def is_on_attempts(note: str) -> bool:
    return note.startswith(_OPENINGS)


def with_attempts(summary: Summary, run: Run, newest: RunTimes | None) -> Summary:
    """`summary` and `newest` are those of the newest attempt alone."""
    about = summary.metadata
    assert isinstance(about, RunMetadata)
    outlines, unread = attempts_of(run, outline_of(run, summary.status, summary.problems, newest))
    attempts = [_attempt(outlines, at) for at in range(len(outlines))]
    notes = [f"{_UNREAD}the earlier run {unread} may be an attempt of this job, but cannot be read."] * bool(
        unread
    )
    if len(outlines) > 1:
        times, goodput = _added_up(outlines, attempts)
        summary = replace(summary, time_s=times, goodput=goodput)
        notes += _joined(outlines, run), *_unreliable_hosts(outlines)
    if unread and summary.time_s and len(outlines) == 1:
        summary = replace(summary, time_s=replace(summary.time_s, repeated=None, down=None), goodput=None)
    if interval := _best_interval(outlines):
        notes.append(interval)
        findings = summary.findings and tuple(
            replace(own, advice=f"{own.advice} {interval}") if own.reason == "checkpoint" else own
            for own in summary.findings
        )
        summary = replace(summary, findings=findings)
    return replace(summary, attempts=tuple(attempts), metadata=replace(about, notes=(*about.notes, *notes)))


def _attempt(outlines: list[Outline], at: int) -> Attempt:
    own, later = outlines[at], outlines[at + 1 :]
    lost = _lost_steps(own, next((after for after in later if after.steps), None)) if later else 0
    lost_s = sum(own.times.training_from(_kept_until(own, lost)).values()) if own.times and lost else 0.0
    return Attempt(
        own.run,
        own.status,
        datetime.fromtimestamp(own.began).astimezone().isoformat(),
        own.steps,
        max(own.ended - own.began, 0.0),
        own.ending,
        own.problem.reason if own.problem else None,
        max(own.began - outlines[at - 1].ended, 0.0) if at else 0.0,
        lost,
        lost_s if own.times or not lost else None,
    )


def _kept_until(own: Outline, lost: int) -> int:
    return own.first_step + own.steps - lost


def _lost_steps(own: Outline, later: Outline | None) -> int:
    """By the step that the next optimizer was given or, without that, by the last checkpoint."""
    if later and later.resumed_step and own.resumed_step is not None:
        kept = later.resumed_step - own.resumed_step
        # A killed rank's log lacks its last moments. Far beyond that, the state is not this attempt's.
        if kept <= own.steps + 2 * own.steps / max(own.ended - own.opened, 1):
            return min(max(own.steps - kept, 0), own.steps)
    if own.saved_step is None or (later and own.used_torch_save and later.has_loaded is False):
        return own.steps
    return max(own.first_step + own.steps - own.saved_step, 0)


def _added_up(outlines: list[Outline], attempts: list[Attempt]) -> tuple[Times | None, float | None]:
    """An attempt that never left `init_process_group` has no accounts, and is all start-up."""
    if any(own.steps and not own.times for own in outlines) or not any(own.times for own in outlines):
        return None, None
    parts = defaultdict[str, float](float)
    useful = 0.0
    for own, attempt in zip(outlines, attempts, strict=True):
        parts["down"] += attempt.down_s or 0.0
        if own.times is None:
            parts["start_up"] += attempt.duration_s or 0.0
            continue
        until = _kept_until(own, attempt.lost_steps) if attempt.lost_steps else math.inf
        lost = own.times.training_from(until)
        for name, seconds in vars(own.times.times).items():
            parts[name] += max(seconds - lost.get(name, 0.0), 0.0) * (name != "total")
        parts["repeated"] += sum(lost.values())
        useful += own.times.useful_before(until)
    parts["total"] = total = sum(parts.values())
    has_steps = total > 0 and any(own.steps for own in outlines)
    return Times(**parts), min(useful / total, 1) if has_steps else None


def _joined(outlines: list[Outline], run: Run) -> str:
    names = [Path(own.run).name for own in outlines]
    listed = words.listed(names) if len(names) <= _MAX_NAMED else f"{names[0]} to {names[-1]}"
    unsaved = [str(at) for at, own in enumerate(outlines[:-1], 1) if own.steps and own.saved_step is None]
    which = f"attempt{'s' * (len(unsaved) > 1)} {words.listed(unsaved)}"
    return (
        f"{_JOINED}{len(names):,} attempts, {listed}. Each ran {run.script} on "
        f"{words.counted(run.job.world_size, 'rank')}, and began after the one before had ended unfinished. "
        f"{f'No checkpoint was seen in {which}. ' * bool(unsaved)}"
        "The whole time and goodput cover all of them; the rest is about the newest."
    )


def _unreliable_hosts(outlines: list[Outline]) -> Iterator[str]:
    """On a job's only host, nothing but the way in which the ranks ended can point at the host."""
    is_only = all(len(own.first_ends) == 1 for own in outlines)
    ended = [own for own in outlines if own.problem and len(own.suspect_hosts) == 1]
    ended = [
        own
        for own in ended
        if not is_only or (own.problem and own.problem.reason in ("killed", "device_error"))
    ]
    for host, count in Counter(host for own in ended for host in own.suspect_hosts).most_common(_MAX_NAMED):
        if count > 1:
            yield (
                f"{_HOST}ended {count:,} of the {len(outlines):,} attempts: {host}. Unless the cause is in "
                f"what its ranks alone do, leave it out, as with sbatch --exclude={host}."
            )


def _best_interval(outlines: list[Outline]) -> str:
    """Young's rule: saves that cost C, with a failure every M, lose least when they are sqrt(2 C M) apart."""
    failures = sum(own.status in ("failed", "hung") for own in outlines)
    timed = [(own, own.times) for own in outlines if own.times and own.steps]
    saves, steps = sum(own.saves for own, _ in timed), sum(own.steps for own, _ in timed)
    saving = sum(times.checkpoint_s for own, times in timed if own.saves)
    training = sum(times.useful_before(math.inf) for _, times in timed)
    if len(outlines) < 2 or not (failures and saves and saving and training):
        return ""
    cost, between = saving / saves, training / failures
    best = max(math.sqrt(2 * cost * between), training / steps)
    return (
        f"{_INTERVAL}save about every {words.duration(best * 1e9)}, or "
        f"{words.counted(best * steps / training, 'step')}: "
        f"a checkpoint takes {words.duration(cost * 1e9)}, and the job has trained for "
        f"{words.duration(between * 1e9)} per failure, over {words.counted(failures, 'failure')}."
    )
