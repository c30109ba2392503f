"""What is particular to shared memory."""

import logging
import os
import platform
import stat
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed import DistBackendError

import rankwise.comm as dist
from rankwise._common.errors import SetupError
from support import backend_jobs


@pytest.fixture(autouse=True)
def _needs_shm():
    backend_jobs.need("shm")


def shared_files():
    """This process's open files in /dev/shm."""
    links = list(Path("/proc/self/fd").iterdir())
    return [link.stat() for link in links if link.exists() and str(link.readlink()).startswith("/dev/shm/#")]


def warnings_of(action):
    with mock.patch.object(logging.getLogger("rankwise"), "warning") as warning:
        action()
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


def test_the_memory_has_no_name_to_leave_behind_and_is_private(job):
    def inspect():
        return {(file.st_nlink, stat.S_IMODE(file.st_mode)) for file in shared_files()}

    assert job("shm", 2).run(inspect) == [{(0, 0o600)}] * 2


def test_destroyed_groups_give_their_memory_and_threads_back(job):
    def exercise():
        import _thread
        import gc

        counts = []
        for _ in range(8):
            dist.all_reduce(
                torch.ones(1), group=(group := dist.new_group()), async_op=True
            ).get_future().wait()
            dist.destroy_process_group(group)
            gc.collect()
            counts.append((len(shared_files()), _thread._count()))
        files, threads = zip(*counts, strict=True)
        return len(set(files)), threads[-1] - threads[0] <= 2  # the last group's may still be ending

    assert job("shm", 2).run(exercise) == [(1, True)] * 2


def test_ranks_that_disagree_get_an_error_and_not_a_wrong_sum(expendable):
    def exercise():
        with pytest.raises(
            DistBackendError, match=f"rank {1 - dist.get_rank()} made another call, or passed"
        ):
            dist.all_reduce(torch.ones(4 + dist.get_rank()))

    expendable("shm", 2).run(exercise)


def test_thousands_of_steps_on_one_core_keep_their_data_apart(expendable):
    """Ranks that only spun would take a time slice for each step, and this would outlast its time-out."""

    def exercise():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        wrong = 0
        for step in range(3000):
            dist.all_reduce(data := torch.full((1 + step % 5 * 4000,), step + dist.get_rank()))
            dist.broadcast(copy := torch.full((3,), step * dist.get_rank()), step % 3)
            wrong += not (data.eq(3 * step + 3).all() and copy.eq(step * (step % 3)).all())
        return wrong

    assert expendable("shm", 3).run(exercise, timeout=60) == [0, 0, 0]


def test_a_group_that_spans_hosts_says_that_gloo_carries_it(fresh_ranks):
    def exercise():
        with mock.patch("socket.gethostname", return_value="far" if os.environ["RANK"] == "2" else "near"):
            said = warnings_of(lambda: backend_jobs.start("shm"))
            unshared, near = not shared_files(), dist.new_group([0, 1])
        dist.inference_all_reduce(total := torch.ones(300_000))
        dist.all_reduce(halves := torch.ones(300_000).bfloat16())
        dist.broadcast(gathered := torch.tensor([dist.get_rank()]), 2)
        if dist.get_rank() < 2:
            dist.all_reduce(total, group=near)
        return (
            said,
            unshared,
            bool(shared_files()),
            total.unique().item(),
            halves.unique().item(),
            gathered.item(),
        )

    assert fresh_ranks(3).run(exercise) == [
        (["rankwise: a shm group of 3 ranks spans hosts, so gloo carries it."], True, True, 6, 3, 2),
        ([], True, True, 6, 3, 2),
        ([], True, False, 3, 3, 2),
    ]


