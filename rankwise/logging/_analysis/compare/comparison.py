"""What changed between two runs: the verdict on step time, the rows that correspond, and the findings."""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

from rankwise.logging._analysis import thresholds
from rankwise.logging._analysis.compare.accounts import Accounts
from rankwise.logging._analysis.compare.measurement import Measurement
from rankwise.logging._analysis.compare.noise import noise_of
from rankwise.logging._analysis.ledger.ledger import IN_CALLS
from rankwise.logging._model.summary import Finding

GroupKey = tuple[str, int]
Verdict = Literal["faster", "slower", "noise", "unknown"]

_NUMBERS = re.compile(r"[\d,]+(?= (adjacent|ranks|apart))")


_SAME_BATCH = 0.01
_MOVED_SHARE = 0.02  # of the step


@dataclass(frozen=True)
class Move:
    """An account's steady or periodic part, in ms for the work of one step before."""

    account: str
    is_periodic: bool
    before: float
    after: float


@dataclass(frozen=True)
class Comparison:
    before: Measurement
    after: Measurement
    verdict: Verdict
    """`unknown` if either run has too few steps, or if there is a `doubt`."""
    doubt: Literal["broken", "cores"] | None
    """The run after hung or failed; or only the wait for cores is beyond the noise."""
    scale: float | None
    """The samples in a step before to those in one after, if the runs are judged by samples."""
    change_share: float | None
    """Of the time of a step, or of a sample; positive when it has grown. None if they cannot be compared."""
    noise_share: float | None
    """How much of a change of that size may be chance, also as a share of the time before."""
    host_share: float
    """How much more of it may be a change in the speed of shared cores."""
    moves: tuple[Move, ...]
    """The accounts that changed most, the largest change first."""
    groups: tuple[tuple[GroupKey | None, GroupKey | None], ...]
    """Each group before, with the one that does its work after."""
    new: tuple[Finding, ...]
    gone: tuple[Finding, ...]
    """Only those that the run after could have shown: it must be long enough, and some need its phases."""
    kept: tuple[tuple[Finding, Finding], ...]


def compare(before: Measurement, after: Measurement) -> Comparison:
    verdict: Verdict = "unknown"
    doubt: Literal["broken", "cores"] | None = None
    moves: tuple[Move, ...] = ()
    scale, change, noise, host = _scale(before, after), None, None, 0.0
    if before.step_ms and after.step_ms and (scale or _steps_are_alike(before, after)):
        ratio = after.step_ms * (scale or 1) / before.step_ms
        change, sign = ratio - 1, 1 if ratio > 1 else -1
        shares_cores, factor = before.shares_cores or after.shares_cores, scale or 1
        first, second = before.accounts, after.accounts
        if first and second and (chance := noise_of(first, second, factor, shares_cores)):
            noise, margin = (ratio * abs(math.expm1(-sign * own)) for own in (chance[0], sum(chance)))
            host = margin - noise
            verdict = "noise" if abs(change) <= margin else "slower" if change > 0 else "faster"
            moves = _moves(first, second, factor)
            crowding = _crowding(first, second, factor, sign) / before.step_ms
            if (
                verdict != "noise"
                and abs(change) - crowding <= margin
                and not _changed_threads(before, after)
            ):
                verdict, doubt = "unknown", "cores"
    if after.is_broken:
        verdict, doubt = "unknown", "broken"

    new, gone, kept = list(after.summary.findings or ()), [], []
    sizes = before.summary.metadata.world_size, after.summary.metadata.world_size
    for old in before.summary.findings or ():
        if same := next((own for own in new if _is_same(old, own, *sizes)), None):
            new.remove(same)
            kept.append((old, same))
        elif noise is not None and (after.phases_ms or not _needs_phases(old, sizes[0])):
            gone.append(old)
    groups = tuple(_paired(list(before.groups), list(after.groups)))
    findings = tuple(new), tuple(gone), tuple(kept)
    return Comparison(before, after, verdict, doubt, scale, change, noise, host, moves, groups, *findings)


