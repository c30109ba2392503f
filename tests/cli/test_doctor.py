import contextlib
import io
import json
import os

import pytest

from rankwise.cli import main
from rankwise.cli._checkup.job import merge
from support.vendors import needs_sim


@pytest.fixture
def doctor(fresh_ranks):
    def command(argv):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return main(["doctor", *argv]), output.getvalue()

    return lambda *argv, **env: fresh_ranks(1, **{"DS_ACCELERATOR": "", **env}).run(
        command, argv, timeout=200
    )[0]


def test_it_shows_what_is_found_and_why_the_choice_and_the_rank_variables(doctor):
    status, text = doctor(DS_ACCELERATOR="CPU", RANK=1, WORLD_SIZE=4, LOCAL_RANK=1, LOCAL_WORLD_SIZE=4)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert status == 0
    assert {"cpu found 1 device", "gloo found built into torch", "WORLD_SIZE=4", "DS_ACCELERATOR=CPU"} <= set(
        lines
    )
    assert "rank 1 of 4, local rank 1" in text
    assert lines[-1] == "Chosen: cpu, over gloo, because DS_ACCELERATOR=CPU asks for it."


def test_mistakes_are_reported_beside_everything_else(doctor):
    status, text = doctor("--json", DS_ACCELERATOR="gpu", WORLD_SIZE="abc")
    report = json.loads(text)
    assert status == 1
    assert "Did you mean 'cuda'?" in report["problems"][0]
    assert "WORLD_SIZE" in report["placement"]
    assert [entry["name"] for entry in report["accelerators"]] == ["cuda", "xpu", "hpu", "mps", "cpu", "sim"]
    assert [entry["name"] for entry in report["backends"]] == [
        "gloo",
        "nccl",
        "xccl",
        "hccl",
        "mpi",
        "ccl",
        "shm",
    ]
    assert all(entry["reason"] for entry in report["accelerators"] + report["backends"])


def test_checking_an_absent_device_fails_with_the_fix(doctor):
    status, text = doctor("--check", DS_ACCELERATOR="hpu")
    assert status == 1
    assert "DS_ACCELERATOR=hpu asks for the hpu device" in text
    assert text.endswith("Some checks failed. Put all of this in a bug report.\n")


@needs_sim
@pytest.mark.slow
def test_check_trains_on_two_ranks_and_reports_the_one_broken_promise(tmp_path, fresh_ranks):
    (tmp_path / "faulty-1.dist-info").mkdir()
    (tmp_path / "faulty-1.dist-info/METADATA").write_text("Name: faulty\nVersion: 1\n")
    (tmp_path / "faulty-1.dist-info/entry_points.txt").write_text(
        "[rankwise.accelerators]\nfaulty = faulty:Faulty\n"
    )
    (tmp_path / "faulty.py").write_text(
        "from rankwise.testing._sim import SimAccelerator\n"
        "class Faulty(SimAccelerator):\n"
        "    def is_pinned(self, tensor): return False\n"
    )

    def command():
        import sys

        sys.path.append(os.environ["PYTHONPATH"])
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return main(["doctor", "--check", "--json"]), json.loads(output.getvalue())["check"]

    ((status, check),) = fresh_ranks(1, DS_ACCELERATOR="faulty", PYTHONPATH=tmp_path).run(
        command, timeout=200
    )
    results = {entry["name"]: entry for entry in check["checks"]}
    assert (status, check["ranks"], check["passed"]) == (1, 2, False)
    assert [name for name, entry in results.items() if entry["status"] != "passed"] == ["pinned memory"]
    assert "8 all_reduce calls" in results["logged training"]["detail"]
    assert list(results)[-4:] == ["queued call", "slow rank", "cost of logging", "forked worker"]


def test_a_crash_is_blamed_on_the_check_that_was_under_way():
    done = (True, "")
    merged = merge(
        ["names", "events", "memory"], [{"names": done, "events": done}, {"names": done}], "status 139"
    )
    assert [(entry["status"], entry["detail"]) for entry in merged] == [
        ("passed", ""),
        ("failed", "status 139"),
        ("not run", ""),
    ]
    assert merge(["names"], [{"names": done}], "status 134")[-1]["status"] == "failed"
