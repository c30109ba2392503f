"""What changed between two runs: the verdict on step time, the rows that correspond, and the findings."""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

from rankwise.logging._analysis.compare.measurement import Measurement
from rankwise.logging._analysis.compare.noise import noise_ms
from rankwise.logging._model.summary import Finding

GroupKey = tuple[str, int]
Verdict = Literal["faster", "slower", "noise", "unknown"]

_NUMBERS = re.compile(r"[\d,]+(?= (adjacent|ranks|apart))")


@dataclass(frozen=True)
class Comparison:
    before: Measurement
    after: Measurement
    verdict: Verdict
    """`unknown` if either run has too few steps, or if only the wait for cores is beyond the noise."""
    change_share: float | None
    """Of the step time before; positive when it has grown. None if the steps cannot be compared."""
    noise_share: float | None
    groups: tuple[tuple[GroupKey | None, GroupKey | None], ...]
    """Each group before, with the one that does its work after."""
    new: tuple[Finding, ...]
    gone: tuple[Finding, ...]
    """Only those that the run after could have shown: it must be long enough, and some need its phases."""
    kept: tuple[tuple[Finding, Finding], ...]


def compare(before: Measurement, after: Measurement) -> Comparison:
    verdict: Verdict = "unknown"
    change = noise = None
    if before.step_ms and after.step_ms and _steps_are_alike(before, after):
        change = after.step_ms / before.step_ms - 1
        if (ms := noise_ms(before, after)) is not None:
            noise = ms / before.step_ms
            verdict = "noise" if abs(change) <= noise else "slower" if change > 0 else "faster"
            if verdict != "noise" and before.core_wait_ms is not None and after.core_wait_ms is not None:
                rest = after.step_ms - before.step_ms - (after.core_wait_ms - before.core_wait_ms)
                verdict = verdict if rest * math.copysign(1, change) > ms else "unknown"

    new, gone, kept = list(after.summary.findings or ()), [], []
    sizes = before.summary.metadata.world_size, after.summary.metadata.world_size
    for old in before.summary.findings or ():
        if same := next((own for own in new if _is_same(old, own, *sizes)), None):
            new.remove(same)
            kept.append((old, same))
        elif noise is not None and (after.phases_ms or not _needs_phases(old, sizes[0])):
            gone.append(old)
    groups = tuple(_paired(list(before.groups), list(after.groups)))
    return Comparison(before, after, verdict, change, noise, groups, tuple(new), tuple(gone), tuple(kept))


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
    if old.cause != new.cause or (old.cause == "code" and len(functions) > 1):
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
