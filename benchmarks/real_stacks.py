"""What rankwise and TraceML each say of the same slowed jobs.

It needs the `integration` extra and `traceml-ai`.

python benchmarks/real_stacks.py [trainer lightning deepspeed fsdp]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rankwise._common.addresses import free_port

JOB = Path(__file__).parents[1] / "tests" / "integration" / "slow_stacks.py"
BIN = Path(sys.executable).parent
ENV = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}


def run(*command: object, **env: str) -> str:
    return subprocess.run(
        list(map(str, command)), env=ENV | env, check=True, capture_output=True, text=True
    ).stdout


def rankwise(stack: str, fault: str, folder: str) -> str:
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    run(*torchrun, "--nproc-per-node=2", JOB, stack, fault, RANKWISE_LOG_DIR=folder)
    findings = json.loads(run(sys.executable, "-m", "rankwise", "report", folder, "--json"))["findings"]
    return " ".join(f"[{own['cause']}] {own['message']}" for own in findings) or "no finding"


def traceml(stack: str, fault: str, folder: str) -> str:
    marks = ["traceml"] * (stack in ("deepspeed", "fsdp"))
    ports = "--master-port", free_port(), "--aggregator-port", free_port()
    run(
        BIN / "traceml",
        "run",
        "--nproc-per-node=2",
        "--logs-dir",
        folder,
        *ports,
        JOB,
        "--args",
        stack,
        fault,
        *marks,
    )
    report = next(Path(folder).glob("*/final_summary.txt")).read_text()
    return " ".join(" ".join(line.split()) for line in re.findall(r"(?:Verdict|Why):[^|]*", report)[:2])


if __name__ == "__main__":
    for stack in sys.argv[1:] or ("trainer", "lightning", "deepspeed", "fsdp"):
        for fault in ("loader", "forward"):
            for tool in (rankwise, traceml):
                with tempfile.TemporaryDirectory() as folder:
                    print(f"{stack}, slow {fault}, {tool.__name__}: {tool(stack, fault, folder)}", flush=True)
