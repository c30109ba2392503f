"""What `rankwise run --log_dir` says of a job that fails or hangs, and the sbatch script that cancels one."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from support.launcher import alive, thorough, wait_until
from support.synthetic import Plan, simulate, write_run

ROOT = Path(__file__).parents[2]
SBATCH = ROOT / "examples/cancel_if_hung.sbatch"
FLAGS = ["--num_gpus", 2, "--log-dir", "logs", "--no_local_rank"]
TRAIN = """
import os, sys, time, torch, rankwise.comm as dist
dist.init_distributed(verbose=False)
for step in range(5):
    if (dist.get_rank(), step) == (1, 3):
        while sys.argv[1] == "hang" and not os.path.exists("go"):
            time.sleep(0.1)
        assert sys.argv[1] != "crash", "a bad batch"
    dist.all_reduce(torch.ones(4))
"""


def test_the_failure_report_ends_with_the_diagnosis(shell):
    shell.write("train.py", TRAIN)
    done = shell.run(*FLAGS, "--grace_period", 60, "train.py", "crash")
    report, _, diagnosis = done.stderr.partition("rankwise run: From the communication logs:\n")
    assert done.returncode == 1
    assert "exited with status 1" in report
    assert "Rank 1" in diagnosis
    assert "a bad batch" in diagnosis
    assert f"More: rankwise report {shell.folder}/logs/run-" in diagnosis


def test_an_earlier_jobs_logs_are_not_taken_for_this_ones(shell):
    write_run(shell.folder / "logs", simulate(Plan(data=2)))
    done = shell.run(*FLAGS, "--no_python", "false")
    assert done.stderr.endswith(f"No diagnosis: the newest run in {shell.folder}/logs is not this job's.\n")


def test_nor_are_those_of_a_job_of_the_same_size_that_began_later(shell):
    write_run(shell.folder / "other", simulate(Plan(data=2)))
    (run,) = (shell.folder / "other").iterdir()
    later = "logs/run-21000101-000000-000000-0000"
    shell.write(
        "copies.py", f"import shutil; shutil.copytree('{run}', '{later}', dirs_exist_ok=True); exit(1)"
    )
    done = shell.run(*FLAGS, "copies.py")
    assert done.stderr.endswith(f"No diagnosis: the newest run in {shell.folder}/logs is not this job's.\n")


@thorough
def test_a_hang_is_printed_once_and_so_is_its_end(shell):
    shell.write("train.py", TRAIN + "while not os.path.exists('end'): dist.barrier(); time.sleep(0.1)\n")
    errors = shell.folder / "errors"
    with errors.open("w") as file:
        launcher = shell.start(*FLAGS, "-q", "train.py", "hang", stderr=file)
    wait_until(lambda: "The job is hung" in errors.read_text(), "the hang")
    assert "train.py:7" in errors.read_text()
    (shell.folder / "go").touch()
    wait_until(lambda: "running again" in errors.read_text(), "its end")
    family = psutil.Process(launcher.pid).children(recursive=True)
    launcher.kill()
    wait_until(lambda: not alive(family), "every process to end")
    assert errors.read_text().count("rankwise run:") == 2


def test_the_manual_shows_the_sbatch_script_as_it_is():
    assert SBATCH.read_text().partition("\nexport ")[2] in (ROOT / "docs/watch.md").read_text()


@thorough
@pytest.mark.parametrize(("fault", "status"), [("hang", 3), ("none", 0)])
def test_the_sbatch_script_cancels_a_hung_job_and_names_its_host(cluster, login, fault, status):
    login.write("train.py", TRAIN)
    env = cluster.slurm() | {"STUCK_AFTER": "8", "GLOO_SOCKET_IFNAME": "eth0"}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{login.env['PATH']}"
    command = ["sbatch", "--wait", "--nodes=2", "--output=out", SBATCH, "python", "train.py", fault]
    done = login.finish(login.spawn(command, env=env))
    output = (login.folder / "out").read_text()
    assert done.returncode == status, output
    assert ("--exclude=beta\n" in output) == (fault == "hang"), output
