"""Real processes that leak, are killed, crash and resume, and what their logs then say."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rankwise._capture.memory import Limits, MemoryProbe
from rankwise._capture.training import Training
from rankwise._common import process
from rankwise._common.errors import InputError
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._recording.recorder import Recorder
from rankwise.logging._storage.reader import read_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MB = 2**20


def report(logs, ready=lambda _: True):
    deadline, last = time.monotonic() + 90, None
    while time.monotonic() < deadline:
        with contextlib.suppress(InputError):  # no log yet
            run = read_run(logs, 2.0)
            if ready(last := summary_of(run, analyse(run.job, 2.0))):
                return last
        time.sleep(0.2)
    pytest.fail(f"the report never became as expected: {last}")


def train(batches=([1.0],) * 3, model=None):
    import rankwise.comm  # noqa: F401 (torch would load it, but the ranks are forked with torch loaded)

    model = model or torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in batches:
        loss = model(torch.as_tensor(batch)).sum()
        if loss.isfinite():
            loss.backward()
            optimizer.step()


def join():
    import rankwise.comm  # noqa: F401

    dist.init_process_group("gloo")
    return dist.get_rank()


def handle_sigterm_each_in_its_own_way():
    if os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
    before = signal.getsignal(signal.SIGTERM)
    rank = join()
    is_unchanged = signal.getsignal(signal.SIGTERM) is before
    if rank == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(8))
    if rank == 3:  # a worker's end is not its rank's
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
        os.waitpid(child, 0)
    dist.barrier()
    return is_unchanged


def test_the_killed_rank_is_told_from_those_that_were_stopped_whose_handlers_still_run(fresh_ranks, tmp_path):
    job = fresh_ranks(4, RANKWISE_LOG_DIR=tmp_path)
    assert job.run(handle_sigterm_each_in_its_own_way) == [True] * 4
    report(tmp_path, lambda summary: len(summary.stragglers.by_rank if summary.stragglers else ()) == 4)
    job.processes[3].kill()
    for own in job.processes:
        own.terminate()
    for own in job.processes:
        own.join(60)
    assert [own.exitcode for own in job.processes] == [7, 8, -signal.SIGTERM, -signal.SIGKILL]
    signals = [log.signal for log in read_run(tmp_path).job.logs]
    if process.is_local(tmp_path):
        assert signals == ["SIGTERM"] * 3 + [""]
        assert [(own.ranks, own.reason) for own in report(tmp_path).problems] == [((3,), "killed")]
    assert signals[2:] == ["SIGTERM", ""]


def crash(logs):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()  # PYTHONFAULTHANDLER may be set
    train()
    while not any(logs.glob("*/rank0.json")):
        time.sleep(0.05)
    ctypes.string_at(0)


def test_a_segmentation_fault_has_its_line(fresh_ranks, tmp_path):
    job = fresh_ranks(1, RANKWISE_LOG_DIR=tmp_path)
    job.send(crash, tmp_path)
    job.processes[0].join(90)
    assert job.processes[0].exitcode == -signal.SIGSEGV
    [problem] = report(tmp_path).problems
    assert "crashed with SIGSEGV at " in problem.message
    assert " in crash." in problem.message


ASSERTION = """
import atexit, os, pathlib, resource, time, torch, rankwise.comm
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for _ in range(5):
    torch.ones(1, requires_grad=True).sum().backward()
    rankwise.comm.step()
while not any(pathlib.Path("logs").glob("*/rank0.json")):
    time.sleep(0.05)
