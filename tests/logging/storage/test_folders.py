"""Log folders as people bring them: copied from several hosts, renamed, nested, mixed or packed."""

import contextlib
import os
import shutil
import time

import pytest

from rankwise._common.errors import InputError
from rankwise.cli import main
from rankwise.logging._model.records import Identity
from rankwise.logging._storage.reader import read_run
from rankwise.logging._storage.start_up import start_up_log
from rankwise.logging._storage.writer import LogWriter
from support.cuda import report
from support.feed import Feed
from support.synthetic import Plan, simulate, write_run

OLD, NEW = "run-20240101-000000-000000-0000", "run-20240102-000000-000000-0000"


def write(folder, run, ranks, calls=1):
    for rank in ranks:
        feed = Feed(4)
        writer = LogWriter(folder, run, feed.recorder, Identity(rank, 4), 4)
        for _ in range(calls):
            feed.add(8, 1000)
        writer.close()
    return folder / run


def counts(folder):
    return {log.identity.rank: len(log.calls) for log in read_run(folder).job.logs}


@pytest.mark.parametrize("renamed", [False, True])
def test_hosts_folders_side_by_side_are_one_run(tmp_path, renamed):
    for host, ranks in (("node0", (0, 1)), ("node1", (2, 3))):
        write(tmp_path / host, OLD, ranks)
        newest = write(tmp_path / host, NEW, ranks, calls=2)
        if renamed:
            newest.rename(newest.with_name(f"crash-{host}"))
    assert counts(tmp_path) == dict.fromkeys(range(4), 2)
    [note] = report(tmp_path)["metadata"]["notes"]
    assert f"{NEW}, the newest of 2 runs" in note


def test_the_parent_of_a_log_folder_opens_beside_other_files(tmp_path):
    write(tmp_path / "outputs" / "logs", NEW, range(4))
    (tmp_path / "rank0.json").write_text('{"accuracy": 1}')
    assert (counts(tmp_path), report(tmp_path)["metadata"]["notes"]) == (dict.fromkeys(range(4), 1), [])


def test_a_renamed_run_that_does_not_name_itself_opens(tmp_path):
    write_run(tmp_path, simulate(Plan(steps=3))).rename(tmp_path / "last night")
    assert list(counts(tmp_path)) == [0, 1, 2, 3]


def test_files_of_another_run_are_left_out_and_named(tmp_path):
    run = write(tmp_path / "logs", NEW, (0, 1, 2))
    shutil.copytree(write(tmp_path / "other", OLD, [3]), run, dirs_exist_ok=True)
    assert list(counts(run)) == [0, 1, 2]
    assert read_run(run).faults == ["rank3.json is left out: it is from another run."]


def test_hosts_folders_of_different_runs_are_not_joined(tmp_path):
    write(tmp_path / "node0", OLD, (0, 1))
    write(tmp_path / "node1", NEW, (2, 3))
    assert list(counts(tmp_path)) == [2, 3]
    assert "the newest of 2 runs" in read_run(tmp_path).remarks[0]


@pytest.mark.parametrize("name", ["logs.tar.gz", "."])
def test_an_archive_must_be_unpacked(tmp_path, name):
    (tmp_path / "logs.tar.gz").touch()
    with pytest.raises(InputError, match=r"(?i)unpack it"):
        read_run(tmp_path / name)


@pytest.mark.parametrize("name", ["absent", "."])
def test_without_logs_the_error_says_what_opens_one(tmp_path, name):
    with pytest.raises(
        InputError, match=r"joins a process group, trains, .*DataLoader.*imported torch.*configure\(log_dir="
    ):
        read_run(tmp_path / name)


def time_out_in_start_up(folder, ranks, host=""):
    with contextlib.suppress(TimeoutError), contextlib.ExitStack() as starting:
        for rank in ranks:
            starting.enter_context(start_up_log(folder, Identity(rank, 4, host), ""))
        time.sleep(1.1)
        raise TimeoutError


def test_a_failed_start_is_reported_in_place_of_older_runs_and_older_starts(tmp_path, monkeypatch):
    write(tmp_path, OLD, range(4))
    with monkeypatch.context() as yesterday:
        yesterday.setattr(time, "time_ns", lambda now=time.time_ns: now() - 86_400 * 10**9)
        time_out_in_start_up(tmp_path, [2])
    time_out_in_start_up(tmp_path, [0, 1, 3])
    assert [(own["kind"], own["ranks"]) for own in report(tmp_path)["problems"]] == [("start_up", [2])]


def test_a_host_whose_clock_is_behind_is_not_blamed_for_a_stuck_start(tmp_path, monkeypatch):
    with monkeypatch.context() as behind:
        behind.setattr(time, "time_ns", lambda now=time.time_ns: now() - 60 * 10**9)
        time_out_in_start_up(tmp_path, [0, 1], "node-a")
    time_out_in_start_up(tmp_path, [3], "node-b")
    for path in tmp_path.iterdir():
        os.utime(path)
    assert [(own["kind"], own["ranks"]) for own in report(tmp_path)["problems"]] == [("start_up", [2])]


def test_a_start_that_succeeds_leaves_no_file(tmp_path):
    with start_up_log(tmp_path, Identity(0, 4), ""):
        deadline = time.monotonic() + 30
        while not any(tmp_path.glob("*.json")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("delay", "fail_on", "status"), [(0, "finding", 0), (30, "finding", 3), (30, "problem", 0)]
)
def test_the_report_opens_with_the_run_and_fails_as_asked(tmp_path, capsys, delay, fail_on, status):
    write_run(tmp_path, simulate(Plan(delays={2: lambda _: delay})))
    assert main(["report", str(tmp_path), "--fail-on", fail_on]) == status
    assert capsys.readouterr().out.startswith("A job on 4 ranks: finished. Started 202")
