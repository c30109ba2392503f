import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rankwise._demo.text import read_text
from rankwise._demo.train import train
from rankwise.cli import _demo, main
from support import gaudi, vendors


def test_the_demo_trains_logs_and_prints_json_alone(tmp_path, capsys):
    options = ["--steps", "12", "--slow-rank", "1", "--log-dir", str(tmp_path), "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "rankwise", "demo", *options], capture_output=True, timeout=200
    )
    assert done.returncode == 0, done.stderr.decode()
    result = json.loads(done.stdout)
    assert len(result["losses"]) == result["summary"]["loss"]["4"]["count"] == 12
    assert result["losses"][-1] < result["losses"][0] - 1
    assert [entry["rank"] for entry in result["stragglers"]["by_rank"]] == [0, 1]
    assert main(["report", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["summary"]["loss"]["4"]["count"] == 24


def test_both_strategies_learn_the_same_from_text_that_is_tiny_and_not_utf8(ranks, tmp_path):
    (tmp_path / "text").write_bytes("déjà vu, ".encode("cp1252") * 8)
    text = read_text(tmp_path / "text")
    ddp, fsdp = ranks(2).run(lambda: [list(train(text, 3, strategy)) for strategy in ("ddp", "fsdp")])[0]
    assert ddp == pytest.approx(fsdp, rel=1e-4)
    assert ddp[0] > ddp[1] > ddp[2]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--text", "empty"], "holds 0 bytes; the model needs at least 65"),
        (["--text", "absent"], "No such file"),
        (["--text", "."], "not a regular file"),
        (["--slow-rank", "2"], "from 0 to 1, not 2"),
        (["--steps", "0"], "1 or more"),
        (["--ranks", "0"], "from 1 to"),
        (["--log-dir", "empty"], "Cannot write logs"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(tmp_path, monkeypatch, capsys, options, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    assert main(["demo", *options]) == 1
    assert complaint in capsys.readouterr().err


ONE_CARD = {"xpu": "vendors.xpu(1)", "hpu": "gaudi.install(1)"}


@pytest.mark.parametrize(
    ("vendor", "expected"),
    [("xpu", (True, "rankwise_gloo", "xpu")), ("hpu", (False, None, "cpu"))],
)
def test_one_card_is_shared_if_it_can_be_and_otherwise_left_for_the_cpu(fresh_ranks, vendor, expected):
    def plan():
        vendors.xpu(1) if vendor == "xpu" else gaudi.install(1)
        options = _demo._parser().parse_args([])
        return _demo._fit_to_devices(options), options.backend, os.environ["RANKWISE_ACCELERATOR"]

    assert fresh_ranks(1, RANKWISE_ACCELERATOR=vendor).run(plan) == [expected]


@pytest.mark.skipif(not os.environ.get("RANKWISE_THOROUGH"), reason="slow: set RANKWISE_THOROUGH=1")
@pytest.mark.parametrize(("vendor", "said"), [("xpu", "so they share it"), ("hpu", "they train on the CPU")])
def test_the_slow_rank_is_found_with_one_card(tmp_path, vendor, said):
    (tmp_path / "sitecustomize.py").write_text(f"from support import gaudi, vendors; {ONE_CARD[vendor]}")
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])])
    env = {**os.environ, "PYTHONPATH": path, "RANKWISE_ACCELERATOR": vendor}
    command = [sys.executable, "-m", "rankwise", "demo", "--steps", "30", "--slow-rank", "1", "--json"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, said in done.stderr) == (0, True), done.stderr
    result = json.loads(done.stdout)
    assert result["losses"][-1] < result["losses"][0] - 1
    assert ("input", [1]) in [(finding["cause"], finding["ranks"]) for finding in result["findings"]]


def test_an_absent_device_is_reported_once():
    env = {**os.environ, "DS_ACCELERATOR": "hpu"}
    done = subprocess.run(
        [sys.executable, "-m", "rankwise", "demo"], env=env, capture_output=True, timeout=200
    )
    assert (done.returncode, done.stderr.count(b"DS_ACCELERATOR=hpu")) == (1, 1)


def test_a_misspelt_command_gets_the_nearest(capsys):
    assert main(["reprot"]) == 2
    assert "Did you mean 'report'?" in capsys.readouterr().err