def test_inference_all_reduce_takes_a_gloo_group_through_shared_memory(fresh_ranks):
    def exercise():
        import gc

        backend_jobs.start("gloo")
        with mock.patch("torch.distributed.all_reduce", side_effect=AssertionError("gloo was used")):
            dist.inference_all_reduce(plain := torch.ones(2))
            dist.inference_all_reduce((matrix := torch.ones(2, 2).bfloat16())[:, 0])
        mapped = bool(shared_files())
        dist.destroy_process_group()
        gc.collect()
        return plain.tolist(), matrix.tolist(), mapped, shared_files()

    assert fresh_ranks(2).run(exercise) == [([2, 2], [[2, 1], [2, 1]], True, [])] * 2


def test_memory_first_mapped_in_inference_mode_serves_outside_it(fresh_ranks):
    def exercise():
        backend_jobs.start("gloo")
        with torch.inference_mode():
            dist.inference_all_reduce(inside := torch.ones(100_000))
        dist.inference_all_reduce(outside := torch.ones(100_000))
        return inside.unique().item(), outside.unique().item()

    assert fresh_ranks(3).run(exercise) == [(3, 3)] * 3


def test_another_processor_is_declined_and_inference_all_reduce_goes_round_it(fresh_ranks):
    def exercise():
        with mock.patch.object(platform, "machine", return_value="aarch64"):
            with pytest.raises(SetupError, match=r"memory ordering of x86-64.*aarch64.*Use gloo or mpi"):
                backend_jobs.start("shm")
            backend_jobs.start("gloo")
            dist.inference_all_reduce(data := torch.ones(1))
        return data.item(), shared_files()

    assert fresh_ranks(2).run(exercise) == [(2, [])] * 2


def test_a_small_dev_shm_is_explained():
    program = [sys.executable, "-c", "import rankwise.comm as dist; dist.init_distributed('shm')"]
    said = backend_jobs.with_small_shm(1, program)
    assert "/dev/shm is too small: a group of 1 needs 2.0 MiB, and 1.0 MiB is free. Enlarge it" in said


def test_messages_of_any_size_meet_their_receives_in_whatever_order_those_are_posted(job):
    def exercise():
        import random

        rank, chance, sizes = dist.get_rank(), random.Random(0), [0, 1, 1000, 262_080, 262_081, 3_000_000]
        for _ in range(25):
            plan = [
                (*chance.sample(range(3), 2), chance.randrange(3), chance.choice(sizes)) for _ in range(12)
            ]
            contents = [(torch.arange(size) + at).to(torch.uint8) for at, (*_, size) in enumerate(plan)]
            tags = chance.sample(range(3), 3)  # the order under one tag is kept, but not that among tags
            works = [
                dist.isend(contents[at], dst, tag=tag)
                for at, (src, dst, tag, _) in enumerate(plan)
                if src == rank
            ]
            for wanted in tags:
                for at, (src, dst, tag, size) in enumerate(plan):
                    if (dst, tag) == (rank, wanted):
                        dist.recv(received := torch.full((size + 1,), 7, dtype=torch.uint8), src, tag=tag)
                        assert received[:size].equal(contents[at])
                        assert received[size] == 7
            for work in works:
                work.wait()

    job("shm", 3).run(exercise)


def test_a_large_message_moves_while_neither_rank_waits_for_it(job):
    def exercise():
        import time

        data, deadline = torch.full((5_000_000,), float(dist.get_rank())), time.monotonic() + 60
        work = dist.isend(data, 0) if dist.get_rank() else dist.irecv(data, 1)
        while data[-1] != 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        dist.broadcast(arrived := data[-1].clone(), 0)
        work.wait()
        return arrived.item(), data.min().item()

    assert job("shm", 2).run(exercise) == [(1, 1)] * 2


def test_a_message_that_is_too_long_is_an_error_and_writes_nothing(job):
    def exercise():
        group, memory = dist.new_group(), torch.zeros(8)
        if dist.get_rank():
            dist.send(torch.ones(5), 0, group)
        else:
            with pytest.raises(DistBackendError, match="rank 1 sent 20 bytes, but the tensor holds 16"):
                dist.recv(memory[:4], 1, group)
        dist.barrier()
        dist.destroy_process_group(group)
        return memory.sum().item()

    assert job("shm", 2).run(exercise) == [0, 0]