def _scale(before: Measurement, after: Measurement) -> float | None:
    if not (before.samples and after.samples):
        return None
    is_resized = before.summary.metadata.world_size != after.summary.metadata.world_size
    is_same = math.isclose(before.samples, after.samples, rel_tol=_SAME_BATCH)
    return before.samples / after.samples if is_resized or not is_same else None


def _moves(before: Accounts, after: Accounts, scale: float) -> tuple[Move, ...]:
    if before.steady.keys() != after.steady.keys() or any(
        any(own.means("unknown")) for own in (before, after)
    ):
        names = list(IN_CALLS)  # a log that has no phases can tell no others
    else:
        names = list(before.steady)
    moves = [
        Move(name, bool(part), before.means(name)[part], after.means(name)[part] * scale)
        for name in names
        for part in (0, 1)
    ]
    moves.sort(key=lambda own: -abs(own.after - own.before))
    largest = abs(moves[0].after - moves[0].before)
    least = max(_MOVED_SHARE * before.mean(before.times_ms), thresholds.MINOR_RATIO * largest)
    return tuple(own for own in moves if abs(own.after - own.before) >= least)


def _crowding(before: Accounts, after: Accounts, scale: float, sign: int) -> float:
    """The ms of the change that the wait for cores explains. A rank's peers wait for it as long again."""

    def change(*names: str) -> float:
        return max(sign * sum(sum(after.means(own)) * scale - sum(before.means(own)) for own in names), 0)

    return change("cpu") + min(change(*IN_CALLS), change("cpu"))


def _changed_threads(*runs: Measurement) -> bool:
    has_too_many = [
        any(own.reason == "oversubscription" for own in run.summary.findings or ()) for run in runs
    ]
    return any(has_too_many) and not all(has_too_many)


def _steps_are_alike(before: Measurement, after: Measurement) -> bool:
    """A repeat of the calls may be one bucket or micro-batch. If it carries other data, it is other work."""
    old, new = (sum(own.bytes for own in run.operations.values()) for run in (before, after))
    return (before.counts_steps and after.counts_steps) or math.isclose(old, new, rel_tol=0.1)


def _needs_phases(finding: Finding, world_size: int) -> bool:
    """What slows all ranks alike leaves no trace in their calls."""
    return len(finding.ranks) == world_size and finding.cause in ("input", "compute", "code", "gc", "cpu")


def _is_same(old: Finding, new: Finding, old_size: int, new_size: int) -> bool:
    """An edit moves lines, and another number of ranks renumbers them, so neither tells findings apart."""
    functions = {(own.where or "").rpartition(" in ")[2] for own in (old, new)}
    if old.cause != new.cause or (old.reason and new.reason and old.reason != new.reason):
        return False
    if old.cause == "code" and len(functions) > 1:
        return False
    if (len(old.ranks) == old_size) != (len(new.ranks) == new_size) and min(old_size, new_size) > 1:
        return False
    return old_size != new_size or not set(old.ranks).isdisjoint(new.ranks)


def _paired(
    before: list[GroupKey], after: list[GroupKey]
) -> Iterator[tuple[GroupKey | None, GroupKey | None]]:
    """By label and size, then by label, then by shape: `4 ranks, 2 apart` is like `8 ranks, 2 apart`."""
    rules: list[Callable[[GroupKey], Hashable]] = [
        lambda key: key,
        lambda key: key[0],
        lambda key: (_NUMBERS.sub("", key[0]), key[1]),
        lambda key: _NUMBERS.sub("", key[0]),
    ]
    partners: dict[GroupKey, GroupKey] = {}
    for rule in rules:
        left = [key for key in before if key not in partners]
        for key in left:
            alike = [own for own in after if rule(own) == rule(key) and own not in partners.values()]
            if len(alike) == 1 == sum(rule(own) == rule(key) for own in left):
                partners[key] = alike[0]
    yield from ((key, partners.get(key)) for key in before)
    yield from ((None, key) for key in after if key not in partners.values())
