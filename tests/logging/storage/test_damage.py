"""Checksums and named columns: damage is named, blames nobody, and changes no figure in silence."""

import base64
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.records import RECORD, Group, Timing
from rankwise.logging._model.summary import plain
from rankwise.logging._storage import live
from rankwise.logging._storage.columns import by_name, columns_of
from rankwise.logging._storage.format import (
    HEADER,
    RING_AT,
    SLOT_SIZE,
    checksums,
    encode_latest,
    encode_slots,
    encode_state,
    seed_of,
    with_checksum,
)
from rankwise.logging._storage.reader import read_run
from rankwise.logging._storage.stack_file import StackFile
from support.synthetic import Plan, rank_log, simulate, write_run

SAMPLES = Path(__file__).parent / "samples"
FLIPS = 60 if os.environ.get("RANKWISE_THOROUGH") else 9
SECOND = 10**9


def report(folder):
    run = read_run(folder)
    return plain(summary_of(run, analyse(run.job)))


def blamed(summary):
    return {(problem["kind"], rank) for problem in summary["problems"] for rank in problem["ranks"]}


def flip(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def three_ranks(last_calls, waited=30 * SECOND, **fields):
    """Each finishes five all_reduces. A sixth has this timing on each rank, or with None was not made."""
    for rank, timing in enumerate(last_calls):
        calls = np.zeros(5 + (timing is not None), RECORD)
        calls["number"], calls["bytes"], calls["dtype"], calls["peer"] = range(len(calls)), 16, 1, -1
        calls["start"] = (1 + calls["number"]) * SECOND
        calls["end"] = calls["start"] + 1000
        if timing is not None:
            calls["timing"][5], calls["end"][5] = (
                timing,
                0 if timing == Timing.UNFINISHED else 6 * SECOND + waited,
            )
        own = {"status": "running", "stack": (f"train.py:{rank + 1} in main",), **fields}
        yield rank_log(rank, 3, calls, [Group("0", (0, 1, 2))], taken_at=6 * SECOND + waited, **own)


def killed(folder, logs):
    """As a writer leaves them: an empty first state, and the real one in the `.live` file."""
    run = write_run(folder, logs := list(logs))
    for log in logs:
        path = run / f"rank{log.identity.rank}.json"
        live.LiveFile(path.with_suffix(".live"), 0, is_local=True).write(json.loads(path.read_text()), 5)
        first = rank_log(log.identity.rank, 3, log.calls[:0], [Group("0", (0, 1, 2))], status="running")
        path.write_bytes(encode_state(first, has_live=True))
        StackFile(path.with_suffix(".stacks")).add_site(1, ("train.py:17 in step",))
        with path.with_suffix(".calls").open("r+b") as ring:
            ring.seek(HEADER.size)
            ring.write(encode_latest(log.calls[-1:].tobytes(), seed_of("", log.identity.rank)))
    return run


def never_met(folder):
    for log in list(three_ranks([None] * 3, stage="starting", still_ns=30 * SECOND))[:2]:
        state = encode_state(log, opened_at=log.clock_origin)
        (folder / f"starting-rank{log.identity.rank}-0000000a.json").write_bytes(state)
    return folder


WAITS = Timing.UNFINISHED
JOBS = {
    "healthy": (lambda folder: write_run(folder, simulate(Plan(data=3, steps=8))), set()),
    "cancelled": (lambda folder: killed(folder, three_ranks([WAITS] * 3, waited=1000)), set()),
    "hung": (lambda folder: killed(folder, three_ranks([WAITS, WAITS, None])), {("missing", 2)}),
    "never met": (never_met, {("start_up", 2)}),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_flipped_bit_blames_nobody_new_and_changes_nothing_in_silence(tmp_path, monkeypatch, job):
    monkeypatch.setattr(live, "_READ_ATTEMPTS", 1)  # no writer is at work
    write, truth = JOBS[job]
    run, dice = write(tmp_path), random.Random(job)
    clean = report(run)
    assert blamed(clean) == truth
    for path in sorted(run.iterdir()):
        whole = path.read_bytes()
        begin = len(whole) - len(whole.lstrip(b"\0"))
        for attempt in range(FLIPS):  # a third of them in the headers, which are short
            end = len(whole) if attempt % 3 else min(begin + RING_AT, len(whole))
            flip(path, bit := dice.randrange(8 * begin, 8 * end))
            if b'"version":7' not in path.read_bytes():  # which is refused by name, as a newer format
                found = report(run)
                assert blamed(found) <= truth, (path.name, bit)
                assert bool(found["problems"]) == bool(truth), (path.name, bit)
                assert found == clean or path.name in " ".join(found["metadata"]["notes"]), (path.name, bit)
            path.write_bytes(whole)


def test_every_bit_of_a_slot_counts_as_do_its_place_and_its_rank():
    record = simulate(Plan(steps=1))[0].calls[:1]
    bits = np.unpackbits(np.frombuffer(encode_slots(record, 7, 1), np.uint8))
    words = np.packbits(bits ^ np.eye(len(bits) + 1, len(bits), dtype=np.uint8), axis=1).view("<u4")
    passes = checksums(words[:, :-1], np.full(len(words), 7), 1) == words[:, -1]
    assert passes.tolist() == [False] * 8 * SLOT_SIZE + [True]
    assert len({encode_slots(record, *own) for own in ((7, 1), (8, 1), (7, seed_of("", 1)))}) == 3


@pytest.mark.parametrize("damage", [lambda path: flip(path, 3000), Path.unlink])
@pytest.mark.parametrize("name", ["rank1.json", "rank1.live"])
def test_a_hang_is_not_put_down_to_a_rank_whose_state_is_lost(tmp_path, name, damage):
    damage(killed(tmp_path / "a", three_ranks([WAITS, WAITS, None])) / name)
    assert blamed(report(tmp_path / "a")) == {("missing", 2)}
    damage(killed(tmp_path / "b", three_ranks([WAITS] * 3)) / name)
    [problem] = (summary := report(tmp_path / "b"))["problems"]
    assert (summary["status"], problem["ranks"]) == ("hung", [])
    assert (
        "The log of rank 1 is lost, damaged or stale, so whether the fault lies there is unknown"
        in problem["message"]
    )


def test_a_rank_whose_failed_call_is_damaged_is_not_said_to_have_stopped_inside_it(tmp_path):
    run = write_run(
        tmp_path, three_ranks([Timing.FAILED] * 3, status="exited", error="RuntimeError: timeout")
    )
    flip(run / "rank1.calls", 8 * (RING_AT + 5 * SLOT_SIZE))
    assert not blamed(report(run))


def test_a_state_that_an_editor_has_saved_still_opens(tmp_path):
    run = write_run(tmp_path, simulate(Plan(steps=3)))
    clean, text = report(run), json.dumps(json.loads((run / "rank1.json").read_text()), indent=2)
    (run / "rank1.json").write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    assert report(run) == clean


def test_unknown_columns_are_ignored_and_missing_ones_have_defaults(tmp_path):
    [log] = simulate(Plan(data=2, steps=3))[:1]
    run = write_run(tmp_path, [log])
    state = json.loads((run / "rank0.json").read_text())
    kept = [
        (name, code) for name, code in columns_of(RECORD).items() if name not in ("issued", "peer", "tag")
    ]
    record = np.dtype([("heat", "<f8"), *kept[::-1], ("flag", "|u1")])
    totals = np.dtype([("joules", "<f4"), *columns_of(log.bins.dtype).items()])
    state["columns"] = {"calls": columns_of(record), "totals": columns_of(totals)}
    state["totals"] = base64.b64encode(by_name(log.bins, totals, {"joules": 2}).tobytes()).decode()
    (run / "rank0.json").write_bytes(with_checksum(state | {"new": 1}))
    assert record.itemsize == 65
    rows = [row.tobytes().ljust(72, b"\0") for row in by_name(log.calls, record, {"heat": 60, "flag": 1})]
    words = np.frombuffer(bytearray().join(rows), "<u4").reshape(len(rows), -1)
    words[:, -1] = checksums(words[:, :-1], np.arange(len(rows)), seed_of("", 0))
    header = (run / "rank0.calls").read_bytes()[: HEADER.size]
    (run / "rank0.calls").write_bytes(header + bytes(72) + words.tobytes())
    [read] = read_run(run).job.logs
    assert (read.calls.tolist(), read.bins.tolist()) == (log.calls.tolist(), log.bins.tolist())


@pytest.mark.parametrize(("column", "words"), [(24, "rank1.json is damaged"), (58, "have no checksums")])
def test_damage_to_format_2_is_named_or_else_said_to_be_possible(tmp_path, column, words):
    """The size of a call, which its totals hold too, and its dtype, which they do not."""
    shutil.copytree(SAMPLES / "version-2", tmp_path, dirs_exist_ok=True)
    assert read_run(tmp_path).faults == []
    flip(next(tmp_path.glob("*/rank1.calls")), 8 * (128 + 5 * 72 + column))
    summary = report(tmp_path)
    mismatches = [own["message"] for own in summary["problems"] if own["kind"] == "mismatch"]
    assert words in " ".join(mismatches or summary["metadata"]["notes"])
