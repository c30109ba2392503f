"""Tells what is new in a job's state, so that each hang, problem and finding is announced once."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from rankwise._common import words
from rankwise.cli._watch.monitor import State
from rankwise.logging._analysis.hangs.status import subject_of
from rankwise.logging._model.summary import Finding, Problem, RunMetadata, Summary

_GROWTH_SECONDS = 10


@dataclass(frozen=True)
class News:
    summary: Summary
    change: str
    """Of the run or its status, as a sentence. Empty if there is none."""
    problems: tuple[Problem, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    """On ranks that others wait for while they work, or that do not write their logs."""

    def lines(self) -> list[str]:
        lines = [own.message for own in self.problems] + [
            f"{own.message} {own.advice}" for own in self.findings
        ]
        if self.change:
            lines[:1] = [" ".join([self.change, *lines[:1]])]
        return [words.printable(line) for line in (*lines, *self.notes)]


class Announcer:
    """A problem or finding is new if it names a rank that no earlier one of its kind has named."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._start_run()

    def _start_run(self) -> None:
        self._status, self._ended, self._analyses, self._hung_at = "", False, 0, 0.0
        self._named: defaultdict[Hashable, set[int]] = defaultdict(set)
        self._candidates: set[Hashable] = set()
        self._subjects: dict[str, str] = {}

    def news(self, state: State) -> News | None:
        if state.summary is None or state.pulse is None:
            return None
        if state.pulse.folder != self._folder:
            self._folder = state.pulse.folder
            self._start_run()
        summary, change = state.summary, self._change(state.summary, state.ended, state.pulse.starting)
        if summary.status != "hung" and all(own.kind == "mismatch" for own in summary.problems):
            self._named.pop("hang", None)
        # The account of one hang changes as its ranks time out or are killed, so its kinds count as one.
        problems = tuple(
            own
            for own in summary.problems
            if self._is_new((own.kind, own.op) if own.kind == "mismatch" else "hang", own.ranks)
        )
        findings = self._findings(summary, state)
        said, self._subjects = self._subjects, {subject_of(note): note for note in summary.notes}
        notes = tuple(note for subject, note in self._subjects.items() if subject and subject not in said)
        return (
            News(summary, change, problems, findings, notes)
            if change or problems or findings or notes
            else None
        )

    def _change(self, summary: Summary, ended: bool, starting: bool) -> str:
        before, status, was_ended = self._status, summary.status, self._ended
        self._status, self._ended = status, ended
        if status == "hung" and before != "hung":
            self._hung_at = time.monotonic()
        if not before:
            assert isinstance(summary.metadata, RunMetadata)
            script, size = summary.metadata.script or "A job", summary.metadata.world_size
            word = "starting" if starting and status == "running" else status
            return f"{script}{f' on {size:,} ranks' * (size > 1)}, in {summary.metadata.run}: {word}."
        if status == before:
            return "The job has ended without recovering." if status == "hung" and ended > was_ended else ""
        if (before, status) == ("hung", "running"):
            waited = words.duration((time.monotonic() - self._hung_at) * 1e9)
            return f"The job is running again, {waited} after it counted as stuck."
        return f"The job {'has' if status in ('finished', 'failed') else 'is'} {status}."

    def _findings(self, summary: Summary, state: State) -> tuple[Finding, ...]:
        """Chance alone would give one of many analyses a finding, so it must be in two in a row."""
        if state.analyses == self._analyses or summary.status == "hung":
            return ()
        found = [(_kind_of(own, summary.metadata.world_size), own) for own in summary.findings or ()]
        found = [(key, own) for key, own in found if state.ended or not _may_level_off(own)]
        earlier, self._analyses = self._candidates, state.analyses
        self._candidates = {(key, own.ranks) for key, own in found}
        confirmed = [(key, own) for key, own in found if state.ended or (key, own.ranks) in earlier]
        return tuple(own for key, own in confirmed if self._is_new(key, own.ranks))

    def _is_new(self, key: Hashable, ranks: tuple[int, ...]) -> bool:
        is_new = key not in self._named or not self._named[key].issuperset(ranks)
        self._named[key].update(ranks)
        return is_new


def _may_level_off(finding: Finding) -> bool:
    """At first, a cache that fills looks like a leak. The news waits a little, unless memory is short."""
    seen, left = (float(finding.evidence.get(key, math.inf)) for key in ("seen_for_s", "limit_in_s"))
    return finding.cause == "memory" and seen < _GROWTH_SECONDS and left > 3 * _GROWTH_SECONDS


def _kind_of(finding: Finding, world_size: int) -> Hashable:
    """A cause that all ranks share does not cover one rank that has more of it."""
    where = finding.where if finding.cause == "code" else finding.evidence.get("place")
    return finding.cause, where, len(finding.ranks) == world_size
