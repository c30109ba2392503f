"""A trace is untrusted. What cannot be read is named with its cause, and the rest is analysed."""

import contextlib
import copy
import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise._common.errors import InputError
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._model.summary import plain
from rankwise.logging._storage.reader import read_run
from rankwise.logging._storage.traces import loading
from support.traces import Tracer, save

DOCUMENT = (
    Tracer(0, 2, stacks=True)
    .train(2, layers=2, before=lambda own: own.load(9), after=lambda own: (own.collective(9), own.item()))
    .document()
)
TEXT = json.dumps(DOCUMENT, indent=1).encode()

BAD = {
    "empty": (b"", "it is empty"),
    "cut": (TEXT[:-500], "it is cut short"),
    "cut in the header": (TEXT[:60], "it is cut short"),
    "packed and cut": (gzip.compress(TEXT)[:-300], "it is cut short"),
    "packed and damaged": (gzip.compress(TEXT)[:-8] + bytes(8), "it cannot be unpacked"),
    "damaged": (TEXT.replace(b'"dur":', b'"dur"', 1), "it is damaged"),
    "other JSON": (b'{"learning_rate": 1}', "not a trace of torch.profiler"),
    "another tool's": (b'{"traceEvents": [{"cat": "v8", "ts": 1, "dur": 1}]}', "no operators or kernels"),
    "other layout": (b'{"traceEvents": 3}', "not laid out as a trace"),
    "deep": (b'{"traceEvents": [{"args":' + b"[" * 100_000, "nested more than 100 levels"),
    "no such rank": (TEXT.replace(b'"rank": 0', b'"rank": 2'), "rank 2 of 2"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_named_alone_and_beside_a_good_one(tmp_path, case):
    data, why = BAD[case]
    (path := tmp_path / "rank1.json").write_bytes(data)
    with pytest.raises(InputError, match=f"rank1.json: .*{why}"):
        read_run(path)
    (tmp_path / "rank0.json").write_bytes(TEXT)
    run = read_run(tmp_path)
    assert (len(run.job.logs), len(run.faults)) == (1, 1)
    assert run.faults[0].startswith("rank1.json is left out: ")
    assert why in run.faults[0]


def test_a_folder_whose_only_trace_is_cut_short_says_so(tmp_path):
    (tmp_path / "trace.json").write_bytes(TEXT[:-500])
    with pytest.raises(InputError, match=r"trace\.json is left out: it is cut short"):
        read_run(tmp_path)


@pytest.mark.parametrize(
    ("limits", "packs", "why"),
    [
        ({"MAX_BYTES": 2**20}, False, "more than the limit of"),
        ({"MAX_BYTES": 2**20}, True, "more than the limit of"),
        ({"_SMALL": 2**20}, True, "more than 500 times its size"),
        ({"MAX_OBJECTS": 1000}, False, "limit of 1,000 JSON objects"),
    ],
)
def test_a_file_past_a_limit_is_refused_unparsed(tmp_path, monkeypatch, limits, packs, why):
    for name, value in {**limits, "_decode": None}.items():
        monkeypatch.setattr(loading, name, value)
    data = b'{"traceEvents": [' + b"{}," * 2000 + b" " * 6 * 2**20
    (path := tmp_path / "trace.json").write_bytes(gzip.compress(data) if packs else data)
    with pytest.raises(InputError, match=why):
        read_run(path)


@given(st.text(alphabet='[]{}"\\a', max_size=12), st.integers(1, 9), st.sampled_from([99, 100]))
def test_nesting_is_counted_outside_strings_wherever_chunks_end(text, size, depth):
    data, structure = f"[{json.dumps(text)},{'[' * depth}".encode(), loading._Structure()
    with pytest.raises(loading.Damaged) if depth == 100 else contextlib.nullcontext():
        for at in range(0, len(data), size):
            structure.check(data[at : at + size])


SAVED = {
    "trace.json.gz": TEXT,  # a browser has unpacked it
    "trace.json": gzip.compress(TEXT),
    "trace (1).JSON": b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"),
    "utf16.json": TEXT.decode().encode("utf-16"),
    "unescaped.json": TEXT.replace(b"linear.py", b"l\xff\x01near.py"),
    "c-numbers.json": TEXT.replace(b'"stream": 7', b'"bandwidth": inf, "queued": N/A, "desc": , "stream": 7'),
    "sorted.json": json.dumps(DOCUMENT, sort_keys=True).encode(),
}


def _report(path):
    run = read_run(path)
    return plain(summary_of(run, analyse(run.job)))


@pytest.mark.parametrize("name", SAVED)
def test_a_trace_as_it_is_really_written_or_saved_reads_the_same(tmp_path, name):
    clean = _report(save(tmp_path / "clean" / "trace.json", DOCUMENT))
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / name).write_bytes(SAVED[name])
    saved = _report(tmp_path / "saved")
    assert saved["metadata"].pop("run") != clean["metadata"].pop("run")
    assert saved == clean


_VALUES = st.sampled_from(
    [None, -1, 0, 3, 1e9, 1e308, 2**70, "", "x", "kernel", "nccl:send 0->9", [], [[1]], {}]
)


@settings(max_examples=60)
@given(st.data())
def test_no_value_anywhere_crashes_the_report(tmp_path_factory, data):
    document = copy.deepcopy(DOCUMENT)
    events = document["traceEvents"]
    dropped = data.draw(st.sets(st.sampled_from(sorted({own.get("cat", "") for own in events}))))
    events[:] = [own for own in events if own.get("cat") not in dropped]
    places = [
        document,
        document["distributedInfo"],
        *events,
        *(own["args"] for own in events if own.get("args")),
    ]
    for place in data.draw(st.lists(st.sampled_from(range(len(places))), max_size=6)):
        places[place][data.draw(st.sampled_from(sorted(places[place])))] = data.draw(_VALUES)
    with contextlib.suppress(InputError):
        json.dumps(_report(save(tmp_path_factory.getbasetemp() / "changed.json", document)), allow_nan=False)


def test_a_report_on_a_trace_does_not_import_torch(tmp_path):
    program = (
        "import sys; from rankwise.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    path = save(tmp_path / "trace.json", DOCUMENT)
    subprocess.run([sys.executable, "-c", program, "report", path], check=True, capture_output=True)
