import contextlib
import io
import json
from unittest import mock

import pytest

import rankwise.comm as dist
from rankwise.cli import _bench_rank, main
from rankwise.cli._bench import _OPERATIONS
from support import backend_jobs


def bench(*arguments):
    """The command as one rank of a running job sees it, on two sizes."""
    with (
        mock.patch.multiple(_bench_rank, _COUNTS=[1, 1000], _SECONDS_PER_SIZE=0),
        mock.patch.object(dist, "destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        return main(["bench", *arguments]), output.getvalue()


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
    ],
)
def test_bad_arguments_are_explained(capsys, arguments, words):
    assert main(["bench", *arguments]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=[backend_jobs.thorough] * (name != "shm")) for name in backend_jobs.BACKENDS],
)
def test_the_command_starts_its_ranks_and_prints_only_json(backend):
    backend_jobs.need(backend)
    done = backend_jobs.rankwise("bench", "--backend", backend, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["backend"], result["ranks"]) == (backend, 2)
    assert [(row["bytes"], row["wrong"]) for row in result["results"]] == [(4**n, 0) for n in range(1, 14)]
