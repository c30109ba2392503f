"""The demo and the launcher, on hosts with 1, 2 and 8 GPUs."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import torch

from support.cuda import FAKE, fake_only
from support.launcher import Shell

pytestmark = pytest.mark.cuda
thorough = pytest.mark.skipif(not os.environ.get("RANKWISE_THOROUGH"), reason="slow: set RANKWISE_THOROUGH=1")

# The part of NVIDIA's management library through which the launcher counts GPUs without torch.
NVML = """
#include <cstdlib>
extern "C" {
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = atoi(getenv("FAKE_CUDA_DEVICES")); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void**) { return 0; }
int nvmlDeviceGetComputeMode(void*, int* mode) { *mode = getenv("FAKE_EXCLUSIVE") ? 3 : 0; return 0; }
}
"""


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(command, input=NVML, text=True, check=True)
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ['LD_LIBRARY_PATH']}"}


@pytest.fixture
def shell(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        shell.env = {**os.environ, "HOME": str(shell.home)}
        yield shell


def demo(shell, *options, env):
    command = [sys.executable, "-m", "rankwise", "demo", "--slow-rank", "1", "--json", *options]
    done = shell.finish(shell.spawn(command, env=env))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize(
    ("count", "strategy", "backend"),
    [
        (1, "ddp", "gloo"),
        pytest.param(1, "fsdp", "gloo", marks=thorough),
        (2, "ddp", "nccl"),
        pytest.param(8, "ddp", "nccl", marks=thorough),
    ],
)
@pytest.mark.live_verdict
def test_the_demo_trains_on_the_gpus_and_finds_its_slow_rank(shell, count, strategy, backend):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")[:count]
    env = {"FAKE_CUDA_DEVICES": str(count)} if FAKE else {"CUDA_VISIBLE_DEVICES": ",".join(listed)}
    result, said = demo(shell, "--steps", "30", "--strategy", strategy, env=env)
    assert f"2 ranks on cuda over {backend}" in said
    assert ("they share it" in said) == (count == 1)
    (finding,) = [each for each in result["findings"] if (each["cause"], each["ranks"]) == ("input", [1])]
    assert "train.py" in str(finding["where"])
    assert FAKE or result["losses"][-1] < result["losses"][0] - 1


@fake_only
@thorough
def test_the_demo_leaves_a_gpu_that_allows_one_process_for_the_cpu(shell, nvml):
    result, said = demo(shell, "--steps", "12", env={**nvml, "FAKE_CUDA_DEVICES": "1", "FAKE_EXCLUSIVE": "1"})
    assert "compute mode is exclusive" in said
    assert "2 ranks on cpu" in said
    assert result["losses"][-1] < result["losses"][0] - 1


@fake_only
@pytest.mark.parametrize(
    ("count", "flags", "listed", "message"),
    [
        (1, ["--num_gpus", 2], None, "needs 2 devices, but this host has 1 cuda device."),
        (1, [], "0,1", "has 1 cuda device of those in CUDA_VISIBLE_DEVICES='0,1'"),
        (2, ["-H", "hosts"], None, "needs 4 devices, but this host has 2 cuda devices."),
        (8, ["--num_gpus", 1], "8", "no cuda device to start a rank on"),
    ],
)
def test_a_device_that_the_host_lacks_is_refused_before_any_rank_starts(
    shell, nvml, count, flags, listed, message
):
    shell.write("hosts", "localhost slots=4")
    env = {**nvml, "FAKE_CUDA_DEVICES": str(count), "CUDA_VISIBLE_DEVICES": listed, "DS_ACCELERATOR": "cuda"}
    assert message in shell.refusal(*flags, "show.py", env=env)


@fake_only
def test_without_nvml_torch_does_the_counting(shell):
    env = {"FAKE_CUDA_DEVICES": "1", "FAKE_NO_NVML": "1"}
    assert "has 1 cuda device" in shell.refusal("--num_gpus", 2, "show.py", env=env)


@fake_only
@pytest.mark.parametrize("count", [1, 2, 8])
def test_the_launcher_counts_the_gpus_without_torch(shell, nvml, count):
    (shell.folder / "traps" / "torch").mkdir(parents=True)
    shell.write("traps/torch/__init__.py", "open('trap', 'w')")
    shell.write("traps/torch/version.py", "cuda, hip, xpu = '13.0', None, None")
    env = {**nvml, "FAKE_CUDA_DEVICES": str(count), "DS_ACCELERATOR": "cuda", "PYTHONPATH": "traps"}
    expected = ",".join(map(str, range(count)))
    assert [rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in shell.show(env=env)] == [expected] * count
    assert not (shell.folder / "trap").exists()