atexit.register(os.abort)
raise RuntimeError("CUDA error: device-side assert triggered")
"""


def test_an_exception_is_known_though_the_process_is_aborted_before_it_closes_its_log(tmp_path):
    (tmp_path / "job.py").write_text(ASSERTION)
    env = os.environ | {"RANKWISE_LOG_DIR": "logs"}
    ran = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (ran.returncode, "Traceback" in ran.stderr) == (-signal.SIGABRT, True), ran.stderr
    [problem] = report(tmp_path / "logs").problems
    assert problem.reason == "device_error"
    for text in ("job.py:10 in <module>", "in step 5", "CUDA_LAUNCH_BLOCKING=1"):
        assert text in problem.message


def skip_a_batch():
    data = torch.ones(30, 1)
    data[17] = float("nan") if join() == 1 else 1
    train(torch.utils.data.DataLoader(data), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)))
    dist.barrier()


def test_a_rank_that_skipped_a_batch_is_named_with_the_step(fresh_ranks, tmp_path):
    fresh_ranks(2, RANKWISE_LOG_DIR=tmp_path).send(skip_a_batch)
    summary = report(
        tmp_path, lambda own: [problem.reason for problem in own.problems] == ["skipped_backward"]
    )
    assert summary.problems[0].ranks == (1,)
    assert "in step 17," in summary.problems[0].message


def leak():
    import rankwise.comm

    def batches():
        for _ in range(60):
            kept.append(b"x" * 3 * MB)
            time.sleep(0.06)
            yield [1.0]

    kept = []
    train(batches())
    return rankwise.comm.log_summary(print_log=False, show_straggler=True, return_dict=True)


def copy_pages(size):
    """A forked worker's resident set stays the same while it writes to its parent's pages."""
    context, recorder = multiprocessing.get_context("fork"), Recorder(1)
    ours, theirs = context.Pipe()

    def work():
        np.frombuffer(data, np.uint8)[:] = 2
        theirs.send("written")
        theirs.recv()

    data, probe = bytearray(b"x") * size, MemoryProbe(Training(), recorder)
    context.Process(target=work, daemon=True).start()
    ours.recv()
    probe.poll()
    ours.send("read")
    return int(recorder.memory.log(0).readings["workers"][-1])


def test_the_pages_that_a_worker_copies_count_as_its_own(fresh_ranks):
    assert 100 * MB < fresh_ranks(1).run(copy_pages, 100 * MB)[0] < 200 * MB


def test_a_running_job_is_told_that_its_memory_grows(fresh_ranks, tmp_path):
    [summary] = fresh_ranks(1, RANKWISE_LOG_DIR=tmp_path).run(leak)
    found = {own["evidence"]["place"]: own for own in summary["findings"] if own["reason"] == "memory_growth"}
    assert (found["host"]["cause"], found["host"]["ranks"]) == ("memory", [0])
    assert summary["memory"]["host_peak_bytes"] > 180 * MB
    assert summary["memory"]["device_peak_bytes"] is None


def resume(path):
    join()
    model = torch.nn.Linear(1, 1)
    optimizer, first = torch.optim.Adam(model.parameters()), 0
    if path.exists():
        optimizer.load_state_dict(torch.load(path))
        first = 10
    try:
        for step in range(first, 30):
            if step == 27 and not first:
                raise RuntimeError("bad shard")
            model(torch.ones(1)).sum().backward()
            optimizer.step()
            if step % 10 == 9:  # only the first can be resumed from
                torch.save(optimizer.state_dict(), path if step == 9 else path.with_suffix(".other"))
    finally:
        dist.destroy_process_group()


def test_a_job_that_crashes_and_resumes_is_one_job_with_two_attempts(fresh_ranks, tmp_path):
    logs, checkpoint = tmp_path / "logs", tmp_path / "checkpoint"
    with pytest.raises(AssertionError, match="bad shard"):
        fresh_ranks(1, RANKWISE_LOG_DIR=logs).run(resume, checkpoint)
    fresh_ranks(1, RANKWISE_LOG_DIR=logs).run(resume, checkpoint)
    summary = report(logs, lambda own: own.status == "finished")
    facts = [(own.status, own.reason, own.steps, own.lost_steps) for own in summary.attempts]
    assert facts == [("failed", "exception", 27, 17), ("finished", None, 20, 0)]
    assert read_run(summary.attempts[0].run).job.logs[0].profile.facts["torch_saved_step"] == 20
    assert min(summary.time_s.down, summary.time_s.repeated, summary.goodput) > 0


@pytest.mark.parametrize(
    ("line", "kind", "limit", "usage", "prefix", "counter"),
    [
        ("0::", "cgroup2", "memory.max", "memory.current", "", "memory.events"),
        (
            "4:memory:",
            "cgroup",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
            "memory.oom_control",
        ),
    ],
)
def test_a_control_groups_limit_counts_cached_files_as_free(
    tmp_path, line, kind, limit, usage, prefix, counter
):
    files = {
        "proc/self/cgroup": f"{line}/job/step\n",
        "proc/self/mountinfo": f"30 20 0:25 / /sys/fs/cgroup rw - {kind} cgroup rw\n",
        f"sys/fs/cgroup/job/{limit}": f"{100 * MB}\n",
        f"sys/fs/cgroup/job/{usage}": f"{99 * MB}\n",
        "sys/fs/cgroup/job/memory.stat": f"{prefix}active_file {20 * MB}\n{prefix}inactive_file {9 * MB}\n",
        f"sys/fs/cgroup/job/step/{limit}": "max\n",
        f"sys/fs/cgroup/job/step/{counter}": "oom_kill_disable 0\noom 5\noom_kill 3\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = Limits(tmp_path)
    assert (limits.free_and_limit(), process.oom_kills(limits.oom_counter)) == ((30 * MB, 100 * MB), 3)
