"""Keeps a job's summary up to date, on a budget of CPU time.

There are three ways to look at the logs, each far dearer than the one before. The pulse tells whether the
ranks are making calls. A check reads their last calls, which shows a hang. An analysis reads everything.
"""

import math
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from rankwise._common.errors import InputError
from rankwise.cli._watch.analyst import Analyst, Result
from rankwise.logging._analysis.attempts.cost import is_on_attempts
from rankwise.logging._analysis.hangs.evidence import last_heard
from rankwise.logging._analysis.hangs.root_causes import problems_of
from rankwise.logging._analysis.hangs.status import notes_on, status_of
from rankwise.logging._analysis.matching import channels_of
from rankwise.logging._model.job import Job
from rankwise.logging._model.summary import Problem, RunMetadata, Summary
from rankwise.logging._render.trend import Trend
from rankwise.logging._storage.follower import Follower, Pulse
from rankwise.logging._storage.writer import PERIOD_SECONDS

# Each kind of look has this share of one core.
_PULSE_SHARE, _CHECK_SHARE, _ANALYSIS_SHARE = 0.025, 0.015, 0.03
_CHECK_RESERVE_SECONDS = 6.0  # of CPU time, kept for the moments at which a hang may begin or end
_PULSE_SECONDS, _ANALYSIS_SECONDS = 0.25, 2.0  # the shortest intervals
_NEAR_SECONDS = 2.5
_MARGIN_SECONDS = 0.2
_TICK_SECONDS = 1.0


@dataclass(frozen=True)
class State:
    """What is known of the newest run."""

    pulse: Pulse | None = None
    summary: Summary | None = None
    trend: Trend | None = None
    analyses: int = 0
    """How many there have been of this run, each after further calls."""
    ended: bool = False
    """Whether every rank has ended, and the summary is the last word on them."""
    error: str = ""
    """Why there is no summary, or why it is out of date."""


class Budget:
    """CPU seconds that accrue as a share of the time that passes, up to a reserve."""

    def __init__(self, share: float, reserve: float = 0.0) -> None:
        self._share, self._reserve, self._full_at = share, reserve, -math.inf

    def spend(self, seconds: float) -> None:
        self._full_at = max(self._full_at, time.monotonic()) + seconds / self._share

    def allows(self, *, urgent: bool = False) -> bool:
        return time.monotonic() >= self._full_at - urgent * self._reserve / self._share


