"""What ranks on one host are given, and what is refused before any of them starts."""

import os
import socket
import sys

import pytest

from rankwise._common.addresses import free_port
from rankwise.launcher._common.cores import numa_nodes
from rankwise.launcher._common.processes import bind_memory
from support.launcher import AWKWARD

CUDA = {"DS_ACCELERATOR": "cuda", "CUDA_VISIBLE_DEVICES": "2,4,5,7"}


def test_ranks_get_deepspeeds_variables_and_torchruns_and_their_arguments_as_typed(shell):
    outer = {"RANK": "9", "MASTER_PORT": "1", "TORCHELASTIC_USE_AGENT_STORE": "True", "MINE": "kept"}
    port = free_port()
    ranks = shell.show(
        "--num_gpus=2", "--master-port", port, "--log-dir", "calls", arguments=AWKWARD, env=outer
    )
    assert len(ranks) == 2
    for number, rank in enumerate(ranks):
        expected = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": 2, "LOCAL_SIZE": 2, "CROSS_RANK": 0}
        expected |= {"CROSS_SIZE": 1, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0, "MASTER_ADDR": "127.0.0.1"}
        expected |= {"MASTER_PORT": port, "MINE": "kept", "RANKWISE_LOG_DIR": shell.folder / "calls"}
        assert {name: rank["env"][name] for name in expected} == {k: str(v) for k, v in expected.items()}
        assert "TORCHELASTIC_USE_AGENT_STORE" not in rank["env"]
        assert rank["argv"] == [f"--local_rank={number}", *AWKWARD]
        assert 2 * int(rank["env"]["OMP_NUM_THREADS"]) <= max(2, len(os.sched_getaffinity(0)))


def test_a_module_and_another_program_can_be_ranks(shell):
    module = shell.run("--num_gpus", 1, "--module", "--no_local_rank", "show", "x")
    assert '"argv": ["x"]' in module.stdout
    assert shell.run("--num_gpus", 1, "--no_python", "echo", "x").stdout == "--local_rank=0 x\n"


@pytest.fixture
def torchless(shell):
    """A torch that leaves the file `trap` when it is imported, and that hides this host's own devices."""
    (shell.folder / "traps" / "torch").mkdir(parents=True)
    shell.write("traps/torch/__init__.py", "open('trap', 'w')")
    shell.write("traps/torch/version.py", "cuda = hip = xpu = None")
    shell.env["PYTHONPATH"] = str(shell.folder / "traps")


@pytest.mark.usefixtures("torchless")
@pytest.mark.parametrize("env", [{"DS_ACCELERATOR": None}, CUDA])
def test_the_launcher_loads_neither_torch_nor_the_users_modules(shell, env):
    shell.write("queue.py", "open('trap', 'w')")
    command = [os.path.join(os.path.dirname(sys.executable), "rankwise"), "run", "--num_gpus", "2"]
    done = shell.finish(shell.spawn([*command, "--no_python", "true"], env=env))
    assert done.returncode == 0, done.stderr
    assert not (shell.folder / "trap").exists()


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        (["--num_gpus", 2], CUDA, "2,4"),
        ([], CUDA, "2,4,5,7"),
        (["--include", "localhost:7,4"], CUDA, "4,7"),
        (["--exclude", "localhost:2"], CUDA, "4,5,7"),
        (["-i", "localhost:1"], {**CUDA, "CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"}, "GPU-bb"),
        (["--num_gpus", 2], {"DS_ACCELERATOR": "xpu", "ZE_AFFINITY_MASK": "0.1,1.0,1.1"}, "0.1,1.0"),
        (["--num_gpus", 2], {"DS_ACCELERATOR": "hpu", "HABANA_VISIBLE_MODULES": "4,5,6"}, "4,5"),
    ],
)
@pytest.mark.usefixtures("torchless")
def test_ranks_see_only_devices_of_the_inherited_set(shell, flags, env, expected):
    (variable,) = env.keys() - {"DS_ACCELERATOR"}
    ranks = shell.show(*flags, env=env)
    assert [rank["env"][variable] for rank in ranks] == [expected] * len(expected.split(","))


