"""Dumps of torch's flight recorder: real ones from gloo, synthetic ones of larger jobs, and hostile ones."""

import contextlib
import json
import os
import pickle
import random
import resource
import subprocess
import sys
from datetime import timedelta

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise._common.errors import InputError
from rankwise.cli import main
from rankwise.logging._storage.flight_recorder.loading import MAX_BYTES, load
from support import dumps
from support.cuda import report
from support.dumps import EPOCH, Dump, write

GROUPS = {"default_pg": range(4), "tp_a": (0, 1), "tp_b": (2, 3), "pp_a": (0, 2), "pp_b": (1, 3)}
FORMS = pytest.mark.parametrize(
    "form",
    [
        {},
        {"only_unfinished": True},
        {"pattern": "job77{}"},
        {"pattern": "rank{}.json", "only_unfinished": True},
    ],
    ids=str,
)


def tp(rank):
    return "tp_b" if rank > 1 else "tp_a"


def pp(rank):
    return "pp_b" if rank % 2 else "pp_a"


@pytest.fixture
def job():
    """Two stages of two ranks, after a step that went well."""
    ranks = [Dump(rank, GROUPS).add().add(group=tp(rank)) for rank in range(4)]
    for dump in ranks:
        dump.batch(pp(dump.rank), "completed", ("send", dump.rank ^ 2), ("recv", dump.rank ^ 2))
    return ranks


def causes(folder):
    return [(problem["kind"], problem["ranks"]) for problem in report(folder)["problems"]]


@FORMS
def test_waits_are_followed_across_groups_to_the_host_that_stopped(job, tmp_path, form):
    job[0].batch("pp_a", "scheduled", ("recv", 2)).stuck(group="tp_a")
    job[1].stuck(group="tp_a").stuck()
    job[2].stuck(group="tp_b").stuck("send", "pp_a", peer=0)
    summary = report(write(tmp_path, job, **form))
    [problem] = summary["problems"]
    assert (summary["status"], problem["kind"], problem["ranks"]) == ("hung", "missing", [3])
    assert "all_reduce #2 (16.0 B of float32) in group tp_b (ranks 2 and 3)" in problem["message"]
    assert "rank 2 waited at /code/train.py:30 in <module>" in problem["message"]


@FORMS
def test_a_device_that_stopped_is_told_from_a_host_that_did(job, tmp_path, form):
    job[0].add(group="tp_a").stuck()
    job[1].stuck(group="tp_a")
    job[2].stuck()
    assert sorted(causes(write(tmp_path, job, **form))) == [("device", [1]), ("missing", [3])]


@FORMS
def test_finished_batches_are_no_hang(job, tmp_path, form):
    summary = report(write(tmp_path, job, **form))
    assert (summary["problems"], summary["stragglers"]) == ([], None)
    assert "no unfinished call" in summary["metadata"]["notes"][0]


def test_a_batch_that_waits_for_one_peer_does_not_blame_its_own_device(tmp_path):
    ranks = [Dump(rank, {"default_pg": range(3)}).add() for rank in range(3)]
    ranks[1].batch("default_pg", "scheduled", ("send", 2), ("recv", 0))
    ranks[2].add("recv", peer=1).stuck()
    assert causes(write(tmp_path, ranks)) == [("missing", [0])]


@FORMS
def test_without_timing_a_call_that_all_have_issued_names_its_ranks_and_says_what_is_unknown(
    job, tmp_path, form
):
    for dump in job:
        (dump.stuck(group="tp_b") if dump.rank > 1 else dump).stuck()
    [problem] = report(write(tmp_path, job, **form))["problems"]
    assert (problem["kind"], problem["ranks"]) == ("deadlock", [2, 3])
    assert "cannot tell" in problem["message"]


def test_with_timing_the_device_that_never_started_a_call_is_named(job, tmp_path):
    for dump in job:
        dump.add(state="scheduled" if dump.rank == 2 else "started").stuck(group=tp(dump.rank))
    assert causes(write(tmp_path, job, only_unfinished=True)) == [("device", [2])]


@pytest.mark.parametrize("backend", ["gloo", "nccl2", "xccl", "hccl"])
def test_a_start_that_is_noted_only_at_the_end_is_not_taken_for_timing(tmp_path, backend):
    job = [Dump(rank, {"default_pg": range(3)}).add() for rank in range(3)]
    for dump in job:
        for entry in (dump if dump.rank == 1 else dump.stuck()).entries:
            entry["profiling_name"] = entry["profiling_name"].replace("nccl", backend)
            entry["time_discovered_started_ns"] = entry["time_discovered_completed_ns"]
    assert causes(write(tmp_path, job)) == [("missing", [1])]


@pytest.mark.parametrize("op", ["all_reduce", "broadcast"])
def test_on_xccl_a_retired_call_that_a_member_never_made_is_stuck(job, tmp_path, op):
    job[2].stuck(op, "tp_b").stuck()
    for rank in (0, 1):
        job[rank].stuck()
    [problem] = report(write(tmp_path, dumps.as_xccl(job)))["problems"]
    assert (problem["kind"], problem["ranks"]) == ("missing", [3])
    assert "train.py:30" in problem["message"]


