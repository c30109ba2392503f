"""`--max_restarts`: on one host, through a launch tool, and among launchers that were started one by one."""

import signal
import socket

import psutil
import pytest

from rankwise._common.addresses import free_port
from support.cluster import need
from support.launcher import alive, thorough, wait_until

# The rank named by the attempt's argument fails once all ranks are up, and the others wait to be stopped.
# Rank 0 binds the master's port, as torch's store does.
FLAKY = """
import os, socket, sys, time
names = "RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "MASTER_PORT"
rank, size, count, most, port = (int(os.environ[name]) for name in names)
store = rank or socket.create_server(("127.0.0.1", port))
print(f"rank {rank}, restart {count} of {most}")
open(f"up.{count}.{rank}", "w").write(str(os.getpid()))
while not all(os.path.exists(f"up.{count}.{each}") for each in range(size)):
    time.sleep(0.01)
plan = sys.argv[2 + count]
if plan == str(rank):
    sys.exit(3 + count)
if plan == "late" and rank:  # after rank 0 has succeeded
    while os.path.exists("/proc/" + open(f"up.{count}.0").read()):
        time.sleep(0.01)
    sys.exit(9)
if plan not in ("ok", "late"):
    time.sleep(300)
"""


def lines(ranks, counts, most):
    return sorted(f"rank {rank}, restart {count} of {most}" for rank in ranks for count in counts)


def wait_for_attempt(shell, count, size):
    wait_until(lambda: len(list(shell.folder.glob(f"up.{count}.*"))) == size, f"attempt {count}")


def test_a_failed_job_starts_again_and_keeps_every_attempts_logs(shell):
    shell.write("flaky.py", FLAKY)
    flags = ["--num_gpus", 2, "--max-restarts", 5, "--enable_each_rank_log", "logs", "-q"]
    done = shell.run(*flags, "--master_port", free_port("127.0.0.1"), "flaky.py", 1, 0, "ok")
    assert done.returncode == 0, done.stderr
    logs = [log.read_text() for log in sorted(shell.folder.glob("logs/*"))]
    assert logs == [f"rank {rank}, restart {count} of 5\n" for count in range(3) for rank in range(2)]
    first, second, rest = done.stderr.split("rankwise run: Restarting the job: restart ")
    assert "rank 1 on" in first
    assert "exited with status 4" in second
    assert rest == "2 of 5.\n"


def test_the_last_attempts_status_is_the_jobs(shell):
    shell.write("flaky.py", FLAKY)
    done = shell.run("--num_gpus", 1, "--max_restarts", 1, "flaky.py", 0, 0)
    assert (done.returncode, done.stdout.splitlines()) == (4, lines([0], [0, 1], 1))
    assert done.stderr.endswith("The job failed in all 2 attempts that --max_restarts 1 allows.\n")


@pytest.mark.parametrize(
    ("target", "number"),
    [("launcher", signal.SIGINT), ("launcher", signal.SIGUSR2), ("agent", signal.SIGTERM)],
)
def test_a_signal_is_no_reason_to_restart(shell, target, number):
    launcher, family = shell.family(1, "--num_gpus", 1, "--max_restarts", 3)
    (launcher if target == "launcher" else family[0].parent()).send_signal(number)
    done = shell.finish(launcher)
    assert (done.returncode, done.stdout) == (128 + number, "rank 0 is up\n")
    assert "Restarting" not in done.stderr


def test_nor_is_a_failure_that_a_signal_follows(shell):
    flags = ["--num_gpus", 2, "--max_restarts", 3, "--grace_period", 3600]
    launcher, family = shell.family(2, *flags, stubborn=True)
    family[0].kill()
    wait_until(lambda: shell.signals(1), "the other rank to be asked to stop")
    launcher.terminate()
    for process in (*family[1:3], *family[4:], family[3]):
        process.kill()
    done = shell.finish(launcher)
    assert done.returncode != 0
    assert (done.stdout.count("is up"), done.stderr.count("Restarting")) == (2, 0)


