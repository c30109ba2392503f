"""`rankwise doctor --check`: starts ranks on the hardware, and merges what they found.

The doctor's own process stays off the device, so a crash or a hang there is one more result.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from rankwise.accelerator import get_accelerator
from rankwise.cli._checkup import rank as rank_program
from rankwise.cli._checkup.rank import INDEPENDENT, TIMEOUT, all_checks


def _launch(ranks: int, folder: Path) -> tuple[str, str]:
    """How the job ended, empty if well, and the last of its output."""
    # An empty hostfile keeps the job on this host where a cluster has a default one.
    launcher = [sys.executable, "-m", "rankwise", "run", "--hostfile=", "--no_local_rank", "--quiet"]
    env = {name: value for name, value in os.environ.items() if name != "RANKWISE_LOG_DIR"}
    log = folder / "output"
    with log.open("w") as output:
        command = [*launcher, "--num_gpus", str(ranks), "--module", rank_program.__name__, str(folder)]
        job = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        status = job.wait(TIMEOUT.total_seconds())
        ending = f"the job ended here, with status {status}" if status else ""
    except subprocess.TimeoutExpired:
        ending = f"the job was still here after {TIMEOUT}"
    finally:
        job.terminate()
        job.wait()
    return ending, "\n".join(log.read_text(errors="replace").splitlines()[-30:])


def merge(names: list[str], by_rank: list[dict[str, tuple[bool, str]]], ending: str) -> list[dict[str, str]]:
    """A check has passed if it did on every rank. A bad ending belongs to the first that is unfinished."""
    merged = []
    for name in names:
        outcomes = [results.get(name) for results in by_rank]
        failures = [
            f"rank {rank}: {found[1]}" for rank, found in enumerate(outcomes) if found and not found[0]
        ]
        if failures:
            status, detail = "failed", failures[0]
            ending = ending if name in INDEPENDENT else ""
        elif all(outcomes):
            status, detail = "passed", by_rank[0][name][1]
        else:
            status, detail, ending = "failed" if ending else "not run", ending, ""
        merged.append({"name": name, "status": status, "detail": detail})
    return merged + ([{"name": "exit", "status": "failed", "detail": ending}] if ending else [])


def run_checks(choice: dict[str, Any]) -> dict[str, Any]:
    if not choice["available"]:
        checks = [{"name": "start-up", "status": "failed", "detail": "there is no device: see Problems"}]
        return {"passed": False, "ranks": 0, "checks": checks, "output": ""}
    accelerator = get_accelerator()
    ranks = 1 if accelerator._for_one_process else min(2, accelerator._slots() or 2)
    with tempfile.TemporaryDirectory(prefix="rankwise-doctor-") as name:
        ending, output = _launch(ranks, Path(name))
        files = [Path(name, str(rank)) for rank in range(ranks)]
        lines = [file.read_text().splitlines() if file.exists() else [] for file in files]
    by_rank = [{check: (ok, detail) for check, ok, detail in map(json.loads, own)} for own in lines]
    checks = merge(list(all_checks()), by_rank, ending)
    passed = all(check["status"] == "passed" for check in checks)
    return {"passed": passed, "ranks": ranks, "checks": checks, "output": "" if passed else output}
