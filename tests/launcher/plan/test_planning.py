"""From the command line to a plan, with no process started."""

import contextlib
import socket

import pytest
from torch.distributed.run import get_args_parser

from rankwise._common.errors import InputError
from rankwise.cli._run import parse
from rankwise.launcher._plan import commands
from rankwise.launcher._plan.options import Options
from rankwise.launcher._plan.placement import make_plan


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("--num-gpus 2 --no-local_rank s", {"num_gpus": 2, "no_local_rank": True}),
        ("--num_accelerators=2 --enable logs s", {"num_gpus": 2, "enable_each_rank_log": "logs"}),
        ("-Hhosts -i a:0 -q s", {"hostfile": "hosts", "include": "a:0", "log_level": "error"}),
        ("--num_nodes -1 --num_gpus=-1 --include= --autotuning= --enable_each_rank_log None s", {}),
        (
            "--launcher OpenMPI --launcher_args --oversubscribe s",
            {"launcher": "openmpi", "launcher_args": ["--oversubscribe"]},
        ),
        (
            "--no_ssh --node_rank 0 --no_ssh_check --grace 0 s",
            {"no_ssh": True, "node_rank": 0, "grace_period": 0},
        ),
    ],
)
def test_flags_are_read_as_deepspeed_reads_them(argv, expected):
    assert parse([*argv.split(), "--no", "--", "-h"]) == Options("s", ["--no", "--", "-h"], **expected)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--autotuning run s", "--autotuning is DeepSpeed's own"),
        ("-i a -e b s", "--include cannot be combined with --exclude"),
        ("-e a --num_gpus 1 s", "--exclude cannot be combined with --num_gpus"),
        ("--module --no_python s", "--module cannot be combined with --no_python"),
        ("--num_gpus 2.5 s", "'2.5' is not a whole number from 1 to 4096"),
        ("--master_port 70000 s", "from 1 to 65535"),
        ("--grace_period nan s", "not a number of seconds"),
        ("--launcher_args ' s", "cannot be split"),
        ("--nproc-per-node 2 s", "Did you mean --num_gpus?"),
        ("--elastic_training s", "has no counterpart here. A job keeps its size, and --max_restarts N"),
        ("--local-ranks-filter=0 s", "has no counterpart here. To read the ranks apart, use --prefix_output"),
        ("--rdzv-endpont a:1 s", "Did you mean --master_addr and --master_port?"),
        ("--hostfiel h s", "Did you mean --hostfile?"),
        ("--tee 3 s", "--tee takes no value"),
        ("--env A,B s", "one --env for each variable"),
        ("--env RANKWISE_ABSENT s", "RANKWISE_ABSENT is not set here"),
        ("--num 2 s", "--num could mean"),
        ("--hostfile --quiet s", "--hostfile needs a value"),
        ("--num_gpus 2", "name the script"),
    ],
)
def test_bad_flags_exit_with_2(capsys, argv, message):
    with pytest.raises(SystemExit, match=r"^2$"):
        parse(argv.split())
    assert message in capsys.readouterr().err


def test_every_flag_of_torchruns_is_ours_too_or_is_answered(capsys):
    flags = [name for action in get_args_parser()._actions for name in action.option_strings]
    assert "--rdzv-backend" in flags
    for flag in flags:
        with contextlib.suppress(SystemExit):
            parse([flag, "1", "s"])
        assert "is not a flag" not in capsys.readouterr().err


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "hosts").write_text("a slots=2\nidle slots=0\nb slots=4\nc slots=1\n")
    warnings = []
    return lambda flags: (make_plan(parse(["-H", "hosts", *flags.split(), "s"]), warnings.append), warnings)


def test_hosts_and_slots_can_be_counted_off(plan):
    nodes = plan("--num_nodes 2 --num_gpus 3")[0].hosts
    assert [(node.host, list(node.ranks), node.world_size) for node in nodes] == [
        ("a", [0, 1, 2], 6),
        ("b", [3, 4, 5], 6),
    ]
    everything, warnings = plan("--num_nodes 9")
    assert [node.first_rank for node in everything.hosts] == [0, 2, 6]
    assert warnings == ["--num_nodes is 9, but hosts has only 3: using all of them."]


def test_a_filter_may_name_a_host_that_has_no_slots(plan):
    assert [node.host for node in plan("-e idle@a")[0].hosts] == ["b", "c"]
    assert [node.host for node in plan("-i idle@a")[0].hosts] == ["a"]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--bind_core_list 0", "--bind_core_list has no effect without --bind_cores_to_rank."),
        ("--tee", "--tee has no effect without --enable_each_rank_log."),
        (
            "--env MASTER_PORT=1",
            "--env MASTER_PORT has no effect, since the launcher sets that variable: use --master_port.",
        ),
        ("--node_rank 1", "--node_rank has no effect without --no_ssh."),
        ("--no_ssh --node_rank 1 --venv_script v", "--venv_script has no effect with --no_ssh."),
        (
            "--hostfile= --num_gpus 2 --launcher mpich",
            "--launcher has no effect on this host alone, without --force_multi.",
        ),
    ],
)
def test_a_flag_that_has_no_effect_is_pointed_out(plan, flags, warning):
    assert plan(flags)[1] == [warning]


def test_without_ssh_the_hosts_need_no_names(plan):
    common = "--hostfile= --no_ssh --num_gpus 2 --num_nodes"
    (own,) = plan(f"{common} 3 --node_rank 1 --master_addr first")[0].hosts
    assert (own.host, list(own.ranks), own.world_size) == (socket.gethostname(), [2, 3], 6)
    assert (own.master_addr, own.master_port) == ("first", 29500)
    for flags, message in {
        "3 --node_rank 1": "add --master_addr",
        "3 --node_rank 3 --master_addr first": "0 to 2",
        "999999999 --node_rank 0 --master_addr first": "too many",
    }.items():
        with pytest.raises(InputError, match=message):
            plan(f"{common} {flags}")


def test_the_default_hostfile_is_used_unless_it_is_turned_off(plan, monkeypatch):
    monkeypatch.setattr("rankwise.launcher._plan.placement.DEFAULT_HOSTFILE", "hosts")
    assert [node.host for node in make_plan(parse(["s"]), print).hosts] == ["a", "b", "c"]
    for flag in ("--hostfile=", "--hostfile=/dev/null"):
        assert [node.host for node in plan(f"{flag} --num_gpus 1")[0].hosts] == ["localhost"]


def test_variables_that_aisc_sets_for_each_host_are_held_back(plan, monkeypatch):
    for name in ("NCCL_IB_HCA", "NCCL_DEBUG", "UCX_NET_DEVICES", "MLFLOW_RUN_ID", "AISC_JOB_NAME"):
        monkeypatch.setenv(name, "x")
    made = plan("")[0]
    assert made.forwarded(["NCCL_IB", "NCCL_DEBUG"]) == {"NCCL_DEBUG": "x"}
    assert "MLFLOW_RUN_ID" in made.hosts[0].variables
    assert "UCX_NET_DEVICES" not in made.hosts[0].variables


def test_a_printed_command_does_not_hold_the_jobs_token():
    command = commands.Command(
        ["pdsh", "env RANKWISE_LINK_TOKEN=0123abcd x"], variables={"RANKWISE_LINK_TOKEN": "0123abcd"}
    )
    assert commands.render(command) == "RANKWISE_LINK_TOKEN=TOKEN pdsh 'env RANKWISE_LINK_TOKEN=TOKEN x'"
