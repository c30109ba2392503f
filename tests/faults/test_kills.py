"""A rank is killed at a random moment, from start-up on. Nothing may be left, and the report must open."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rankwise.cli import main
from support.backend_jobs import environment

MOMENTS = 100 if os.environ.get("RANKWISE_THOROUGH") else 2
SCRIPT = """
import os, pathlib, sys, torch, rankwise.comm as dist
rank = int(os.environ["RANK"])
options = {"num_workers": 1, "collate_fn": sum, "multiprocessing_context": "fork"}
batches = iter(torch.utils.data.DataLoader(range(10**9), **options))
pathlib.Path(f"{rank}.draft").write_text(str(os.getpid()))
os.rename(f"{rank}.draft", f"{rank}.pid")
dist.init_distributed(sys.argv[1])
group = dist.new_group([0, 1])
for step in batches:
    dist.all_reduce(torch.ones(1 + step % 5000), async_op=True).wait()
    dist.broadcast(torch.ones(8), step % 2, group)
    (dist.recv if rank else dist.send)(torch.ones(8), 1 - rank)
    dist.step()
"""


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def shared_memory_of(processes):
    """Files under /dev/shm that these processes hold. Other programs may use the folder meanwhile."""
    tables = [Path(f"/proc/{process.pid}/maps").read_text() for process in processes]
    return {Path(word) for table in tables for word in table.split() if word.startswith("/dev/shm/")}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("seed", range(MOMENTS))
@pytest.mark.slow
def test_a_killed_rank_leaves_a_report_and_nothing_else(seed, tmp_path, capsys):
    dice, backend = random.Random(seed), ["gloo", "shm"][seed % 2]
    (tmp_path / "job.py").write_text(SCRIPT)
    flags = ["--num_gpus", "2", "--no_local_rank", "--log-dir", "logs"]
    command = [sys.executable, "-m", "rankwise", "run", *flags, "job.py", backend]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True
    ) as launcher:
        try:
            while len(list(tmp_path.glob("*.pid"))) < 2:
                assert launcher.poll() is None, launcher.stderr.read()
                time.sleep(0.002)
            time.sleep(1.5 * dice.random() ** 3)  # often within start-up
            family, victim = psutil.Process(launcher.pid).children(recursive=True), dice.randrange(2)
            mapped = shared_memory_of(family)
            os.kill(int((tmp_path / f"{victim}.pid").read_text()), signal.SIGKILL)
            last_words = launcher.communicate(timeout=100)[1]
        finally:
            launcher.kill()
    assert launcher.returncode == 128 + signal.SIGKILL, last_words
    deadline = time.monotonic() + 30
    while any(map(running, family)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [process for process in family if running(process)] == []
    assert [path for path in mapped if path.exists()] == []

    status = main(["report", str(tmp_path / "logs"), "--json"])
    output = capsys.readouterr()
    if list(tmp_path.glob("logs/*/*.json")):
        assert status == 0, output.err
        for problem in json.loads(output.out)["problems"]:
            assert problem["ranks"] == ([] if "cannot tell whether" in problem["message"] else [victim]), (
                problem
            )
    elif list(tmp_path.glob("logs/starting-*.json")):  # the ranks had yet to meet
        assert status == 0, output.err
        for problem in json.loads(output.out)["problems"]:
            assert victim in problem["ranks"] or "cannot tell" in problem["message"], output.out
    else:  # the job had not begun
        assert (status, output.err.count("\n")) == (1, 1)
