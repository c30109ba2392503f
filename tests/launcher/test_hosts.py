"""Jobs on two hosts, through each real tool that can start them."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.cluster import ADDRESSES, need
from support.launcher import AWKWARD, FAMILY, LISTENS, SHOW, alive, thorough, wait_until

TOOLS = {"ssh": "ssh", "pdsh": "pdsh", "openmpi": "mpirun.openmpi", "mpich": None, "slurm": "srun"}


def tools(*usual):
    """Runs a test through these tools, and through the others only in a thorough run."""
    marked = [pytest.param(tool, marks=() if tool in usual else thorough) for tool in TOOLS]
    return pytest.mark.parametrize("through", marked, indirect=True)


@pytest.fixture
def through(request, cluster, login):
    """The flags for a job on both hosts through one tool."""
    if request.param == "mpich" and not Path(sys.executable).with_name("mpiexec.hydra").exists():
        pytest.skip("the mpich wheel is not installed")
    need(TOOLS[request.param] or "ssh")
    if request.param == "slurm":
        login.env |= cluster.slurm()
    return ["--hostfile", "hosts", "--launcher", request.param]


@tools(*TOOLS)
def test_every_tool_gives_the_same_variables_arguments_logs_and_failure_report(login, through):
    login.write("hosts", "beta slots=1\nalpha slots=2\n")  # not the order that Slurm or pdsh would choose
    login.write(".deepspeed_env", 'export WHERE="on $(hostname)"\nTEXT=\'$HOME "x"\'\nCHOSEN=no')
    flags = [*through, "--enable_each_rank_log", "logs"]
    flags += ["--env", "GLOO_SOCKET_IFNAME", "--env", "CHOSEN=$HOME = 'x'"]
    login.write("family.py", SHOW + FAMILY)
    env = {"UCX_TLS": "a b;$c", "GLOO_SOCKET_IFNAME": "eth0"}
    launcher, family = login.family(3, *flags, "--tee", arguments=AWKWARD, env=env)
    login.write("go", "if rank == 2: print('out of data'); sys.exit(3)")
    done = login.finish(launcher)
    assert not alive(family)

    logs = sorted((login.folder / "logs").iterdir())
    assert [log.name for log in logs] == [f"{logs[0].name[:14]}_rank{rank}.log" for rank in range(3)]
    lines = [log.read_text().splitlines() for log in logs]
    assert sorted(done.stdout.splitlines()) == sorted(line for own in lines for line in own)
    assert done.returncode == 3
    assert "rankwise run: rank 2 on alpha exited with status 3.\nIts last lines:\n" in done.stderr
    ending = f"  | rank 2 is up\n  | out of data\nIts log: {logs[2]}\nThe launcher stopped 2 other ranks.\n"
    assert done.stderr.endswith(ending)

    ranks = [json.loads(own[0]) for own in lines]
    places = [("beta", 0, 1, 0), ("alpha", 1, 2, 0), ("alpha", 1, 2, 1)]
    for number, (rank, (host, node, size, local)) in enumerate(zip(ranks, places, strict=True)):
        expected = {"RANK": number, "WORLD_SIZE": 3, "LOCAL_RANK": local, "LOCAL_SIZE": size}
        expected |= {"LOCAL_WORLD_SIZE": size, "CROSS_RANK": node, "GROUP_RANK": node, "CROSS_SIZE": 2}
        expected |= {"MASTER_ADDR": ADDRESSES["beta"], "MASTER_PORT": ranks[0]["env"]["MASTER_PORT"]}
        expected |= {
            "UCX_TLS": "a b;$c",
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        expected |= {"WHERE": f"on {host}", "TEXT": '$HOME "x"', "CHOSEN": "$HOME = 'x'"}
        assert {name: rank["env"].get(name) for name in expected} == {k: str(v) for k, v in expected.items()}
        assert rank["argv"] == [f"--local_rank={local}", *AWKWARD]
        assert (rank["host"], rank["cwd"]) == (host, str(login.folder))
        assert rank["env"]["PYTHONPATH"].split(":")[0] == str(login.folder)
        assert rank["cores"] == sorted(psutil.Process().cpu_affinity())
        assert "RANKWISE_LINK_TOKEN" not in rank["env"]
        theirs = {"openmpi": "OMPI_COMM_WORLD_RANK", "mpich": "PMI_RANK", "slurm": "SLURM_PROCID"}
        assert rank["env"][theirs.get(through[-1], "RANK")] == str(number)


@pytest.mark.parametrize("through", [pytest.param("openmpi", marks=thorough), "mpich"], indirect=True)
def test_ranks_that_mpirun_started_are_one_mpi_job(login, through):
    pytest.importorskip("mpi4py")
    login.write(".deepspeed_env", "MPI4PY_LIBMPI=libmpi.so.40" * (through[-1] == "openmpi"))
    script = "from mpi4py import MPI\nimport os\nprint(MPI.COMM_WORLD.allgather(os.environ['RANK']))"
    done = login.run(*through, login.write("world.py", script))
    assert (done.returncode, done.stdout) == (0, "['0', '1', '2']\n" * 3), done.stderr


def test_srun_starts_the_ranks_inside_an_allocation_of_one_task_a_node(cluster, login):
    login.env |= cluster.slurm()
    allocation = ["salloc", "--quiet", "--nodes=2", "--ntasks-per-node=1"]
    command = login.command("-H", "hosts", "--launcher", "slurm", "show.py")
    done = login.finish(login.spawn([*allocation, *command]))
    assert sorted(json.loads(line)["host"] for line in done.stdout.splitlines()) == [
        "alpha",
        "beta",
        "beta",
    ], done.stderr


@tools("ssh")
def test_a_signal_reaches_the_ranks_of_every_host(login, through):
    launcher, family = login.family(3, *through)
    launcher.send_signal(signal.SIGINT)
    assert login.finish(launcher).returncode == 130
    assert [login.signals(rank) for rank in range(3)] == [["SIGINT"]] * 3
    assert not alive(family)


@tools("ssh", "slurm")
def test_nothing_survives_a_killed_launcher(login, through):
    launcher, family = login.family(3, *through)
    tools = psutil.Process(launcher.pid).children(recursive=True)
    launcher.kill()
    wait_until(lambda: not alive(family + tools), "every process to end")


@tools("ssh", "mpich")
def test_nothing_survives_a_killed_tool(login, through):
    launcher, family = login.family(3, *through)
    psutil.Process(launcher.pid).children()[-1].kill()
    done = login.finish(launcher)
    assert done.returncode != 0
    assert re.search("The job (lost|got SIG[A-Z]+ on) (alpha|beta|its hosts)", done.stderr), done.stderr
    wait_until(lambda: not alive(family), "the ranks to end")


def test_a_rank_that_is_killed_along_with_its_tool_is_not_blamed(login):
    """Slurm kills the ranks of a killed srun. Here the launcher is made to learn of both at once."""
    need("pdsh")
    launcher, family = login.family(3, "-H", "hosts", "--launcher", "pdsh")
    controller = psutil.Process(launcher.pid)
    controller.suspend()
    for victim in (*controller.children(), family[0]):
        victim.kill()
        wait_until(lambda victim=victim: not alive([victim]), "it to end")
    wait_until(lambda: not alive(family[:3]), "its host to notice")
    controller.resume()
    done = login.finish(launcher)
    assert "The job lost its hosts: pdsh was killed by SIGKILL" in done.stderr
    assert "rank 0 on alpha was killed" not in done.stderr


def test_one_dropped_ssh_link_under_pdsh_ends_the_job(login):
    need("pdsh")
    launcher, family = login.family(3, "-H", "hosts", "--launcher", "pdsh")
    (pdsh,) = psutil.Process(launcher.pid).children()
    pdsh.children()[-1].kill()
    assert login.finish(launcher).returncode == 1
    assert not alive(family)


def test_a_link_that_falls_silent_ends_the_job_on_both_sides(cluster, login):
    patient_ssh = ["--launcher_args", "-oConnectTimeout=60 -oServerAliveInterval=60"]
    launcher, family = login.family(3, "-H", "hosts", "--link_timeout", 2, *patient_ssh)
    cluster.on("head", "ip link set beta nomaster")
    try:
        done = login.finish(launcher)
        wait_until(lambda: not alive(family), "the ranks behind the cut to end")
    finally:
        cluster.on("head", "ip link set beta master eth0")
    assert done.returncode == 1
    assert "The job lost beta: nothing came from it for 2 s" in done.stderr


def test_a_caller_without_the_token_is_turned_away_and_the_job_goes_on(login):
    need("pdsh")
    stranger = """
        import socket, sys
        with socket.create_connection(sys.argv[-3:-1]) as link:
            link.sendall(b'rankwise-node {"kind": "hello", "size": 0, "name": "beta", "token": "x"}\\n')
            print("the stranger heard", link.recv(100))
        """
    login.write("stranger.py", stranger)
    login.write("activate", f'{sys.executable} {login.folder}/stranger.py "${{command[@]}}"')
    done = login.run("-H", "hosts", "--launcher", "pdsh", "--venv_script", "activate", "show.py")
    assert (done.returncode, done.stderr.count("the stranger heard b''")) == (0, 2), done.stderr


@pytest.mark.parametrize("tool", ["ssh", "pdsh"])
def test_names_that_only_ssh_knows_another_port_and_a_talkative_login(cluster, login, tool):
    need(tool)
    login.write("hosts", "root@first:1\nsecond:1\n")
    login.write("activate", "export ACTIVATED=yes; echo activating")
    (cluster.folder / ".bashrc").write_text("printf 'welcome, with no line break'")
    try:
        ranks = login.show("-H", "hosts", "--launcher", tool, "--ssh_port", 2222, "--venv_script", "activate")
    finally:
        (cluster.folder / ".bashrc").unlink()
    assert [rank["host"] for rank in ranks] == ["alpha", "beta"]
    for rank in ranks:
        assert (rank["env"]["MASTER_ADDR"], rank["env"]["ACTIVATED"]) == (ADDRESSES["alpha"], "yes")
        assert rank["env"]["SSH_CONNECTION"].endswith(" 2222")


@pytest.mark.parametrize("tool", ["ssh", "pdsh"])
def test_no_rank_starts_if_a_host_cannot_be_reached(login, tool):
    need(tool)
    login.write("hosts", "alpha\nhead\n")  # no sshd runs there
    error = login.refusal("-H", "hosts", "--launcher", tool, "show.py")
    assert "could not start on" in error
    assert "connect to host head port 22: Connection refused" in error


def test_no_rank_starts_and_no_log_stays_if_one_host_is_not_ready(login):
    login.write(".deepspeed_env", "CUDA_VISIBLE_DEVICES=5")
    flags = ["-H", "hosts", "--enable_each_rank_log", "logs"]
    error = login.refusal(*flags, "show.py", env={"DS_ACCELERATOR": "cuda"})
    assert "On beta: The job needs 2 devices, but CUDA_VISIBLE_DEVICES='5' allows 1" in error
    assert not list((login.folder / "logs").iterdir())


def test_one_host_that_is_not_this_one_is_reached_and_gets_its_chosen_devices(login):
    env = {"DS_ACCELERATOR": "cuda", "NCCL_DEBUG": "INFO", "CUDA_VISIBLE_DEVICES": "7", "SECRET": "x"}
    login.write(".deepspeed_env", "CUDA_VISIBLE_DEVICES=GPU-a,GPU-b")
    (rank,) = login.show("-H", "hosts", "--include", "beta:1", "--log-dir", "calls", env=env)
    assert rank["env"]["RANKWISE_LOG_DIR"] == str(login.folder / "calls")
    assert rank["host"] == "beta"
    assert [rank["env"].get(name) for name in env] == ["cuda", "INFO", "GPU-b", None]


@pytest.mark.parametrize("loopback", [None, pytest.param("0", marks=thorough)])
def test_a_job_on_one_host_listens_on_loopback_although_the_hosts_name_is_on_the_network(login, loopback):
    login.write("listens.py", LISTENS)
    twice = ["env://", "env://"]  # torch's own start can be repeated, and finds an empty store
    done = login.run(
        "--num_gpus", 1, "--no_local_rank", "listens.py", *twice, env={"RANKWISE_LOOPBACK": loopback}
    )
    assert done.returncode == 0, done.stderr
    found = [address for line in done.stdout.splitlines() for address in json.loads(line)]
    assert [address == "127.0.0.1" for address in found] == [not loopback] * 4


def test_standard_input_reaches_a_debugger_on_a_remote_rank_0(login):
    login.write("debug.py", "import os\nif os.environ['RANK'] == '0':\n    breakpoint()\n    pass")
    launcher = login.start("-H", "hosts", "debug.py", stdin=subprocess.PIPE)
    done = login.finish(launcher, b"p 6 * 7\ncontinue\n")
    assert done.returncode == 0
    assert "(Pdb) 42\n" in done.stdout


def test_without_ssh_each_host_starts_its_own_share(cluster, login):
    jobs = []
    for node, host in enumerate(["alpha", "beta"]):
        login.prefix = cluster.enter(host)
        jobs.append(login.show("-H", "hosts", "--no_ssh", "--node_rank", node))
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    assert [[" ".join(rank["env"][name] for name in names) for rank in job] for job in jobs] == [
        ["0 0 3 alpha 29500"],
        ["1 0 3 alpha 29500", "2 1 3 alpha 29500"],
    ]


def test_ranks_on_two_hosts_reduce_a_tensor(login):
    shutil.copy(Path(__file__).parents[2] / "examples" / "launch_hello.py", login.folder)
    done = login.run("-H", "hosts", "--num_gpus", 1, "launch_hello.py")
    assert sorted(done.stdout.splitlines()) == [
        "rank 0 of 2, local rank 0 on alpha (cpu): the ranks' numbers add up to 1",
        "rank 1 of 2, local rank 0 on beta (cpu): the ranks' numbers add up to 1",
    ], done.stderr
