"""Logs on a file system that is slow, fails or stops answering."""

import time
from collections import Counter

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import rankwise.comm as dist
from rankwise.logging._storage.reader import read_run
from support.faulty_fs import mounted


@pytest.fixture
def shared(tmp_path):
    with mounted(tmp_path) as folders:
        if folders is None:
            pytest.skip("needs FUSE: the fuse3 package, and access to /dev/fuse")
        yield folders


def begin(folder):
    dist.configure(log_dir=folder)
    dist.init_distributed(verbose=False)


def calls(count, pause=0.0):
    for _ in range(count):
        dist.all_reduce(torch.ones(1))
        time.sleep(pause)


def logged(folder, count):
    """Waits until the files hold that many calls."""
    while not any(folder.glob("*/rank0.json")) or len(read_run(folder).job.logs[0].calls) < count:
        time.sleep(0.05)
    return read_run(folder)


def operations(control, since=0):
    lines = [line.split() for line in (control / "operations").read_text().splitlines()[since:]]
    return Counter(name for name, _ in lines), sum(int(size) for _, size in lines)


def test_a_steady_run_creates_no_files_and_an_idle_one_writes_next_to_nothing(fresh_ranks, shared):
    (mount, backing, control), job = shared, fresh_ranks(1)
    job.run(begin, mount)
    job.run(calls, 1)
    logged(backing, 1)
    start = operations(control)[0].total()
    job.run(calls, 100, 0.02)
    logged(backing, 101)
    assert operations(control, start)[0].keys() == {"write"}
    while True:  # it writes its stack once it has been quiet for a second
        start, began = operations(control)[0].total(), time.monotonic()
        time.sleep(1.5)
        counts, nbytes = operations(control, start)
        assert counts.keys() <= {"write"}
        if counts and nbytes / (time.monotonic() - began) < 1000:
            break


def test_failed_writes_lose_nothing_once_they_succeed_again(fresh_ranks, shared):
    (mount, backing, control), job = shared, fresh_ranks(1)
    (control / "flaky").touch()
    job.run(begin, mount)
    job.run(calls, 150, 0.02)
    (control / "flaky").unlink()
    logged(backing, 150)
    job.close()
    run = read_run(backing)
    assert (run.faults, run.job.logs[0].calls["number"].tolist()) == ([], list(range(150)))


@pytest.mark.parametrize("from_the_start", [True, False])
@pytest.mark.slow
def test_a_stalled_folder_stalls_neither_training_nor_its_exit(fresh_ranks, shared, from_the_start):
    (mount, _, control), job = shared, fresh_ranks(1)
    if from_the_start:
        (control / "stall").touch()
    job.run(begin, mount)
    (control / "stall").touch()
    job.run(calls, 100, 0.01)
    job.run(dist.destroy_process_group)
    job.run(lambda: __import__("atexit")._run_exitfuncs())
    (control / "stall").unlink()


def test_a_stalled_folder_keeps_no_finished_calls_tensor_alive(fresh_ranks, shared):
    def run():
        time.sleep(1.0)  # the writer is stuck by now, though not yet for long
        tensor = torch.ones(4)
        storage = StorageWeakRef(tensor.untyped_storage())
        torch.distributed.all_reduce(tensor, async_op=True)
        del tensor
        deadline = time.monotonic() + 20
        while not storage.expired() and time.monotonic() < deadline:
            time.sleep(0.01)
        return storage.expired()

    (mount, _, control), job = shared, fresh_ranks(1)
    job.run(begin, mount)
    (control / "stall").touch()
    try:
        assert job.run(run) == [True]
    finally:
        (control / "stall").unlink()
