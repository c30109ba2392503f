"""What is particular to oneCCL: its settings, and that it is the library which does the work."""

import os
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rankwise.comm as dist
from rankwise.comm.backends._transports.ccl_library import settings
from support import backend_jobs

ROOMY = {"loopback": False, "one_host": True, "local_ranks": 2, "cores": [0, 1], "shm_free": 1 << 40}
NAMES = sorted({*settings({}, **ROOMY | {"loopback": True}), *settings({}, **ROOMY | {"local_ranks": 3})})


@given(st.sets(st.sampled_from(NAMES)), st.booleans(), st.booleans(), st.integers(1, 9))
def test_a_variable_that_the_user_set_is_never_replaced(names, loopback, one_host, local_ranks):
    facts = ROOMY | {"loopback": loopback, "one_host": one_host, "local_ranks": local_ranks}
    assert not names & set(settings(dict.fromkeys(names, "1"), **facts))


@pytest.mark.parametrize(
    ("environ", "facts", "provider"),
    [
        ({}, {}, "shm"),
        ({}, {"one_host": False}, None),  # libfabric picks the best network
        ({}, {"shm_free": 64 << 20, "loopback": True}, "tcp"),
        ({"CCL_ATL_SHM": "0"}, {"loopback": True}, "tcp"),
    ],
)
def test_the_provider_suits_the_job(environ, facts, provider):
    assert settings(environ, **ROOMY | facts).get("FI_PROVIDER") == provider


def test_oneccl_carries_every_collective_and_stays_on_loopback(job):
    def exercise():
        transport, rank = dist.get_world_group().transport, dist.get_rank()
        with mock.patch.object(transport, "_gloo", None):
            dist.all_reduce(data := torch.ones(4).bfloat16())
            dist.all_to_all_single(torch.empty(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2])
            dist.scatter(torch.empty(1), None if rank else [torch.ones(1)] * 2)
            dist.barrier()
        process = psutil.Process()
        # torch's own store listens on every interface.
        sockets = [s for s in process.net_connections() if s.laddr.port != int(os.environ["MASTER_PORT"])]
        addresses = {s.laddr.ip.removeprefix("::ffff:") for s in sockets} - {"127.0.0.1", "::1"}
        loaded = any("libccl.so" in mapped.path for mapped in process.memory_maps())
        return data.tolist(), loaded, addresses, list(Path("/dev/shm").glob(f"{os.getpid()}:*"))

    assert job("ccl", 2).run(exercise) == [([2] * 4, True, set(), [])] * 2


def test_oneccl_works_over_tcp(fresh_ranks):
    def exercise():
        backend_jobs.start("ccl")
        dist.all_reduce(data := torch.ones(100_000))
        return data.unique().item(), os.environ["FI_PROVIDER"], os.environ.get("CCL_ATL_SHM")

    backend_jobs.need("ccl")
    assert fresh_ranks(2, FI_PROVIDER="tcp").run(exercise) == [(2, "tcp", None)] * 2


def test_it_starts_with_dockers_64_mib_of_shared_memory_and_says_what_that_costs(tmp_path):
    backend_jobs.need("ccl")
    (script := tmp_path / "sum.py").write_text(
        "import torch, rankwise.comm as dist\n"
        "dist.init_distributed('ccl'); dist.all_reduce(x := torch.ones(1)); print(f'sum {x.item()}')"
    )
    said = backend_jobs.with_small_shm(64, [sys.executable, "-m", "rankwise", "run", "--num_gpus=2", script])
    assert said.count("sum 2.0") == 2, said
    assert said.count("and 64 MiB is free. Enlarge it") == 1


def test_memory_does_not_grow_with_each_new_size(job):
    def exercise():
        data, resident = torch.zeros(600_000), []
        for start in (0, 100):
            for extra in range(start, start + 100):
                dist.all_reduce(data[: 500_000 + extra])
            resident.append(psutil.Process().memory_info().rss >> 20)
        return resident[1] - resident[0]

    assert max(job("ccl", 2).run(exercise)) < 20  # with oneCCL's cache it is 100 MiB
