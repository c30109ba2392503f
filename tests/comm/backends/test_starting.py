"""How `init_distributed` picks, starts and adopts a backend."""

import logging
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist

import rankwise.comm as dist
from rankwise._common.errors import InputError
from rankwise.accelerator import get_accelerator
from rankwise.comm._bootstrap.startup import torch_name
from support import backend_jobs


def total():
    dist.all_reduce(data := torch.tensor([dist.get_rank() + 1]))
    return data.item()


def test_a_misspelt_backend_gets_the_nearest_name():
    with pytest.raises(InputError, match="Did you mean 'shm'"):
        dist.init_distributed("smh")


@pytest.mark.parametrize(("own", "chosen"), [("xccl", "xccl"), ("ccl", "ccl"), ("nccl", "rankwise_ccl")])
def test_ccl_is_the_devices_own_oneccl_where_it_has_one(own, chosen):
    with (
        mock.patch.object(get_accelerator(), "communication_backend_name", return_value=own),
        mock.patch.object(torch_dist.Backend, "backend_list", [*torch_dist.Backend.backend_list, own]),
    ):
        assert torch_name(" CCL ") == chosen


def test_a_plugin_may_name_one_of_our_backends_but_no_unknown_one(fresh_ranks, backend):
    def exercise():
        with mock.patch.object(get_accelerator(), "communication_backend_name") as name:
            name.return_value = "smoke"
            with pytest.raises(RuntimeError, match=r"communication_backend_name\(\) is 'smoke'"):
                dist.init_distributed()
            name.return_value = backend
            dist.init_distributed()
            return dist.get_backend(), total()

    assert fresh_ranks(1, **backend_jobs.MPI_ENV).run(exercise) == [(backend, 1)]


def test_a_job_of_one_rank_works(fresh_ranks, backend):
    def exercise():
        backend_jobs.start(backend)
        dist.all_to_all_single(out := torch.zeros(2), torch.ones(2))
        dist.reduce_scatter_tensor(part := torch.zeros(2), out, dist.ReduceOp.AVG)
        dist.monitored_barrier()
        return total(), part.tolist(), dist.get_backend()

    assert fresh_ranks(1, **backend_jobs.MPI_ENV).run(exercise) == [(1, [1, 1], backend)]


def test_a_given_rank_and_size_stand_in_for_missing_variables(fresh_ranks):
    def exercise():
        rank = int(os.environ.pop("RANK"))
        dist.init_distributed(rank=rank, world_size=2, verbose=False)
        return total()

    assert fresh_ranks(2).run(exercise) == [3, 3]


def test_a_job_can_restart_on_any_backend(fresh_ranks):
    def exercise():
        seen = []
        for name in ("gloo", "gloo", "shm", "shm", "gloo"):
            backend_jobs.start(name)
            seen.append((dist.get_backend(), total()))
            dist.destroy_process_group()
        return seen

    backend_jobs.need("shm")
    assert fresh_ranks(2).run(exercise)[1] == [("gloo", 3), ("gloo", 3), ("shm", 3), ("shm", 3), ("gloo", 3)]


def test_torch_starts_our_backends_on_a_store_that_was_used_before(fresh_ranks, tmp_path):
    def exercise(ranks):
        rank = int(os.environ["RANK"])
        store = torch_dist.FileStore(str(tmp_path / "store"), -1)
        totals = []
        for _ in range(3):
            torch_dist.init_process_group(
                "rankwise_shm", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
            )
            totals.append(total())
            torch_dist.destroy_process_group()
        return totals

    backend_jobs.need("shm")
    assert fresh_ranks(3).run(exercise, 3) == [[6, 6, 6]] * 3


def test_adopting_a_job_on_another_library_says_so(fresh_ranks):
    def exercise():
        torch_dist.init_process_group()
        with mock.patch.object(logging.getLogger("rankwise"), "warning") as warning:
            for name in (None, "torch", "gloo", "shm"):
                dist.init_distributed(name)
        return dist.get_backend(), [call.args[1:] for call in warning.call_args_list]

    assert fresh_ranks(1).run(exercise) == [("gloo", [("shm", "gloo")])]


@pytest.mark.parametrize("touched", [False, True])
def test_adopting_binds_the_device_unless_the_program_has_touched_it(fresh_ranks, touched):
    def exercise():
        torch_dist.init_process_group("gloo")
        with (
            mock.patch.object(torch.cpu, "is_initialized", return_value=touched, create=True),
            mock.patch.object(get_accelerator(), "bind_device") as bind,
        ):
            dist.init_distributed()
        return [call.args for call in bind.call_args_list]

    assert fresh_ranks(2).run(exercise)[1] == ([] if touched else [(1, 2)])


def test_a_device_that_gloo_refuses_gets_gloo_through_the_host(fresh_ranks):
    def exercise():
        with mock.patch.multiple(get_accelerator(), name="mps", communication_device_name=lambda: "cpu"):
            chosen = torch_name(None)
        torch_dist.init_process_group(chosen)
        return dist.get_world_group().stages_through_host, dist.get_backend(), total()

    assert fresh_ranks(2).run(exercise) == [(True, "gloo", 3)] * 2