class Monitor:
    """Without `findings`, a run is analysed only when it appears or ends."""

    def __init__(self, log_dir: Path, stuck_after: float, *, findings: bool = True) -> None:
        self._stuck_after, self._wants_findings = stuck_after, findings
        self._follower, self._analyst = Follower(log_dir, stuck_after), Analyst(log_dir, stuck_after)
        self._checks, self._analyses = Budget(_CHECK_SHARE, _CHECK_RESERVE_SECONDS), Budget(_ANALYSIS_SHARE)
        self._pulse_at = self._progressed_at = self._analysis_began = self._checked_at = 0.0
        self._pulse_costs = deque([0.0], maxlen=2)
        self._forget()

    def close(self) -> None:
        self._analyst.close()

    def _forget(self) -> None:
        self._state = State()
        self._analysed: Pulse | None = None  # the pulse as the last analysis began
        self._checked: Pulse | None = None
        self._check_at: float | None = None
        self._mismatches: tuple[Problem, ...] = ()

    def next(self) -> State:
        """Wait for the next pulse, or for an analysis to end, and return what is known then."""
        now = time.monotonic()
        due = (
            min(self._pulse_at, self._check_at) if self._check_at and self._check_at > now else self._pulse_at
        )
        has_result = self._analyst.wait(min(max(0, due - now), _TICK_SECONDS))
        self._follower.liveness.tick()
        if has_result:
            self._take_analysis()
        if has_result or due > now + _TICK_SECONDS:
            return self._state
        try:
            pulse = self._take_pulse()
            if self._needs_check(pulse):
                self._check(pulse)
        except (InputError, OSError) as error:
            self._state = replace(self._state, error=str(error))
        else:
            if not self._analyst.busy and self._needs_analysis(pulse):
                self._analysed, self._analysis_began = pulse, time.monotonic()
                self._analyst.begin(self._follower.liveness)
        return self._state

    def _take_pulse(self) -> Pulse:
        began, before = time.process_time(), self._state.pulse
        try:
            pulse = self._follower.pulse()
        finally:
            # The odd pulse that lists the folders must not leave a long gap behind it.
            self._pulse_costs.append(time.process_time() - began)
            self._pulse_at = time.monotonic() + max(_PULSE_SECONDS, min(self._pulse_costs) / _PULSE_SHARE)
        if before is None or pulse.folder != before.folder:
            self._forget()
        has_moved = before is None or pulse.progress != before.progress
        self._progressed_at = time.monotonic() if has_moved else self._progressed_at
        ended = self._state.ended and pulse.ended and not has_moved
        error = "" if self._state.summary else self._state.error
        summary = self._state.summary
        if summary and has_moved:  # the next analysis may be minutes away
            summary = replace(summary, metadata=replace(summary.metadata, timestamp=_date(time.time())))
        self._state = replace(self._state, pulse=pulse, summary=summary, ended=ended, error=error)
        return pulse

    def _needs_check(self, pulse: Pulse) -> bool:
        summary = self._state.summary
        if summary is None or self._state.ended:
            return False
        if pulse.ended:  # a restart may come before the last analysis is done
            return self._checked is None or not self._checked.ended
        now, is_hung = time.monotonic(), summary.status == "hung"
        if is_hung and self._check_at is None and self._progressed_at > self._checked_at:
            self._check_at = now + PERIOD_SECONDS  # by when every rank has written that it has moved
        if self._check_at is not None:
            return now >= self._check_at and self._checks.allows(urgent=True)
        # A check just before a call can count as stuck tells exactly when the next one is needed.
        excesses = pulse.quiet_seconds - self._stuck_after, now - self._progressed_at - self._stuck_after
        is_near = not is_hung and min(map(abs, excesses)) < min(_NEAR_SECONDS, self._stuck_after / 2)
        is_open = (
            excesses[0] >= 0
            or pulse.has_silent
            or summary.status != "running"
            or len(summary.problems) > len(self._mismatches)
        )
        return (is_near or is_open) and self._checks.allows(urgent=is_near)

    def _check(self, pulse: Pulse) -> None:
        began, now, summary = time.process_time(), time.monotonic(), self._state.summary
        self._check_at = None
        try:
            run = self._follower.read(calls=False)
            problems = problems_of(run.job, channels_of(run.job), self._stuck_after)
        finally:
            self._checks.spend(time.process_time() - began)
        assert summary is not None
        assert isinstance(summary.metadata, RunMetadata)
        status, self._checked = status_of(run.job, problems, self._stuck_after), pulse
        if status == "running" and 0 < (waited := _longest_wait(run.job)) < self._stuck_after:
            self._check_at = now + self._stuck_after - waited + _MARGIN_SECONDS
        # A job's finish is left to the analysis too, so that it comes with the final figures.
        if run.folder != pulse.folder or (pulse.ended and status == "finished"):
            return
        notes = *run.remarks, *notes_on(run.job, problems, self._stuck_after), *run.faults
        notes = *notes, *filter(is_on_attempts, summary.notes)
        heard = max(map(last_heard, run.job.logs)) / 1e9
        metadata = replace(summary.metadata, notes=notes, timestamp=_date(heard))
        problems += () if any(own.kind == "mismatch" for own in problems) else self._mismatches
        summary = replace(summary, status=status, problems=problems, metadata=metadata)
        self._state = replace(self._state, summary=summary)
        self._checked_at = time.monotonic()

    def _needs_analysis(self, pulse: Pulse) -> bool:
        last, state = self._analysed, self._state
        if last is None or (pulse.ended, last.ended) == (True, False):
            return True
        has_news = (pulse.progress, pulse.ranks) != (last.progress, last.ranks) and self._wants_findings
        is_due = has_news or state.summary is None or pulse.ended != state.ended
        is_time = time.monotonic() >= self._analysis_began + _ANALYSIS_SECONDS and self._analyses.allows()
        return is_due and is_time

    def _take_analysis(self) -> None:
        result, cost = self._analyst.take()
        self._analyses.spend(cost)
        state, before = self._state, self._analysed
        if not isinstance(result, Result):
            self._state = replace(state, error=str(result))
            return
        if before is None or result.folder != before.folder:  # the job has restarted in the meantime
            return
        summary = result.summary
        self._mismatches = tuple(own for own in summary.problems if own.kind == "mismatch")
        if (newer := state.summary) and self._checked_at > self._analysis_began and not before.ended:
            summary = replace(summary, status=newer.status, problems=newer.problems, metadata=newer.metadata)
        is_last = state.pulse is not None and state.pulse.ended and state.pulse.progress == before.progress
        ended = before.ended and is_last and not result.is_alive
        self._state = State(state.pulse, summary, result.trend, state.analyses + 1, ended)


def _longest_wait(job: Job) -> float:
    """The seconds for which the oldest unfinished call has been under way."""
    starts = ((log, log.calls["start"][log.calls["end"] == 0]) for log in job.logs)
    return max((log.ran_since(int(own.min())) for log, own in starts if len(own)), default=0) / 1e9


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat()