def test_on_xccl_a_retired_receive_that_nobody_sent_is_stuck(job, tmp_path):
    job[0].stuck("recv", "pp_a", peer=2)
    assert causes(write(tmp_path, dumps.as_xccl(job))) == [("missing", [2])]


def test_on_xccl_the_first_call_of_a_group_can_be_the_stuck_one(tmp_path):
    job = [Dump(rank, {"default_pg": range(2), "experts": range(2)}).add() for rank in range(2)]
    job[0].stuck(group="experts")
    job[1].status["1"] = {"enqueued": -1, "started": -1, "completed": -1}  # so that its dump lists the group
    assert causes(write(tmp_path, dumps.as_xccl(job))) == [("missing", [1])]


def test_on_xccl_a_job_in_which_all_made_the_same_calls_is_not_said_to_run(job, tmp_path, capsys):
    for dump in job:
        dump.stuck("_broadcast_oop").add("ALLGATHER_coalesced", counts=False).stuck()
    found = report(write(tmp_path, dumps.as_xccl(job)))
    assert (found["status"], found["problems"]) == ("unknown", [])
    main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")])
    assert "cannot tell whether the job hung" in " ".join(capsys.readouterr().out.split())


@FORMS
def test_a_mismatch_is_the_one_cause_though_hosts_went_on(job, tmp_path, form):
    for dump in job:
        dump.stuck(size=8 if dump.rank == 1 else 4).stuck(group=tp(dump.rank)).stuck()
    assert causes(write(tmp_path, job, **form)) == [("mismatch", [1])]


@FORMS
def test_ranks_that_both_receive_first_are_a_deadlock(job, tmp_path, form):
    for rank in (0, 2):
        job[rank].stuck("recv", "pp_a", peer=2 - rank).stuck("send", "pp_a", peer=2 - rank).stuck()
        job[rank + 1].stuck()
    assert causes(write(tmp_path, job, **form)) == [("deadlock", [0, 2])]


@pytest.fixture
def hung(job, tmp_path):
    """Rank 3 is absent."""
    return write(tmp_path, [dump.stuck() if dump.rank < 3 else dump for dump in job])


def test_a_rank_without_a_dump_is_a_suspect(hung):
    (hung / "trace_3").unlink()
    [problem] = report(hung)["problems"]
    assert (problem["ranks"], "left no dump" in problem["message"]) == ([3], True)


def test_hosts_folders_of_dumps_are_one_job(job, tmp_path):
    write(tmp_path / "node0", [dump.stuck() for dump in job[:2]])
    write(tmp_path / "node1", [job[2].stuck(), job[3]])
    assert causes(tmp_path) == [("missing", [3])]


def test_a_dump_that_an_earlier_job_left_is_not_mixed_in(hung):
    write(hung, [Dump(3, GROUPS, began=EPOCH - 86_400 * 10**9).add().stuck("barrier")])
    assert causes(hung) == [("missing", [3])]
    assert "trace_3 is left out: it is from an earlier run" in report(hung)["metadata"]["notes"][0]


