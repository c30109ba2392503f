import contextlib
import io
import json
from unittest import mock

import pytest

import rankwise.comm as dist
from rankwise.cli import main
from rankwise.cli._bench import rank as _bench_rank
from rankwise.cli._bench.options import _OPERATIONS
from support import backend_jobs


def bench(*arguments):
    """The command as one rank of a running job sees it, on two sizes."""
    with (
        mock.patch.object(_bench_rank, "_SECONDS_PER_SIZE", 0),
        mock.patch.object(dist, "destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        return main(["bench", "--min-bytes=2K", "--max-bytes=4000", *arguments]), output.getvalue()


# From nccl-tests' PERFORMANCE.md, for 3 ranks: the array's size in bytes, and bus over algorithm bandwidth.
EXPECTED = dict.fromkeys(_OPERATIONS, (3996, 2 / 3))
EXPECTED |= dict.fromkeys(["all_reduce", "inference_all_reduce"], (4000, 4 / 3))
EXPECTED |= dict.fromkeys(["reduce", "broadcast", "send"], (4000, 1)) | {"barrier": (0, 1)}


@pytest.mark.parametrize("op", _OPERATIONS)
def test_bandwidth_follows_nccl_tests(ranks, op):
    (status, output), *others = ranks(3).run(bench, "--op", op, "--json")
    assert (status, others) == (0, [(0, "")] * 2)
    result, (nbytes, factor) = json.loads(output), EXPECTED[op]
    row = result["results"][-1]
    assert (result["op"], result["ranks"], row["bytes"], row["wrong"]) == (op, 3, nbytes, 0)
    assert row["algbw_gbps"] == pytest.approx(nbytes * 8 / (row["latency_us"] * 1000))
    assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * factor)


@pytest.mark.parametrize(
    ("low", "high", "sizes"),
    [("8", "0.5kb", [8, 32, 128, 512]), ("1k", "5000", [1024, 4096, 5000]), ("1M", "1m", [1 << 20])],
)
def test_sizes_run_from_the_smallest_to_the_largest(ranks, low, high, sizes):
    (_, output), _ = ranks(2).run(bench, "--min-bytes", low, "--max-bytes", high, "--json")
    assert [row["bytes"] for row in json.loads(output)["results"]] == sizes


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--max-bytes", "99999999G"], "lower --max-bytes"),
        (["--op", "scatter", "--min-bytes", "4", "--max-bytes", "4"], "raise --max-bytes to 8"),
    ],
)
def test_a_size_that_cannot_be_measured_is_explained(ranks, arguments, words):
    def exercise():
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            return bench(*arguments)[0], words in errors.getvalue()

    assert ranks(2).run(exercise) == [(1, True)] * 2


def test_wrong_results_are_counted_and_fail_the_command(ranks):
    def exercise():
        with mock.patch.object(dist, "broadcast"):
            return bench("--op", "broadcast")

    (status, table), other = ranks(2).run(exercise)
    assert (status, other) == (1, (1, ""))
    assert (
        table.splitlines()[0]
        == "op broadcast, backend gloo, accelerator cpu, ranks 2, hosts 1, dtype float32"
    )
    assert table.splitlines()[-1].split()[-1] == "1000"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--op", "allreduse"], "Did you mean 'all_reduce'?"),
        (["--ranks", "0"], "--ranks must be from 1 to 256"),
        (["--ranks", "1", "--op", "SendRecv"], "--ranks must be from 2 to 256 for send"),
        (["--backend", "glo"], "Did you mean 'gloo'?"),
        (["--backend", "xccl"], "The xccl backend cannot start: torch was built without it."),
        (["--backend", "hccl"], "no vendor's package registered it"),
        (["--min-bytes", "1M", "--max-bytes", "64 KiB"], "(1,048,576) is above --max-bytes (65,536)"),
        (["--max-bytes", "1,000"], "expected a size of 4 bytes or more"),
        (["--min-bytes", "0"], "expected a size of 4 bytes or more"),
        (["--health", "--op", "gather"], "leave out --op"),
    ],
)
def test_bad_arguments_are_explained(capsys, arguments, words):
    assert main(["bench", *arguments]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=[backend_jobs.thorough] * (name != "shm")) for name in backend_jobs.BACKENDS],
)
@pytest.mark.slow
def test_the_command_starts_its_ranks_and_prints_only_json(backend):
    backend_jobs.need(backend)
    done = backend_jobs.rankwise("bench", "--backend", backend, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["backend"], result["ranks"]) == (backend, 2)
    assert [(row["bytes"], row["wrong"]) for row in result["results"]] == [(4**n, 0) for n in range(1, 14)]