def test_hiding_the_gpus_leaves_them_hidden_from_cpu_ranks(shell):
    ranks = shell.show("--num_gpus", 2, env={"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "7"})
    assert [(rank["env"]["CUDA_VISIBLE_DEVICES"], rank["env"]["OMP_NUM_THREADS"]) for rank in ranks] == [
        ("", "7")
    ] * 2


def test_ranks_are_bound_to_their_own_cores(shell):
    cores = sorted(os.sched_getaffinity(0))[:2]
    flags = ["--bind_cores_to_rank", "--bind_core_list", ",".join(map(str, cores))]
    ranks = shell.show("--num_gpus", len(cores), *flags, env={"OMP_NUM_THREADS": "7"})
    assert [(rank["cores"], rank["env"]["OMP_NUM_THREADS"]) for rank in ranks] == [([n], "1") for n in cores]


def test_a_share_within_one_numa_node_has_its_memory_bound(shell):
    if not (numa_nodes() and bind_memory(None)):
        pytest.skip("this system does not allow binding memory")
    flags = ["--num_gpus", 1, "--bind_cores_to_rank", "--bind_core_list", min(os.sched_getaffinity(0))]
    done = shell.run(*flags, "--no_local_rank", "--no_python", "head", "-1", "/proc/self/numa_maps")
    assert " bind:" in done.stdout


def test_the_env_files_apply_on_one_host_and_the_working_folders_wins(shell):
    (shell.home / ".deepspeed_env").write_text("A=home\nB=home\n")
    shell.write(".deepspeed_env", '# tuning\n\nexport B="$B, then here"\nLOCAL_SIZE=2\n')
    shell.write("hosts", f"{socket.gethostname()} slots=3")
    ranks = shell.show()
    assert [(rank["env"]["A"], rank["env"]["B"]) for rank in ranks] == [("home", "home, then here")] * 2
    assert len(shell.show("-H", "hosts")) == 3


def test_text_arrives_as_its_bytes_in_a_locale_that_cannot_spell_it(shell):
    shell.write(".deepspeed_env", "NAME=Zo\u00eb")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = shell.run("--no_python", "--no_local_rank", "sh", "-c", "echo $NAME $0", "\u00e9", env=ascii_only)
    assert done.stdout == "Zo\u00eb \u00e9\n", done.stderr


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["-H", "absent"], {}, "The hostfile absent cannot be read: No such file"),
        (["-H", "."], {}, "The hostfile . cannot be read: Is a directory"),
        (["--enable_each_rank_log", "show.py"], {}, "show.py is a file"),
        (["--enable_each_rank_log", "show.py/logs"], {}, "Not a directory"),
        (["--enable_each_rank_log", "locked"], {}, "--enable_each_rank_log needs a folder to write in"),
        (["--enable_each_rank_log", "/proc"], {}, "--enable_each_rank_log needs a folder to write in"),
        (["--log_dir", "show.py"], {}, "--log_dir needs a folder"),
        (["--num_nodes", 2], {}, "add --hostfile"),
        (["--no_ssh"], {}, "--no_ssh needs --node_rank"),
        (["--no_python"], {}, "'show.py' is not a program on the PATH. Make it executable"),
        (["absent.py"], {}, "absent.py does not exist"),
        (["--num_gpus", 2], {"DS_ACCELERATOR": "hpu"}, "This host has no hpu device to start a rank on"),
        (["--num_gpus", 5], CUDA, "needs 5 devices, but CUDA_VISIBLE_DEVICES='2,4,5,7' allows 4"),
        (["-i", "localhost:0"], CUDA, "its slots are 2,4,5,7, the devices in CUDA_VISIBLE_DEVICES"),
        (["--bind_cores_to_rank", "--num_gpus", 4000], {}, "needs a core for each of 4000 ranks"),
        (["--bind_cores_to_rank"], {"KMP_AFFINITY": "compact"}, "KMP_AFFINITY would undo"),
        (["--venv_script", "absent"], {}, "absent: No such file"),
        ([], {"DS_ENV_FILE": "absent"}, "DS_ENV_FILE='absent' is in neither"),
        ([], {"DS_ENV_FILE": "show.py"}, "show.py, line 2"),
        (["--force_multi", "--launcher", "PDSH"], {"PATH": "/absent"}, "pdsh is not on the PATH"),
    ],
)
def test_what_cannot_work_is_refused_before_any_rank_starts(shell, flags, env, message):
    (shell.folder / "locked").mkdir(0o555)
    assert message in shell.refusal(*flags, "show.py", env=env)


def test_a_program_that_cannot_be_executed_is_a_failure_without_a_traceback(shell):
    shell.write("broken", "no shebang").chmod(0o755)
    assert "Rank 0 could not start: [Errno 8]" in shell.refusal("--num_gpus", 2, "--no_python", "./broken")


def test_a_dry_run_prints_the_plan_and_touches_nothing(shell):
    shell.write("hosts", "a.invalid slots=2\nb.invalid slots=4\n")
    shell.write(".deepspeed_env", "TOKEN=hunter2$(touch ran)")
    flags = ["-H", "hosts", "-e", "b.invalid:0,1,3", "--enable_each_rank_log", "logs", "--ssh_port", 2222]
    done = shell.run("--dry-run", *flags, "train.py", "it's")
    assert done.returncode == 0, done.stderr
    assert "a.invalid: ranks 0 and 1, slots 0,1\n" in done.stdout
    command = f"""{sys.executable} -u train.py --local_rank=0 'it'"'"'s'"""
    assert f"b.invalid: rank 2, slots 2\n  RANK=2 LOCAL_RANK=0 {command}\n" in done.stdout
    assert [line.split()[1:3] for line in done.stdout.splitlines()[-2:]] == [["-p", "2222"]] * 2
    assert "TOKEN" in done.stdout
    assert "hunter2" not in done.stdout
    assert not {"logs", "ran"} & set(os.listdir(shell.folder))