def test_the_report_on_many_dumps_needs_no_torch_and_can_fail_a_script(tmp_path):
    ranks = [Dump(rank, {"default_pg": range(40)}).add() for rank in range(40)]
    hung = write(tmp_path, [dump.stuck() if dump.rank != 33 else dump for dump in ranks])
    (hung / "trace_40").touch()
    code = (
        "import sys; sys.modules['torch'] = None; from rankwise.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, "report", hung, "--fail-on", "problem"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 3, done.stderr
    assert done.stdout.startswith("train.py on 40 ranks: hung. Last heard from 202")
    assert "Rank 33 never reached" in done.stdout
    assert "trace_40 is left out: it is empty" in done.stdout


def test_dumps_make_a_page_and_a_trace(hung, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    assert main(["report", str(hung), "--html", str(out / "page"), "--perfetto", str(out / "trace")]) == 0
    assert "never reached" in (out / "page").read_text()
    assert json.loads((out / "trace").read_text())["traceEvents"]


@pytest.mark.parametrize("times_out", [False, True])
def test_real_dumps_from_gloo_name_the_absent_rank(fresh_ranks, tmp_path, times_out):
    def run():
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        group, rank = dist.new_group(group_desc="experts", timeout=timedelta(seconds=30)), dist.get_rank()
        dist.all_gather([torch.ones(2) for _ in range(3)], torch.ones(2), group=group)
        dist.scatter(torch.ones(2), [torch.ones(2)] * 3 if rank == 0 else None, 0)
        group.set_timeout(timedelta(seconds=0.2 if times_out else 600))
        if rank != 1:
            with contextlib.suppress(RuntimeError):
                dumps.kept = dist.all_reduce(torch.ones(5), group=group, async_op=not times_out)
        dumps.write_real(tmp_path, "gloo")

    if not hasattr(pytest.importorskip("torch").distributed.ProcessGroup, "set_timeout"):
        pytest.skip("this torch has no flight recorder for gloo")
    fresh_ranks(3, TORCH_FR_BUFFER_SIZE=2000).run(run)
    for folder in tmp_path.iterdir():
        [problem] = report(folder)["problems"]
        assert (problem["kind"], problem["ranks"]) == ("missing", [1])
        assert "all_reduce #2 (20.0 B of float32) in group experts" in problem["message"]
        assert (" in run" in problem["message"]) == ("json" not in folder.name)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def shared(key, value):
    """Many entries that refer to one huge value."""
    content = Dump(0, GROUPS).add().content()
    return pickle.dumps(content | {"entries": [content["entries"][0] | {key: value}] * 100_000})


HOSTILE = {
    "code": (lambda: pickle.dumps(Payload()), "names Python code"),
    "code, as older protocols name it": (lambda: pickle.dumps(Payload(), 2), "names Python code"),
    "cut short": (lambda: pickle.dumps(Dump(0, GROUPS).add().content())[:200], "cut short"),
    "empty": (lambda: b"", "empty"),
    "foreign": (lambda: b'{"loss": 1}', "not a flight recorder dump"),
    "too large": (lambda: b"\x80\x02" + bytes(MAX_BYTES), "larger than 64 MB"),
    "deep JSON": (lambda: b'{"a":' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nested more than"),
    "deep lists": (lambda: b"\x80\x02" + b"]" * 10**5 + b"a" * (10**5 - 1) + b".", "nested more than"),
    "a key of deep tuples": (lambda: b"\x80\x02})" + b"\x85" * 10**5 + b"Ns.", "nested or long tuples"),
    "a key that doubles": (lambda: b"\x80\x02})" + b"q\0h\0\x86" * 99 + b"Ns.", "nested or long tuples"),
    "a huge memo": (lambda: b"\x80\x02Nr\xff\xff\xff\x7f.", "cut short"),
    "a huge string": (lambda: b"\x80\x04\x96" + (2**40).to_bytes(8, "little"), "cut short"),
    "many lists": (lambda: b"\x80\x02" + b"]" * 10**7 + b".", "more than 3,000,000"),
    "shared tensors": (lambda: shared("input_sizes", [[1]] * 10**5), "entries are not"),
    "a size that multiplies text": (lambda: shared("input_sizes", [["a", 2**40]]), "entries are not"),
}


@contextlib.contextmanager
def capped(seconds):
    """For a process of its own, which gets that much more CPU time and one more gigabyte."""
    process = psutil.Process()
    resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**30, -1))
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + seconds, -1))
    yield


def test_a_hostile_file_is_named_and_the_rest_is_analysed(fresh_ranks, hung):
    def run():
        os.chdir(hung)
        with capped(30):
            for name, (make, complaint) in HOSTILE.items():
                (hung / "trace_0").write_bytes(make())
                summary = report(hung)
                note = summary["metadata"]["notes"][0]
                assert note.startswith("trace_0 is left out"), name
                assert complaint in note, name
                assert summary["problems"][0]["ranks"] == [0, 3]
        assert not os.path.exists("ran")

    fresh_ranks(1).run(run)


VALUES = (
    None,
    -1,
    0,
    2,
    2**31,
    2**62,
    2**70,
    1e300,
    "",
    "x",
    "[9]",
    "nccl:recv 0<-9",
    "\ud800",
    [],
    [[0]],
    {},
    True,
)


def mutated(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if "entries" in value and chance.random() < 0.6:
            key = "entries"
        value = value.copy()
        value[key] = mutated(value[key], chance)
        return value
    return chance.choice(VALUES)


def test_any_corruption_gives_a_report_or_a_clear_error_in_bounded_time_and_memory(
    fresh_ranks, job, tmp_path
):
    def run():
        job[0].batch("pp_a", "scheduled", ("recv", 2)).stuck()
        job[1].stuck(group="tp_a")
        rounds = 20_000 if os.environ.get("RANKWISE_THOROUGH") else 300
        with capped(rounds // 5):
            for seed in range(rounds):
                chance = random.Random(seed)
                write(tmp_path, job, only_unfinished=seed % 3 == 0)
                for dump in chance.sample(job, chance.choice([1, 1, 4])):
                    content = mutated(dump.content(), chance) if seed % 2 else dump.content()
                    data = bytearray(
                        chance.choice([pickle.dumps, lambda own: json.dumps(own).encode()])(content)
                    )
                    for _ in range(0 if seed % 2 else chance.randint(1, 3)):
                        data[chance.randrange(len(data))] = chance.choice([chance.randrange(256), 49, 1])
                    (tmp_path / f"trace_{dump.rank}").write_bytes(data)
                with contextlib.suppress(InputError):
                    json.dumps(report(tmp_path), allow_nan=False, ensure_ascii=False).encode()

    fresh_ranks(1).run(run, timeout=3000)


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**62), 2**62)
    | st.floats(allow_nan=False)
    | st.text(max_size=400)
)
PLAIN = st.recursive(
    SCALARS | st.tuples(st.text(), st.text()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_loads_as_it_was_pickled(value, protocol):
    twice = [value, "x" * 70_000, value]  # the memo, and more than one frame
    assert load(pickle.dumps(twice, protocol)) == twice
