"""Log folders: the stored sample, and damage of every kind."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise._common.errors import InputError
from rankwise.cli import main
from rankwise.logging import load
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.records import NEVER, Identity, Timing
from rankwise.logging._model.summary import plain
from rankwise.logging._render.perfetto import trace_lines
from rankwise.logging._storage.decoding import read_state
from rankwise.logging._storage.format import with_checksum
from rankwise.logging._storage.liveness import Liveness
from rankwise.logging._storage.reader import read_run
from rankwise.logging._storage.writer import LogWriter
from support.feed import Feed
from support.synthetic import RUN, Plan, simulate, write_run

SAMPLE = Path(__file__).parent / "samples" / "version-1"


def report(folder):
    run = read_run(folder)
    return plain(summary_of(run, analyse(run.job)))


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path, simulate(Plan(delays={2: lambda _: 30})))


def test_a_log_of_format_1_opens_whole():
    """Two real ranks with a window of 16 made 12 steps of an all_reduce and a message, rank 1 20 ms late.

    Then rank 0 entered a barrier, rank 1 slept, and both were killed. The date is set back, so that no
    clock takes them to be running still.
    """
    summary = report(SAMPLE)
    counts = {
        name: {size: row["count"] for size, row in rows.items()} for name, rows in summary["summary"].items()
    }
    assert counts == {"send": {8: 12}, "recv": {8: 12}, "barrier": {0: 1}, "loss": {64: 24}}
    assert summary["stragglers"]["ranks"] == [1]
    [problem] = summary["problems"]
    assert (problem["kind"], problem["ranks"], problem["op"]) == ("missing", [1], "barrier")
    assert problem["stacks"][0]["frames"][-1].endswith("time.sleep(60)")
    assert summary["steps"]["count"] == 12
    frame = pandas.DataFrame(load(SAMPLE))
    assert frame.groupby("rank").size().tolist() == [17, 16]
    loss = frame[(frame["name"] == "loss") & (frame["rank"] == 0)]
    assert loss["step"].tolist() == loss["number"].tolist() == list(range(4, 12))
    assert set(zip(loss["op"], loss["dtype"], loss["group_size"], strict=True)) == {
        ("all_reduce", "float32", 2)
    }
    assert loss["latency_ms"].median() > 15
    assert frame["latency_ms"].isna().tolist() == (frame["timing"] == "unfinished").tolist()


def test_format_1_gives_exposed_time_only_where_it_has_it():
    frame = pandas.DataFrame(load(SAMPLE))
    blocking = frame[frame["timing"] == "host"]
    assert blocking["exposed_ms"].tolist() == blocking["latency_ms"].tolist() != []
    assert frame["issued"].tolist() == frame["start"].tolist()
    assert frame[frame["timing"] == "unfinished"]["exposed_ms"].isna().all()


def test_a_log_of_format_2_opens_whole():
    """Two ranks made 12 steps over the fake CUDA driver, each with an all_reduce of 2 ms beside 1 ms of
    computing. Rank 1's device was 20 ms late. Then it stopped, both hosts issued another, and were killed.
    """
    summary = report(SAMPLE.with_name("version-2"))
    counts = {name: [row["count"] for row in rows.values()] for name, rows in summary["summary"].items()}
    assert counts == {"all_reduce": [2], "gradients": [24]}
    assert summary["stragglers"]["ranks"] == [1]
    assert [(problem["kind"], problem["ranks"]) for problem in summary["problems"]] == [("device", [1])]
    frame = pandas.DataFrame(load(SAMPLE.with_name("version-2")))
    late = frame[(frame["name"] == "gradients") & (frame["rank"] == 1)]
    assert late["latency_ms"].median() == pytest.approx(2.02, abs=0.01)
    assert late["exposed_ms"].median() == pytest.approx(1.02, abs=0.01)
    assert (late["start"] - late["issued"]).median() == pytest.approx(0.04, abs=0.005)


def test_a_killed_run_of_format_2_opens_with_its_history():
    """Two CPU ranks trained until they were killed. Rank 1's loader took 100 ms, and a forward pass 50 ms."""
    summary = report(SAMPLE.with_name("version-2-history"))
    first = summary["findings"][0]
    assert (first["cause"], first["ranks"], first["where"]) == ("input", [1], "train.py:12 in __getitem__")
    assert summary["steps"]["phases_ms"]["input"] == pytest.approx(50, abs=3)
    assert summary["steps"]["count"] > 30
    assert not [note for note in summary["metadata"]["notes"] if "left out" in note or "ends early" in note]


