"""Whatever goes wrong, every rank raises and the earlier files stay."""

import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time

import psutil
import pytest
import torch

import rankwise.comm as dist
from rankwise.analyzer import DataAnalyzer, DistributedDataAnalyzer, IndexedDataset
from rankwise.analyzer._distributed import communicator
from rankwise.analyzer._map import workers
from rankwise.analyzer._storage import format as pair_format
from rankwise.analyzer._storage import staging
from support.analyzer import (
    add_up,
    expected_index,
    expected_total,
    metrics,
    outcome,
    same,
    start_method,
    tree,
    unflushed,
)

GOOD = metrics(m=same, total=(add_up,))


def files_for(count):
    values = list(range(count))
    return expected_index("m", values, distributed=False) | expected_total("total", [sum(values)])


@pytest.fixture
def earlier(tmp_path):
    """The contents of `tmp_path` after a good run."""
    DataAnalyzer(torch.arange(5), save_path=tmp_path, **GOOD).run_map_reduce()
    return tree(tmp_path)


def attempt(analyzer, folder, function, threads, count=16):
    options = {"num_threads": threads, "batch_size": 2, "save_path": folder}
    with start_method("fork"):
        result = outcome(
            analyzer(torch.arange(count), **options, **metrics(total=(add_up,), m=function)).run_map_reduce
        )
    assert not multiprocessing.active_children()
    return result


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")
        self.lock = threading.Lock()


def choke_on_thirteen(batch):
    if 13 in batch:
        raise Unpicklable("bad", "token")
    return batch


@pytest.mark.parametrize("analyzer", [DataAnalyzer, DistributedDataAnalyzer])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_metric_that_raises_in_one_worker_raises_on_every_rank(ranks, tmp_path, earlier, analyzer, threads):
    for kinds, message in ranks(2).run(attempt, analyzer, tmp_path, choke_on_thirteen, threads):
        assert "RuntimeError" in kinds
        assert "Metric 'm' failed on samples 12 to 13" in message
        assert "in choke_on_thirteen" in message
        assert "Unpicklable: bad token" in message
    assert tree(tmp_path) == earlier


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failure_stops_ranks_and_workers_that_have_hours_to_go(ranks, tmp_path, threads):
    def fail_or_dawdle(batch):
        assert batch[0] > 0
        time.sleep(0.01 if threads == 1 else 3600)
        return batch

    for _, message in ranks(2).run(
        attempt, DistributedDataAnalyzer, tmp_path, fail_or_dawdle, threads, 10**6
    ):
        assert "Metric 'm' failed on samples 0 to 1" in message


@pytest.mark.parametrize(
    ("die", "complaint"),
    [
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            "killed by signal 9 (Killed) while it mapped samples 12 to 15",
        ),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "killed by signal 15 (Terminated)"),
        (lambda: os._exit(0), "exited with status 0 while it mapped samples 12 to 15"),
        (lambda: sys.exit(3), "SystemExit: 3"),
    ],
)
def test_a_worker_that_dies_is_an_error_on_every_rank(ranks, tmp_path, earlier, die, complaint):
    def deadly(batch):
        return die() if 13 in batch else batch

    for _, message in ranks(2).run(attempt, DistributedDataAnalyzer, tmp_path, deadly, 2):
        assert complaint in message
    assert tree(tmp_path) == earlier


def test_a_failed_run_map_keeps_the_earlier_parts_and_marks_them(tmp_path):
    options = {"dataset": torch.arange(16), "num_threads": 2, "save_path": tmp_path}
    DataAnalyzer(**options, **metrics(m=torch.neg)).run_map()
    before = tree(tmp_path)
    with pytest.raises(RuntimeError, match="Metric 'm' failed on sample 13"):
        DataAnalyzer(**options, **metrics(m=choke_on_thirteen)).run_map()
    assert tree(tmp_path) == before | {f"m/worker0_thread{thread}/unfinished": b"" for thread in (0, 1)}


