"""Training stacks that know nothing of rankwise, each run by its own launcher from examples/stacks/."""

import collections
import contextlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from rankwise._common.addresses import free_port

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

HARNESS = Path(__file__).with_name("harness.py")
EXAMPLES = Path(__file__).parents[2] / "examples" / "stacks"
BIN = Path(sys.executable).parent

TORCHRUN = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
ACCELERATE = (
    "accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
)
DEEPSPEED = "deepspeed --hostfile none --num_gpus 2 --master_addr 127.0.0.1 --master_port {port}"

# The profiler's names, and the rows that they belong in.
ROWS = {
    "c10d::allreduce_": "all_reduce",
    "c10d::broadcast_": "broadcast",
    "c10d::allgather_": "all_gather",
    "c10d::_allgather_base_": "all_gather_into_tensor",
    "c10d::allgather_into_tensor_coalesced_": "all_gather_into_tensor",
    "c10d::reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor",
    "c10d::scatter_": "scatter",
    "c10d::send": "send",
    "c10d::recv_": "recv",
    "c10d::barrier": "barrier",
}


@dataclass(frozen=True)
class Stack:
    launcher: str
    script: str
    arguments: tuple[str, ...] = ()
    slow_rank: int = 1


STACKS = {
    "trainer": Stack(ACCELERATE, "hf_trainer.py"),
    "accelerate": Stack(ACCELERATE, "hf_accelerate.py", slow_rank=0),
    "lightning": Stack("python", "lightning_ddp.py"),
    "deepspeed": Stack(DEEPSPEED, "deepspeed_zero2.py"),
    "tensor-parallel": Stack(TORCHRUN, "tensor_parallel.py"),
    # The last stage has more work than the first, so it would be named with no delay at all.
    "gpipe": Stack(TORCHRUN, "pipeline.py", ("--schedule", "gpipe"), slow_rank=0),
    "1f1b": Stack(TORCHRUN, "pipeline.py", ("--schedule", "1f1b"), slow_rank=0),
    "compiled-ddp": Stack(TORCHRUN, "compiled_ddp.py"),
    "compiled-tensor-parallel": Stack(TORCHRUN, "tensor_parallel.py", ("--compile",), slow_rank=0),
}


@dataclass(frozen=True)
class Run:
    output: str
    losses: list[float]
    calls: dict[str, int]
    """Over both ranks: by the report, or by the profiler in a run that is not logged."""
    report: dict | None = None


def launch(stack, program, folder, **variables):
    """The job's output and its losses."""
    port = free_port("127.0.0.1")
    launcher, *options = stack.launcher.format(port=port).split()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RANKWISE_")} | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed builds with the environment's ninja
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "STACK_SCRIPT": str(EXAMPLES / stack.script),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        **{name: str(value) for name, value in variables.items()},
    }
    command = [BIN / launcher, *options, program, *stack.arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=400)
        except BaseException:
            launched = psutil.Process(job.pid)
            for process in [*launched.children(recursive=True), launched]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            raise
    (folder / "output.txt").write_text(output)
    assert job.returncode == 0, output
    [losses] = re.findall(r"losses: (\[.*?\])", output)
    return output, json.loads(losses)


def logged(stack, program, folder, **variables):
    output, losses = launch(stack, program, folder, RANKWISE_LOG_DIR=folder / "logs", **variables)
    report = json.loads(subprocess.check_output([BIN / "rankwise", "report", folder / "logs", "--json"]))
    calls = {name: sum(row["count"] for row in sizes.values()) for name, sizes in report["summary"].items()}
    return Run(output, losses, calls, report)


def profiled(stack, folder):
    output, losses = launch(stack, HARNESS, folder, STACK_PROFILE_DIR=folder)
    calls = collections.Counter()
    for rank in range(2):
        for event, count in json.loads((folder / f"{rank}.json").read_text()).items():
            calls[ROWS.get(event, event)] += count
    return Run(output, losses, dict(calls))


@dataclass(frozen=True)
class Runs:
    slow_rank: int
    slowed: Run
    healthy: Run
    """The example as a user runs it, with no harness."""
    unlogged: Run


@pytest.fixture(scope="module", params=STACKS)
def runs(request, tmp_path_factory):
    """Two jobs run at a time, since a launcher's start and a rank's sleep leave cores idle."""
    stack = STACKS[request.param]
    slowed, healthy, unlogged = (
        tmp_path_factory.mktemp(f"{request.param}-{kind}") for kind in ("slowed", "healthy", "unlogged")
    )
    with ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(logged, stack, HARNESS, slowed, STACK_SLOW_RANK=stack.slow_rank),
            pool.submit(logged, stack, EXAMPLES / stack.script, healthy),
            pool.submit(profiled, stack, unlogged),
        ]
    return Runs(stack.slow_rank, *(job.result() for job in jobs))


def test_a_healthy_job_has_no_problem_and_a_time_for_every_call(runs):
    report = runs.healthy.report
    assert (report["problems"], report["metadata"]["notes"], report["metadata"]["world_size"]) == ([], [], 2)
    untimed = [name for name, sizes in report["summary"].items() for row in sizes.values() if row["untimed"]]
    assert untimed == []
    assert "rankwise:" not in runs.healthy.output  # the logger's warnings


def test_the_report_names_the_slow_rank(runs):
    stragglers = runs.slowed.report["stragglers"]
    assert (stragglers["verdict"], stragglers["ranks"]) == ("straggler", [runs.slow_rank]), stragglers
    assert max(stragglers["by_rank"], key=lambda entry: entry["caused_wait_ms"])["rank"] == runs.slow_rank
    assert runs.slowed.report["problems"] == []


def test_call_counts_equal_the_profilers(runs):
    assert runs.healthy.calls == runs.slowed.calls == runs.unlogged.calls
    assert sum(runs.unlogged.calls.values()) > 2 * len(runs.unlogged.losses)


def test_losses_equal_those_of_an_unlogged_run(runs):
    assert runs.healthy.losses == runs.slowed.losses == runs.unlogged.losses
    assert len(set(runs.unlogged.losses)) >= 10


def test_every_example_is_run_and_none_imports_rankwise():
    scripts = sorted(EXAMPLES.glob("*.py"))
    assert {script.name for script in scripts} == {stack.script for stack in STACKS.values()}
    assert [script.name for script in scripts if "rankwise" in script.read_text()] == []
