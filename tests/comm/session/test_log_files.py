"""Log files of real jobs that finish, hang, crash and are killed."""

import os
import resource
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch

import rankwise.comm as dist
from rankwise.logging import load
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.summary import plain
from rankwise.logging._storage.reader import read_run

STRANGER = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
loader = torch.utils.data.DataLoader(range(6), batch_size=2, num_workers=1, multiprocessing_context="fork")
for batch in loader:
    dist.all_reduce(batch)
time.sleep(0.2 * dist.get_rank())  # so rank 0 reaches its exit with this call in flight
work = dist.all_reduce(torch.ones(1), async_op=True)
"""

FAMILY = """
import multiprocessing, torch, torch.distributed as dist

def train():
    weight = torch.ones(1, requires_grad=True)
    for _ in range(10):
        weight.sum().backward()

def rank(number):
    train()
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=number, world_size=2)
    dist.barrier()
    int("sk-SECRET-1")  # SECRET

torch.multiprocessing.start_processes(rank, nprocs=2, join=False, start_method="fork")
for child in multiprocessing.active_children():
    child.join()
train()
"""


def report(folder, stuck_after=10.0):
    run = read_run(folder, stuck_after)
    return plain(summary_of(run, analyse(run.job, stuck_after)))


def eventually(folder, ready, stuck_after=1.0):
    """Ranks arrive and write their logs at their own pace, so `ready` must state the whole outcome."""
    deadline, last = time.monotonic() + 30, None
    while time.monotonic() < deadline:
        if len(list(folder.glob("run-*/rank*.json"))) and ready(last := report(folder, stuck_after)):
            return last
        time.sleep(0.1)
    pytest.fail(f"the report never became as expected: {last and last['problems']}")


def findings(summary):
    return [(problem["kind"], problem["ranks"]) for problem in summary["problems"]]


def names_only(rank, words):
    return lambda summary: (
        findings(summary) == [("missing", [rank])] and words in summary["problems"][0]["message"]
    )


def begin(folder, **settings):
    dist.configure(log_dir=folder, **settings)
    dist.init_distributed(verbose=False)
    for _ in range(3):
        dist.all_reduce(torch.ones(4))


def started(fresh_ranks, size, folder, then):
    job = fresh_ranks(size)
    job.run(begin, folder)
    job.send(lambda: then(dist.get_rank()))
    return job


def test_a_program_that_never_imports_us_is_logged_under_torchrun(tmp_path):
    (tmp_path / "stranger.py").write_text(STRANGER)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = {**os.environ, "RANKWISE_LOG_DIR": "logs", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*command, "--nproc-per-node=2", "stranger.py"],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr.decode()
    files = sorted(path.name for path in (tmp_path / "logs").glob("*/*"))
    assert files == [f"rank{rank}.{suffix}" for rank in (0, 1) for suffix in ("calls", "json", "stacks")]
    summary = report(tmp_path / "logs")
    rows = summary["summary"]["all_reduce"]
    assert {size: row["count"] for size, row in rows.items()} == {4: 2, 16: 6}
    assert rows[16]["untimed"] == 0
    assert (summary["status"], summary["metadata"]["script"]) == ("finished", "stranger.py")
    assert set(load(tmp_path / "logs")["site"]) == {"stranger.py:6 in <module>", "stranger.py:8 in <module>"}
    assert (summary["problems"], summary["metadata"]["notes"]) == ([], [])
    assert summary["straggler_analysis"]["all_reduce"][16]["count"] == 6


def test_the_job_is_found_among_logs_of_its_parent_and_of_its_ranks_and_holds_no_secret(tmp_path):
    (tmp_path / "family.py").write_text(FAMILY)
    env = {**os.environ, "RANKWISE_LOG_DIR": "logs", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "family.py"], cwd=tmp_path, env=env, check=True, timeout=200)
    run = read_run(tmp_path / "logs")
    assert [log.stack[-1] for log in run.job.logs] == ['family.py:13 in rank: int("...")'] * 2
    [remark] = run.remarks
    assert remark.count("run-") == 3
    assert not [path for path in tmp_path.glob("logs/*/*") if b"SECRET" in path.read_bytes()]


def test_no_fault_of_ours_can_break_import_torch(monkeypatch, caplog):
    from rankwise._autoload import load as autoload

    monkeypatch.setitem(sys.modules, "rankwise.comm", None)  # importing it now fails
    monkeypatch.delenv("RANKWISE_LOG_DIR", raising=False)
    autoload()
    assert not caplog.records
    monkeypatch.setenv("RANKWISE_LOG_DIR", "logs")
    autoload()
    assert "logging could not start" in caplog.text


def test_files_stay_bounded_keep_whole_totals_and_never_mix_runs(fresh_ranks, tmp_path):
    def run():
        begin(tmp_path, window=20)
        dist.reset_log()
        for _ in range(100):
            dist.barrier()
        dist.destroy_process_group()
        dist.init_distributed(verbose=False)
        dist.broadcast(torch.ones(1), 0)
        dist.destroy_process_group()

    fresh_ranks(1).run(run)
    first, second = sorted(tmp_path.iterdir())
    assert (first / "rank0.calls").stat().st_size == 108 + 20 * 76
    assert {name: rows[min(rows)]["count"] for name, rows in report(first)["summary"].items()} == {
        "all_reduce": 3,
        "barrier": 100,
    }
    assert load(first)["number"].tolist() == list(range(83, 103))
    newest = report(tmp_path)
    assert list(newest["summary"]) == ["broadcast"]
    assert f"{second.name}, the newest of 2 runs" in newest["metadata"]["notes"][0]


def test_an_absent_rank_is_named_with_its_place_while_the_job_hangs_and_after_sigkill(fresh_ranks, tmp_path):
    def load_next_batch():
        time.sleep(600)

    def then(rank):
        pair = dist.new_group([1, 2])
        if rank == 2:
            load_next_batch()
        if rank == 1:
            dist.barrier(pair)
        dist.all_reduce(torch.ones(4))

    job = started(fresh_ranks, 3, tmp_path, then)
    eventually(tmp_path, names_only(2, "load_next_batch"))
    assert findings(report(tmp_path, stuck_after=600)) == []
    for process in job.processes:
        os.kill(process.pid, signal.SIGSTOP)  # so that none outlives another and sees an error
    job.close()
    killed = report(tmp_path, stuck_after=600)
    assert findings(killed) == [("missing", [2])]
    assert Counter(load(tmp_path)["timing"])["unfinished"] == 2


def test_a_cycle_across_groups_is_a_deadlock(fresh_ranks, tmp_path):
    def then(rank):
        groups = [dist.new_group([member, (member + 1) % 3]) for member in range(3)]
        dist.all_reduce(torch.ones(1), group=groups[rank])

    started(fresh_ranks, 3, tmp_path, then)
    summary = eventually(tmp_path, lambda summary: findings(summary) == [("deadlock", [0, 1, 2])])
    assert summary["problems"][0]["op"] == "all_reduce"


def test_two_ranks_that_both_receive_first_are_a_deadlock(fresh_ranks, tmp_path):
    started(fresh_ranks, 2, tmp_path, lambda rank: dist.recv(torch.ones(1), 1 - rank))
    summary = eventually(tmp_path, lambda summary: findings(summary) == [("deadlock", [0, 1])])
    assert "recv #0 from rank 1" in summary["problems"][0]["message"]


def test_a_different_operation_is_a_mismatch_of_the_minority(fresh_ranks, tmp_path):
    started(
        fresh_ranks, 3, tmp_path, lambda rank: dist.barrier() if rank == 1 else dist.all_reduce(torch.ones(4))
    )
    summary = eventually(tmp_path, lambda summary: findings(summary) == [("mismatch", [1])])
    assert "the operation of call #3" in summary["problems"][0]["message"]


def test_a_size_mismatch_is_found_though_gloo_aborts_on_it(fresh_ranks, tmp_path):
    def then(rank):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for _ in range(300):
            dist.all_reduce(torch.ones(4))
        dist.all_reduce(torch.ones(4000 if rank == 2 else 4))

    started(fresh_ranks, 3, tmp_path, then)
    summary = eventually(tmp_path, lambda summary: findings(summary) == [("mismatch", [2])])
    assert "16,000 bytes" in summary["problems"][0]["message"]


def test_a_killed_rank_is_the_one_root_cause_of_the_others_errors(fresh_ranks, tmp_path):
    def then(rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(4))

    started(fresh_ranks, 3, tmp_path, then)
    eventually(tmp_path, names_only(1, "was killed or crashed"), 600)


def test_a_message_to_a_rank_that_is_already_dead_names_it(fresh_ranks, tmp_path):
    def then(rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while not (tmp_path / "dead").exists():
            time.sleep(0.01)
        dist.recv(torch.ones(4), 1)

    started(fresh_ranks, 2, tmp_path, then).processes[1].join(60)
    (tmp_path / "dead").touch()
    eventually(tmp_path, lambda summary: findings(summary) == [("missing", [1])], 600)


@pytest.mark.parametrize("fault", ["the folder is a file", "the disk is full", "the files are truncated"])
def test_trouble_with_the_disk_costs_at_most_one_warning(fresh_ranks, tmp_path, fault):
    def run():
        import logging

        warnings, handler = [], logging.Handler()
        handler.emit = lambda record: warnings.append(record.getMessage())
        logging.getLogger("rankwise").addHandler(handler)
        if fault == "the folder is a file":
            (tmp_path / "logs").touch()
        if fault == "the disk is full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        begin(tmp_path / "logs")
        for _ in range(2):
            for path in tmp_path.glob("logs/*/*.calls") if fault == "the files are truncated" else ():
                os.truncate(path, 0)
            for _ in range(100):
                dist.barrier()
            dist.new_group([0]).barrier().wait()  # a new group is written out at once
            time.sleep(0.05)
        dist.destroy_process_group()
        return warnings, dist.get_comm_operation_count()

    [(warnings, count)] = fresh_ranks(1).run(run)
    assert count == 205
    assert len(warnings) == (fault != "the files are truncated")
    assert all("Training goes on" in warning for warning in warnings)