def test_a_killed_run_of_format_3_opens_whole():
    """Two CPU ranks made 65 steps with a forward pass of 50 ms. Every 20 steps rank 1 took 1.5 s to save.

    Then it was killed while rank 0 waited in a barrier.
    """
    summary = report(SAMPLE.with_name("version-3"))
    [finding], [problem] = summary["findings"], summary["problems"]
    assert (finding["reason"], finding["ranks"]) == ("checkpoint", [1])
    assert finding["where"] == "train.py:11 in flush"
    assert (problem["kind"], problem["ranks"], problem["op"]) == ("missing", [1], "barrier")
    assert summary["time_s"]["checkpoint"] == pytest.approx(3 * 1.5 / 2, abs=0.05)
    assert summary["steps"]["phases_ms"]["forward"] == pytest.approx(50, abs=3)
    assert (summary["steps"]["count"], summary["summary"]["all_reduce"][288]["count"]) == (65, 130)
    assert len(pandas.DataFrame(load(SAMPLE.with_name("version-3")))) == 141


def test_a_crashed_run_of_format_3_opens_with_its_devices_figures():
    """Over the fake CUDA driver, two ranks made 60 steps of 100 small calls.

    Rank 1 kept 64 MB in each step and then crashed, and torchrun stopped rank 0.
    """
    summary = report(folder := SAMPLE.with_name("version-3-device"))
    [finding], [problem], row = summary["findings"], summary["problems"], summary["summary"]["all_reduce"][16]
    assert (finding["reason"], finding["ranks"]) == ("memory_growth", [1])
    assert (finding["evidence"]["place"], finding["evidence"]["bytes_per_step"]) == ("device", 2**26)
    assert "Rank 1 (vm) crashed with SIGSEGV" in problem["message"]
    assert "Told to stop by SIGTERM: rank 0." in summary["metadata"]["notes"]
    assert 0 < summary["device"]["idle_share"] < 0.05
    assert (row["count"], row["estimated"], row["untimed"]) == (12000, 9299, 0)
    assert pandas.Series(load(folder)["timing"]).value_counts().to_dict() == {
        "device": 238,
        "estimated": 1162,
    }


def test_a_state_may_lack_untallied_calls(tmp_path):
    feed = Feed(4)
    writer = LogWriter(tmp_path, RUN, feed.recorder, Identity(0, 4), 4)
    for _ in range(9):
        feed.add(8, 1000)
    writer.close()
    state = json.loads((path := tmp_path / RUN / "rank0.json").read_text())
    del state["untallied"]
    path.write_bytes(with_checksum(state))
    assert report(tmp_path)["summary"]["all_reduce"][8]["count"] == 9


def truncate(path):
    path.write_bytes(path.read_bytes()[:300])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank1.calls", truncate),
        ("rank1.calls", Path.unlink),
        ("rank1.calls", lambda path: path.write_bytes(b"\x80\x04 a pickle" * 100)),
        ("rank1.json", truncate),
        ("rank1.json", Path.unlink),
        ("rank1.json", lambda path: path.write_text('{"a": 1}')),
        ("rank1.json", lambda path: shutil.copy(path.with_name("rank0.json"), path)),
        ("notes.txt", Path.touch),
        ("../notes.txt", Path.touch),
        ("../run-20270101-000000-000000-0000", Path.mkdir),
    ],
)
def test_a_damaged_file_is_named_and_the_rest_is_analysed(run, name, damage):
    damage(run / name)
    summary = report(run.parent)
    [note] = summary["metadata"]["notes"]
    assert Path(name).name in note
    assert summary["stragglers"]["ranks"] == [2]


def test_a_newer_format_is_refused(run, capsys):
    state = json.loads((run / "rank3.json").read_text())
    (run / "rank3.json").write_text(json.dumps({**state, "version": 4}))
    assert main(["report", str(run)]) == 1
    assert "rank3.json has log format 4, and this rankwise reads up to 3: upgrade" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "complaint"), [("absent", "No such file"), ("", "holds no rankwise logs")])
def test_a_folder_without_logs_is_an_error(tmp_path, name, complaint):
    with pytest.raises(ValueError, match=complaint):
        load(tmp_path / name)


