"""What is particular to MPI: how it is started, and long messages."""

import re
import sys
from unittest import mock

import psutil
import pytest
import torch

import rankwise.comm as dist
from rankwise._common.errors import SetupError
from rankwise.comm.backends._transports.mpi_library import shm_needed
from support import backend_jobs


@pytest.fixture(autouse=True)
def _needs_mpi():
    backend_jobs.need("mpi")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"TORCHELASTIC_RUN_ID": "a"}, "torchrun cannot start an MPI job"),
        ({}, "has 2 ranks, but .* sees jobs of 1"),
    ],
    ids=["torchrun", "another"],
)
def test_a_launcher_that_is_not_mpis_is_explained(fresh_ranks, env, words):
    def exercise():
        with pytest.raises(SetupError, match=f"{words}.*mpiexec -n 2 python"):
            backend_jobs.start("mpi")

    fresh_ranks(2, **backend_jobs.MPI_ENV, **env).run(exercise)


def test_missing_mpi4py_is_an_error_with_the_install_command(fresh_ranks):
    def exercise():
        with mock.patch.dict(sys.modules, mpi4py=None), pytest.raises(SetupError) as raised:
            backend_jobs.start("mpi")
        return str(raised.value)

    assert "pip install 'rankwise[mpich]'" in fresh_ranks(1).run(exercise)[0]


@pytest.mark.parametrize("nbytes", [(1 << 20) - 8, 1 << 20, (1 << 20) + 8, 4 << 20, (4 << 20) + 8])
def test_two_ranks_sum_alike_on_both_sides_of_the_sizes_that_they_halve(job, nbytes):
    def exercise():
        for dtype in (torch.float32, torch.float64, torch.int32, torch.int64):
            base = torch.arange(nbytes // dtype.itemsize, dtype=dtype).view(1, -1)
            for op, factor in ((dist.ReduceOp.SUM, 4), (dist.ReduceOp.AVG, 2)):
                dist.all_reduce(data := base * (1 + 2 * dist.get_rank()), op)
                assert torch.equal(data, base * factor), (dtype, op)

    job("mpi", 2).run(exercise)


def move(count):
    """Each primitive on about `count` bytes. Returns the names of those whose result was wrong."""
    rank, wrong = dist.get_rank(), []
    period = torch.arange(251, dtype=torch.uint8)
    data = period.repeat(count // 1004 * 4 + 4)

    def check(name, tensor):
        if not torch.equal(tensor.view(-1, 251), period.expand(len(tensor) // 251, -1)):
            wrong.append(name)

    dist.broadcast(data.zero_() if rank else data, 0)
    check("broadcast", data)
    dist.recv(data.zero_()) if rank else dist.send(data, 1)
    check("recv", data)
    data.chunk(2)[1 - rank].zero_()
    dist.all_gather_into_tensor(data, data.chunk(2)[rank])
    check("all_gather", data)
    floats = data.view(torch.float32).fill_(rank + 1)
    dist.all_reduce(floats)
    return wrong + ["all_reduce"] * (floats.aminmax() != (3, 3))


def test_messages_longer_than_a_block_arrive_whole(job):
    def exercise():
        with mock.patch("rankwise.comm.backends._transports.mpi._BLOCK_BYTES", 4096):
            return move(50_000)

    assert job("mpi", 2).run(exercise) == [[], []]


@backend_jobs.thorough
def test_buffers_above_2_gib(job):
    if psutil.virtual_memory().available < 6 << 30:
        pytest.skip("It needs 6 GiB of free memory.")
    assert job("mpi", 2).run(move, 2**31 + 1000, timeout=200) == [[], []]


@backend_jobs.thorough
def test_rankwise_run_starts_it(tmp_path):
    from rankwise.comm.backends._installed import mpi_library

    script, folder = tmp_path / "sum.py", backend_jobs.mpiexec().rpartition("/")[0]
    script.write_text(
        "import torch, rankwise.comm as dist\ndist.init_distributed('mpi')\n"
        "dist.all_reduce(total := torch.ones(1))\nprint('total', total.item())\n"
    )
    (hostfile := tmp_path / "hosts").write_text("127.0.0.1 slots=2\n")
    path = f"{folder}:{backend_jobs.environment()['PATH']}"
    done = backend_jobs.rankwise(
        "run", "--launcher", mpi_library().family, "--force_multi", "--hostfile", hostfile, script, PATH=path
    )
    assert (done.returncode, done.stdout.count("total 2.0")) == (0, 2), done.stderr


@backend_jobs.thorough
def test_a_small_dev_shm_is_explained_before_mpi_dies_of_it():
    backend_jobs.need("mpi")
    program = [sys.executable, "-c", "import rankwise.comm as dist; dist.init_distributed('mpi')"]
    said = backend_jobs.with_small_shm(1, [backend_jobs.mpiexec(), "-n", "2", *program])
    assert re.search(
        r"/dev/shm is too small for rank 0: .* for 2 on its host, and [01]\.\d MiB is free", said
    ), said


@pytest.mark.parametrize(
    ("banner", "environ", "fits"),
    [
        ("MPICH Version: 5.0.2\nMPICH Device: ch4:ucx ofi", {}, False),
        ("Open MPI v4.1.4", {}, False),
        ("Open MPI v4.1.4", {"OMPI_MCA_btl": "self,vader"}, False),
        ("Open MPI v4.1.4", {"OMPI_MCA_btl": "self,tcp"}, True),
        ("Open MPI v5.0.7", {"OMPI_MCA_btl": "^sm"}, True),
        ("Intel(R) MPI Library 2021.18", {}, False),
        ("Intel(R) MPI Library 2021.18", {"I_MPI_FABRICS": "ofi"}, True),
    ],
)
def test_one_mib_of_shared_memory_serves_only_an_mpi_that_is_told_to_use_none(banner, environ, fits):
    assert (shm_needed(banner, 2, environ) <= 1 << 20) == fits
    assert shm_needed(banner, 8, environ) <= 64 << 20  # Docker's default
