import json
import os
import subprocess
import sys

import pytest

from rankwise._demo.text import read_text
from rankwise._demo.train import train
from rankwise.cli import main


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


def test_an_absent_device_is_reported_once():
    env = {**os.environ, "DS_ACCELERATOR": "hpu"}
    done = subprocess.run(
        [sys.executable, "-m", "rankwise", "demo"], env=env, capture_output=True, timeout=200
    )
    assert (done.returncode, done.stderr.count(b"DS_ACCELERATOR=hpu")) == (1, 1)


def test_a_misspelt_command_gets_the_nearest(capsys):
    assert main(["reprot"]) == 2
    assert "Did you mean 'report'?" in capsys.readouterr().err
