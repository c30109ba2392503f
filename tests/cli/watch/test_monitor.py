"""Jobs whose logs look as if they had ended, and a large job's budget of CPU time."""

import contextlib
import os
import signal
import time

import pytest

from rankwise.cli._watch.monitor import Budget, Monitor
from support.launcher import wait_until
from support.watching import start, work


@pytest.fixture
def job(tmp_path, fresh_ranks):
    ranks = fresh_ranks(1)
    ranks.run(start, tmp_path / "logs")
    ranks.send(work, tmp_path)
    return ranks


def first_state(tmp_path, condition):
    with contextlib.closing(Monitor(tmp_path / "logs", 1)) as monitor:
        return wait_until(lambda: condition(state := monitor.next()) and state, "that state")


@pytest.mark.skipif(not os.environ.get("RANKWISE_THOROUGH"), reason="slow: set RANKWISE_THOROUGH=1")
def test_a_job_whose_ranks_are_all_frozen_has_not_ended(tmp_path, job):
    os.kill(job.processes[0].pid, signal.SIGSTOP)
    state = first_state(tmp_path, lambda state: state.ended or (state.analyses > 2 and state.pulse.ended))
    assert not state.ended
    assert "Not responding: rank 0." in state.summary.notes


def test_a_wrong_clock_is_named(tmp_path, job, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + 3600 * 10**9)
    assert "this machine's clock" in first_state(tmp_path, lambda state: state.error).error


def test_only_an_urgent_look_may_draw_on_the_reserve(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: now)
    now, budget = 0, Budget(share=0.1, reserve=2)
    budget.spend(1)
    assert (budget.allows(), budget.allows(urgent=True)) == (False, True)
    budget.spend(2)
    assert not budget.allows(urgent=True)
    now = 31
    assert budget.allows()