def analyze_with_stuck_forks(folder, stuck):
    """The first `stuck` children never leave fork(). Only they are given up on, not a slow one."""
    forks, await_start = [], workers._await_start

    def impatient(processes):
        workers._FORK_SECONDS = 0.05 if len(forks) - len(processes) < stuck else 60
        await_start(processes)

    workers._await_start = impatient
    os.register_at_fork(
        before=lambda: forks.append(None), after_in_child=lambda: len(forks) <= stuck and time.sleep(120)
    )
    analyzer = DataAnalyzer(torch.arange(9), num_threads=2, save_path=folder, **GOOD)
    with start_method("fork"):
        return outcome(analyzer.run_map_reduce), len(forks), multiprocessing.active_children()


def test_a_worker_that_never_leaves_fork_is_replaced(fresh_ranks, tmp_path):
    assert fresh_ranks(1).run(analyze_with_stuck_forks, tmp_path, 1) == [(None, 4, [])]
    assert tree(tmp_path) == files_for(9)


def test_forks_that_are_always_stuck_are_an_error_with_advice(fresh_ranks, tmp_path):
    [((_, message), forks, children)] = fresh_ranks(1).run(analyze_with_stuck_forks, tmp_path, 99)
    assert "set_start_method('spawn')" in message
    assert (forks, children, tree(tmp_path)) == (6, [], {})


