"""The file of `--prometheus` and the example alerts, with the real promtool, node_exporter and Prometheus."""

import contextlib
import json
import os
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from rankwise._common.addresses import free_port
from rankwise.cli import main
from support.cluster import need
from support.launcher import wait_until
from support.synthetic import Plan, simulate, write_run
from support.watching import Watch, start, work

RULES = Path(__file__).parents[3] / "examples/prometheus/alerts.yml"


def promtool(*arguments, **options):
    need("promtool")
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def series_of(folder, size):
    plan = Plan(data=size, delays={2: lambda _: 50}, delays_in="input")
    main(["watch", str(write_run(folder, simulate(plan))), "--prometheus", str(folder / "job.prom")])
    text = (folder / "job.prom").read_text()
    lines = (line.replace(str(folder), "") for line in text.splitlines() if not line.startswith("#"))
    return text, {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines}


def test_the_series_are_the_same_at_any_size_and_hold_the_planted_fault(tmp_path):
    (_, few), (text, many) = series_of(tmp_path / "few", 4), series_of(tmp_path / "many", 64)
    assert few.keys() == many.keys()

    def value(*words):
        (found,) = (number for name, number in few.items() if all(word in name for word in words))
        return found

    assert (value("_ranks"), value("suspect_rank"), value("status", "finished"), value("ended")) == (
        4,
        2,
        1,
        1,
    )
    assert value("rankwise_step_seconds") == pytest.approx(0.153, rel=0.05)
    assert value("lost_ratio", '"input"') == pytest.approx(50 / 153, rel=0.15)
    promtool("check", "metrics", input=text)


@pytest.mark.parametrize(
    ("series", "alerts"),
    [
        ({'status{status="running"}': "1x70", 'lost_ratio{cause="gc"}': "0x70"}, []),
        ({'status{status="hung"}': "1x70"}, ["TrainingJobHung"]),
        ({'status{status="hung"}': "1x70", "ended": "1x70"}, ["TrainingJobFailed"]),
        ({'problems{kind="mismatch"}': "1x70"}, ["TrainingJobMismatch"]),
        ({'lost_ratio{cause="gc"}': "0.3x70"}, ["TrainingJobSlow"]),
        ({"start_timestamp_seconds": "0+1x70"}, ["TrainingJobRestarting"]),
        ({"updated_timestamp_seconds": "0x70"}, ["TrainingWatchStopped"]),
    ],
)
def test_each_example_alert_fires_on_its_own_fault_alone(tmp_path, series, alerts):
    series = {"ended": "0x70", "updated_timestamp_seconds": "0+60x70"} | series
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts],
    }
    inputs = [{"series": f"rankwise_{name}", "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yml")


@pytest.mark.skipif(not os.environ.get("RANKWISE_THOROUGH"), reason="slow: set RANKWISE_THOROUGH=1")
def test_a_real_hang_raises_the_alert_in_a_real_prometheus(tmp_path, fresh_ranks):
    need("prometheus", "prometheus-node-exporter")
    exporter, server = (f"127.0.0.1:{free_port('127.0.0.1')}" for _ in range(2))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [exporter]}]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    textfile = ["--collector.disable-defaults", "--collector.textfile", "--collector.textfile.directory=."]
    commands = [
        ["prometheus-node-exporter", f"--web.listen-address={exporter}", *textfile],
        [
            "prometheus",
            f"--web.listen-address={server}",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=db",
        ],
    ]

    def query(expression):
        address = f"http://{server}/api/v1/query?query={urllib.parse.quote(expression)}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(address, timeout=10) as reply:
            return json.load(reply)["data"]["result"]

    with contextlib.ExitStack() as stack:
        for command in commands:
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=tmp_path)).kill)
        # Two watches share the exporter.
        main(
            [
                "watch",
                str(write_run(tmp_path / "old", simulate(Plan()))),
                "--prometheus",
                f"{tmp_path}/old.prom",
            ]
        )
        stack.callback(Watch(tmp_path, "logs", "--stuck-after", 2, "--prometheus", "job.prom").close)
        (tmp_path / "hang").touch()
        job = fresh_ranks(2)
        job.run(start, tmp_path / "logs")
        job.send(work, tmp_path)
        (alert,) = wait_until(lambda: query('ALERTS{alertname="TrainingJobHung"}'), "the alert")
        assert alert["metric"]["log_dir"] == str(tmp_path / "logs")
        assert query("rankwise_suspect_rank == 1")
        assert query('rankwise_status{status="finished"} == 1')
        assert query("node_textfile_scrape_error == 0")
        (tmp_path / "hang").unlink()
        wait_until(lambda: query('ALERTS{alertname="TrainingJobHung"}') == [], "the alert to end")