def test_slots_that_a_running_writer_has_claimed_are_not_trusted(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    [ring] = tmp_path.glob("*/rank1.calls")
    data = bytearray(ring.read_bytes())
    data[24:32] = (16 + 6).to_bytes(8, "little")  # six more than the state knows of
    ring.write_bytes(data)
    columns = load(tmp_path)
    assert columns["step"][columns["rank"] == 1].tolist() == np.repeat(range(7, 12), 2).tolist()
    assert read_run(tmp_path).faults == []


@settings(max_examples=15)
@given(st.integers(1, 7), st.lists(st.integers(0, 12), min_size=1, max_size=5))
def test_the_ring_gives_back_the_latest_calls_however_it_wraps(tmp_path_factory, window, bursts):
    folder, feed, made = tmp_path_factory.mktemp("ring"), Feed(window), 0
    writer = LogWriter(folder, RUN, feed.recorder, Identity(0, 4), window)
    for burst in bursts:
        for nbytes in range(made, made := made + burst):
            feed.add(nbytes, 1)
        writer.flush_now()
        time.sleep(0.03)
    writer.close()
    [log] = read_run(folder).job.logs
    assert log.calls["bytes"].tolist() == list(range(made))[-window:]
    assert log.bins["count"].sum() == made


@pytest.mark.parametrize("made", [3, 512, 513, 2100])
def test_a_running_writers_totals_count_every_call(tmp_path, made):
    feed = Feed(4)
    feed.add(1, 1)  # before this run
    writer = LogWriter(tmp_path, RUN, feed.recorder, Identity(0, 4), 4)
    for nbytes in range(made):
        feed.add(nbytes % 3, 1000)
    deadline = time.monotonic() + 30
    while (bins := read_run(tmp_path).job.logs[0].bins)["count"].sum() < made:
        assert time.monotonic() < deadline
        writer.flush_now()
        time.sleep(0.01)
    writer.close()
    assert bins["count"].tolist() == [len(range(size, made, 3)) for size in range(3)]
    assert bins["latency"].sum() == made * 1000


_VALUES = st.sampled_from(
    [None, -1, 0, 1, 2**31, 2**63, 1e300, "", "x", [], [0], [-5, 7], {}, {"0": -3}, True]
)


def replace_somewhere(value, data):
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 9)):
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = replace_somewhere(value[key], data)
        return value
    return data.draw(_VALUES)


@settings(max_examples=2500 if os.environ.get("RANKWISE_THOROUGH") else 100)
@given(data=st.data())
def test_any_corruption_gives_a_report_or_a_clear_error(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "corrupt"
    sample = data.draw(st.sampled_from(sorted(SAMPLE.parent.iterdir())))
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(sample, folder)
    for _ in range(data.draw(st.integers(1, 2))):
        path = data.draw(st.sampled_from(sorted(folder.glob("*/*"))))
        content = bytearray(original := (sample / path.relative_to(folder)).read_bytes())
        if path.suffix == ".json" and data.draw(st.booleans()):
            state = replace_somewhere(json.loads(original), data)
            content = (
                with_checksum(state) if isinstance(state, dict) and state else json.dumps(state).encode()
            )
        else:
            for at in data.draw(st.lists(st.integers(0, len(content) - 1), min_size=1, max_size=12)):
                content[at] = data.draw(st.sampled_from(b"\0\1\x7f\xffA/9"))
        path.write_bytes(content)
    try:
        # A fresh copy of a running rank's files would be watched for ten seconds, to see if they change.
        with mock.patch.object(Liveness, "_is_in_doubt", return_value=False):
            run = read_run(folder)
    except InputError:
        return
    analysis = analyse(run.job)
    assert json.dumps(plain(summary_of(run, analysis)), allow_nan=False)
    assert json.loads("".join(trace_lines(analysis)))["traceEvents"]


def test_a_call_of_format_1_that_was_overtaken_is_read_as_never_waited_for():
    state = read_state(next(SAMPLE.glob("*/rank0.json")))
    old = np.zeros(4, state.stored_record)
    old["start"], old["overtakes"], old["timing"] = [30, 10, 20, 40], [1, 0, 1, 0], [1, 1, 2, 6]
    calls = state.upgraded(old)
    assert calls["lead_us"].tolist() == [0, NEVER, 0, 0]
    assert calls["timing"].tolist() == [Timing.FUTURE, Timing.FUTURE, Timing.WAIT, Timing.UNFINISHED]
    assert calls["issued"].tolist() == [30, 10, 20, 40]
