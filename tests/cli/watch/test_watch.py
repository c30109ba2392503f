"""`rankwise watch` as a command: on real jobs that hang, recover and restart, and on stored logs."""

import contextlib
import dataclasses
import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rankwise.cli import _watch, main
from support.launcher import alive, wait_until
from support.synthetic import Plan, simulate, write_run
from support.watching import Watch, start, work

SLOW = Plan(delays={2: lambda _: 40}, delays_in="input")


@pytest.fixture
def watch(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(contextlib.closing(Watch(tmp_path, *arguments)))


def status_in(path):
    samples = [own for family in text_string_to_metric_families(path.read_text()) for own in family.samples]
    return [own.labels["status"] for own in samples if own.name == "rankwise_status" and own.value]


@pytest.mark.slow
def test_a_hang_and_its_end_are_announced_once_and_a_restart_is_followed(tmp_path, watch, fresh_ranks):
    logs, metrics, hang = tmp_path / "logs", tmp_path / "job.prom", tmp_path / "hang"
    flags = ["--json", "--stuck-after", 2, "--prometheus", metrics, "--exec", "cat >> alerts"]
    watching = watch(logs, *flags)
    watching.until(lambda: "does not exist yet" in watching.errors(), "the wait for a job")
    assert status_in(metrics) == ["waiting"]

    def changes():
        """Of the status, from the first hang on. A busy machine may give these ranks a finding as well."""
        seen = [json.loads(line) for line in watching.lines()]
        pairs = [(own["status"], own["metadata"]["run"]) for own in seen]
        kept = [
            now
            for now, before in zip(pairs, [None, *pairs], strict=False)
            if now != before or now[0] == "hung"
        ]
        return [status for status, run in kept if run != str(logs)]

    first = fresh_ranks(2)
    first.run(start, logs)
    first.send(work, tmp_path)
    watching.until(lambda: changes() == ["running"], "the job")
    hang.touch()
    watching.until(lambda: "hung" in changes() and status_in(metrics) == ["hung"], "the hang")
    hang.unlink()
    watching.until(lambda: changes() == ["running", "hung", "running"], "its end")

    first.close()
    watching.until(lambda: "to restart" in watching.errors(), "the job's death")
    second = fresh_ranks(2)
    second.run(start, logs)
    second.send(work, tmp_path)
    watching.until(lambda: len(changes()) == 5, "the second run")
    (tmp_path / "stop").touch()
    assert watching.process.wait(60) == 0, watching.errors()

    assert changes() == ["running", "hung", "running", "failed", "running", "finished"]
    assert status_in(metrics) == ["finished"]
    alerts = [json.loads(line) for line in (tmp_path / "alerts").read_text().splitlines()]
    (problems,) = [alert["problems"] for alert in alerts if alert["status"] == "hung"]
    assert [(own["kind"], own["ranks"]) for own in problems] == [("missing", [1])]


def test_fail_on_ends_the_watch_at_a_hang_once_the_command_has_run(tmp_path, watch, fresh_ranks):
    (tmp_path / "hang").touch()
    job = fresh_ranks(2)
    job.run(start, tmp_path / "logs")
    job.send(work, tmp_path)
    watching = watch(
        "logs", "--stuck-after", 1, "--fail-on", "problem", "--exec", "sleep .3; echo sent; exit 7"
    )
    assert watching.process.wait(60) == 3
    assert "hung" in watching.lines()[-1]
    assert "Rank 1" in watching.lines()[-1]
    assert watching.errors() == "sent\nrankwise watch: the --exec command ended with status 7.\n"
    assert job.alive


@pytest.mark.parametrize(
    ("plan", "fail_on", "status"), [(SLOW, "finding", 3), (SLOW, "problem", 0), (Plan(), "finding", 0)]
)
def test_fail_on_judges_a_finished_run_as_report_does(tmp_path, capsys, plan, fail_on, status):
    run = str(write_run(tmp_path, simulate(plan)))
    assert main(["watch", run, "--json", "--fail-on", fail_on]) == status
    (line,) = capsys.readouterr().out.splitlines()
    assert main(["report", run, "--json", "--fail-on", fail_on]) == status
    assert json.loads(line) == json.loads(capsys.readouterr().out)


def test_text_from_a_log_reaches_neither_the_shell_nor_the_terminal(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    host = "'\"$(touch a)`touch a`;touch a\x1b[2J"
    logs = [
        dataclasses.replace(log, identity=dataclasses.replace(log.identity, host=host))
        for log in simulate(SLOW)
    ]
    assert main(["watch", str(write_run(tmp_path, logs)), "--exec", "cat > given; env > variables"]) == 0
    printed = capfd.readouterr().out
    assert "touch a\\x1b[2J" in printed
    assert "\x1b" not in printed
    assert host in json.loads(Path("given").read_text())["findings"][0]["message"]
    assert "touch a" not in Path("variables").read_text()
    assert not Path("a").exists()


def test_a_run_left_by_an_earlier_job_does_not_fail_the_next(tmp_path, watch):
    write_run(tmp_path / "logs", simulate(SLOW))
    watching = watch("logs", "--fail-on", "finding", "--exec", "touch ran")
    watching.until(lambda: "had already ended" in watching.errors(), "the old run")
    write_run(tmp_path / "next", simulate(Plan())).rename(tmp_path / "logs/run-20260102-000000-000000-0000")
    assert watching.process.wait(60) == 0
    assert "run-20260102" in watching.lines()[-1]
    assert not (tmp_path / "ran").exists()


def test_an_earlier_run_counts_if_no_other_follows(tmp_path, monkeypatch):
    monkeypatch.setattr(_watch, "_AFTER_OLD_RUN_SECONDS", 0.3)
    write_run(tmp_path, simulate(SLOW))
    assert main(["watch", str(tmp_path), "--fail-on", "finding"]) == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_watch(watch, number):
    watching = watch("logs")
    watching.until(watching.errors, "its start")
    children = psutil.Process(watching.process.pid).children()
    assert children
    os.kill(watching.process.pid, number)
    wait_until(lambda: not alive(children), "its analysis to end")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["file/logs"], "file is a file"),
        (["logs", "--prometheus", "file/job.prom"], "Cannot write file/job.prom"),
    ],
)
def test_a_path_that_cannot_work_is_refused_at_once(tmp_path, capsys, monkeypatch, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    assert main(["watch", *arguments]) == 1
    assert complaint in capsys.readouterr().err