def test_a_job_on_two_hosts_outlives_a_failed_rank_a_lost_host_and_a_start_that_fails(login):
    login.write("flaky.py", FLAKY)
    login.write("activate", f"test $(hostname) = alpha || ! rm {login.folder}/down 2>/dev/null")
    flags = ["-H", "hosts", "--max_restarts", 2, "--venv_script", "activate"]
    launcher = login.start(*flags, "flaky.py", 2, "wait", "ok")
    wait_for_attempt(login, 1, 3)
    login.write("down", "")
    psutil.Process(launcher.pid).children()[-1].kill()
    done = login.finish(launcher)
    assert done.returncode == 0, done.stderr
    printed = set(done.stdout.splitlines()) - set(lines(range(3), [1], 2))  # those may be lost with the link
    assert sorted(printed) == lines(range(3), [0, 2], 2)
    for expected in ("rank 2 on beta exited with status 3", "The job lost", "could not start on beta"):
        assert expected in done.stderr


@thorough
@pytest.mark.parametrize(
    ("tool", "program"), [("pdsh", "pdsh"), ("openmpi", "mpirun.openmpi"), ("slurm", "srun")]
)
def test_a_job_restarts_through_other_tools(cluster, login, tool, program):
    need(program)
    login.write("flaky.py", FLAKY)
    env = cluster.slurm() if tool == "slurm" else {}
    done = login.run("-H", "hosts", "--launcher", tool, "--max_restarts", 1, "flaky.py", 2, "ok", env=env)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, lines(range(3), [0, 1], 1)), done.stderr


def test_without_ssh_launchers_on_two_hosts_find_each_other_by_name(cluster, login):
    login.write("flaky.py", FLAKY)
    jobs = []
    for node, host in enumerate(["alpha", "beta"]):
        login.prefix = cluster.enter(host)
        flags = ["-H", "hosts", "--no_ssh", "--node_rank", node, "--max_restarts", 1]
        jobs.append(login.start(*flags, "flaky.py", 0, 2))
    for done, ranks in zip(map(login.finish, jobs), [[0], [1, 2]], strict=True):
        assert (done.returncode, sorted(done.stdout.splitlines())) == (4, lines(ranks, [0, 1], 1)), (
            done.stderr
        )


@pytest.fixture
def node(shell):
    """Starts one launcher of a `--no_ssh` job, whose hosts are all this one."""
    shell.write("flaky.py", FLAKY)
    port = free_port("127.0.0.1")

    def start(node_rank, *plans, nodes=3, most=3):
        flags = ["--no_ssh", "--num_nodes", nodes, "--node_rank", node_rank, "--num_gpus", 1]
        flags += ["--max_restarts", most]
        return shell.start(*flags, "--master_addr", "127.0.0.1", "--master_port", port, "flaky.py", *plans)

    start.port = port
    return start


def test_without_ssh_all_hosts_restart_together_even_one_whose_ranks_had_succeeded(shell, node):
    jobs = [node(rank, 2, "late", "ok") for rank in (2, 1, 0)][::-1]
    ends = [shell.finish(job) for job in jobs]
    for rank, done in enumerate(ends):
        assert (done.returncode, done.stdout.splitlines()) == (0, lines([rank], range(3), 3)), done.stderr
        assert f"rank 2 on {socket.gethostname()} exited with status 3." in done.stderr


def test_without_ssh_a_replaced_launcher_joins_in_and_a_signal_to_one_ends_all(shell, node):
    jobs = [node(rank, "wait", "wait") for rank in range(3)]
    wait_for_attempt(shell, 0, 3)
    family = psutil.Process(jobs[0].pid).children(recursive=True)
    jobs[0].kill()
    wait_until(lambda: not alive(family), "its rank to end")
    jobs[0] = node(0, "wait", "wait")
    wait_for_attempt(shell, 1, 3)
    jobs[1].terminate()
    ends = [shell.finish(job) for job in jobs]
    assert [done.returncode for done in ends] == [143] * 3
    assert [done.stderr.count("Restarting") for done in ends] == [0, 1, 1]
    assert "The job lost the launcher of node 0" in ends[2].stderr
    assert ends[2].stderr.endswith("Node 1 ended the attempt: The job was stopped by SIGTERM.\n")


def test_without_ssh_a_probe_is_ignored_and_hosts_that_disagree_are_refused(shell, node):
    def probe():
        with socket.socket() as caller:
            return not caller.connect_ex(("127.0.0.1", node.port)) and caller.send(b"GET / HTTP/1.0\r\n\r\n")

    first = node(0, "ok", nodes=2)
    wait_until(probe, "the first host to listen")
    for done in map(shell.finish, [node(1, "ok", nodes=2, most=2), first]):
        assert (done.returncode, done.stdout) == (1, "")
        assert "Node 1 has --max_restarts 2, and node 0 has 3." in done.stderr
