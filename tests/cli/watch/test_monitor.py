"""Jobs whose logs look as if they had ended, and a large job's budget of CPU time."""

import contextlib
import os
import signal
import time

import pytest

from rankwise._common import process
from rankwise.cli._watch.monitor import Budget, Monitor
from rankwise.logging._storage.live import LiveFile
from rankwise.logging._storage.liveness import Liveness
from rankwise.logging._storage.reader import read_run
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
def test_a_suspended_job_has_neither_ended_nor_hung(tmp_path, job):
    os.kill(job.processes[0].pid, signal.SIGSTOP)
    state = first_state(tmp_path, lambda state: state.ended or (state.analyses > 2 and state.pulse.ended))
    assert not state.ended
    assert (state.summary.status, state.summary.notes) == ("running", ("Suspended: the process.",))


@pytest.mark.parametrize("seconds", [3600, -3600])
@pytest.mark.slow
def test_no_verdict_rests_on_the_clock_of_another_host(tmp_path, job, monkeypatch, seconds):
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + seconds * 10**9)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + seconds)
    monkeypatch.setattr(process, "pid_space", lambda: "another host")
    assert read_run(tmp_path / "logs").job.logs[0].status == "running"
    assert first_state(tmp_path, lambda state: state.summary).summary.status == "running"
    if seconds < 0:
        job.close()
        assert read_run(tmp_path / "logs").job.logs[0].status == "died"


def test_time_in_which_the_watch_did_not_run_is_no_silence(tmp_path, monkeypatch):
    LiveFile(tmp_path / "rank0.live", 0, is_local=True).write({}, 0)
    monkeypatch.setattr(time, "monotonic", lambda: now)
    now, path, silent = 0, tmp_path / "rank0.json", []
    liveness = Liveness(10)
    for now in (0, 1, 100, *range(101, 109)):
        liveness.listen([path])
        silent += [now] * liveness.is_silent(liveness.heard[path])
    assert 105 <= silent[0] <= 108


def test_only_an_urgent_look_may_draw_on_the_reserve(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: now)
    now, budget = 0, Budget(share=0.1, reserve=2)
    budget.spend(1)
    assert (budget.allows(), budget.allows(urgent=True)) == (False, True)
    budget.spend(2)
    assert not budget.allows(urgent=True)
    now = 31
    assert budget.allows()
