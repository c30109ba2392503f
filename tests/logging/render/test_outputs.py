"""The report's text, JSON, page and trace, and the scalars that dashboards take."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas
import pytest

from rankwise.cli import main
from rankwise.logging import load, scalars
from support.synthetic import Plan, simulate, write_run

HOSTILE = "</script><b>$x^$</svg><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    logs = simulate(Plan(data=4, buckets=2, per_host=1, delays={2: lambda _: 30}, delays_in="input"))
    logs[0].calls["end"][1:20:2] = logs[0].calls["end"][2:21:2] - 1  # calls that overlap
    for at, log in enumerate(logs):
        identity = dataclasses.replace(log.identity, host=f"{HOSTILE}{at}")
        logs[at] = dataclasses.replace(log, names=(HOSTILE, *log.names[1:]), identity=identity)
    return str(write_run(tmp_path_factory.mktemp("logs"), logs))


@pytest.fixture
def summary(run, capsys):
    assert main(["report", run, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_findings_come_first(run, summary, capsys):
    assert main(["report", run]) == 0
    lines = capsys.readouterr().out.splitlines()
    first = next(at for at, line in enumerate(lines) if line.startswith("A step takes"))
    assert first < 3
    assert lines[first] == "A step takes 133 ms. About 22% of it can be saved."
    assert lines[first + 1].startswith("1. Rank 2 (")
    assert summary["stragglers"]["message"] in lines
    assert (len(lines) < 12, lines[-1]) == (True, "For more, add --tables or --html FILE.")
    assert main(["report", run, "--tables"]) == 0
    assert re.search(r"Count +Total ms +Trimmed avg ms", capsys.readouterr().out)
    assert summary["summary"][HOSTILE][str(2**24)]["count"] == 4 * 60 * 2


@pytest.mark.parametrize("kind", ["hung", "wide", "one rank", "no calls"])
def test_every_kind_of_job_gets_a_page_and_a_trace(tmp_path, kind):
    logs = simulate(Plan(data=200 if kind == "wide" else 2, steps=8))
    if kind == "no calls":
        logs = [dataclasses.replace(log, calls=log.calls[:0], bins=log.bins[:0]) for log in logs]
    folder = write_run(tmp_path, logs[:1] if kind == "one rank" else logs)
    folder = Path(__file__).parents[1] / "storage" / "samples" / "version-1" if kind == "hung" else folder
    assert (
        main(["report", str(folder), "--html", str(tmp_path / "p"), "--perfetto", str(tmp_path / "t")]) == 0
    )
    assert ("never reached barrier" in (tmp_path / "p").read_text()) == (kind == "hung")
    assert json.loads((tmp_path / "t").read_text())["traceEvents"]


def test_a_page_that_cannot_be_made_is_explained(run, tmp_path, capsys, monkeypatch):
    assert main(["report", run, "--perfetto", str(tmp_path)]) == 1
    assert "it is a folder" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert main(["report", run, "--html", str(tmp_path / "page.html")]) == 1
    assert "pip install jinja2 plotly" in capsys.readouterr().err


def test_the_trace_has_a_track_for_each_rank_on_one_clock(run, tmp_path, capsys):
    assert main(["report", run, "--json", "--perfetto", str(tmp_path / "trace.json")]) == 0
    assert json.loads(capsys.readouterr().out)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    titles = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert titles == [f"rank {rank} ({HOSTILE}{rank})" for rank in range(4)]
    rows, last_ends = defaultdict(list), {}
    for event in (event for event in events if event["ph"] == "X"):
        rows[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        last_ends[event["pid"]] = event["ts"] + event["dur"]
    assert sum(map(len, rows.values())) == 4 * 121
    assert all(earlier[1] <= later[0] + 1e-3 for row in rows.values() for earlier, later in pairwise(row))
    spread_us = max(last_ends.values()) - min(last_ends.values())
    assert spread_us < 2000  # the clocks are seconds apart


def test_scalars_are_flat_numbers_under_keys_that_any_dashboard_takes(summary):
    flat = scalars(summary)
    assert flat["comm/script_b_x_svg_img_src_x_onerror_alert_1/count"] == 4 * 121
    assert (
        flat["comm_stragglers/rank2/caused_wait_ms"] == summary["stragglers"]["by_rank"][2]["caused_wait_ms"]
    )
    assert all(re.fullmatch(r"[\w/-]+", key) and type(value) in (int, float) for key, value in flat.items())
    with pytest.raises(ValueError, match="return_dict=True"):
        scalars(None)


def test_scalars_have_the_accounts_and_the_findings(summary):
    flat = scalars(summary | {"goodput": 0.5, "memory": {"host_peak_bytes": 7, "device_peak_bytes": None}})
    assert flat["time_s/input"] == pytest.approx(59 * 0.030 / 4, rel=0.01)
    assert flat["comm_steps/input_ms"] == pytest.approx(30 / 4, rel=0.01)
    assert (flat["findings/count"], flat["findings/cause/gc"]) == (1, 0)
    assert flat["findings/cause/input"] == pytest.approx(30 / 133, abs=0.02)
    assert (flat["job/goodput"], flat["memory/host_peak_bytes"]) == (0.5, 7)
    assert "memory/device_peak_bytes" not in flat
    assert not [key for key in scalars(summary | {"findings": None}) if key.startswith("findings/")]


def test_load_has_the_steps_the_accounts_and_the_findings(run):
    steps, time, findings = (pandas.DataFrame(load(run, own)) for own in ("steps", "time", "findings"))
    assert steps.groupby("rank").steps.sum().tolist() == [59] * 4
    assert steps.groupby("rank").input_ms.mean().tolist() == pytest.approx([0, 0, 30, 0])
    assert steps.filter(like="_ms").sum(axis=1).tolist() == pytest.approx((2 * steps.total_ms).tolist())
    assert np.isnan(steps.samples).all()
    assert time.set_index("account").seconds["input"] == pytest.approx(59 * 0.030 / 4)
    assert time.share.sum() == pytest.approx(1)
    assert findings[["cause", "ranks"]].to_numpy().tolist() == [["input", (2,)]]
    with pytest.raises(ValueError, match="Did you mean 'steps'"):
        load(run, "step")


@pytest.mark.parametrize(("table", "column"), [("steps", "input_ms"), ("time", "share")])
def test_logs_that_hold_no_accounts_give_empty_tables_with_their_columns(table, column):
    old = Path(__file__).parents[1] / "storage" / "samples" / "version-1"
    assert pandas.DataFrame(load(old, table))[column].tolist() == []


def test_tensorboard_reads_back_what_it_was_given(summary, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        for key, value in scalars(summary).items():
            writer.add_scalar(key, value, global_step=3)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert {key: events.Scalars(key)[0].value for key in events.Tags()["scalars"]} == pytest.approx(
        scalars(summary)
    )


def test_wandb_takes_them_offline(summary, tmp_path):
    program = (
        "import json, sys, wandb; run = wandb.init(); run.log(json.load(sys.stdin));"
        "json.dump(dict(run.summary), open('logged.json', 'w')); run.finish()"
    )
    env = {**os.environ, "HOME": str(tmp_path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    flat = scalars(summary)
    subprocess.run(
        [sys.executable, "-c", program], input=json.dumps(flat).encode(), cwd=tmp_path, env=env, timeout=200
    )
    assert json.loads((tmp_path / "logged.json").read_text()).items() >= flat.items()