def test_workers_end_when_their_rank_is_killed(fresh_ranks, tmp_path):
    def linger(batch):
        (tmp_path / f"{os.getpid()}.pid").touch()
        time.sleep(120)

    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def eventually(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    job = fresh_ranks(1)
    job.run(lambda: setattr(tempfile, "tempdir", str(tmp_path)))
    job.send(attempt, DataAnalyzer, tmp_path, linger, 2)
    eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    [scratch] = tmp_path.glob("rankwise-map-*")
    job.processes[0].kill()
    eventually(lambda: not any(running(int(path.stem)) for path in tmp_path.glob("*.pid")))
    assert not scratch.exists()


def test_a_disk_that_takes_no_more_is_an_error_on_every_rank(ranks, tmp_path, earlier):
    def cramped():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            return attempt(DistributedDataAnalyzer, tmp_path, same, 1, 1000)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    for kinds, message in ranks(2).run(cramped):
        assert "OSError" in kinds
        assert f"File too large, while writing to {tmp_path}" in message
    assert tree(tmp_path) == earlier


def test_a_write_that_fails_at_any_step_is_an_error_on_every_rank(ranks, tmp_path, earlier):
    def fail_at(step):
        steps, write = itertools.count(), pair_format._write

        def faulty(*arguments):
            if next(steps) == step:
                raise OSError(errno.ENOSPC, "No space left on device")
            write(*arguments)

        with unflushed(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(pair_format, "_write", faulty)
            patch.setattr(communicator, "_CHUNK_BYTES", 64)
            return outcome(DataAnalyzer(torch.arange(9), save_path=tmp_path, **GOOD).run_map_reduce)

    for step in itertools.count():
        outcomes = ranks(2).run(fail_at, step)
        if outcomes == [None, None]:
            break
        assert all("No space left" in message for _, message in outcomes)
        assert tree(tmp_path) == earlier
    assert step > 20
    assert tree(tmp_path) == files_for(9)


def killed_at(step, folder, one_step_swap):
    """Run an analysis in a fork that is killed before its step-th change to the disk. True if it finished."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    steps = itertools.count()

    def mortal(function):
        def call(*arguments, **keywords):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return call

    try:
        staging._exchange = mortal(staging._exchange if one_step_swap else lambda *folders: False)
        pair_format._write, os.rename, shutil.rmtree = map(
            mortal, (pair_format._write, os.rename, shutil.rmtree)
        )
        with unflushed():
            DataAnalyzer(torch.arange(9), save_path=folder, **GOOD).run_map_reduce()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("one_step_swap", [True, False], ids=["exchange", "two renames"])
@unflushed()
def test_a_kill_at_any_step_leaves_each_metric_whole(fresh_ranks, tmp_path, one_step_swap):
    def of(files, name):
        return {path: content for path, content in files.items() if path.startswith(f"{name}/")}

    job, notes = fresh_ranks(1), {"m/notes.txt": b"mine"}
    old, new = files_for(5) | notes, files_for(9) | notes
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / "notes.txt").write_bytes(b"mine")
    for step in itertools.count():
        DataAnalyzer(torch.arange(5), save_path=tmp_path, **GOOD).run_map_reduce()
        assert tree(tmp_path) == old, "the next run clears up"
        [status] = job.run(killed_at, step, tmp_path, one_step_swap)
        if status != -signal.SIGKILL:
            break
        found = tree(tmp_path)
        for name in ("m", "total"):
            if not one_step_swap and not of(found, name):
                assert list(of(found, f".{name}.rankwise-old").values()) != []
            else:
                assert of(found, name) in (of(old, name), of(new, name))
    assert (status, tree(tmp_path)) == (0, new)
    assert step > 20


def test_metrics_already_in_place_are_taken_back_if_a_later_one_cannot_be(tmp_path, earlier, monkeypatch):
    def exchange(first, second, real=staging._exchange):
        if second.name == "total":
            raise OSError(16, "Device or resource busy", str(second))
        return real(first, second)

    monkeypatch.setattr(staging, "_exchange", exchange)
    with pytest.raises(OSError, match="busy"):
        DataAnalyzer(
            torch.arange(9), save_path=tmp_path, **metrics(new=same, m=same, total=(add_up,))
        ).run_map_reduce()
    assert tree(tmp_path) == earlier


def test_a_new_run_replaces_its_own_files_and_keeps_all_else(tmp_path, earlier):
    (tmp_path / "m").rename(tmp_path / "elsewhere")
    (tmp_path / "m").symlink_to("elsewhere")
    (tmp_path / "m" / "plots").mkdir()
    (tmp_path / "m" / "plots" / "a.png").write_bytes(b"mine")
    (tmp_path / "m" / "link").symlink_to("plots")
    (tmp_path / "m").chmod(0o750)
    reader = IndexedDataset(tmp_path / "m" / "m_sample_to_metric")
    DataAnalyzer(torch.arange(9), save_path=tmp_path, **metrics(m=(add_up,))).run_map_reduce()
    names = sorted(path.name for path in (tmp_path / "elsewhere").iterdir())
    assert names == ["link", "m_metric_value.bin", "m_metric_value.idx", "plots"]
    assert (tmp_path / "m" / "link" / "a.png").read_bytes() == b"mine"
    assert (tmp_path / "m").stat().st_mode & 0o777 == 0o750
    assert [row.item() for row in reader] == [0, 1, 2, 3, 4]


def test_two_runs_into_one_folder_take_turns(ranks, tmp_path):
    def alone():
        group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
        for _ in range(10):
            DataAnalyzer(torch.arange(5 + dist.get_rank()), save_path=tmp_path, **GOOD).run_map_reduce(group)

    ranks(2).run(alone)
    assert tree(tmp_path) in (files_for(5), files_for(6))


def test_two_hosts_that_write_at_once_each_leave_whole_files(tmp_path, monkeypatch):
    steps, write = itertools.count(), pair_format._write

    def interrupted(*arguments):
        if next(steps) == 5:
            with monkeypatch.context() as other:
                other.setattr("socket.gethostname", lambda: "other")
                DataAnalyzer(torch.arange(5), save_path=tmp_path, **GOOD).run_map_reduce()
            assert {name: tree(tmp_path)[name] for name in files_for(5)} == files_for(5)
        write(*arguments)

    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # as between two hosts on NFS
    monkeypatch.setattr(pair_format, "_write", interrupted)
    (abandoned := tmp_path / ".m.rankwise-new-0").mkdir()
    os.utime(abandoned, (0, 0))
    DataAnalyzer(torch.arange(9), save_path=tmp_path, **GOOD).run_map_reduce()
    assert tree(tmp_path) == files_for(9)
    assert not abandoned.exists()
