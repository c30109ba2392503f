"""On other projects' stacks, unedited, a slow loader and a slow forward pass each get the right cause."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]


@pytest.mark.parametrize("stack", ["trainer", "lightning", "deepspeed", "fsdp"])
@pytest.mark.parametrize(
    ("fault", "cause", "function"), [("loader", "input", "__getitem__"), ("forward", "compute", "forward")]
)
def test_the_cause_is_named_with_its_line(tmp_path, stack, fault, cause, function):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    env = {**os.environ, "RANKWISE_LOG_DIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, Path(__file__).with_name("slow_stacks.py"), stack, fault], env=env, check=True)
    summary = json.loads(
        subprocess.check_output([sys.executable, "-m", "rankwise", "report", tmp_path, "--json"])
    )
    first = summary["findings"][0]
    assert (first["cause"], first["ranks"], summary["steps"]["count"]) == (cause, [1], 60)
    assert first["where"].endswith(f" in {function}")
